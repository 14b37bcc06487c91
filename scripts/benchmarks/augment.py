"""Augmentation against augmax, dm_pix and plain JAX, and its policies against Pillow."""

import functools
import importlib
import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.ndimage import map_coordinates

from jaxreg import augment
from scripts.benchmarks.timing import Call, Job, disable_malloc_trimming


def vmap_with_keys(transform):
    return lambda key, images: jax.vmap(transform)(jax.random.split(key, len(images)), images)


def make_job(title, transformation, images, *, jit=True, plain=None, **peers):
    """Create a job. Each of `peers` maps its imported module to a single-image transform."""
    args = jax.random.key(0), images

    def make_peer_call(name):
        return Call(vmap_with_keys(peers[name](importlib.import_module(name))), args, jit)

    calls = {"jaxreg": lambda: Call(transformation, args, jit)}
    calls |= {name: functools.partial(make_peer_call, name) for name in peers}
    calls |= {"plain JAX": lambda: Call(plain, args, jit)} if plain else {}
    return Job(f"{'x'.join(map(str, images.shape))}: {title}", calls, budget_seconds=1)


def sample_affine_matrix(key):
    angle, zoom, flip = jax.random.uniform(key, (3,), minval=-1)
    cos, sin, side = jnp.cos(0.26 * angle), jnp.sin(0.26 * angle), jnp.sign(flip)
    return (1 + 0.15 * zoom) * jnp.array([[cos, side * sin], [-sin, side * cos]])


def warp_reference(key, image):
    centre = (jnp.array(image.shape[:2])[:, None, None] - 1) / 2
    source = (
        jnp.tensordot(sample_affine_matrix(key), jnp.indices(image.shape[:2]) - centre, 1)
        + centre
    )
    return jax.vmap(lambda plane: map_coordinates(plane, list(source), 1), 2, 2)(image)


def generate_pipeline_jobs(shape):
    images, (height, width) = jax.random.uniform(jax.random.key(1), shape), shape[1:3]
    transformation = augment.Pipeline(
        augment.Flip(), augment.Rotate(15), augment.Zoom(0.85, 1.15)
    )

    def make_augmax_chain(augmax):
        zoom = augmax.RandomSizedCrop(width, height, zoom_range=(0.85, 1.15))
        return augmax.Chain(augmax.HorizontalFlip(), augmax.Rotate(15), zoom)

    def make_pix_affine(pix):
        return lambda k, x: pix.affine_transform(
            x, jnp.eye(3).at[:2, :2].set(sample_affine_matrix(k))
        )

    title = "flip, rotate and zoom"
    combined = make_job(
        title,
        transformation,
        images,
        augmax=make_augmax_chain,
        plain=vmap_with_keys(warp_reference),
    )
    as_bytes = jax.random.key(0), (255 * images).astype(jnp.uint8)
    combined.implementations["jaxreg, uint8"] = lambda: Call(transformation, as_bytes)
    yield combined
    if images.size < 10**7:
        # A separate job, since dm_pix's large temporaries slow the calls that follow.
        yield make_job(
            f"{title}, beside dm_pix", transformation, images, dm_pix=make_pix_affine
        )
        yield make_job(
            f"{title}, eager", transformation, images, augmax=make_augmax_chain, jit=False
        )


def apply_reference_mixup(key, images, labels):
    weight_key, order_key = jax.random.split(key)
    weight = jax.random.beta(weight_key, 0.2, 0.2, (len(images),))
    order = jax.random.permutation(order_key, len(images))
    return [
        x + weight.reshape(-1, *[1] * (x.ndim - 1)) * (x[order] - x)
        for x in (images, jax.nn.one_hot(labels, 10))
    ]


def generate_step_jobs(shape):
    disable_malloc_trimming()
    images, side = jax.random.uniform(jax.random.key(1), shape), shape[1] * 7 // 8
    labels, shear = jnp.arange(len(images)) % 10, jnp.eye(3).at[1, 0].set(0.1)

    def make_step_job(title, transformation, **others):
        return make_job(title, transformation, images, **others)

    def add_one(_, x):
        return x + 1

    yield make_step_job(
        "Flip",
        augment.Flip(),
        augmax=lambda m: m.HorizontalFlip(),
        dm_pix=lambda m: m.random_flip_left_right,
    )
    yield make_step_job("Rotate", augment.Rotate(15), augmax=lambda m: m.Rotate(15))
    yield make_step_job("Shift", augment.Shift(0.1), augmax=lambda m: m.Translate(1.5, 2.5))
    yield make_step_job(
        "Shear", augment.Shear(10), dm_pix=lambda m: lambda _, x: m.affine_transform(x, shear)
    )
    yield make_step_job(
        "Crop",
        augment.Crop(side),
        augmax=lambda m: m.RandomCrop(side),
        dm_pix=lambda m: lambda k, x: m.random_crop(k, x, (side, side, 3)),
    )
    yield make_step_job(
        "Crop, resized",
        augment.Crop(side, scale=(0.3, 1)),
        augmax=lambda m: m.RandomSizedCrop(side),
    )
    yield make_step_job(
        "Distort",
        augment.Distort(),
        augmax=lambda m: m.Warp(2, shape[1] // 4),
        dm_pix=lambda m: lambda k, x: m.elastic_deformation(k, x, 5.0, 2.0),
    )
    yield make_step_job(
        "Brightness",
        augment.Brightness(0.1),
        augmax=lambda m: m.RandomBrightness(),
        dm_pix=lambda m: lambda k, x: m.random_brightness(k, x, 0.1),
    )
    yield make_step_job(
        "Contrast",
        augment.Contrast(0.2),
        augmax=lambda m: m.RandomContrast(),
        dm_pix=lambda m: lambda k, x: m.random_contrast(k, x, 0.8, 1.2),
    )
    yield make_step_job(
        "Saturation",
        augment.Saturation(0.2),
        augmax=lambda m: m.ColorJitter(0, 0, 0.2, 0),
        dm_pix=lambda m: lambda k, x: m.random_saturation(k, x, 0.8, 1.2),
    )
    yield make_step_job(
        "Noise", augment.Noise(0.1), plain=lambda k, x: x + 0.1 * jax.random.normal(k, x.shape)
    )
    yield make_step_job(
        "mixup",
        lambda key, x: augment.mixup(key, x, labels, 10),
        plain=lambda key, x: apply_reference_mixup(key, x, labels),
    )
    yield make_step_job(
        "cutmix, against x + 1", lambda k, x: augment.cutmix(k, x, labels, 10), plain=add_one
    )
    yield make_step_job("Erase, against x + 1", augment.Erase(), plain=add_one)


def load_photo_crops(count, height, width, channels):
    """Return `count` random crops of two sample photos, downsampled 2x if they are small."""
    from sklearn.datasets import load_sample_images

    step, random = 2 if max(height, width) < 200 else 1, np.random.default_rng(0)
    combined = np.stack(load_sample_images().images)[:, ::step, ::step, :channels]
    corners = random.integers(
        0, np.subtract(combined.shape[:3], (0, height, width)), (count, 3)
    )
    return np.stack([combined[i, y : y + height, x : x + width] for i, y, x in corners])


def generate_policy_jobs(*shapes):
    from scripts.benchmarks.pillow_policies import RAND, TRIVIAL, make_policy

    disable_malloc_trimming()
    pairs = [
        (augment.TrivialAugment(), make_policy(TRIVIAL, 1, range(31))),
        (augment.RandAugment(), make_policy(RAND, 2, [9])),
    ]
    for shape, (transformation, pillow) in itertools.product(shapes, pairs):
        images = load_photo_crops(*shape)

        # The time depends on the draws, so each call has a new key.
        def augment_with_new_key(carry, images, transformation=transformation):
            key, subkey = jax.random.split(carry[0])
            return key, transformation(subkey, images)

        def make_call(images):
            images = jnp.asarray(images)
            return Call(
                augment_with_new_key, ((jax.random.key(0), images), images), has_carry=True
            )

        calls = {
            "jaxreg": functools.partial(make_call, images),
            "Pillow": functools.partial(Call, pillow, (images,), jit=False),
            "jaxreg, float32": functools.partial(make_call, np.float32(images / 255)),
        }
        yield Job(
            f"{'x'.join(map(str, shape))}: {type(transformation).__name__}",
            calls,
            budget_seconds=3,
        )


CASES = {
    "policies": functools.partial(generate_policy_jobs, (256, 32, 32, 3), (64, 224, 224, 3)),
    "policies-odd": functools.partial(
        generate_policy_jobs,
        (128, 28, 28, 1),
        (50, 97, 61, 3),
        (8, 400, 600, 3),
        (640, 224, 224, 3),
    ),
    "small": functools.partial(generate_pipeline_jobs, (256, 32, 32, 3)),
    "large": functools.partial(generate_pipeline_jobs, (32, 224, 224, 3)),
    "tenfold": functools.partial(generate_pipeline_jobs, (320, 224, 224, 3)),
    "odd": functools.partial(generate_pipeline_jobs, (50, 97, 61, 1)),
    "small-steps": functools.partial(generate_step_jobs, (256, 32, 32, 3)),
    "large-steps": functools.partial(generate_step_jobs, (32, 224, 224, 3)),
}
