"""A folder of IDX files, as MNIST, Fashion-MNIST and EMNIST come."""

import gzip
import math
import re
import zlib
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fedsemi.core.errors import InputError
from fedsemi.data.arrays import array_dataset
from fedsemi.data.dataset import Dataset
from fedsemi.data.limits import check_values
from fedsemi.data.settings import Data

_NAME = re.compile(r"(.*)(train|t10k|test)-(images|labels)[-.]idx[13]-ubyte(\.gz)?", re.IGNORECASE)


def idx_files(folder: Path) -> dict[tuple[str, str], Path]:
    """The files by part (train or test) and content (images or labels)."""
    matches = [match for path in sorted(folder.iterdir()) if (match := _NAME.fullmatch(path.name))]
    if len({match[1] for match in matches}) > 1:
        raise InputError(f"{folder} holds the IDX files of several data sets. Give each a folder of its own.")
    return {(match[2].lower().replace("t10k", "test"), match[3].lower()): folder / match[0] for match in matches}


def read_idx_folder(folder: Path, data: Data) -> Dataset:
    files = idx_files(folder)
    parts = []
    for part in ["train"] + ["test"] * any(part == "test" for part, _ in files):
        for content in ("images", "labels"):
            if (part, content) not in files:
                raise InputError(f"{folder} lacks the {part} {content}. Add that IDX file.")
        parts.append((_read(files[part, "images"], 3)[:, None], _read(files[part, "labels"], 1)))
    return array_dataset(*parts[0], data, str(folder), test=parts[1] if parts[1:] else None)


def _read(path: Path, dimensions: int) -> NDArray[np.uint8]:
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            if file.read(4) != bytes([0, 0, 8, dimensions]):
                raise ValueError(f"it does not start as an array of bytes in {dimensions} dimensions does")
            shape = np.frombuffer(file.read(4 * dimensions), ">u4", dimensions).tolist()
            check_values(shape[0], math.prod(shape[1:]), path)
            return np.frombuffer(file.read(math.prod(shape) + 1), np.uint8).reshape(shape)
    except InputError:
        raise
    except (OSError, EOFError, ValueError, zlib.error) as error:
        raise InputError(f"{path} is not a whole IDX file: {error}. Download it again.") from None
