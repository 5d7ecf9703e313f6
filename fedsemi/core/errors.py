"""The failures that fedsemi explains in words. Anything else is a bug and keeps its traceback."""

import difflib
from collections.abc import Callable, Iterable

# So alike are a word and its usual misspellings; difflib's 0.6 also offers unrelated keys.
_ALIKE = 0.7


class InputError(ValueError):
    """The scenario, data or arguments cannot be used (exit status 2)."""


class AuditError(RuntimeError):
    """The audit started and could not finish (exit status 1)."""


class DivergedError(AuditError):
    """Training left the range of floating-point numbers."""

    @classmethod
    def at(cls, where: str) -> "DivergedError":
        return cls(
            f"Training diverged: {where} is no longer finite, so there is no bound to report. "
            "Lower training.learning_rate or server.learning_rate, or the noise: privacy.clip_norm scales it too."
        )


def did_you_mean(word: str, choices: Iterable[str], spelled: Callable[[str], str] = str) -> str:
    """A sentence to append to a message, or nothing."""
    by_fold = {choice.casefold(): choice for choice in choices}
    close = difflib.get_close_matches(word.casefold(), by_fold, n=1, cutoff=_ALIKE)
    return f" Did you mean {spelled(by_fold[close[0]])}?" if close else ""
