"""Keeps the app from changing files outside its copy, and replays from reaching out. Notes what the app reads.

Landlock enforces this for any language. Python's audit hook gives the refusal a message that names the file.
"""

import os
import shutil
import stat
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from pathlib import Path
from typing import Any

from fedsemi.apps import landlock, reads
from fedsemi.apps.scratch import Contents, Copy

STOPPED = "and was stopped"
_WRITING = os.O_WRONLY | os.O_RDWR
# By audit event, where its paths and the folder that each is relative to stand among the arguments.
_CHANGES = {
    "os.mkdir": [(0, 2)],
    "os.remove": [(0, 1)],
    "os.rmdir": [(0, 1)],
    "os.rename": [(0, 2), (1, 3)],
    "os.chmod": [(0, 2)],
    "os.chown": [(0, 3)],
    "os.utime": [(0, 3)],
}
_FOLLOWS_LINKS = {"os.chmod", "os.chown", "os.utime"}
_REACHING_OUT = {"socket.connect", "socket.sendto", "socket.getaddrinfo", "socket.gethostbyname"}
_DEVICES = ("/dev/null", "/dev/shm", "/dev/tty", "/dev/pts")
_VOLATILE = ("/dev/", "/proc/", "/sys/")
_CACHE_VARIABLES = ("HF_HOME", "HF_HUB_CACHE", "HF_DATASETS_CACHE", "TORCH_HOME", "KERAS_HOME", "MPLCONFIGDIR")


class Guard:
    def __init__(self, contents: Contents, copy: Copy, confined: bool) -> None:
        self._contents, self._copy, self._confined = contents, copy, confined
        self._caches = [cache for cache in _caches() if not contents.folder.is_relative_to(cache)]
        self._writable = [copy.root.resolve(), *self._caches, *map(Path, _DEVICES)]
        self._online, self._noting = True, False
        self._read: set[str] = set()
        self._written: dict[str, int] = {}
        self.round: Callable[[], int] = lambda: 0
        self._connected = False
        self._fetched: dict[str, int] = {}
        self._read_back: set[str] = set()

    def enter(self) -> None:
        os.chdir(self._copy.folder)
        os.environ["TMPDIR"] = tempfile.tempdir = str(self._copy.temporary)
        if self._confined:
            for cache in self._caches:
                with suppress(OSError):
                    cache.mkdir(parents=True, exist_ok=True)
            landlock.write_only_in(self._writable)
        sys.addaudithook(self._heard)
        worded = warnings.formatwarning
        warnings.formatwarning = lambda *parts, **named: self._copy.in_users_terms(worded(*parts, **named))
        if torch := sys.modules.get("torch"):
            torch.save = torch.serialization.save = _announced(torch.save)  # type: ignore[attr-defined]

    def go_offline(self) -> None:
        """For replays, which also print nothing and wait for nothing."""
        os.environ.update(HF_HUB_OFFLINE="1", HF_DATASETS_OFFLINE="1")
        if hub := sys.modules.get("huggingface_hub.constants"):
            hub.HF_HUB_OFFLINE = True  # type: ignore[attr-defined]
        self.mute()
        time.sleep = lambda seconds: None
        # Forks of one paused run share its files, so each but the first would find this already done.
        for name in ("remove", "unlink", "rmdir", "rename", "replace"):
            setattr(os, name, _forgiving(getattr(os, name), FileNotFoundError))
        os.mkdir, shutil.rmtree = _forgiving(os.mkdir, FileExistsError), _forgiving(shutil.rmtree, FileNotFoundError)
        self._online = False
        if self._confined:
            landlock.forbid_connections()

    def mute(self) -> None:
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
        nowhere = os.open(os.devnull, os.O_WRONLY)
        os.dup2(nowhere, 1)
        os.dup2(nowhere, 2)

    def note_reads(self) -> None:
        self._noting, look_up, outside = True, type(os.environ).__getitem__, dict(os.environ)

        def noting(environment: Any, key: Any) -> Any:
            value = environment._data.get(environment.encodekey(key))
            # What the app has set itself is no input.
            if _is_called_by_app() and outside.get(key) == (value if value is None else os.fsdecode(value)):
                self._read.add(reads.VARIABLE + key)
            return look_up(environment, key)

        type(os.environ).__getitem__ = noting  # type: ignore[method-assign]
        self._environment, status_of = outside, os.stat

        def looking(path: Any, **options: Any) -> os.stat_result:
            try:
                return status_of(path, **options)
            except FileNotFoundError:
                # That a file is not there is read too, and no audit event tells of it.
                if self._noting and _is_called_by_app() and not self._is_cached(Path(os.fsdecode(path)).absolute()):
                    self._read.add(os.path.abspath(os.fsdecode(path)))  # noqa: PTH100
                raise

        os.stat = looking

    def record(self) -> dict[str, str]:
        """Of the user's own files, and not of their copies, which the app may have changed."""
        self._noting, copy, files = False, self._copy, self._contents.files
        modules = (vars(module).get("__file__") for module in list(sys.modules.values()) if hasattr(module, "__dict__"))
        names = self._read | {file for file in modules if isinstance(file, str) and Path(file).is_absolute()}
        # Compiled readers pass the audit hook by.
        names |= {str(path) for path in files if _was_read(copy.of(path))}
        names |= {str(path) for path in self._contents.links if path.is_relative_to(copy.source) and path.is_file()}
        record = {}
        for name in sorted(set(map(copy.in_users_terms, names))):
            if name.startswith(reads.VARIABLE):
                record[name] = reads.digest(repr(self._environment.get(name[1:])).encode())
            elif not name.startswith((*_VOLATILE, _FEDSEMI, str(copy.root))):
                record[name] = reads.digest(files[Path(name)]) if Path(name) in files else reads.digest_of(name)
        return record

    def downloads(self) -> dict[Path, Path]:
        """By their places in the app's folder, the new files that it read at once, having opened a connection."""
        copy, found = self._copy, {}
        for name, round_ in self._fetched.items():
            place = Path(copy.in_users_terms(name))
            new = Path(name).is_relative_to(copy.folder) and Path(name).is_file() and not place.exists()
            if new and self._written.get(name, round_) <= round_:
                found[place] = Path(name)
        return found

    def reads_back(self) -> bool:
        return bool(self._read_back - set(map(str, self.downloads().values())))

    def has_written(self) -> bool:
        copy, contents = self._copy, self._contents
        found = {Path(folder, name) for folder, inner, files in os.walk(copy.folder) for name in inner + files}
        known = {copy.of(path) for path in (*contents.folders, *contents.files, *contents.links)}
        edited = (not path.exists() or path.stat().st_mtime != 1e9 for path in map(copy.of, contents.files))
        return bool(found - known) or any(edited)

    def _heard(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open":
            if not isinstance(arguments[0], int):
                self._opened(os.path.abspath(os.fsdecode(arguments[0])), arguments[2])  # noqa: PTH100
        elif event in _CHANGES:
            for place, relative in _CHANGES[event]:
                if not isinstance(arguments[place], int) and arguments[relative] in (None, -1):
                    self._changed(event, Path(os.fsdecode(arguments[place])).absolute())
        elif event in _REACHING_OUT:
            if not self._online:
                raise ConnectionRefusedError(
                    "A replay opens no connection. Catch this error, or turn the tracker off for the audit."
                )
            self._connected = True
        elif event in ("os.listdir", "os.scandir") and self._noting and not isinstance(arguments[0], int):
            folder, caller = Path(os.fsdecode(arguments[0] or ".")).absolute(), sys._getframe(1).f_code.co_filename
            if "importlib" not in caller and not reads.is_installed(str(folder)) and not self._is_cached(folder):
                self._read.add(os.path.normpath(folder))

    def _opened(self, name: str, flags: int) -> None:
        if flags & _WRITING:
            path = Path(name)
            if path.is_symlink() and path.is_file() and path.parent.resolve().is_relative_to(self._writable[0]):
                # A large file was only linked to. Now it needs a copy of its own.
                target = path.resolve()
                path.unlink()
                if not flags & os.O_TRUNC:
                    shutil.copyfile(target, path)
            if not name.startswith(("/dev/std", "/dev/fd/", "/proc/self/")):
                self._may_change(path.resolve())
            self._written[name] = self.round()
        elif self._noting and not name.endswith(".pyc") and not self._is_cached(Path(name)):
            if self._written.get(name, self.round()) < self.round():
                self._read_back.add(name)
            elif self._connected:
                self._fetched.setdefault(name, self.round())
            if name not in self._written:
                self._read.add(name)

    def _changed(self, event: str, path: Path) -> None:
        if event != "os.mkdir" or not path.exists():
            self._may_change(path.resolve() if event in _FOLLOWS_LINKS else path.parent.resolve() / path.name)

    def _may_change(self, path: Path) -> None:
        if not any(map(path.is_relative_to, self._writable)):
            raise PermissionError(
                f"Your code tried to change {path}, {STOPPED}: an audit runs it many times in a copy of its folder, "
                "and lets it change nothing outside. Use a path that is relative to the app's folder."
            )

    def _is_cached(self, path: Path) -> bool:
        """A cache's locks and notes change with every run, and its contents are named by what they hold."""
        return any(map(path.is_relative_to, self._caches)) and not path.is_relative_to(self._copy.root)


_FEDSEMI = str(Path(landlock.__file__).parents[1]) + os.sep


def _caches() -> list[Path]:
    home = Path.home()
    usual = [os.environ.get("XDG_CACHE_HOME") or home / ".cache", *[home / ".keras"] * ("keras" in sys.modules)]
    return [Path(path).resolve() for path in (*usual, *filter(None, map(os.environ.get, _CACHE_VARIABLES)))]


def _was_read(path: Path) -> bool:
    with suppress(OSError):
        status = path.stat()
        return stat.S_ISREG(status.st_mode) and status.st_atime > 0 and status.st_mtime == 1e9
    return False


def _forgiving(function: Any, error: type[OSError]) -> Any:
    def forgiving(*arguments: Any, **options: Any) -> None:
        with suppress(error):
            function(*arguments, **options)

    return forgiving


def _is_called_by_app() -> bool:
    """Directly, or through the standard library."""
    frame = sys._getframe(2)
    while (
        frame.f_back and (package := frame.f_globals.get("__name__", "").partition(".")[0]) in sys.stdlib_module_names
    ):
        if "importlib" in package:
            return False
        frame = frame.f_back
    return not reads.is_installed(frame.f_code.co_filename) and not frame.f_code.co_filename.startswith(_FEDSEMI)


def _announced(save: Callable[..., None]) -> Callable[..., None]:
    """torch opens the file in C++, which no audit hook hears."""

    @wraps(save)
    def announcing(obj: object, f: Any, *arguments: Any, **options: Any) -> None:
        if isinstance(f, str | os.PathLike):
            sys.audit("open", f, "wb", os.O_WRONLY | os.O_TRUNC)
        save(obj, f, *arguments, **options)

    return announcing
