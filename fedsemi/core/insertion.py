"""When the canary is inserted. Each insertion gives one row of results for each attack."""

from dataclasses import dataclass
from typing import Literal

# One canary for many rounds is chosen on this many of them, since each costs a reference of its own.
_SPACED_ROUNDS = 3


@dataclass(frozen=True)
class Insertion:
    rounds: tuple[int, ...]
    """The rounds that the canary can be in."""
    kind: Literal["fixed", "uniform", "sampled", "each"] = "fixed"
    """It is in the only one, in one at random, in those that draw it, or in all."""

    @property
    def round(self) -> int | None:
        """None for a row on the whole run."""
        return self.rounds[0] if self.kind == "fixed" else None

    @property
    def title(self) -> str:
        return "the whole run" if self.round is None else f"round {self.round}"

    def spaced(self, most: int = _SPACED_ROUNDS) -> list[int]:
        """A few rounds that stand for all."""
        return sorted({self.rounds[(2 * part + 1) * len(self.rounds) // (2 * most)] for part in range(most)})


def round_name(round_: int | None) -> str:
    """In the names of files and of random streams."""
    return "run" if round_ is None else f"round-{round_:04d}"


def released_rounds(every: int, end: int, first: int, last: int) -> list[int]:
    """From the last release before round `first` to the first one that covers round `last`, in a run of `end`."""
    return [min(round_, end) for round_ in range((first - 1) // every * every, min(last, end) + every, every)]
