"""Tests of the geometric steps and of masks, with `scipy.ndimage` as the reference."""

import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import ndimage

from jaxreg.augment import Crop, Distort, Flip, Pipeline, Rotate, Shear, Shift, Solarize, Zoom
from tests.helpers import assert_close, assert_identical
from tests.marks import mark_slow, mark_slow_except

KEY = jax.random.key(0)
IMAGE = np.random.default_rng(0).uniform(size=(12, 17, 2)).astype(np.float32)
COORDINATES = np.stack(np.mgrid[:12, :17], -1).astype(np.float32)
SCIPY_MODES = {"constant": "grid-constant", "nearest": "nearest", "reflect": "reflect"}
ROTATE = Rotate(45, 45)
JITTED_ROTATIONS = [
    jax.jit(lambda images, masks: ROTATE(KEY, images, masks)),
    jax.jit(jax.vmap(lambda image, mask: ROTATE(KEY, image, mask))),
]


def transform_about_center(matrix, shift=(0, 0), image=IMAGE, **options):
    center, full_matrix = np.array([5.5, 8]), np.eye(3)
    full_matrix[:2, :2] = matrix
    offset = [*(center - matrix @ (center + shift)), 0]
    return ndimage.affine_transform(image, full_matrix, offset, **{"order": 1} | options)


def make_rotation_matrix(degrees):
    cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    return np.array([[cos, sin], [-sin, cos]])


WARPS = {
    "rotate": (
        [Rotate(25, 25)],
        lambda **options: ndimage.rotate(IMAGE, 25, reshape=False, order=1, **options),
    ),
    "shift": (
        [Shift(0.1, 0.1)],
        lambda **options: ndimage.shift(IMAGE, (1.2, 1.7, 0), order=1, **options),
    ),
    "zoom": (
        [Zoom(0.3, 0.3)],
        lambda **options: transform_about_center(np.eye(2) / 0.3, **options),
    ),
    "shear": (
        [Shear(45, 45)],
        lambda **options: transform_about_center(np.array([[1, 0], [1, 1]]), **options),
    ),
    "combined": (
        [Flip(p=1), Rotate(25, 25), Zoom(1.25, 1.25), Shift(-0.2, -0.2)],
        lambda **options: transform_about_center(
            make_rotation_matrix(25) / 1.25, (-2.4, -3.4), IMAGE[:, ::-1], **options
        ),
    ),
}


@pytest.mark.parametrize(
    ("name", "border"),
    mark_slow_except(
        itertools.product(WARPS, SCIPY_MODES),
        [("zoom", "reflect"), ("shear", "nearest"), ("combined", "constant")],
    ),
)
def test_warp_matches_scipy(name, border, strict):
    (steps, oracle), mode = WARPS[name], SCIPY_MODES[border]
    result = Pipeline(*steps, border=border, fill=0.7)(KEY, IMAGE)
    assert_close(result, oracle(mode=mode, cval=0.7), atol=1e-5)


def test_distort_is_smooth_and_matches_scipy():
    pipeline = Pipeline(Distort(0.1), Rotate(10), border="nearest")
    source = np.moveaxis(pipeline(KEY, COORDINATES), -1, 0)
    expected = ndimage.map_coordinates(IMAGE[..., 0], source, order=1, mode="nearest")
    assert_close(pipeline(KEY, IMAGE)[..., 0], expected, atol=1e-5)
    grid = np.tile(np.stack(np.mgrid[:40, :40], -1).astype(np.float32), (50, 1, 1, 1))
    field = (Distort(0.03)(KEY, grid) - grid)[:, 8:-8, 8:-8]
    assert 0.6 < field.std() / (0.03 * 40) < 1
    assert np.diff(field, axis=1).std() < 0.2 * field.std()


def test_composed_inverse_rotations_do_not_blur():
    assert_close(Pipeline(Rotate(30, 30), Rotate(-30, -30))(KEY, IMAGE), IMAGE, atol=1e-5)


@pytest.mark.parametrize(
    "dtype", [np.int32, *map(mark_slow, (np.float32, np.uint8, jnp.bfloat16))]
)
def test_flips_are_exact(dtype):
    image = (IMAGE * (255 if dtype == np.uint8 else 2**30)).astype(dtype)
    assert_identical(Flip(p=1)(KEY, image), image[:, ::-1])
    assert_identical(Flip("vertical", p=1)(KEY, image), image[::-1])
    assert_identical(Flip("both", p=1)(KEY, image), image[::-1, ::-1])


@pytest.mark.parametrize(
    ("border", "mode"), [("constant", "constant"), ("reflect", "symmetric")]
)
def test_padded_crop_is_exact_and_samples_all_windows(border, mode):
    padded = np.pad(IMAGE, ((1, 1), (1, 1), (0, 0)), mode)
    windows = {padded[i : i + 11, j : j + 17].tobytes() for i in range(4) for j in range(3)}
    crops = Pipeline(Crop((11, 17), padding=1), border=border)(
        KEY, np.tile(IMAGE, (200, 1, 1, 1))
    )
    assert {crop.tobytes() for crop in np.asarray(crops)} == windows


def test_flip_and_crop_fast_path_matches_resampling():
    batch, steps = np.tile(IMAGE, (30, 1, 1, 1)), (Flip("both"), Crop((7, 10), p=0.7))
    resampled = Pipeline(*steps, Shift(0))(KEY, batch, masks=batch[..., 0])
    assert_identical(Pipeline(*steps)(KEY, batch, masks=batch[..., 0]), resampled)


def test_resized_crop_respects_scale_and_image_bounds():
    batch = np.tile(COORDINATES, (100, 1, 1, 1))
    crops = Pipeline(Crop((20, 9), scale=(0.3, 0.6)), fill=-99)(KEY, batch)
    assert crops.shape == (100, 20, 9, 2)
    assert crops.min() > -1e-3
    areas = np.prod(crops[:, -1, -1] - crops[:, 0, 0] + 1, 1) / (12 * 17)
    assert 0.299 < areas.min() < 0.33 and 0.57 < areas.max() < 0.601


def test_masks_are_not_interpolated():
    step = Shift(-0.125, -0.125, direction="horizontal")
    image, mask = step(KEY, np.array([[[0.0], [1.0]]]), masks=np.array([[0, 8]], np.uint8))
    assert (image[0, 0, 0], mask[0, 0], mask.dtype) == (0.25, 0, np.uint8)


@pytest.mark.parametrize(("options", "label"), [({}, 255), ({"mask_fill": -100}, -100)])
def test_masks_use_mask_fill(options, label):
    pipeline = Pipeline(Shift(1 / 3, 1 / 3, direction="horizontal"), **options)
    image, mask = pipeline(KEY, np.array([[[5], [6], [7]]], np.uint8), masks=[[1, 2, 3]])
    assert (image.ravel().tolist(), mask.tolist()) == ([0, 5, 6], [[label, 1, 2]])


@pytest.mark.parametrize("convert", [np.array, jnp.array])
@pytest.mark.parametrize("labels", [[0, 255, 0], [1, 254, 255], [0, 1, 300]])
def test_masks_with_class_255_require_mask_fill(labels, convert):
    image, masks = np.ones((1, 3, 1)), convert([labels])
    shift = Shift(1 / 3, 1 / 3, direction="horizontal")
    with pytest.raises(ValueError, match="mask_fill=0"):
        shift(KEY, image, masks)
    assert Pipeline(shift, mask_fill=7)(KEY, image, masks)[1].tolist() == [[7, *labels[:2]]]
    assert Flip(p=1)(KEY, image, masks)[1].tolist() == [labels[::-1]]
    assert shift(KEY, image, convert([[20, 255, 0]]))[1].tolist() == [[255, 20, 255]]


@pytest.mark.parametrize("labels", [[0, 255], [254, 255], [1, 300]])
def test_ambiguous_masks_raise_same_error_under_jit(labels):
    images, masks = np.ones((2, 12, 12, 1)), np.full((2, 12, 12), labels[0], np.int16)
    masks[1, 4:8, 4:8] = labels[1]
    with pytest.raises(ValueError, match="mask_fill=0") as error:
        ROTATE(KEY, images, masks)
    for function in JITTED_ROTATIONS:
        with pytest.raises(jax.errors.JaxRuntimeError, match=re.escape(str(error.value))):
            jax.block_until_ready(function(images, masks))
    masks[:], masks[1, 4:8, 4:8] = 20, 255
    for function in JITTED_ROTATIONS:
        assert_identical(function(images, masks)[1], ROTATE(KEY, images, masks)[1])


def test_mask_check_adds_at_most_one_callback():
    def count_callbacks(pipeline):
        function = jax.vmap(pipeline, (None, 0, 0))
        lowered = jax.jit(function).lower(KEY, np.ones((5, 4, 4, 1)), np.ones((5, 4, 4), "u1"))
        return lowered.as_text().count("cpu_callback")

    assert count_callbacks(ROTATE) == 1
    assert count_callbacks(Pipeline(ROTATE, mask_fill=0)) == count_callbacks(Flip()) == 0


def test_mask_check_depends_on_traced_padding():
    image, masks = np.ones((1, 2, 1)), np.uint8([[0, 255]])
    crop = jax.jit(lambda padding: Crop(padding=padding)(KEY, image, masks)[1])
    assert_identical(crop(0), masks)
    with pytest.raises(jax.errors.JaxRuntimeError, match="only 0 and 255"):
        crop(1).block_until_ready()


def test_mask_check_runs_under_scan_and_grad():
    def compute_loss(scale, masks):
        def accumulate_sum(total, mask):
            return total + ROTATE(KEY, scale * np.ones((2, 2, 1)), mask)[0].sum(), None

        return jax.lax.scan(accumulate_sum, 0.0, masks)[0]

    compute_gradient = jax.jit(jax.grad(compute_loss))
    assert compute_gradient(1.0, np.ones((3, 2, 2), np.uint8)) > 0
    with pytest.raises(jax.errors.JaxRuntimeError, match="only 0 and 255"):
        compute_gradient(1.0, np.full((3, 2, 2), 255, np.uint8)).block_until_ready()


def test_traced_fill_is_validated():
    shift = Shift(0.5, 0.5, direction="horizontal")
    apply_shift = jax.jit(lambda fill, image: Pipeline(shift, fill=fill)(KEY, image).ravel())
    assert apply_shift(300.0, np.ones((1, 2, 1), np.float32)).tolist() == [300, 1]
    for fill in (300.0, -1.0, np.nan):
        with pytest.raises(jax.errors.JaxRuntimeError, match="uint8, from 0 to 255"):
            apply_shift(fill, np.ones((1, 2, 1), np.uint8)).block_until_ready()
    assert apply_shift(200.0, np.ones((1, 2, 1), np.uint8)).tolist() == [200, 1]
    solarize = jax.jit(
        lambda fill: Pipeline(shift, Solarize(1.0), fill=fill, alpha=False)(KEY, IMAGE)
    )
    assert np.isfinite(solarize(0.5)).all() and np.isnan(solarize(128.0)).all()


def test_masks_get_same_warp_as_images():
    pipeline = Pipeline(
        Flip(), Rotate(40), Distort(), Crop(10, scale=(0.5, 1)), border="nearest"
    )
    batch = np.tile(COORDINATES, (2, 3, 1, 1, 1))
    images, masks = pipeline(KEY, batch, masks=batch.astype(np.int16))
    assert masks.shape == (2, 3, 10, 10, 2)
    assert abs(images - masks).max() <= 0.5 + 1e-4


@pytest.mark.parametrize("border", mark_slow_except(SCIPY_MODES, ["constant"]))
def test_gradient_with_respect_to_shift(border):
    ramp = jnp.broadcast_to(10 + jnp.arange(9.0)[:, None], (1, 9, 9, 1))

    def compute_center_pixel(shift):
        step = Shift(shift, shift, direction="horizontal")
        return Pipeline(step, border=border)(jax.random.key(0), ramp)[0, 4, 4, 0]

    assert jax.grad(compute_center_pixel)(0.0) == 0
    np.testing.assert_allclose(jax.grad(compute_center_pixel)(0.05), -9, 1e-5)
