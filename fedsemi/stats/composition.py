"""A lower bound on a whole run's ε, composed from the certified curves of its steps.

It assumes that a step protects no better in other states than in those replayed, and that the canary takes part as
the group's `participation` says.
"""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fedsemi.stats.certified import CertifiedCurve, Pairs
from fedsemi.stats.loss_sum import summed_epsilon
from fedsemi.stats.participation import Certain, Hidden, HiddenPlace, Nested, Participation, Seen

__all__ = [
    "Certain",
    "Hidden",
    "HiddenPlace",
    "Nested",
    "Participation",
    "Seen",
    "Steps",
    "composed_by_step",
    "composed_epsilon",
    "composed_p_value",
]

# The part of the level that measured rates get. Draws of a sampler are cheap beside replays.
RATE_SHARE = 0.1
# The values that a composed p-value can take, besides 1.
_LEVELS = tuple(float(f"{digits}e-{power}") for power in range(2, 13) for digits in (5, 2.5, 1))


@dataclass(frozen=True)
class Steps:
    """`count` steps, each of which leaks at least the pointwise minimum of these pairs' curves."""

    pairs: Sequence[Pairs]
    count: int
    participation: Participation

    def __post_init__(self) -> None:
        if not self.pairs or self.count < 0:
            raise ValueError(f"Steps need pairs and a count; got {len(self.pairs)} sets and {self.count}.")


def composed_epsilon(groups: Sequence[Steps], delta: float, level: float) -> float:
    """Above the run's true ε with probability at most `level`."""
    return summed_epsilon(list(zip(_curves(groups, level), (group.count for group in groups), strict=True)), delta)


def composed_p_value(groups: Sequence[Steps], epsilon: float, delta: float) -> float:
    """The least of 0.05, 0.025, 0.01, 0.005, … 1e-12 at which the composed bound passes `epsilon`; 1 if none."""

    def holds(level: float) -> bool:
        return composed_epsilon(groups, delta, level) <= epsilon

    if holds(_LEVELS[0]):
        return 1.0
    return _LEVELS[bisect_left(_LEVELS, True, lo=1, key=holds) - 1]


def composed_by_step(
    groups: Sequence[Steps], delta: float, level: float, order: Sequence[int] | None = None, points: int = 8
) -> list[tuple[int, float]]:
    """The number of steps and the bound, for prefixes of the run up to the whole. All hold at once.

    `order` gives each step's group, or −1 for a step in none. Without it the groups follow one another.
    """
    counts = [group.count for group in groups]
    which = np.repeat(np.arange(len(groups)), counts) if order is None else np.asarray(order, dtype=np.intp)

    def counts_until(end: int) -> list[int]:
        return np.bincount(which[:end] + 1, minlength=len(groups) + 1)[1:].tolist()

    if counts_until(len(which)) != counts:
        raise ValueError(f"The order has {counts_until(len(which))} steps of the groups, which have {counts}.")
    curves = _curves(groups, level)
    ends = np.unique(np.linspace(len(which), 1, points).round().astype(int)).tolist() if len(which) else []
    return [(end, summed_epsilon(list(zip(curves, counts_until(end), strict=True)), delta)) for end in ends]


def _curves(groups: Sequence[Steps], level: float) -> list[CertifiedCurve]:
    """Each group's step. The level is divided among the measured rates and the distinct sets of pairs."""
    rates = sum(group.participation.rates for group in groups)
    for_rates = level * RATE_SHARE if rates else 0.0
    distinct = {pairs for group in groups for pairs in group.pairs}
    certified = {pairs: pairs.curve((level - for_rates) / len(distinct)) for pairs in distinct}
    least = [CertifiedCurve.minimum([certified[pairs] for pairs in group.pairs]) for group in groups]
    return [g.participation.apply(curve, for_rates / max(rates, 1)) for g, curve in zip(groups, least, strict=True)]
