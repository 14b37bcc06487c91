"""Tests of the policies, `OneOf` and the tonal steps, with Pillow as the reference."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy
from jax.sharding import AxisType
from PIL import Image, ImageEnhance, ImageOps

import jaxreg
from jaxreg import augment
from jaxreg.augment import OneOf, Pipeline, RandAugment, TrivialAugment
from scripts.benchmarks import pillow_policies as pillow
from scripts.benchmarks.augment import load_photo_crops
from tests.helpers import assert_close, assert_identical, make_cpu_mesh
from tests.marks import mark_slow, mark_slow_except

KEY = jax.random.key(0)
PHOTOS = load_photo_crops(6, 41, 48, 3)
# Every operation gives a different result on this image.
NOISE_IMAGE = np.random.default_rng(0).triangular(20, 60, 256, (41, 48, 3)).astype(np.uint8)
PILLOW_EQUIVALENTS = {
    augment.Posterize(3): lambda x: ImageOps.posterize(x, 3),
    augment.Solarize(128 / 255): lambda x: ImageOps.solarize(x, 128),
    augment.Equalize(): ImageOps.equalize,
    augment.AutoContrast(): ImageOps.autocontrast,
    augment.Sharpness(1.7, 1.7): lambda x: ImageEnhance.Sharpness(x).enhance(1.7),
}


def apply_pillow(function, image, *args):
    return np.asarray(function(pillow.to_pil_image(image), *args)).reshape(image.shape)


@pytest.mark.parametrize("channels", [mark_slow(1), 3])
@pytest.mark.parametrize("step", PILLOW_EQUIVALENTS, ids=repr)
def test_step_matches_pillow_in_all_dtypes(step, channels, strict):
    images = np.stack([*PHOTOS, NOISE_IMAGE, np.full_like(NOISE_IMAGE, 7)])[..., :channels]
    expected = np.stack([apply_pillow(PILLOW_EQUIVALENTS[step], x) for x in images])
    rounding = int(isinstance(step, (augment.AutoContrast, augment.Sharpness)))
    assert abs(np.int32(step(KEY, images)) - expected).max() <= rounding
    for white, inputs in ((1, np.float32(images / 255)), (65535, np.uint16(images) * 257)):
        result = np.clip(np.asarray(step(KEY, inputs)) / white * 255, 0, 255)
        assert abs(result - expected).max() <= 1.4 * rounding + 1e-3


def match_pillow_operations(
    policy, limits, image, count, fractions, resample=Image.Resampling.NEAREST
):
    """Return a (count, 14, len(fractions)) mask of the Pillow results each output matches."""
    operations = pillow.make_operations(*limits, resample).values()
    candidates = np.int16([[apply_pillow(f, image, s) for s in fractions] for f in operations])
    results = np.asarray(policy(KEY, np.stack([image] * count)))
    results, inverse_indices = np.unique(
        results.reshape(count, -1), axis=0, return_inverse=True
    )
    candidates = candidates.reshape(14, len(fractions), -1)
    # Coordinates halfway between pixels may round either way, and Pillow's borders differ.
    max_mismatch_fraction = 0.15 if resample else 0.03
    matches = [(abs(candidates - x) > 1).mean(2) <= max_mismatch_fraction for x in results]
    return np.stack(matches)[inverse_indices]


@pytest.mark.parametrize("channels", [mark_slow(1), 3])
@pytest.mark.parametrize("magnitude", [9, mark_slow(30)])
def test_rand_augment_samples_operations_uniformly(magnitude, channels):
    fractions, image = [-magnitude / 30, magnitude / 30], NOISE_IMAGE[..., :channels]
    matches = match_pillow_operations(
        RandAugment(1, magnitude), pillow.RAND, image, 2800, fractions
    )
    assert matches.any((1, 2)).all()
    counts = (matches / matches.sum((1, 2), keepdims=True)).sum(0)
    assert scipy.stats.chisquare(counts.ravel()).pvalue > 0.01


def test_trivial_augment_samples_magnitudes_uniformly():
    fractions = np.arange(-30, 31) / 30
    matches = match_pillow_operations(
        TrivialAugment(), pillow.TRIVIAL, NOISE_IMAGE[:34, :36, :1], 4200, fractions
    )
    assert matches.any((1, 2)).all()
    expected = np.tile(1.0 + (fractions == 0), (14, 1))
    # A result that matches several candidates is split in proportion to their probabilities.
    weights = matches * expected
    counts = (weights / weights.sum((1, 2), keepdims=True)).sum(0)
    assert scipy.stats.chisquare(counts.sum(1)).pvalue > 0.01
    assert scipy.stats.chisquare(counts.sum(0), expected[0] * 4200 / 62).pvalue > 0.01


def test_bilinear_interpolation_matches_pillow():
    policy = RandAugment(1, 9, interpolation="bilinear")
    matches = match_pillow_operations(
        policy, pillow.RAND, NOISE_IMAGE, 200, [-0.3, 0.3], Image.Resampling.BILINEAR
    )
    assert matches.any((1, 2)).all() and matches.any(0).all()


def test_rand_augment_composes_operations_under_one_probability():
    def compute_unchanged_fraction(policy):
        return np.mean(
            (policy(KEY, np.stack([NOISE_IMAGE] * 4000)) == NOISE_IMAGE).all((1, 2, 3))
        )

    # The image is unchanged after two identities or two full solarizations.
    assert compute_unchanged_fraction(RandAugment(2, 30)) == pytest.approx(2 / 14**2, abs=0.005)
    assert compute_unchanged_fraction(RandAugment(2, 30, p=0.3)) == pytest.approx(0.7, abs=0.03)


@pytest.mark.parametrize(
    "step", [mark_slow(TrivialAugment()), OneOf(augment.Flip(), augment.Crop(padding=9))]
)
def test_masks_and_alpha_get_only_geometric_operations(step):
    labels = np.stack([np.arange(41 * 48).reshape(41, 48) % 200 + 1] * 300).astype(np.uint8)
    colors = np.stack([NOISE_IMAGE] * 300)
    images, masks = Pipeline(step, mask_fill=0)(
        KEY, np.dstack([NOISE_IMAGE, labels[0]])[None].repeat(300, 0), labels
    )
    assert_identical(images[..., 3], masks)
    assert abs(np.int32(images[..., :3]) - np.int32(step(KEY, colors))).max() <= 1
    assert 0.2 < np.mean((masks != labels).any((1, 2))) < 0.9
    assert_identical(step(KEY, colors, labels)[1], np.where(masks == 0, np.uint8(255), masks))


@pytest.mark.parametrize("channels", [mark_slow(2), 4])
def test_color_steps_preserve_alpha(channels):
    steps = augment.Brightness(0.3), augment.Contrast(0.5), augment.Saturation(0.5)
    steps = *steps, augment.Noise(0.1), augment.Erase(fill=9), *PILLOW_EQUIVALENTS
    images = np.concatenate([PHOTOS[..., : channels - 1], PHOTOS[::-1, ..., :1]], -1)
    result = Pipeline(*steps, alpha=None if channels == 4 else True)(KEY, images)
    assert_identical(result[..., -1], images[..., -1])
    assert_identical(result[..., :-1], Pipeline(*steps)(KEY, images[..., :-1]))
    assert (Pipeline(*steps, alpha=False)(KEY, images)[..., -1] != images[..., -1]).any()


@pytest.mark.parametrize("dtype", [np.float32, mark_slow(np.float64), mark_slow(jnp.bfloat16)])
def test_float_result_matches_uint8_result(dtype, x64, strict):
    images = np.tile(PHOTOS, (10, 1, 1, 1))
    result = TrivialAugment()(KEY, (images / 255).astype(dtype))
    errors = abs(255 * np.float64(result) - np.asarray(TrivialAugment()(KEY, images)))
    assert result.dtype == dtype
    assert np.mean(errors) < 1 if dtype is jnp.bfloat16 else errors.max() < 0.51


BRANCHING_STEPS = (
    RandAugment(),
    OneOf(augment.Equalize(), augment.Shift(0.2), augment.Noise(0.1)),
)


@pytest.mark.parametrize("axis_type", [mark_slow(AxisType.Auto), AxisType.Explicit])
@pytest.mark.parametrize(
    "step",
    mark_slow_except([*BRANCHING_STEPS, augment.Rotate(20)], BRANCHING_STEPS[1:]),
    ids=lambda x: type(x).__name__,
)
def test_sharded_batch_preserves_result_and_sharding(step, axis_type):
    images, mesh = np.tile(PHOTOS, (8, 1, 1, 1)), make_cpu_mesh((4,), ("data",), (axis_type,))
    inputs = images, images[..., 0] // 2
    sharded = jax.device_put(inputs, jax.NamedSharding(mesh, jax.P("data")))
    for result, expected in zip(step(KEY, *sharded), step(KEY, *inputs), strict=True):
        assert np.mean(abs(np.int32(result) - np.int32(expected)) > 1) < 1e-3
        assert result.sharding.shard_shape(result.shape)[0] == 12
    assert_identical(step(KEY, sharded[0], inputs[1])[1], step(KEY, *sharded)[1])
    assert "all-gather" not in jax.jit(step).lower(KEY, *sharded).compile().as_text()


@pytest.mark.parametrize(
    "step",
    mark_slow_except(BRANCHING_STEPS, BRANCHING_STEPS[1:]),
    ids=lambda x: type(x).__name__,
)
def test_branching_supports_vmap_empty_batch_and_accelerators(step):
    keys = jax.random.split(KEY, len(PHOTOS))
    assert_close(jax.vmap(step)(keys, PHOTOS), np.stack(list(map(step, keys, PHOTOS))), atol=1)
    assert step(KEY, PHOTOS[:0]).shape == PHOTOS[:0].shape
    for platform in ("cuda", "tpu"):
        text = jax.jit(step).trace(KEY, PHOTOS).lower(lowering_platforms=(platform,)).as_text()
        assert "callback" not in text


@pytest.mark.parametrize(
    "make_policy", [mark_slow(TrivialAugment), functools.partial(RandAugment, 1)]
)
def test_policy_accepts_traced_magnitude(make_policy):
    images = np.float32(PHOTOS / 255)
    apply_steps = jax.jit(lambda m: make_policy(m)(KEY, images))
    assert_close(apply_steps(12.0), make_policy(12)(KEY, images), atol=1e-5)
    assert (apply_steps(12.0) != apply_steps(25.0)).any() and jnp.isnan(apply_steps(31.0)).all()


@pytest.mark.slow
def test_tune_does_not_retrace_policy_per_trial():
    traces = []

    def loss_fn(w, batch, key, setting):
        images, y = batch
        if key is not None:
            traces.append(1)
            images = RandAugment(1, setting["magnitude"])(key, images)
        return (images.mean((1, 2)) / 255 @ w["w"] - y) ** 2

    def count_traces(trials):
        data, space = (
            (PHOTOS, PHOTOS.mean((1, 2, 3)) / 255),
            {"magnitude": jaxreg.between(0, 30)},
        )
        options = {"validation": data, "key": KEY, "epochs": 30, "with_setting": True}
        result = jaxreg.tune(
            loss_fn,
            {"w": np.zeros(3)},
            make_tx,
            data,
            strengths=space,
            trials=trials,
            **options,
        )
        assert len(set(result.validation_loss.tolist())) > trials / 2
        return len(traces)

    def make_tx(setting):
        return optax.sgd(0.3)

    first_count = count_traces(4)
    assert count_traces(9) - first_count <= first_count


def test_one_of_is_uniform_and_respects_step_probability():
    steps = [augment.Brightness(x / 255, x / 255) for x in (1, 2)]
    step = OneOf(steps[0], OneOf(steps[1], augment.Solarize(0, p=0.5)), p=0.8)
    values, counts = np.unique(
        step(KEY, np.zeros((4000, 1, 1, 1), np.uint8)), return_counts=True
    )
    assert values.tolist() == [0, 1, 2, 255]
    assert counts / 4000 == pytest.approx([0.3, 0.4, 0.2, 0.1], abs=0.025)


def test_one_of_changes_size_and_validates_traced_settings():
    def apply_steps(padding, angle):
        crops = OneOf(
            augment.Crop(44, padding=padding), augment.Crop(44, scale=(0.5, 1)), p=0.9
        )
        return Pipeline(crops, OneOf(augment.Rotate(angle)))(
            KEY, np.tile(PHOTOS / 255, (3, 1, 1, 1))
        )

    valid, underpadded, negative = (
        jax.jit(apply_steps)(*x) for x in ((2.0, 5.0), (1.0, 5.0), (2.0, -5.0))
    )
    assert valid.shape == (18, 44, 44, 3) and np.isfinite(valid).all()
    assert np.isnan(underpadded).all() and np.isnan(negative).all()


def test_rand_augment_with_zero_ops_is_identity():
    masks = np.where(PHOTOS[..., 0] > 99, 255, 0).astype(np.uint8)
    for images in (PHOTOS, np.float32(PHOTOS) - 128):
        assert_identical(RandAugment(num_ops=0)(KEY, images, masks), (images, masks))
    assert_identical(OneOf(RandAugment(0), augment.Flip(p=0))(KEY, PHOTOS), PHOTOS)


def test_posterize_samples_bit_count_uniformly():
    result = augment.Posterize(1, 3)(KEY, np.full((3000, 1, 1, 1), 255, np.uint8))
    values, counts = np.unique(result, return_counts=True)
    assert values.tolist() == [128, 192, 224] and abs(counts - 1000).max() < 100


def test_equalize_uses_full_uint16_resolution():
    image = np.arange(2560, dtype=np.uint16).reshape(40, 64, 1) // 10
    image[0, 0] = 65535
    assert len(np.unique(augment.Equalize()(KEY, image))) > 250


def test_border_is_transparent_without_alpha_fill():
    image, shift = (
        np.full((1, 2, 4), 255, np.uint8),
        augment.Shift(0.5, 0.5, direction="horizontal"),
    )
    for fill, expected in ((7, [7, 7, 7, 0]), ((1, 2, 3), [1, 2, 3, 0]), ([9] * 4, [9] * 4)):
        assert Pipeline(shift, fill=fill)(KEY, image)[0, 0].tolist() == expected


def test_gradient_is_not_halved_at_clip_bounds():
    gradient = jax.grad(lambda x: augment.Solarize(0.5)(KEY, x).sum())(
        jnp.array([[[0.0], [1.0]]])
    )
    assert gradient.ravel().tolist() == [1, -1]


@pytest.mark.parametrize(
    "step",
    mark_slow_except(list(PILLOW_EQUIVALENTS)[:4], list(PILLOW_EQUIVALENTS)[2:3]),
    ids=repr,
)
def test_tonal_step_preserves_nan_and_rejects_normalized_floats(step):
    images = np.float32(PHOTOS / 255)
    images[0, 3, 4, 1] = np.nan
    assert np.isnan(step(KEY, images)[0, 3, 4, 1]) and np.isfinite(step(KEY, images)[1:]).all()
    np.testing.assert_array_equal(step._replace(p=0.0)(KEY, images), images)
    images[1] = 4 * images[1] + 1
    with pytest.raises(ValueError, match="needs floats from 0 to 1"):
        step(KEY, images)
    assert np.isnan(jax.jit(step)(KEY, images)[1]).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: RandAugment(2, 31), r"RandAugment magnitude must be in \[0, 30\], got 31"),
        (lambda: TrivialAugment(-1), "TrivialAugment magnitude"),
        (lambda: RandAugment(-1), "num_ops must be a non-negative integer"),
        (lambda: RandAugment(1.5), "num_ops must be a non-negative integer"),
        (lambda: RandAugment(interpolation="cubic"), "'nearest' or 'bilinear'"),
        (lambda: augment.Posterize(9), r"Posterize range must be in \[0, 8\]"),
        (lambda: augment.Solarize(128), r"fraction of white, must be in \[0, 1\]"),
        (lambda: augment.Sharpness(2), "means 1 ± 2"),
        (lambda: Pipeline(RandAugment(), fill=128)(KEY, PHOTOS / 255), "floats from 0 to 1"),
        (lambda: Pipeline(augment.Shift(0.1), fill=300)(KEY, PHOTOS), "uint8, from 0 to 255"),
        (OneOf, "at least one step"),
        (lambda: OneOf([augment.Flip()]), "each as an argument"),
        (
            lambda: OneOf(augment.Flip(), augment.Crop(8))(KEY, PHOTOS),
            r"Flip gives \(41, 48\), Crop gives \(8, 8\)",
        ),
        (lambda: TrivialAugment()(KEY, np.zeros((1, 8, 8, 5))), "have 5 color channels"),
        (lambda: OneOf(augment.Equalize())(KEY, PHOTOS[..., :2]), "second of 2 channels"),
        (
            lambda: Pipeline(augment.Flip(), alpha=True)(KEY, PHOTOS[..., :1]),
            "only one channel",
        ),
        (lambda: RandAugment()(KEY, np.float32(PHOTOS)), "divide by 255"),
        (lambda: RandAugment()(KEY, np.int32(PHOTOS)), "range of int32"),
    ],
)
def test_invalid_arguments_raise(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
