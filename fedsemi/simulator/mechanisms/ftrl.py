"""DP-FTRL (Kairouz et al. 2021): the running sum of updates is noised through a binary tree.

Round t closes the node that spans its last 2^k rounds, with 2^k the largest power of two that divides t.
"""

from __future__ import annotations

from functools import lru_cache
from typing import TYPE_CHECKING

import numpy as np

from fedsemi.core.claims import Guarantee
from fedsemi.core.mechanism import Mechanism, Memory, Release, Sums, Window
from fedsemi.stats.accounting import GaussianReleases

if TYPE_CHECKING:
    from fedsemi.core.rng import Rng
    from fedsemi.core.sampling import Sampler


class Ftrl(Mechanism):
    samplings = ("cyclic",)
    correlated = True
    # Whoever knows the other clients' updates can work out every closed node from the releases.
    secret_memory = False
    takes_extra_clients = True

    def release(self, sums: Sums, round_: int, memory: Memory, rng: Rng) -> Release:
        level = _span(round_).bit_length() - 1
        fresh = rng.normal(*sums.vector.shape).mul_(self.noise_multiplier * self.clip_norm)
        nodes = memory | {f"node{level}": fresh}
        sums.vector.add_(fresh)
        # The new node stands in for the lower ones, so their noise leaves the running sum.
        for lower in range(level):
            sums.vector.sub_(nodes.pop(f"node{lower}"))
        return Release(sums.vector.div_(self.divisor), nodes)

    def windows(self, round_: int) -> list[Window]:
        return [Window(end - _span(end) + 1, (1.0,) * _span(end)) for end in self._node_ends(round_)]

    def round_claims(self, round_: int) -> list[Guarantee]:
        return [GaussianReleases(self.noise_multiplier, len(self._node_ends(round_)), replace=self.replaces)]

    def run_claims(self) -> list[Guarantee]:
        squared_sensitivity, _ = _worst_client(self.sampler, self.training.rounds)
        return [GaussianReleases(self.noise_multiplier, squared_sensitivity, replace=self.replaces)]

    def worst_turns(self) -> list[int]:
        _, client = _worst_client(self.sampler, self.training.rounds)
        return [at for at in range(1, self.training.rounds + 1) if self.sampler.chance(client, at)]

    def _node_ends(self, round_: int) -> list[int]:
        """The rounds that close a node which holds this one."""
        ends = []
        while round_ <= self.training.rounds:
            ends.append(round_)
            round_ += _span(round_)
        return ends


def _span(round_: int) -> int:
    return round_ & -round_


@lru_cache(maxsize=8)
def _worst_client(sampler: Sampler, rounds: int) -> tuple[int, int]:
    """The largest Σ over nodes of (a client's turns in the node)², since equal updates add up; and that client."""
    ends = np.arange(1, rounds + 1)
    last_seats, first_seats = ends * sampler.size, (ends - (ends & -ends)) * sampler.size

    def squared_sensitivity(client: int) -> int:
        turns = (last_seats - client - 1) // sampler.population - (first_seats - client - 1) // sampler.population
        return int(turns @ turns)

    # Clients between two cohort boundaries share a schedule, so one from each stretch is enough.
    clients = np.unique(np.append(last_seats % sampler.population, 0)).tolist()
    return max((squared_sensitivity(client), client) for client in clients)
