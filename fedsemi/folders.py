"""The folders that fedsemi writes: naming one, having it to oneself, and opening a finished one."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from pydantic import ValidationError

from fedsemi import __version__
from fedsemi.errors import InputError
from fedsemi.files import PARTIAL_SUFFIX, write_atomically
from fedsemi.result import FORMAT, Result, SweepCell, SweepResult

MANIFEST = "run.json"
SWEEP_MANIFEST = "sweep.json"
_LOCK = ".lock"


def default_folder(name: str, contents: Any) -> Path:
    """Other contents, or another version of fedsemi, get another folder."""
    return Path("runs") / f"{name}-{short_hash([contents, __version__])}"


def short_hash(values: Any) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True, default=str).encode()).hexdigest()[:8]


@contextmanager
def claimed(path: Path, manifest: str) -> Iterator[None]:
    """Sole use of a folder that is new, empty, or holds `manifest`."""
    try:
        path.mkdir(parents=True, exist_ok=True)
        names = {entry.name for entry in path.iterdir() if not entry.name.endswith((_LOCK, PARTIAL_SUFFIX))}
        if names and manifest not in names:
            kind = "a sweep" if SWEEP_MANIFEST in names else "a single run" if MANIFEST in names else "other files"
            raise InputError(f"{path} already holds {kind}, which would be overwritten. Choose another --out.")
        lock = FileLock(path / _LOCK).acquire(timeout=0)
    except Timeout:
        raise InputError(f"Another process is writing to {path}. Wait for it, or choose another --out.") from None
    except (FileExistsError, NotADirectoryError, PermissionError) as error:
        raise InputError(f"{path} cannot be used as a folder: {error.strerror}. Choose another --out.") from None
    with lock:
        yield


def write_marker(path: Path) -> None:
    """A manifest that says only what kind of folder this is."""
    write_atomically(path, json.dumps({"format": FORMAT}) + "\n")


def read_folder(path: Path) -> Result | SweepResult:
    return _read_sweep(path) if (path / SWEEP_MANIFEST).exists() else read_result(path)


def read_json(path: Path) -> dict[str, Any]:
    try:
        values = json.loads(path.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise InputError(f"{path} is damaged: {error}.") from None
    if not isinstance(values, dict) or not isinstance(values.get("format"), int):
        raise InputError(f"{path} was not written by fedsemi.")
    if values["format"] > FORMAT:
        raise InputError(f"{path} has format {values['format']}, and this fedsemi reads up to {FORMAT}. Upgrade it.")
    return values


def read_result(path: Path) -> Result:
    if not (path / "result.json").is_file():
        state = "is unfinished. Repeat the command that began it" if (path / MANIFEST).exists() else "is no run folder"
        raise InputError(f"{path} {state}.")
    try:
        return Result.model_validate(read_json(path / "result.json") | {"folder": path.resolve()})
    except ValidationError as error:
        raise InputError(f"{path / 'result.json'} is damaged: {error}") from None


def _read_sweep(path: Path) -> SweepResult:
    if not (path / "result.json").is_file():
        raise InputError(f"{path} is unfinished. Repeat the command that began it.")
    values = read_json(path / "result.json")
    cells = [
        SweepCell.model_validate(cell | {"result": None if cell["error"] else read_result(path / cell["name"])})
        for cell in values["cells"]
    ]
    return SweepResult.model_validate(values | {"cells": cells, "folder": path.resolve()})
