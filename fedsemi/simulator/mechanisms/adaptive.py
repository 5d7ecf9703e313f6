"""Adaptive clipping (Andrew et al. 2021): the clip norm follows a quantile of the updates' norms."""

from functools import cached_property

import torch
from torch import Tensor

from fedsemi.errors import InputError
from fedsemi.simulator.mechanisms.base import Release, Sums
from fedsemi.simulator.mechanisms.central import Central
from fedsemi.simulator.optimisers import Memory
from fedsemi.simulator.precision import check_adapted_norm
from fedsemi.core.rng import Rng
from fedsemi.core.updates import Updates


class Adaptive(Central):
    """The noisy sum and the noisy count together are one Gaussian release at `noise_multiplier`."""

    @cached_property
    def count_noise(self) -> float:
        return self.scenario.privacy.count_noise or max(self.sampler.size / 20, 2 * self.noise_multiplier)

    @cached_property
    def update_multiplier(self) -> float:
        """Theorem 1: z_Δ = (z⁻² − (2σ_b)⁻²)^−½."""
        return self.noise_multiplier / (1 - (self.noise_multiplier / (2 * self.count_noise)) ** 2) ** 0.5

    def check(self) -> None:
        if 2 * self.count_noise <= self.noise_multiplier:
            raise InputError(
                "privacy.count_noise: the count alone would spend the whole budget. "
                f"Use more than {self.noise_multiplier / 2:g}, or remove the key."
            )

    def initial_memory(self, parameters: Tensor) -> Memory:
        return {"clip_norm": parameters.new_full((1, 1), self.scenario.privacy.clip_norm)}

    def clip_norm(self, memory: Memory) -> Tensor:
        return memory["clip_norm"]

    def tally(self, updates: Updates, memory: Memory) -> Tensor:
        """Clients send b − ½, and a null update 0, so that adding one moves the count by ½."""
        centred = (updates.norms <= self.clip_norm(memory)).float() - 0.5
        return (centred * updates.replied).sum(1) * (updates.table is not None)

    def release(self, sums: Sums, round_: int, memory: Memory, rng: Rng) -> Release:
        privacy, clip_norm = self.scenario.privacy, self.clip_norm(memory)
        sums.vector.addcmul_(rng.normal(*sums.vector.shape), clip_norm, value=self.update_multiplier)
        count = sums.tally[:, None] + self.count_noise * rng.normal(len(sums.tally), 1)
        excess = count / self.divisor + 0.5 - privacy.target_quantile
        moved = clip_norm * torch.exp(-privacy.clip_learning_rate * excess)
        check_adapted_norm(moved)
        return Release(sums.vector.div_(self.divisor), {"clip_norm": moved})

    def noise_variance(self, memory: Memory) -> float:
        return (self.update_multiplier * float(self.clip_norm(memory))) ** 2
