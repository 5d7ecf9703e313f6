"""The folders that fedsemi writes: naming one, telling whose it is, and having it to oneself."""

import hashlib
import json
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from fedsemi import __version__
from fedsemi.core.errors import InputError
from fedsemi.core.files import FILE_MODE, FOLDER_MODE, PARTIAL_SUFFIX, write_atomically
from fedsemi.results.ledger import LEDGER, Ledger
from fedsemi.results.result import FORMAT
from fedsemi.results.stored import MANIFEST, PRIVATE, RESULT, SWEEP_MANIFEST, read_json

LOG = "run.log"
_LOCK = ".lock"
UNCHANGED = "Nothing was changed. Choose another --out."
_ROUND = "round-[0-9][0-9][0-9][0-9]"
_ROUNDS = (_ROUND, f"{_ROUND}[0-9]")
_INSERTIONS = (*_ROUNDS, "run")
_SUBFOLDERS = ("plots", "scores", "snapshots", "server-state", "trials", *(f"trials/{name}" for name in _INSERTIONS))
# What a finished run has stored beside its result, but for `trials/`, which only an extension or a repair reads.
_STORED = (
    PRIVATE,
    *(f"scores/{name}.npz" for name in (*_INSERTIONS, "claim")),
    *(f"{part}/{name}.safetensors" for part in ("snapshots", "server-state") for name in _ROUNDS),
)


def default_folder(name: str, contents: Any) -> Path:
    """Other contents, or another version of fedsemi, get another folder."""
    return Path("runs") / f"{name}-{short_hash([contents, __version__])}"


def short_hash(values: Any) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True, default=str).encode()).hexdigest()[:8]


def stored_files(path: Path) -> list[Path]:
    return _matching(path, _STORED)


@contextmanager
def claimed(path: Path, manifest: str, refuse_if_other: Callable[[], None] = lambda: None) -> Iterator[None]:
    """Sole use of a folder that is new, empty, or holds `manifest` and passes the check. Any other is not touched."""

    def check() -> None:
        _refuse_if_unknown(path, manifest)
        _refuse_if_in_the_way(path, manifest)
        refuse_if_other()

    try:
        path.mkdir(FOLDER_MODE, parents=True, exist_ok=True)
        check()
        path.chmod(FOLDER_MODE)
        lock = FileLock(path / _LOCK, mode=FILE_MODE).acquire(timeout=0)
    except Timeout:
        raise InputError(f"Another process is writing to {path}. Wait for it, or choose another --out.") from None
    except (FileExistsError, NotADirectoryError, PermissionError) as error:
        raise InputError(f"{path} cannot be used as a folder: {error.strerror}. Choose another --out.") from None
    with lock:
        # Another process may have come and gone before the lock was taken.
        check()
        for folder in (path, *_matching(path, _SUBFOLDERS)):
            for leftover in folder.glob(f".*{PARTIAL_SUFFIX}"):
                leftover.unlink()
        if not _names(path):
            Ledger(path).save()
        yield


def write_marker(path: Path, **values: str) -> None:
    """A manifest that says what kind of folder this is."""
    write_atomically(path, json.dumps({"format": FORMAT} | values) + "\n")


def refuse_if_no_marker(path: Path) -> None:
    if path.exists() and set(read_json(path, UNCHANGED)) != {"format"}:
        raise InputError(f"{path} was not written by fedsemi. {UNCHANGED}")


def refuse_if_other_sweep(path: Path, grid: str, cells: Collection[str]) -> None:
    """A sweep knows its folder by the hash of its settings, or by a cell, whose own settings are checked apart."""
    if not (path / SWEEP_MANIFEST).exists():
        return
    marker = read_json(path / SWEEP_MANIFEST, UNCHANGED)
    if not set(marker) <= {"format", "grid"}:
        raise InputError(f"{path / SWEEP_MANIFEST} was not written by fedsemi. {UNCHANGED}")
    if marker.get("grid") != grid and not any((path / cell / MANIFEST).exists() for cell in cells):
        raise InputError(
            f"{path} belongs to another sweep. Only the values on the axes, audit.trials, audit.pairs, [compute] "
            f"and [report] may change. {UNCHANGED}"
        )


def _matching(path: Path, patterns: Collection[str]) -> list[Path]:
    return [found for pattern in patterns for found in path.glob(pattern)]


def _names(path: Path) -> set[str]:
    """Of all but what a claim itself leaves behind."""
    return {entry.name for entry in path.iterdir() if not entry.name.endswith(PARTIAL_SUFFIX)} - {_LOCK, LEDGER}


def _refuse_if_unknown(path: Path, manifest: str) -> None:
    names = _names(path)
    if not names or manifest in names:
        return
    signs = {MANIFEST: {LOG, "scenario.toml"}, SWEEP_MANIFEST: {LEDGER, RESULT, "summary.csv"}}.get(manifest)
    if signs and all((path / name).exists() for name in signs):
        raise InputError(f"{path / manifest} is missing, so the folder cannot be resumed. Restore it. {UNCHANGED}")
    kind = "a sweep" if SWEEP_MANIFEST in names else "a single run" if MANIFEST in names else "other files"
    raise InputError(f"{path} already holds {kind}, which would be overwritten. Choose another --out.")


def _refuse_if_in_the_way(path: Path, manifest: str) -> None:
    """Things of someone else's under names that fedsemi writes to. The ledger guards the report's."""
    for own in _matching(path, (manifest, RESULT, LOG, _LOCK, LEDGER, *_SUBFOLDERS, *_STORED)):
        if own.is_symlink():
            raise InputError(f"{own} is a symbolic link, and fedsemi writes to no link. Move it. {UNCHANGED}")
    lock, log, private = path / _LOCK, path / LOG, path / PRIVATE
    foreign = {
        lock: lock.exists() and lock.stat().st_size > 0,
        log: manifest == MANIFEST and log.exists() and not _starts_like(log, b"0000-00-00 00:00:00,000 "),
        private: private.exists() and not _starts_like(private, b'{"fedsemi": "private"'),
    }
    for own, is_foreign in foreign.items():
        if is_foreign:
            raise InputError(f"{own} was not written by fedsemi, which needs that name. Move it. {UNCHANGED}")


def _starts_like(path: Path, start: bytes) -> bool:
    """Whatever its digits, and even if it is cut short."""
    with path.open("rb") as file:
        return start.startswith(file.read(len(start)).translate(bytes.maketrans(b"123456789", b"000000000")))
