import gzip
import io
import pickle
import tarfile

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


@pytest.fixture
def cifar_archive():
    """An archive in CIFAR-10's format. An image's green plane is 20 times its label."""

    def batch(rows, protocol):
        labels = np.arange(rows) % 10
        pixels = np.random.default_rng(rows).integers(256, size=(rows, 3072), dtype=np.uint8)
        pixels[:, 1024:2048] = 20 * labels[:, None]
        return pickle.dumps({b"data": pixels, b"labels": labels.tolist()}, protocol)

    def archive(**replaced):
        members = {f"data_batch_{number}": batch(20, max(number, 2)) for number in range(1, 6)}
        buffer = io.BytesIO()
        with tarfile.open(fileobj=buffer, mode="w:gz", compresslevel=1) as tar:
            for name, content in (members | {"test_batch": batch(10, 2)} | replaced).items():
                info = tarfile.TarInfo(f"cifar-10-batches-py/{name}")
                info.size = len(content)
                tar.addfile(info, io.BytesIO(content))
        return buffer.getvalue()

    return archive
