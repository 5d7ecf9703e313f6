"""From a scan of a run's steps to a few groups, each certified at its best-protected member."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from fedsemi.stats import Floats

MOST_GROUPS = 6
# Fewer pairs than this certify next to nothing in a composition.
_LEAST_PAIRS = 100
# Below this shift a step adds nothing that pairs could certify; above the other, the certified curve is capped.
_LEAST_SHIFT, _LARGEST_SHIFT = 1e-3, 40.0
# Groups begin at shifts about this far apart, which bounds the search at a thousand candidates.
_RESOLUTION = 0.01
# A step whose shift is this far under the member's on some calibration pair protects in another way than it does.
_DISAGREEMENT = 0.05
# With n pairs, about this times (1 + 1/shift)/n of a shift goes uncertified, as measured on the Gaussian mechanism.
_PAIRS_LOST = 25.0


@dataclass(frozen=True)
class Group:
    steps: tuple[int, ...]
    """Rows of the scan."""
    member: int
    """The best-protected of them, at which to replay the group's pairs."""
    shift: float
    """The member's mean shift."""
    share: float
    """Of the pairs."""


def group_steps(scan: ArrayLike, pairs: int, *, replayable: bool, rate: float = 1.0) -> list[Group]:
    """`scan[step, pair]` is s − u on calibration pairs, with the same seeds and absent scores at every step.

    The leakiest group comes first, and there is always one. A step in no group is left out of the composition, which
    only lowers the bound. Where noise is not `replayable` a scan cannot tell which step protects best, so each group
    is one step. `rate` is the canary's rate of hidden participation.
    """
    shifts = np.asarray(scan, dtype=np.float64)
    if shifts.ndim != 2 or not shifts.size:
        raise ValueError(f"A scan needs a row of shifts for each step; got the shape {shifts.shape}.")
    shifts = np.where(np.isfinite(shifts), shifts, -np.inf)
    means = shifts.mean(axis=1)
    order = np.argsort(-means, kind="stable")
    clipped = np.clip(means, _LEAST_SHIFT, _LARGEST_SHIFT)
    most = min(max(pairs // _LEAST_PAIRS, 1), MOST_GROUPS)

    if not replayable or means.max() < _LEAST_SHIFT:
        parts = [order[place : place + 1] for place in range(min(most, len(order)))]
    else:
        order = order[means[order] >= _LEAST_SHIFT]
        bins = np.floor(np.log(clipped[order]) / _RESOLUTION)
        ends = np.flatnonzero(np.diff(bins, append=-np.inf)) + 1
        options = [_best_ends(ends.tolist(), clipped[order[ends - 1]], n + 1, pairs, rate) for n in range(most)]
        parts = np.split(order, max(options)[1])[:-1]

    found = []
    for part in parts:
        # Of equal steps take the first, which is the cheapest to reach.
        member = int(part[np.argmin(means[part])])
        agrees = np.all(shifts[part] >= shifts[member] - _DISAGREEMENT * clipped[member], axis=1)
        found.append((tuple(sorted(part[agrees].tolist())), member))
    at_stake = worth_of(clipped, rate) * (1 + 1 / clipped)
    roots = np.sqrt([len(steps) * at_stake[member] for steps, member in found])
    # A floor, so that no group is left with too few pairs to certify anything.
    floor = min(_LEAST_PAIRS / max(pairs, 1), 1 / len(found))
    shares = floor + (1 - floor * len(found)) * roots / roots.sum()
    return [
        Group(steps, member, max(float(means[member]), 0.0), float(share))
        for (steps, member), share in zip(found, shares, strict=True)
    ]


def group_order(groups: Sequence[Group], steps: int) -> list[int]:
    """Each step's group, or −1 for a step in none."""
    which = {step: number for number, group in enumerate(groups) for step in group.steps}
    return [which.get(step, -1) for step in range(steps)]


def worth_of(shift: Floats, rate: float) -> Floats:
    """The Rényi divergence of order 2 of a sampled Gaussian step, which adds up over steps."""
    return np.logaddexp(0.0, 2 * math.log(max(rate, 1e-6)) + shift**2 + np.log(-np.expm1(-(shift**2))))


def _best_ends(ends: list[int], shifts: Floats, count: int, pairs: int, rate: float) -> tuple[float, list[int]]:
    """The most that `count` groups can certify of steps sorted by falling shift, and where they then end.

    `shifts` are those of the steps at which a group may end, and each step counts as much as its group's last.
    """
    worth = worth_of(shifts / (1 + _PAIRS_LOST * (1 + 1 / shifts) * count / max(pairs, 1)), rate)
    sizes = np.subtract.outer(ends, ends)
    gains = np.where(sizes > 0, sizes * worth[:, None], -np.inf)
    totals, chains = np.array(ends) * worth, [[end] for end in ends]
    for _ in range(count - 1):
        extended = totals + gains
        chains = [[*chains[before], end] for before, end in zip(extended.argmax(axis=1), ends, strict=True)]
        totals = extended.max(axis=1)
    return totals.max(), chains[totals.argmax()]
