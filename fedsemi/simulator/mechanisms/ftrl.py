"""DP-FTRL (Kairouz et al. 2021): the running sum of updates is noised through a binary tree.

Round t closes the node that spans its last 2^k rounds, with 2^k the largest power of two that divides t.
"""

from dataclasses import replace
from functools import lru_cache

import numpy as np

from fedsemi.simulator.mechanisms.base import Covers, Mechanism, Release, Sums
from fedsemi.simulator.optimisers import Memory
from fedsemi.core.rng import Rng
from fedsemi.core.sampling import Sampler
from fedsemi.stats.accounting import Exposure


class Ftrl(Mechanism):
    def release(self, sums: Sums, round_: int, memory: Memory, rng: Rng) -> Release:
        level = _span(round_).bit_length() - 1
        fresh = rng.normal(*sums.vector.shape).mul_(self.noise_multiplier * self.scenario.privacy.clip_norm)
        nodes = memory | {f"node{level}": fresh}
        sums.vector.add_(fresh)
        # The new node stands in for the lower ones, so their noise leaves the running sum.
        for lower in range(level):
            sums.vector.sub_(nodes.pop(f"node{lower}"))
        return Release(sums.vector.div_(self.divisor), nodes)

    def noise_variance(self, memory: Memory) -> float:
        return (self.noise_multiplier * self.scenario.privacy.clip_norm) ** 2

    def windows(self, round_: int) -> list[range]:
        spans, end = [], round_
        while end <= self.scenario.training.rounds:
            spans.append(range(end - _span(end) + 1, end + 1))
            end += _span(end)
        return spans

    def exposures(self, covers: Covers) -> list[Exposure]:
        audited = self.scenario.audit.rounds
        if covers == "run":
            squared_sensitivity = _repeated(self.sampler, self.scenario.training.rounds)
        else:
            # Round 1 lies in a node of every level, and no round in more.
            squared_sensitivity = max(
                len(self.windows(round_)) for round_ in (audited if isinstance(audited, list) else [1])
            )
        return [replace(super().exposures("round")[0], count=squared_sensitivity)]


def _span(round_: int) -> int:
    return round_ & -round_


@lru_cache(maxsize=8)
def _repeated(sampler: Sampler, rounds: int) -> int:
    """The worst client's Σ over nodes of (its participations in the node)², since equal updates add up."""
    ends = np.arange(1, rounds + 1)
    last_seats, first_seats = ends * sampler.size, (ends - (ends & -ends)) * sampler.size
    # Clients between two cohort boundaries share a schedule, so one from each stretch is enough.
    clients = np.unique(np.append(last_seats % sampler.population, 0))
    return max(
        int(
            (
                ((last_seats - client - 1) // sampler.population - (first_seats - client - 1) // sampler.population)
                ** 2
            ).sum()
        )
        for client in clients
    )
