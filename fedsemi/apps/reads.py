"""The record of what an app read: files, listings of folders, and environment variables, each with a digest."""

import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path

from fedsemi.core.files import write_atomically

VARIABLE = "$"
_RECORD = "trials/reads.json"
_LARGEST_HASHED = 2**22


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


def portable(reads: Mapping[str, str], app: Path) -> dict[str, str]:
    """With the app's own files named from its folder, which may be moved."""
    return {
        str(Path(name).relative_to(app)) if Path(name).is_relative_to(app) and not is_installed(name) else name: value
        for name, value in reads.items()
    }


def store(run: Path, reads: Mapping[str, str], app: Path) -> None:
    write_atomically(run / _RECORD, json.dumps(portable(reads, app), indent=0))


def changed_since(run: Path, app: Path) -> list[str]:
    """Of what the app read for the run in this folder."""
    try:
        reads = json.loads((run / _RECORD).read_bytes())
    except (OSError, ValueError):
        has_trials = (run / "result.json").exists() or any(run.glob("trials/*/*.npz"))
        return [f"the record of it, {_RECORD},"] * has_trials
    return [
        name for name, before in reads.items() if digest_of(name if name[0] == VARIABLE else str(app / name)) != before
    ]
