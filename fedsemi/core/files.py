"""Writing files: each is there whole or not at all, and for its owner alone."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

# It names fedsemi, so that a leftover can be told from another program's.
PARTIAL_SUFFIX = ".fedsemi-partial"
FILE_MODE, FOLDER_MODE = 0o600, 0o700


@contextmanager
def atomic_file(path: Path) -> Iterator[BinaryIO]:
    _make_folders(path.parent)
    descriptor, name = tempfile.mkstemp(PARTIAL_SUFFIX, f".{path.name}.", path.parent)
    partial = Path(name)
    try:
        with os.fdopen(descriptor, "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_atomically(path: Path, content: str | bytes) -> None:
    with atomic_file(path) as file:
        file.write(content.encode() if isinstance(content, str) else content)


def _make_folders(path: Path) -> None:
    if not path.is_dir():
        _make_folders(path.parent)
        path.mkdir(FOLDER_MODE, exist_ok=True)
