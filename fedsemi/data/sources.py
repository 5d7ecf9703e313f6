"""Turning `data.source` into a data set."""

from importlib.util import find_spec
from pathlib import Path

import numpy as np

from fedsemi.data.dataset import Dataset
from fedsemi.data.idx import read_idx_folder
from fedsemi.scenario.inputs import Data
from fedsemi.seeds import numpy_rng


def load_dataset(data: Data, base: Path, seed: int) -> Dataset:
    if data.source == "digits":
        return _digits()
    if data.source == "synthetic":
        return _synthetic(data, seed)
    return read_idx_folder(Path("/usr/share/datasets/fashion-mnist"))


def _digits() -> Dataset:
    """scikit-learn's copy, read in place: importing the package would take longer than the whole demo."""
    package = find_spec("sklearn")
    assert package and package.origin
    table = np.loadtxt(Path(package.origin).parent / "datasets/data/digits.csv.gz", np.float32, delimiter=",")
    return Dataset(
        table[:, :-1].reshape(-1, 1, 8, 8) / 16, table[:, -1].astype(np.int64), tuple("0123456789")
    )


def _synthetic(data: Data, seed: int) -> Dataset:
    """Gaussian features, and labels from a linear model with Gaussian noise."""
    rng = numpy_rng(seed, "synthetic")
    outputs = max(data.classes, 1)
    features = rng.standard_normal((data.rows, data.features), np.float32)
    truth = rng.standard_normal((data.features, outputs), np.float32) / np.float32(data.features**0.5)
    targets = features @ truth + 0.3 * rng.standard_normal((data.rows, outputs), np.float32)
    if data.classes == 0:
        return Dataset(features, targets[:, 0], None)
    return Dataset(features, targets.argmax(1), tuple(map(str, range(data.classes))))
