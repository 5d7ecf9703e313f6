"""Copying a shipped scenario out, to edit."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fedsemi.core.errors import InputError
from fedsemi.core.usercode import is_spec, source_files
from fedsemi.scenario.load import find_shipped, read_draft


def copy_shipped(name: str, folder: Path) -> list[Path]:
    """The scenario and the files that it needs, the scenario first. Nothing is overwritten."""
    source = find_shipped(name)
    copies = {folder / path.relative_to(source.parent): path.read_bytes() for path in [source, *_named_files(source)]}
    for target, content in copies.items():
        if os.path.lexists(target) and not (target.is_file() and target.read_bytes() == content):
            raise InputError(f"{target} exists, and differs from the shipped file. Move it, or choose another --out.")
    for target, content in copies.items():
        if not target.exists():
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_bytes(content)
    return list(copies)


def _named_files(scenario: Path) -> Iterator[Path]:
    base = scenario.parent
    for text in _texts(read_draft(scenario).values):
        if is_spec(text):
            yield from source_files(text, base)
        elif text != "." and (base / text).exists():
            paths = [base / text, *sorted((base / text).rglob("*"))]
            yield from (path for path in paths if path.is_file() and "__pycache__" not in path.parts)


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item)
