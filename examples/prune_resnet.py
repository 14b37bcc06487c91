"""Download timm's ResNet-18, then prune, compact and save it, without training.

    python examples/prune_resnet.py [FLOP_FRACTION] [PHOTO_DIRECTORY]

FLOP_FRACTION is the fraction of FLOPs to remove. The script needs the extras `hub`,
`checkpoint` and `demo`. Without a directory, it calibrates and tests on crops of scikit-learn's
two sample photos, and the result is then accurate only on similar images.
"""

import sys
import tempfile
import timeit
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from huggingface_hub import hf_hub_download
from PIL import Image
from safetensors.numpy import load_file
from sklearn.datasets import load_sample_images

import jaxreg

MEAN, STD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


def load_params():
    checkpoint = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    return {name: jnp.asarray(x) for name, x in checkpoint.items() if x.ndim}


def apply_resnet(params, images):
    def apply_conv_norm(x, conv, norm, stride=1):
        kernel = params[f"{conv}.weight"]
        padding, axes = [(kernel.shape[2] // 2,) * 2] * 2, ("NHWC", "OIHW", "NHWC")
        x = jax.lax.conv_general_dilated(
            x, kernel, (stride,) * 2, padding, dimension_numbers=axes
        )
        scale = params[f"{norm}.weight"] * jax.lax.rsqrt(params[f"{norm}.running_var"] + 1e-5)
        return (x - params[f"{norm}.running_mean"]) * scale + params[f"{norm}.bias"]

    x = jax.nn.relu(apply_conv_norm((images / 255 - MEAN) / STD, "conv1", "bn1", 2))
    padding = (0, 0), (1, 1), (1, 1), (0, 0)
    x = jax.lax.reduce_window(x, -np.inf, jax.lax.max, (1, 3, 3, 1), (1, 2, 2, 1), padding)
    for name in (f"layer{stage}.{block}" for stage in range(1, 5) for block in range(2)):
        stride, skip = 1, x
        if f"{name}.downsample.0.weight" in params:
            stride = 2
            skip = apply_conv_norm(x, f"{name}.downsample.0", f"{name}.downsample.1", stride)
        x = jax.nn.relu(apply_conv_norm(x, f"{name}.conv1", f"{name}.bn1", stride))
        x = jax.nn.relu(apply_conv_norm(x, f"{name}.conv2", f"{name}.bn2") + skip)
    return x.mean((1, 2)) @ params["fc.weight"].T + params["fc.bias"]


def sample_crops(count, directory=None, size=160):
    """Return `count` random square crops of the photos in `directory`, resized to `size`."""
    files = (
        sorted(Path(directory).glob("*.jp*g")) if directory else load_sample_images().filenames
    )
    rng, crops = np.random.default_rng(0), []
    for file in np.resize(rng.permutation(files), count):
        photo = Image.open(file).convert("RGB")
        side = rng.uniform(0.3, 1) * min(photo.size)
        left, top = rng.uniform(0, np.subtract(photo.size, side))
        crops.append(photo.resize((size, size), box=(left, top, left + side, top + side)))
    return np.stack(crops)


def main(target=0.5, directory=None):
    params, images = load_params(), sample_crops(192, directory)
    batches, test_images = np.split(images[:128], 8), images[128:]
    print(jaxreg.find_units(apply_resnet, params, test_images[:1]))

    options = {"structure": "units", "share_of": "flops", "progress": True}
    pruned = jaxreg.prune(apply_resnet, params, batches, float(target), **options)
    print(jaxreg.pruning_error(apply_resnet, params, pruned, np.split(test_images, 4)))

    compact_model = jaxreg.compact(apply_resnet, pruned, test_images[:1])
    before, after = compact_model.report.flops
    print(f"parameters: {compact_model.report.parameters}")
    print(f"FLOPs: {1 - after / before:.1%} fewer")
    Path("out").mkdir(exist_ok=True)
    compact_model.save(output_directory := tempfile.mkdtemp(prefix="resnet18-", dir="out"))
    loaded = jaxreg.load_compact(output_directory)
    print(f"saved in {output_directory}")

    apply_dense = jax.jit(apply_resnet)
    forward_fns = {
        "dense": lambda: apply_dense(params, test_images).block_until_ready(),
        "saved": lambda: loaded.apply(loaded.params, test_images).block_until_ready(),
    }
    for name, forward_fn in forward_fns.items():
        seconds = min(timeit.repeat(forward_fn, number=1, repeat=3))
        agreement = np.mean(forward_fn().argmax(1) == forward_fns["dense"]().argmax(1))
        print(f"{name}: {seconds * 1e3:.0f} ms, top-1 agreement with dense {agreement:.0%}")


if __name__ == "__main__":
    main(*sys.argv[1:])
