"""The price of looking at the same trials more than once."""

from typing import Literal

Verdict = Literal["not-refuted", "refuted", "inconclusive", "no-claim"]
FALSE_ALARM_RATE = 0.001
# Fewer trials than this refute next to nothing.
_FIRST_LOOK = 250


def stopping_points(trials: int, stop_early: bool) -> tuple[int, ...]:
    """The trial counts at which a row may be read, fixed before any trial."""
    counts = [trials]
    while stop_early and counts[0] // 2 >= _FIRST_LOOK:
        counts.insert(0, counts[0] // 2)
    return tuple(counts)


def look_share(look: int) -> float:
    """The share of any error level that a run folder's j-th budget may spend. All of them add up to 1.5."""
    return 1 / (look * (look + 1)) if look > 1 else 1.0


def verdict_of(p_value: float | None, audits: int = 1) -> Verdict:
    """For the smallest p-value of this many audits."""
    if p_value is None:
        return "no-claim"
    return "refuted" if p_value * audits <= FALSE_ALARM_RATE else "not-refuted"
