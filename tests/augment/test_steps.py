"""Tests of the behavior common to all steps, of the photometric steps and of mixing."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxreg import augment
from jaxreg.augment import Brightness, Contrast, Crop, Erase, Flip, Noise, Pipeline, Saturation
from tests.helpers import assert_close, assert_identical
from tests.marks import mark_slow, mark_slow_except

KEY = jax.random.key(0)
IMAGE = np.random.default_rng(0).integers(0, 256, (9, 14, 3), np.uint8)
STEP_FACTORIES = [
    lambda **p: Flip(**{"p": 1} | p),
    lambda **p: augment.Rotate(5, 30, **p),
    lambda **p: augment.Zoom(1.1, 1.5, **p),
    lambda **p: augment.Shift(0.2, **p),
    lambda **p: augment.Shear(5, 20, direction="both", **p),
    lambda **p: Crop(padding=8, **p),
    lambda **p: Crop(scale=(0.2, 0.8), **p),
    lambda **p: augment.Distort(**p),
    lambda **p: Brightness(0.1, 0.3, **p),
    lambda **p: Contrast(1.1, 1.5, **p),
    lambda **p: Saturation(0.2, 0.8, **p),
    lambda **p: Noise(0.05, **p),
    lambda **p: Erase(**p),
    lambda **p: augment.Sharpness(1.2, 2, **p),
    lambda **p: augment.OneOf(Brightness(0.1, 0.3), augment.Rotate(5, 30), Flip(p=1), **p),
]
# Without --slow: one step that copies pixels, one that interpolates, two that change values.
DEFAULT_CASES = [STEP_FACTORIES[i] for i in (0, 1, 9, 12)]


@pytest.mark.parametrize(
    "make_step", mark_slow_except(STEP_FACTORIES, DEFAULT_CASES), ids=lambda x: repr(x())
)
def test_step_respects_probability_and_dtype(make_step, strict):
    batch = np.tile(IMAGE, (20, 20, 1, 1, 1))
    step = make_step(p=0.3)
    uint8_images, float_images = (
        np.asarray(step(KEY, batch)),
        np.asarray(step(KEY, batch / 255)),
    )
    assert (uint8_images.dtype, uint8_images.shape) == (np.uint8, batch.shape)
    assert_close(uint8_images, np.clip(255 * float_images, 0, 255), atol=0.51)
    is_changed = (float_images != np.float32(IMAGE / 255)).any((2, 3, 4))
    assert is_changed.mean() == pytest.approx(0.3, abs=0.08)
    assert isinstance(step, Flip) or len(np.unique(float_images[is_changed], axis=0)) > 50
    assert_identical(step(KEY, batch), uint8_images)


@pytest.mark.parametrize(("channels", "dtype"), [(1, jnp.bfloat16), mark_slow(5, jnp.float64)])
def test_all_steps_in_one_pipeline(channels, dtype, x64, strict):
    images, masks = jnp.ones((2, 8, 11, channels), dtype), jnp.ones((2, 8, 11), bool)
    result = Pipeline(*(make_step() for make_step in STEP_FACTORIES))(KEY, images, masks=masks)
    assert [(x.shape, x.dtype) for x in result] == [(x.shape, x.dtype) for x in (images, masks)]
    assert jnp.isfinite(result[0]).all()


def test_parameters_are_independent_per_image():
    batch = np.tile(np.array([[[0.25], [0.75]]]), (64, 1, 1, 1))
    result = Pipeline(Brightness(0.1), Flip())(KEY, batch)[:, 0, :, 0]
    shifts = np.asarray(result.mean(1) - 0.5)
    assert len(set(shifts)) == 64 and abs(shifts).max() <= 0.1
    assert set((result[:, 0] > result[:, 1]).tolist()) == {False, True}


def test_uint8_saturates_after_each_step():
    image = np.array([[[200], [10]]], np.uint8)
    assert Brightness(-20 / 255, -20 / 255)(KEY, image).ravel().tolist() == [180, 0]
    assert Contrast(2, 2)(KEY, image).ravel().tolist() == [255, 0]
    brighten_then_darken = Pipeline(Brightness(0.4, 0.4), Brightness(-0.4, -0.4))
    assert brighten_then_darken(KEY, image).ravel().tolist() == [153, 10]


def test_photometric_steps_match_formulas():
    x = IMAGE / 255
    assert_close(Contrast(0.5, 0.5)(KEY, x), (x + x.mean((0, 1))) / 2)
    assert_close(Saturation(0, 0)(KEY, x), np.repeat(x @ [[0.299], [0.587], [0.114]], 3, 2))
    assert Noise(0.1)(KEY, np.zeros((200, 200, 1))).std() == pytest.approx(0.1, rel=0.02)
    is_erased = (
        np.asarray(Erase((0.25, 0.25), (1, 1), fill=7)(KEY, np.zeros((20, 8, 8, 1)))) == 7
    )
    assert (is_erased.sum((1, 2, 3)) == 16).all() and (is_erased.any(1).sum((1, 2)) == 4).all()


def test_magnitudes_can_be_traced():
    def apply_pipeline(m):
        steps = (
            augment.Rotate(30 * m),
            augment.Zoom(m / 2),
            Crop(padding=4 * m),
            augment.Distort(m / 9),
        )
        return Pipeline(*steps, Noise(m, p=m), Contrast(m))(KEY, IMAGE / 255)

    batched = jax.vmap(apply_pipeline)(jnp.array([0, 0.5]))
    assert_close(batched, np.stack([IMAGE / 255, apply_pipeline(0.5)]), atol=1e-4)


@pytest.mark.parametrize(
    "make_step", mark_slow_except(STEP_FACTORIES, DEFAULT_CASES), ids=lambda x: repr(x())
)
def test_inactive_step_does_not_spread_nan(make_step):
    image = np.float32(IMAGE / 255)
    image[[4, 8], [5, 13], [0, 1]] = np.nan
    np.testing.assert_array_equal(make_step(p=0.0)(KEY, image), image)


@pytest.mark.parametrize(
    ("make_step", "valid", "invalid"),
    [
        mark_slow(augment.Zoom, 0.5, 1.5),
        mark_slow(augment.Rotate, 5.0, -5.0),
        (lambda m: Contrast(m, 1.0), 0.5, 2.0),
        mark_slow(lambda m: Flip(p=m), 0.5, 1.5),
        mark_slow(Noise, 0.1, np.nan),
        mark_slow(lambda m: Erase((0.1, m)), 0.5, 1.5),
        mark_slow(lambda m: Crop(12, padding=m), 2.0, 1.0),
    ],
)
def test_invalid_traced_setting_gives_nan_or_raises(make_step, valid, invalid):
    def apply_pipeline(m, image):
        return Pipeline(make_step(m), Erase())(KEY, image)

    batched = jax.vmap(apply_pipeline, (0, None))(jnp.array([valid, invalid]), IMAGE / 255)
    assert_close(batched[0], apply_pipeline(valid, IMAGE / 255), atol=1e-5)
    assert jnp.isnan(batched[1]).all()
    compiled = jax.jit(apply_pipeline)
    assert_close(compiled(valid, IMAGE), apply_pipeline(valid, IMAGE), atol=1)
    with pytest.raises(Exception, match=f"setting of {type(make_step(valid)).__name__} is out"):
        compiled(invalid, IMAGE).block_until_ready()


def test_concrete_settings_add_no_callback():
    pipeline = Pipeline(augment.Zoom(0.1), Crop(8, padding=1), Noise(0.1))
    assert "callback" not in str(jax.make_jaxpr(Pipeline.__call__)(pipeline, KEY, IMAGE))


def test_erase_preserves_aspect_ratio():
    is_erased = (
        np.asarray(Erase((0.05, 0.6), (1, 1), fill=1)(KEY, np.zeros((200, 8, 64, 1)))) == 1
    )
    np.testing.assert_array_equal(is_erased.any(1).sum((1, 2)), is_erased.any(2).sum((1, 2)))


@pytest.mark.parametrize("mix", [augment.mixup, augment.cutmix])
@pytest.mark.parametrize("dtype", [mark_slow(np.uint8), np.float32])
def test_zero_alpha_disables_mixing(mix, dtype):
    images, targets = np.stack([IMAGE, IMAGE[::-1]]).astype(dtype), np.eye(2, dtype=np.float32)

    def apply_mix(alpha, p):
        return mix(KEY, images, targets, alpha=alpha, p=p)

    for call in (apply_mix, jax.jit(apply_mix)):
        assert_identical(call(0.0, 1.0), (images, targets))
    assert jnp.isfinite(jax.jit(apply_mix)(1e-37, 1.0)[1]).all()
    for settings in ((-1.0, 1.0), (1.0, 2.0)):
        assert jnp.isnan(jax.jit(apply_mix)(*settings)[1]).all()


@pytest.mark.parametrize("mix", [augment.mixup, augment.cutmix])
def test_mixed_targets_match_pixel_fractions(mix, strict):
    # Image k is 1 only in channel k, so the channel means equal the mixing weights.
    images = np.tile(np.eye(12, dtype=np.float32)[:, None, None], (1, 7, 13, 1))
    mixed, targets = mix(KEY, images, np.arange(12), num_classes=12, alpha=2.0)
    assert_close(targets, mixed.mean((1, 2)))
    assert (np.count_nonzero(targets, 1) == 2).all()
    assert len(set(np.diag(targets).tolist())) > 3
    assert_identical(mix(KEY, images, np.eye(12), alpha=2.0), (mixed, targets))
    uint8_images = (255 * images).astype(np.uint8).reshape(3, 4, 7, 13, 12)
    result, _ = mix(KEY, uint8_images, np.arange(12).reshape(3, 4), 12, alpha=2.0)
    assert result.dtype == np.uint8
    assert_close(result.reshape(mixed.shape), 255 * mixed, atol=0.51)
    assert_close(mix(KEY, images, np.eye(12), p=0), (images, np.eye(12)))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Flip()(KEY, np.ones((8, 8))), "no channel axis"),
        (lambda: Flip()(KEY, np.ones((64, 28, 28))), "no channel axis"),
        (lambda: Flip()(KEY, np.ones((2, 3, 32, 32))), "channel axis first"),
        (lambda: Flip()(KEY, np.ones((2, 1, 28, 28))), r"\(2, 1, 28, 28\) has its channel"),
        (lambda: Crop(4, antialias=True), "only with scale="),
        (lambda: Flip()(None, IMAGE), "needs one random key"),
        (
            lambda: Flip()(KEY, IMAGE, masks=np.ones((9, 13))),
            r"masks must have shape \(9, 14\)",
        ),
        (lambda: augment.Zoom(1.2, 0.8), "Zoom range is reversed"),
        (lambda: Erase(scale=(0.5, 0.1)), "Erase scale is reversed"),
        (lambda: augment.Zoom(0, 1), "positive"),
        (lambda: Flip(p=1.5), r"Flip p must be in \[0, 1\]"),
        (lambda: Flip(0.5), "passed as p="),
        (lambda: Crop(12)(KEY, IMAGE), "larger than the padded image"),
        (lambda: Brightness(0.1)(KEY, IMAGE.astype(int)), "range of int32"),
        (lambda: Pipeline([Flip()]), "each as an argument"),
        (lambda: Pipeline(Crop(padding=1), mask_fill=-1)(KEY, IMAGE, IMAGE), "does not fit"),
        (lambda: augment.mixup(KEY, IMAGE[None], [3], 3), r"in \[0, 3\), got 3"),
        (lambda: augment.mixup(KEY, IMAGE[None], [0]), "needs num_classes"),
        (lambda: augment.cutmix(KEY, IMAGE[None], [0, 1], 3), "labels must have shape"),
    ],
)
def test_invalid_arguments_raise(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


def test_mixup_treats_integer_column_as_class_indices():
    key, images, labels = jax.random.key(0), np.zeros((4, 5, 5, 3)), np.c_[[0, 3, 7, 9]]
    with pytest.raises(ValueError, match="needs num_classes"):
        augment.mixup(key, images, labels)
    assert np.isnan(jax.jit(augment.mixup)(key, images, labels)[1]).any()
    flat, column = (
        augment.mixup(key, images, x, num_classes=10) for x in (labels[:, 0], labels)
    )
    np.testing.assert_array_equal(column[1], flat[1])
