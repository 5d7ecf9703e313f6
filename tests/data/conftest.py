import gzip

import numpy as np
import pandas as pd
import pytest

from fedsemi.data.settings import Data
from fedsemi.data.split import load_split
from fedsemi.models.settings import ModelSettings
from fedsemi.scenario.inputs import resolve_data


@pytest.fixture
def load(tmp_path):
    """The split of a source in the test's folder."""

    def load(source, **keys):
        return load_split(resolve_data(Data(source=source, **keys), ModelSettings()), tmp_path, 0)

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
def roles():
    return {"label_column": "Outcome", "client_column": "site id"}


@pytest.fixture
def frame():
    rng = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "site id": rng.choice(["007", "7", "north/2"], 200),
            "age": rng.integers(20, 90, 200),
            "dose": np.where(rng.random(200) < 0.1, np.nan, rng.normal(1200, 400, 200).round(2)),
            "ward": rng.choice(["Zürich, east", "west", "None"], 200),
            "Outcome": rng.choice(["well", "ill", "None"], 200),
        }
    )


@pytest.fixture
def read(tmp_path, load, roles):
    def read(text, **keys):
        (tmp_path / "table.csv").write_bytes(text.encode())
        return load("table.csv", **roles | keys)

    return read
