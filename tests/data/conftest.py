import gzip

import numpy as np
import pytest

from fedsemi.data.split import load_split
from fedsemi.scenario.inputs import Data, Model, resolve_data


@pytest.fixture
def load(tmp_path):
    """The split of a source in the test's folder."""

    def load(source, **keys):
        return load_split(resolve_data(Data(source=source, **keys), Model()), tmp_path, 0)

    return load


@pytest.fixture
def idx_files():
    """The four files of an MNIST of 60 + 20 images, in which every pixel of image i is i."""

    def encoded(array):
        header = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
        return gzip.compress(header + array.astype(np.uint8).tobytes())

    files = {}
    for part, rows in (("train", np.arange(60)), ("t10k", np.arange(60, 80))):
        files[f"{part}-images-idx3-ubyte.gz"] = encoded(np.tile(rows[:, None, None], (1, 4, 5)))
        files[f"{part}-labels-idx1-ubyte.gz"] = encoded(rows % 3)
    return files
