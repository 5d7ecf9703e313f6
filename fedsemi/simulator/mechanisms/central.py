"""DP-FedAvg (McMahan et al. 2018): a trusted server noises the sum of the clipped updates."""

from dataclasses import replace

from fedsemi.simulator.mechanisms.base import Covers, Mechanism, Release, Sums
from fedsemi.simulator.optimisers import Memory
from fedsemi.core.rng import Rng
from fedsemi.stats.accounting import Exposure


class Central(Mechanism):
    def release(self, sums: Sums, round_: int, memory: Memory, rng: Rng) -> Release:
        rng.add_normal(sums.vector, self.noise_multiplier * self.scenario.privacy.clip_norm)
        return super().release(sums, round_, memory, rng)

    def noise_variance(self, memory: Memory) -> float:
        return (self.noise_multiplier * self.scenario.privacy.clip_norm) ** 2

    def exposures(self, covers: Covers) -> list[Exposure]:
        (exposure,) = super().exposures(covers)
        # Only Poisson sampling amplifies. Dropout is in nobody's control, so the claim does not count on it.
        amplified = covers == "run" and self.sampler.scheme == "poisson"
        return [replace(exposure, rate=self.sampler.rate) if amplified else exposure]
