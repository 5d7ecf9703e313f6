"""DP-FedAvg (McMahan et al. 2018): a trusted server noises the sum of the clipped updates."""

from __future__ import annotations

from typing import TYPE_CHECKING

from fedsemi.core.claims import Guarantee
from fedsemi.core.mechanism import Mechanism, Memory, Release, Sums
from fedsemi.stats.accounting import GaussianReleases

if TYPE_CHECKING:
    from fedsemi.core.rng import Rng


class Central(Mechanism):
    takes_extra_clients = True

    def release(self, sums: Sums, round_: int, memory: Memory, rng: Rng) -> Release:
        rng.add_normal(sums.vector, self.noise_multiplier * self.clip_norm)
        return super().release(sums, round_, memory, rng)

    def round_claims(self, round_: int) -> list[Guarantee]:
        return [GaussianReleases(self.noise_multiplier, replace=self.replaces)]

    def run_claims(self) -> list[Guarantee]:
        # Only Poisson sampling amplifies. Dropout is in nobody's control, so the claim does not count on it.
        rate = self.sampler.rate if self.sampler.scheme == "poisson" else 1.0
        count = self.sampler.most_participations(self.training.rounds)
        return [GaussianReleases(self.noise_multiplier, count, rate, self.replaces)]
