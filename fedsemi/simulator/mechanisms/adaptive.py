"""Adaptive clipping (Andrew et al. 2021): the clip norm follows a quantile of the updates' norms."""

from __future__ import annotations

from functools import cached_property
from typing import TYPE_CHECKING

from fedsemi.core.errors import AuditError, InputError
from fedsemi.core.mechanism import NORM_RANGE, Memory, Release, Sums
from fedsemi.core.settings import Positive, Probability, Table
from fedsemi.simulator.mechanisms.central import Central

if TYPE_CHECKING:
    from torch import Tensor

    from fedsemi.core.rng import Rng
    from fedsemi.core.updates import Updates


class AdaptiveOptions(Table):
    target_quantile: Probability = 0.5
    """`adaptive`: the share of updates to leave unclipped."""
    clip_learning_rate: Positive = 0.2
    """`adaptive`: the rate at which the clip norm moves."""
    count_noise: Positive | None = None
    """`adaptive`: the noise on the count. By default the larger of cohort / 20 and twice the multiplier."""


class Adaptive(Central):
    """The noisy sum and the noisy count together are one Gaussian release at `noise_multiplier`."""

    Options = AdaptiveOptions
    secret_memory = False
    sent_to_clients = ("clip_norm",)
    takes_extra_clients = False

    @cached_property
    def count_noise(self) -> float:
        """The paper's default, but never so little that the count takes over a sixteenth of the budget."""
        return self.options.count_noise or max(self.sampler.size / 20, 2 * self.noise_multiplier)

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

    def initial_memory(self, parameters: Tensor, rng: Rng) -> Memory:
        return {"clip_norm": parameters.new_full((1, 1), self.clip_norm)}

    def current_clip_norm(self, memory: Memory) -> Tensor:
        return memory["clip_norm"]

    def tally(self, updates: Updates, memory: Memory) -> Tensor:
        """Clients send b − ½, and a null update 0, so that adding one moves the count by ½."""
        centred = (updates.norms <= self.current_clip_norm(memory)).float() - 0.5
        return (centred * updates.replied).sum(1) * (updates.table is not None)

    def release(self, sums: Sums, round_: int, memory: Memory, rng: Rng) -> Release:
        clip_norm, (least, most) = self.current_clip_norm(memory), NORM_RANGE
        sums.vector.addcmul_(rng.normal(*sums.vector.shape), clip_norm, value=self.update_multiplier)
        count = sums.tally[:, None] + self.count_noise * rng.normal(len(sums.tally), 1)
        excess = count / self.divisor + 0.5 - self.options.target_quantile
        moved = clip_norm * (-self.options.clip_learning_rate * excess).exp()
        if not ((moved >= least) & (moved <= most)).all():
            raise AuditError(
                f"The adaptive clip norm left the range from {least:g} to {most:g}, which single precision can "
                "carry. Lower privacy.clip_learning_rate, or the noise on the count (privacy.count_noise, which "
                "follows privacy.noise_multiplier)."
            )
        return Release(sums.vector.div_(self.divisor), {"clip_norm": moved})

    def noise_variance(self, round_: int, memory: Memory) -> float:
        return (self.update_multiplier * float(self.current_clip_norm(memory))) ** 2
