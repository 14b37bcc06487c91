"""Draws augmentations.jpg and policies.jpg in docs/images. Needs the demo extra."""

from pathlib import Path

import jax
import matplotlib.pyplot as plt
import numpy as np
from PIL import Image
from sklearn.datasets import load_sample_image

from jaxreg import augment

DRAWS = 3
STEPS = {
    "Flip()": augment.Flip(),
    "Rotate(30)": augment.Rotate(30),
    "Zoom(0.6, 1.6)": augment.Zoom(0.6, 1.6),
    "Shift(0.2)": augment.Shift(0.2),
    "Shear(25)": augment.Shear(25),
    "Crop(padding=24)": augment.Crop(padding=24),
    "Crop(scale=(0.1, 0.6))": augment.Crop(scale=(0.1, 0.6)),
    "Distort()": augment.Distort(),
    "Brightness(0.3)": augment.Brightness(0.3),
    "Contrast(0.7)": augment.Contrast(0.7),
    "Saturation(0, 3)": augment.Saturation(0, 3),
    "Noise(0.15)": augment.Noise(0.15),
    "Erase()": augment.Erase(),
    "Sharpness(0, 6)": augment.Sharpness(0, 6),
    "Posterize(1, 3)": augment.Posterize(1, 3),
    "Solarize(0.3, 0.9)": augment.Solarize(0.3, 0.9),
    "Equalize()": augment.Equalize(),
}

temple, flower = (
    np.asarray(Image.fromarray(load_sample_image(name)).reduce(4))
    for name in ("china.jpg", "flower.jpg")
)
key, copies = jax.random.key(3), np.stack([temple] * DRAWS)
panels = {"the photos": np.stack([temple, flower, np.full_like(temple, 255)])}
panels |= {name: step(key, copies) for name, step in STEPS.items()}
for mix in (augment.mixup, augment.cutmix):
    pairs = (
        mix(k, np.stack([temple, flower]), [0, 1], 2, alpha=3.0)
        for k in jax.random.split(key, DRAWS)
    )
    panels[f"{mix.__name__}(alpha=3)"] = np.stack([images[0] for images, _ in pairs])

faded = np.uint8(copies * np.c_[[0.3, 0.4, 0.5]][..., None, None] + 70)
panels |= {
    "faded copies": faded,
    "AutoContrast(), on those": augment.AutoContrast()(key, faded),
}

POLICIES = {
    "TrivialAugment()": augment.TrivialAugment(),
    "RandAugment()": augment.RandAugment(),
    "RandAugment(3, magnitude=20)": augment.RandAugment(3, 20),
    "OneOf(Rotate(30), Solarize(0.5), Erase())": augment.OneOf(
        augment.Rotate(30), augment.Solarize(0.5), augment.Erase()
    ),
}


def draw_panels(name, panels, columns, height):
    rows = len(panels) // columns
    figure, axes = plt.subplots(rows, columns, figsize=(10, height), layout="constrained")
    for ax, (title, images) in zip(axes.flat, panels.items(), strict=True):
        padded = np.pad(images, ((0, 0), (0, 0), (2, 2), (0, 0)), constant_values=255)
        ax.imshow(np.hstack(list(padded)))
        ax.set_title(title, family="monospace", loc="left")
        ax.axis("off")
    figure.savefig(Path(__file__).parents[1] / f"docs/images/{name}.jpg", dpi=100)


draw_panels("augmentations", panels, 2, 15.8)
key = jax.random.key(1)
draw_panels(
    "policies", {k: step(key, np.stack([temple] * 7)) for k, step in POLICIES.items()}, 1, 5.3
)
