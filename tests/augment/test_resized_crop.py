"""Tests of `Crop(scale=...)` against torchvision's sampling rule and Pillow's resizing."""

import jax
import numpy as np
import pytest
from PIL import Image
from scipy import stats

from jaxreg.augment import Crop, Flip, Pipeline
from tests.helpers import assert_close
from tests.marks import mark_slow

KEY = jax.random.key(0)


def make_coordinate_images(count, height, width):
    return np.tile(np.stack(np.mgrid[:height, :width], -1).astype(np.float32), (count, 1, 1, 1))


def sample_torchvision_windows(count, height, width, scale, ratio):
    """Return (count, 2) sides: the first of ten attempts that fits, or the largest window."""
    rng = np.random.default_rng(0)
    areas = height * width * rng.uniform(*scale, (count, 10))
    aspects = np.exp(rng.uniform(*np.log(ratio), (count, 10)))
    sides = np.rint(np.sqrt(np.stack([areas / aspects, areas * aspects], -1)))
    largest = np.rint([min(height, width / ratio[0]), min(width, height * ratio[1])])
    fits = ((sides > 0) & (sides <= (height, width))).all(2)
    return np.where(fits.any(1)[:, None], sides[np.arange(count), fits.argmax(1)], largest)


@pytest.mark.parametrize("antialias", [False, mark_slow(True)])
@pytest.mark.parametrize(
    ("size", "ratio"),
    [mark_slow((32, 64), (1, 1)), ((64, 24), (3 / 4, 4 / 3)), mark_slow((40, 40), (0.5, 3))],
)
def test_window_distribution_matches_torchvision(size, ratio, antialias):
    # The crop upscales, so its corner pixels hold the coordinates of the window corners.
    crop = Crop(64, scale=(0.08, 1), ratio=ratio, antialias=antialias)
    crops = np.asarray(crop(KEY, make_coordinate_images(1500, *size)))
    sides = crops[:, -1, -1] - crops[:, 0, 0] + 1
    if not antialias:
        aspects = sides[:, 1] / sides[:, 0]
        assert ratio[0] - 1e-4 < aspects.min() and aspects.max() < ratio[1] + 1e-4
    expected = sample_torchvision_windows(20_000, *size, (0.08, 1), ratio)
    for statistic in (np.prod, np.diff):
        actual_values, expected_values = (
            statistic(x, axis=1).ravel() for x in (np.rint(sides), expected)
        )
        assert stats.ks_2samp(actual_values, expected_values).statistic < 0.04


@pytest.mark.parametrize("antialias", [False, mark_slow(True)])
def test_window_is_central_if_no_attempt_fits(antialias):
    images = make_coordinate_images(3, 8, 40)
    crops = Crop(8, scale=(0.9, 1), ratio=(1, 1), antialias=antialias)(KEY, images)
    assert_close(crops, images[:, :, 16:24], atol=1e-4)


@pytest.mark.parametrize("target", [(7, 5), mark_slow((50, 64))])
def test_antialiasing_matches_pillow(target, strict):
    images = np.random.default_rng(0).uniform(size=(6, 40, 56, 1)).astype(np.float32)
    # With the same key, upscaling the coordinate images reveals the sampled windows.
    grid = make_coordinate_images(6, 40, 56)
    corners = np.rint(Crop(64, scale=(0.08, 1), antialias=True)(KEY, grid)).astype(int)
    pipeline = Pipeline(Crop(target, scale=(0.08, 1), antialias=True), Flip(p=1))
    crops, masks = pipeline(KEY, images, masks=grid)
    for image, corner, crop, mask in zip(images, corners, crops, masks, strict=True):
        (top, left), (bottom, right) = corner[0, 0], corner[-1, -1] + 1
        window = Image.fromarray(image[top:bottom, left:right, 0])
        expected = window.resize(target[::-1], Image.Resampling.BILINEAR)
        assert_close(crop[:, ::-1, 0], np.asarray(expected), atol=1e-5)
        centers = top + (np.arange(target[0]) + 0.5) * (bottom - top) / target[0] - 0.5
        assert_close(mask[:, 0, 0], centers, atol=0.501)


def test_inactive_antialiased_crop_preserves_uint8_and_nan():
    image = np.random.default_rng(0).integers(0, 256, (23, 41, 3), np.uint8)
    image_with_nan = np.where(image == 7, np.nan, image).astype(np.float32)
    for x in (image, image_with_nan):
        np.testing.assert_array_equal(Crop(scale=(0.1, 1), antialias=True, p=0)(KEY, x), x)
