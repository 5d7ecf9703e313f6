"""The largest data that fedsemi takes. Each limit is checked before the memory is claimed."""

import zipfile
from functools import cache
from pathlib import Path

from fedsemi.core.errors import InputError

MAX_FILE_BYTES = 8 << 30
MAX_VALUES = 2_000_000_000
MAX_COLUMNS = 100_000
MAX_CLASSES = 10_000


def check_size(size: int, origin: str | Path) -> None:
    if size > MAX_FILE_BYTES:
        raise InputError(
            f"{origin} holds {size / 2**30:,.1f} GiB, and the limit is {MAX_FILE_BYTES >> 30} GiB. "
            "Use a sample of its rows."
        )


def unpacked_size(path: Path) -> int:
    """What a zip archive holds, checked against the limit. `zipfile` unpacks no more than a member declares."""
    with zipfile.ZipFile(path) as archive:
        size = sum(member.file_size for member in archive.infolist())
    check_size(size, path)
    return size


def check_columns(columns: int, origin: str | Path) -> None:
    if columns > MAX_COLUMNS:
        raise InputError(f"{origin} has {columns:,} columns, and the limit is {MAX_COLUMNS:,}.")


def check_values(rows: int, width: int, origin: str | Path) -> None:
    if rows * width > MAX_VALUES:
        raise InputError(
            f"{origin} has {rows:,} rows of {width:,} values, and the limit is {MAX_VALUES:,} values in all. "
            "Use fewer rows or features."
        )
    check_memory(4 * rows * width, origin)


def check_memory(needed: int, origin: str | Path) -> None:
    if needed > (total := _machine_memory()):
        raise InputError(
            f"{origin} needs at least {needed / 2**30:,.1f} GiB of memory, and this machine has "
            f"{total / 2**30:,.1f}. Use a sample of its rows."
        )


@cache
def _machine_memory() -> int:
    import psutil  # Not at the top: scenario checks read the limits above.

    return psutil.virtual_memory().total


def check_file(path: Path) -> None:
    """Refuse what is missing, empty, too large, or no regular file (a pipe would block for ever)."""
    if not path.is_file():
        raise InputError(f"{path}: no such file." if not path.is_dir() else f"{path} is a folder. Name a file.")
    if path.stat().st_size == 0:
        raise InputError(f"{path} is empty. Export or download it again.")
    check_size(path.stat().st_size, path)
