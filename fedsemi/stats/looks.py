"""The price of looking at the same trials more than once."""

from dataclasses import dataclass
from typing import Literal

Verdict = Literal["not-refuted", "refuted", "no-claim"]
FALSE_ALARM_RATE = 0.001
_FIRST_LOOK = 250


@dataclass(frozen=True)
class Looks:
    """The trial counts at which this run may be read, fixed before any trial."""

    counts: tuple[int, ...]
    # 1 for a fresh run; j for the j-th value that `audit.trials` has had in its run folder.
    extension: int = 1

    @classmethod
    def planned(cls, trials: int, stop_early: bool, extension: int = 1) -> "Looks":
        counts = [trials]
        while stop_early and counts[0] // 2 >= _FIRST_LOOK:
            counts.insert(0, counts[0] // 2)
        return cls(tuple(counts), extension)

    @property
    def share(self) -> float:
        """The share of any error level that one look may spend."""
        later = self.extension * (self.extension + 1) if self.extension > 1 else 1
        return 1 / (len(self.counts) * later)


def verdict_of(p_value: float | None, audits: int = 1) -> Verdict:
    """For the smallest p-value of this many audits."""
    if p_value is None:
        return "no-claim"
    return "refuted" if p_value * audits <= FALSE_ALARM_RATE else "not-refuted"
