"""The text and the JSON in a user's file."""

import json
import re
from pathlib import Path
from typing import Any

from fedsemi.core.errors import InputError
from fedsemi.data.limits import check_file, check_memory

# JSON as Python's objects takes at least this many times its size in memory.
_LEAST_GROWTH = 3
_CONTENT = re.compile(r"[^\s\ufeff]")


def read_text(path: Path) -> str:
    """By its byte-order mark, else as UTF-8, else as Windows-1252. Every line ends in a line feed."""
    # It tries the encodings in this order, where a statistical detector may garble a table of few words.
    from bs4.dammit import UnicodeDammit

    text = UnicodeDammit(path.read_bytes(), user_encodings=["utf-8", "windows-1252"]).unicode_markup or ""
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_json(path: Path) -> list[Any]:
    """The values in a file: one, or in JSON Lines one for each line."""
    check_file(path)
    check_memory(_LEAST_GROWTH * path.stat().st_size, path)
    text, decoder = read_text(path), json.JSONDecoder()
    values, end = [], 0
    try:
        while content := _CONTENT.search(text, end):
            value, end = decoder.raw_decode(text, content.start())
            values.append(value)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} cannot be read as JSON: {error}. Write it again.") from None
    return values
