"""The copy of an app's folder in which it runs."""

import os
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

# Anything past these limits is linked to, so the app can read it and cannot change it.
_LARGEST_FILE = 2**22
_MOST_BYTES = 2**25
_MOST_ENTRIES = 4000
# Apps read data beside their folder, as ../data.
_PARENTS, _MOST_SIBLINGS = 2, 200
_LINKED_NAMES = {".git", ".hg", "node_modules", "site-packages"}
# What marks a Python environment, a Conda environment, a cache, and a run folder of fedsemi's.
_MARKERS = ("pyvenv.cfg", "conda-meta", "CACHEDIR.TAG", "run.json")


@dataclass(frozen=True)
class Contents:
    """Held in memory, so that every start sees the same files, on any machine and whatever is edited meanwhile."""

    folder: Path
    folders: list[Path] = field(default_factory=list)
    files: dict[Path, bytes] = field(default_factory=dict)
    links: list[Path] = field(default_factory=list)

    @classmethod
    def of(cls, folder: Path) -> "Contents":
        contents, room, entries = cls(folder.resolve()), _MOST_BYTES, 0
        for inner in [contents.folder, *contents.folder.parents][:_PARENTS]:
            contents.links.extend(path for path in islice(_listed(inner.parent), _MOST_SIBLINGS) if path != inner)
        pending = deque([contents.folder])
        while pending:
            current = pending.popleft()
            listed = _listed(current)
            if current != contents.folder and (entries + len(listed) > _MOST_ENTRIES or _is_foreign(current)):
                contents.links.append(current)
                continue
            entries += len(listed)
            contents.folders.append(current)
            for path in listed:
                if path.is_dir() and not path.is_symlink():
                    # Bytecode misses an edit of equal length within one second.
                    pending.extend([path] * (path.name != "__pycache__"))
                elif (content := _small(path, room)) is not None:
                    contents.files[path] = content
                    room -= len(content)
                else:
                    contents.links.append(path)
        return contents

    def write(self, root: Path) -> "Copy":
        copy = Copy(root, self.folder)
        for folder in self.folders:
            copy.of(folder).mkdir(parents=True)
        for path, content in self.files.items():
            copy.of(path).write_bytes(content)
            # So that reading it, from any language, leaves a mark.
            os.utime(copy.of(path), (0, 1e9))
        for path in self.links:
            copy.of(path).symlink_to(path)
        copy.temporary.mkdir()
        return copy


@dataclass(frozen=True)
class Copy:
    root: Path
    source: Path

    @property
    def folder(self) -> Path:
        return self.of(self.source)

    @property
    def temporary(self) -> Path:
        return self.root / "tmp"

    def of(self, path: Path) -> Path:
        return self.root / "copy" / path.relative_to(path.anchor)

    def in_users_terms(self, text: str) -> str:
        """With the paths of the user's own files in place of their copies'."""
        return text.replace(str(self.root / "copy"), "")


def _listed(folder: Path) -> list[Path]:
    with suppress(OSError):
        return sorted(folder.iterdir())
    return []


def _is_foreign(folder: Path) -> bool:
    return folder.name in _LINKED_NAMES or any(os.path.lexists(folder / name) for name in _MARKERS)


def _small(path: Path, room: int) -> bytes | None:
    with suppress(OSError):
        if path.is_file() and path.stat().st_size <= min(room, _LARGEST_FILE):
            return path.read_bytes()
    return None
