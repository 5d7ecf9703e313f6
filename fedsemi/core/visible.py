"""Users' text, in a form that a terminal shows and does not obey."""

import re

# All control characters but tab and line feed, those that reorder or break a line, and bytes that are no text.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def visible(text: object) -> str:
    """Control characters become escapes, like `\\x1b`."""
    return _CONTROLS.sub(lambda found: found[0].encode("unicode_escape").decode(), str(text))


def visible_json(text: str) -> str:
    """The same JSON value, with the control characters escaped that JSON itself lets stand."""
    return _CONTROLS.sub(lambda found: f"\\u{ord(found[0]):04x}", text)
