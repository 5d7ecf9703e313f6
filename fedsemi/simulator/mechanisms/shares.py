"""Mechanisms in which the clients add the noise."""

import math
from dataclasses import replace

from torch import Tensor

from fedsemi.simulator.mechanisms.base import Covers, Mechanism, Release, Sums
from fedsemi.simulator.optimisers import Memory
from fedsemi.core.rng import Rng
from fedsemi.core.updates import Updates
from fedsemi.stats.accounting import Exposure


class Local(Mechanism):
    """Each client's own message is private. The server sees who takes part, so sampling amplifies nothing."""

    @property
    def share(self) -> float:
        """The standard deviation of one client's noise."""
        return self.noise_multiplier * self.scenario.privacy.clip_norm

    def add_client_noise(self, vector: Tensor, updates: Updates, rng: Rng) -> None:
        # Everyone who replies adds a share, to a null update too. A group's k shares are one draw at √k times.
        shares = updates.replied.sum(1, keepdim=True).sqrt()
        vector.addcmul_(rng.normal(*vector.shape), shares, value=self.share)

    def noise_variance(self, memory: Memory) -> float:
        return self.share**2 * (self.sampler.expected_replies + (self.sampler.scheme == "poisson"))


class Distributed(Local):
    """Shares sized for a full cohort, under secure aggregation. Each dropout takes its share away."""

    @property
    def share(self) -> float:
        return super().share / math.sqrt(self.sampler.size)

    @property
    def min_survivors(self) -> int:
        return self.scenario.privacy.min_survivors or self.sampler.size

    def noise_variance(self, memory: Memory) -> float:
        return self.share**2 * max(self.sampler.expected_replies, self.min_survivors)

    def release(self, sums: Sums, round_: int, memory: Memory, rng: Rng) -> Release:
        aborted = sums.tally < self.min_survivors
        return replace(super().release(sums, round_, memory, rng), aborted=aborted if aborted.any() else None)

    def exposures(self, covers: Covers) -> list[Exposure]:
        (exposure,) = super().exposures(covers)
        surviving = self.noise_multiplier * math.sqrt(self.min_survivors / self.sampler.size)
        return [replace(exposure, noise_multiplier=surviving)]
