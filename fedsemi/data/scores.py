"""The table of scores that `fedsemi bound` reads."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fedsemi.core.errors import InputError
from fedsemi.data.formats import read_table
from fedsemi.data.numbers import read_numbers

_MEMBERSHIP = {"true": 1, "yes": 1, "false": 0, "no": 0}


def read_scores(path: Path) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """The scores of the trials without the canary, and of those with it."""
    table = read_table(path, [("member", ""), ("score", "")])
    member, score = table.find("member"), table.find("score")

    codes, words = table.categories(member)
    sides = np.array([_side(word) for word in words])[codes]
    table.refuse(member, sides < 0, "does not say whether the canary was present. Write 1 or 0.")

    values = read_numbers(table, score, fix="Save the scores with more decimals and no thousands mark.").values
    table.refuse(score, np.isnan(values), "is not a number. Every trial needs a score; inf and -inf will do.")

    absent, present = values[sides == 0], values[sides == 1]
    if not (len(absent) and len(present)):
        raise InputError(
            f"{path} has no row with member = {int(not len(present))}. "
            "A bound needs trials both with and without the canary."
        )
    return absent, present


def _side(word: str) -> int:
    """1, 0, or -1 for anything else."""
    try:
        return {0.0: 0, 1.0: 1}.get(float(word.replace(",", ".")), -1)
    except ValueError:
        return _MEMBERSHIP.get(word.casefold(), -1)
