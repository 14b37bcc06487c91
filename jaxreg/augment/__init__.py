"""Image augmentation with independent random parameters for each image."""

from jaxreg.augment._geometric import Crop, Distort, Flip, Rotate, Shear, Shift, Zoom
from jaxreg.augment._mixing import cutmix, mixup
from jaxreg.augment._photometric import (
    AutoContrast,
    Brightness,
    Contrast,
    Equalize,
    Erase,
    Noise,
    Posterize,
    Saturation,
    Sharpness,
    Solarize,
)
from jaxreg.augment._pipeline import Pipeline
from jaxreg.augment._policies import OneOf, RandAugment, TrivialAugment

__all__ = [
    "AutoContrast",
    "Brightness",
    "Contrast",
    "Crop",
    "Distort",
    "Equalize",
    "Erase",
    "Flip",
    "Noise",
    "OneOf",
    "Pipeline",
    "Posterize",
    "RandAugment",
    "Rotate",
    "Saturation",
    "Sharpness",
    "Shear",
    "Shift",
    "Solarize",
    "TrivialAugment",
    "Zoom",
    "cutmix",
    "mixup",
]
