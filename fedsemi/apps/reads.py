"""The record of what an app read: files, listings of folders, and environment variables, each with a digest."""

import hashlib
import os
from collections.abc import Mapping
from pathlib import Path

VARIABLE = "$"
_LARGEST_HASHED = 2**26


def is_installed(path: str) -> bool:
    return path.startswith(os.path.dirname(os.__file__)) or "-packages/" in path  # noqa: PTH120


def digest_of(name: str) -> str:
    """Installed libraries are many and large files slow to hash, so size and time stand for their contents."""
    if name.startswith(VARIABLE):
        return digest(repr(os.environ.get(name[1:])).encode())
    path = Path(name)
    try:
        status = path.stat()
        if path.is_dir():
            return digest(repr(sorted(one.name for one in path.iterdir())).encode())
        if is_installed(name) or status.st_size > _LARGEST_HASHED:
            return f"{status.st_size} bytes at {status.st_mtime_ns}"
        return digest(path.read_bytes()) if path.is_file() else "no file"
    except OSError:
        return "missing"


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


def changed(reads: Mapping[str, str]) -> list[str]:
    return [name for name, before in reads.items() if digest_of(name) != before]
