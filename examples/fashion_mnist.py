"""Reads Fashion-MNIST (Xiao, Rasul and Vollgraf, Zalando Research, MIT licence)."""

import gzip
from pathlib import Path

import numpy as np

DEBIAN_DIRECTORY = "/usr/share/datasets/fashion-mnist"


def load_split(split, directory=DEBIAN_DIRECTORY):
    """Return uint8 images (n, 28, 28, 1) and int32 labels. `split` is "train" or "t10k"."""
    images = _read_idx_file(Path(directory) / f"{split}-images-idx3-ubyte.gz", rank=3)
    labels = _read_idx_file(Path(directory) / f"{split}-labels-idx1-ubyte.gz", rank=1)
    return images[..., None], labels.astype(np.int32)


def _read_idx_file(path, rank):
    """Return the uint8 array with `rank` axes in the gzipped IDX file at `path`."""
    if not path.exists():
        raise FileNotFoundError(
            f"{path} is missing. Install Debian's dataset-fashion-mnist, or pass a directory "
            "with the four .gz files of github.com/zalandoresearch/fashion-mnist."
        )
    content = gzip.decompress(path.read_bytes())
    if content[:4] != bytes([0, 0, 8, rank]):
        raise SystemExit(f"{path} is not an IDX file of bytes with {rank} axes.")
    shape = np.frombuffer(content, ">u4", rank, offset=4)
    return np.frombuffer(content, np.uint8, offset=4 + 4 * rank).reshape(shape)
