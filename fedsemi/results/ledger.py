"""A folder's record of the files that people also edit or bring: the page, plots, tables and the scenario."""

import base64
import hashlib
import json
import re
from collections.abc import Mapping
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from fedsemi.core.errors import InputError
from fedsemi.core.files import write_atomically

LEDGER = ".fedsemi-written.json"
_OLD_NAMES = re.compile(
    r"report\.html|(rounds|summary)\.csv|scenario\.toml|plots/canary\.png|plots/(leakage|attacks|roc|scores"
    r"|(gap|(accuracy|loss)-(claimed|audited|accountant))-(round|run)-(client|record))\.svg"
)
# By file, the size for each digest. A file that is being replaced has two, and one that is still owed has none.
_Entries = dict[str, dict[str, int]]


class Ledger:
    """It replaces or deletes a file only if that is, byte for byte, what it wrote."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._path = folder, folder / LEDGER
        try:
            self._entries = TypeAdapter(_Entries).validate_json(self._path.read_bytes())
        except FileNotFoundError:
            self._entries = self._from_old_report()
        except ValidationError:
            raise InputError(f"{self._path} is damaged. Delete it and repeat the command.") from None

    @property
    def names(self) -> list[str]:
        return list(self._entries)

    def has(self, name: str) -> bool:
        """Whether the file was written, and has since been neither deleted nor cut short."""
        sizes = self._entries.get(name, {}).values()
        return self._is_file(name) and any((self._folder / name).stat().st_size >= size for size in sizes)

    def may_write(self, name: str, content: bytes) -> bool:
        """Nothing is lost, either, by completing a file that is the start of the content."""
        path = self._folder / name
        if not self._is_file(name):
            return not path.exists() and not path.is_symlink()
        return self._wrote(name) or content.startswith(path.read_bytes())

    def write(self, files: Mapping[str, bytes]) -> None:
        """In their order. The error for those that are someone else's comes once the others are written."""
        ours = {name: content for name, content in files.items() if self.may_write(name, content)}
        self._entries |= {name: self._entries.get(name, {}) | _entry(content) for name, content in ours.items()}
        self.save()
        for name, content in ours.items():
            write_atomically(self._folder / name, content)
        self._entries |= {name: _entry(content) if name in ours else {} for name, content in files.items()}
        self.save()
        if kept := [str(self._folder / name) for name in files if name not in ours]:
            raise InputError(
                f"{', '.join(kept)}: fedsemi did not write this, or it has been changed since, so it was not "
                "replaced. Move it or delete it, and repeat the command. Finished work is saved."
            )

    def remove(self, name: str) -> None:
        if self._wrote(name):
            (self._folder / name).unlink()
        if self._entries.pop(name, None) is not None:
            self.save()

    def save(self) -> None:
        write_atomically(self._path, json.dumps(self._entries, indent=2) + "\n")

    def _from_old_report(self) -> _Entries:
        """A folder from before there were ledgers is judged by its files' names, and by what its page holds."""
        paths = (*self._folder.glob("*"), *self._folder.glob("plots/*"))
        names = filter(_OLD_NAMES.fullmatch, (path.relative_to(self._folder).as_posix() for path in paths))
        files = {name: (self._folder / name).read_bytes() for name in names if self._is_file(name)}
        page = files.get("report.html", b"")
        whole = page.rstrip().endswith(b"</html>")
        return {name: _entry(content) for name, content in files.items() if not whole or _mark(name, content) in page}

    def _wrote(self, name: str) -> bool:
        return self._is_file(name) and _digest((self._folder / name).read_bytes()) in self._entries.get(name, {})

    def _is_file(self, name: str) -> bool:
        """A plain one, that is reached through no link and lies within the folder."""
        path = self._folder.resolve() / name
        return path.is_file() and path.resolve() == path and path.is_relative_to(self._folder.resolve())


def _mark(name: str, content: bytes) -> bytes:
    """What a page holds if this file was written with it."""
    if name.endswith(".png"):
        return base64.b64encode(content)
    if name.endswith(".svg"):
        # The page drops parts of a plot, but not its end, which has an id that is a hash.
        return b"<clipPath" + content.rpartition(b"<clipPath")[2].rstrip()
    return b"fedsemi</title>"


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _entry(content: bytes) -> dict[str, int]:
    return {_digest(content): len(content)}
