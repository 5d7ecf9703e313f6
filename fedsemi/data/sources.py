"""Turning `data.source` into a data set. Readers that bring Arrow or torch are imported when needed."""

from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from fedsemi.core.errors import InputError
from fedsemi.core.seeds import numpy_rng
from fedsemi.core.usercode import is_spec
from fedsemi.data.arrays import named_arrays, read_npz
from fedsemi.data.cifar import read_cifar
from fedsemi.data.dataset import Dataset
from fedsemi.data.idx import idx_files, read_idx_folder
from fedsemi.data.leaf import is_leaf, read_leaf, shards
from fedsemi.data.settings import NAMED_SOURCES, Data, located
from fedsemi.data.text import read_json

DEBIAN_FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")
# Each set's address, and the MD5 of each of its files.
DOWNLOADS = {
    "fashion-mnist": (
        "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
        {
            "train-images-idx3-ubyte.gz": "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
            "train-labels-idx1-ubyte.gz": "25c81989df183df01b3e8a0aad5dffbe",
            "t10k-images-idx3-ubyte.gz": "bef4ecab320f06d8554ea6380940ec79",
            "t10k-labels-idx1-ubyte.gz": "bb300cfdad3c16e7a12a480ee83cd310",
        },
    ),
    "mnist": (
        "https://ossci-datasets.s3.amazonaws.com/mnist/",
        {
            "train-images-idx3-ubyte.gz": "f68b3c2dcbeaaa9fbdd348bbdeb94873",
            "train-labels-idx1-ubyte.gz": "d53e105ee54ea40749a09fcbcd1e9432",
            "t10k-images-idx3-ubyte.gz": "9fb629c4189551a2d022fa330f9573f3",
            "t10k-labels-idx1-ubyte.gz": "ec29112dd5afa0611ce80d1b7f02629c",
        },
    ),
    "cifar10": (
        "https://www.cs.toronto.edu/~kriz/",
        {"cifar-10-python.tar.gz": "c58f30108f718f92721af3b95e74349a"},
    ),
}
_NOT_READ = {
    (".xls", ".xlsb", ".ods", ".numbers"): "Save it as .xlsx or CSV.",
    (".pkl", ".pickle", ".pt", ".pth", ".joblib"): "Loading it could run code. Save it with numpy.savez.",
    (".npy",): "Save features and labels together, with numpy.savez(path, x=..., y=...).",
    (".gz", ".zip", ".bz2", ".xz", ".tgz"): "Unpack it first.",
    (".py",): 'Name a function in it, as "module:function".',
}


def load_dataset(data: Data, base: Path, seed: int) -> Dataset:
    if data.source in NAMED_SOURCES:
        return replace(_named(data, seed), notes=())
    path = located(data.source, base)
    if is_spec(data.source) and not path.exists():
        from fedsemi.data.function import call_source

        return call_source(data, base, seed)
    try:
        return _folder(path, data) if path.is_dir() else _file(path, data)
    except OSError as error:
        raise InputError(f"{error.filename or path} cannot be read: {error.strerror}.") from None


def _named(data: Data, seed: int) -> Dataset:
    if data.source == "digits":
        return _digits()
    if data.source == "synthetic":
        return _synthetic(data, seed)
    address, sums = DOWNLOADS[data.source]
    # Debian's files are recompressed, so their sums differ; its package manager has checked them.
    if data.source == "fashion-mnist" and all((DEBIAN_FASHION_MNIST / name).is_file() for name in sums):
        return read_idx_folder(DEBIAN_FASHION_MNIST, data)
    from fedsemi.data.download import cache_folder, fetch

    folder = fetch(address, sums, cache_folder(data.source))
    return read_cifar(folder.joinpath(*sums), data) if data.source == "cifar10" else read_idx_folder(folder, data)


def _folder(path: Path, data: Data) -> Dataset:
    if idx_files(path):
        return read_idx_folder(path, data)
    if shards(path)[0]:
        return read_leaf(path, data)
    raise InputError(f"{path} holds neither IDX files nor LEAF's JSON. For a table or an npz, name the file.")


def _file(path: Path, data: Data) -> Dataset:
    name = path.name.lower()
    if name.endswith(".npz"):
        return named_arrays(read_npz(path), data, str(path))
    if name.endswith(".json"):
        return _json(path, data)
    if name.startswith("cifar") and name.endswith((".tar.gz", ".tgz")):
        return read_cifar(path, data)
    for suffixes, fix in _NOT_READ.items():
        if name.endswith(suffixes):
            raise InputError(f"{path} is in no format that fedsemi reads. {fix}")
    from fedsemi.data.tabular import read_tabular

    return read_tabular(path, data)


def _json(path: Path, data: Data) -> Dataset:
    values = read_json(path)
    if is_leaf(values):
        return read_leaf(path, data, lambda _: values)
    from fedsemi.data.records import from_records
    from fedsemi.data.tabular import tabular_dataset

    return tabular_dataset(from_records(values, str(path)), data, data.label_column or "label")


def _digits() -> Dataset:
    """scikit-learn's copy, read in place: importing the package would take longer than the whole demo."""
    package = find_spec("sklearn")
    assert package and package.origin
    table = np.loadtxt(Path(package.origin).parent / "datasets/data/digits.csv.gz", np.float32, delimiter=",")
    images = np.divide(table[:, :-1].reshape(-1, 1, 8, 8), 16, dtype=np.float32)
    return Dataset(images, table[:, -1].astype(np.int64), tuple("0123456789"))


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
