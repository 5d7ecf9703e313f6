"""A sentence about the user's data, in a form that may be passed on and one that may not."""

from typing import NamedTuple


class Note(NamedTuple):
    text: str
    """It holds no cell, category or client name."""
    quoting: str | None = None
    """The same with the values themselves, for the terminal and `report.show_data`."""

    def worded(self, show_data: bool) -> str:
        return self.quoting if show_data and self.quoting else self.text
