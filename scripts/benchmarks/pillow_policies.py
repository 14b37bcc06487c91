"""The policies' operations as calls of Pillow, which is how torchvision runs them on photos."""

import random

import numpy as np
from PIL import Image, ImageEnhance, ImageOps


def _apply_affine(image, resample, *matrix):
    return image.transform(image.size, Image.Transform.AFFINE, matrix, resample)


def make_operations(
    shear, shift, degrees, enhance, lost_bits, resample=Image.Resampling.NEAREST
):
    """Return, by name, functions of an image and a magnitude in [-1, 1] of the limit."""

    def make_enhancer(kind):
        return lambda x, s: kind(x).enhance(1 + enhance * s)

    return {
        "identity": lambda x, s: x,
        "shear_x": lambda x, s: _apply_affine(x, resample, 1, shear * s, 0, 0, 1, 0),
        "shear_y": lambda x, s: _apply_affine(x, resample, 1, 0, 0, shear * s, 1, 0),
        "shift_x": lambda x, s: _apply_affine(
            x, resample, 1, 0, -int(shift(x.width) * s), 0, 1, 0
        ),
        "shift_y": lambda x, s: _apply_affine(
            x, resample, 1, 0, 0, 0, 1, -int(shift(x.height) * s)
        ),
        "rotate": lambda x, s: x.rotate(degrees * s, resample),
        "brightness": make_enhancer(ImageEnhance.Brightness),
        "color": make_enhancer(ImageEnhance.Color),
        "contrast": make_enhancer(ImageEnhance.Contrast),
        "sharpness": make_enhancer(ImageEnhance.Sharpness),
        "posterize": lambda x, s: ImageOps.posterize(x, 8 - round(lost_bits * abs(s))),
        "solarize": lambda x, s: ImageOps.solarize(x, round(255 * (1 - abs(s)), 6)),
        "autocontrast": lambda x, s: ImageOps.autocontrast(x),
        "equalize": lambda x, s: ImageOps.equalize(x),
    }


TRIVIAL = 0.99, lambda side: 32, 135, 0.99, 6
RAND = 0.3, lambda side: 150 / 331 * side, 30, 0.9, 4


def to_pil_image(image):
    return Image.fromarray(image[..., 0] if image.shape[-1] == 1 else image)


def make_policy(limits, count, magnitudes):
    """Return a function that applies `count` random operations to each uint8 image."""
    choices, choose = list(make_operations(*limits).values()), random.Random(0).choice

    def augment_batch(images):
        result = np.empty_like(images)
        for image, output in zip(map(to_pil_image, images), result, strict=True):
            for _ in range(count):
                image = choose(choices)(image, choose((-1, 1)) * choose(magnitudes) / 30)
            output[...] = np.asarray(image).reshape(output.shape)
        return result

    return augment_batch
