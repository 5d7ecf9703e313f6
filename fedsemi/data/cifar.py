"""CIFAR-10's archive. Its batches are pickles, which are read here without running anything they name."""

import pickle
import re
import tarfile
import zlib
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from fedsemi.core.errors import InputError
from fedsemi.data.arrays import array_dataset
from fedsemi.data.dataset import Dataset
from fedsemi.data.limits import check_file, check_size
from fedsemi.data.settings import Data

_BATCH = re.compile(r"(.*/)?(data_batch_\d|test_batch)")
_ARRAY_PARTS = ("_reconstruct", "_frombuffer", "ndarray", "dtype")


class _Inert:
    """Stands in for NumPy's classes, and only keeps what the pickle hands it."""

    contents: tuple[Any, ...] = ()

    def __init__(self, *arguments: Any) -> None:
        self.contents = arguments

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.contents = state


class _BatchUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "numpy" and name in _ARRAY_PARTS:
            return _Inert
        if (module, name) == ("_codecs", "encode"):  # How Python 3 writes bytes in the old protocols.
            return lambda text, _: text.encode("latin1")
        raise pickle.UnpicklingError(f"it asks to run {module}.{name}")


def read_cifar(path: Path, data: Data) -> Dataset:
    check_file(path)
    batches, size = {}, 0
    try:
        with tarfile.open(path) as archive:
            for member in archive:
                size += member.size
                check_size(size, path)
                if (match := _BATCH.fullmatch(member.name)) and (file := archive.extractfile(member)):
                    batches[match[2]] = _batch(file)
        test = batches.pop("test_batch")
        images, labels = zip(*(batches[name] for name in sorted(batches)), strict=True)
    except InputError:
        raise
    except (
        *(OSError, EOFError, tarfile.TarError, zlib.error, pickle.UnpicklingError),
        *(LookupError, ValueError, TypeError, AttributeError),
    ) as error:
        raise InputError(f"{path} is not CIFAR-10's Python archive: {error}. Download it again.") from None
    return array_dataset(np.concatenate(images), np.concatenate(labels), data, str(path), None, test)


def _batch(file: IO[bytes]) -> tuple[NDArray[np.uint8], NDArray[np.int64]]:
    content = _BatchUnpickler(file, encoding="bytes").load()
    batch = {key.decode() if isinstance(key, bytes) else key: value for key, value in content.items()}
    (pixels,) = (item for item in batch["data"].contents if isinstance(item, bytes | bytearray))
    return np.frombuffer(pixels, np.uint8).reshape(-1, 3, 32, 32), np.array(batch["labels"], np.int64)
