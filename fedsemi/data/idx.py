"""The IDX files of MNIST and Fashion-MNIST."""

import gzip
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fedsemi.data.dataset import Dataset


def read_idx_folder(folder: Path) -> Dataset:
    images = [_read(folder / f"{part}-images-idx3-ubyte.gz") for part in ("train", "t10k")]
    labels = np.concatenate([_read(folder / f"{part}-labels-idx1-ubyte.gz") for part in ("train", "t10k")])
    features = np.divide(np.concatenate(images)[:, None], 255, dtype=np.float32)
    classes = tuple(map(str, range(labels.max() + 1)))
    return Dataset(features, labels.astype(np.int64), classes, np.arange(len(images[0]), len(labels)))


def _read(path: Path) -> NDArray[np.uint8]:
    content = gzip.decompress(path.read_bytes())
    shape = np.frombuffer(content, ">u4", count=content[3], offset=4)
    return np.frombuffer(content, np.uint8, offset=4 + shape.nbytes).reshape(shape)
