"""Local DP: each client noises its own message."""

from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar

from fedsemi.core.claims import Guarantee, Sees
from fedsemi.core.mechanism import Mechanism, Memory
from fedsemi.stats.accounting import GaussianReleases

if TYPE_CHECKING:
    from torch import Tensor

    from fedsemi.core.rng import Rng
    from fedsemi.core.updates import Updates


class Local(Mechanism):
    """The server sees who takes part, so sampling amplifies nothing."""

    observers: ClassVar[tuple[Sees, ...]] = ("messages", "models")
    trusts_server = False

    @property
    def share(self) -> float:
        """The standard deviation of one client's noise."""
        return self.noise_multiplier * self.clip_norm

    @property
    def claimed_multiplier(self) -> float:
        return self.noise_multiplier

    def add_client_noise(self, vector: Tensor, updates: Updates, rng: Rng) -> None:
        # Everyone who replies adds a share, to a null update too. A group's k shares are one draw at √k times.
        shares = updates.replied.sum(1, keepdim=True).sqrt()
        vector.addcmul_(rng.normal(*vector.shape), shares, value=self.share)

    def noise_variance(self, round_: int, memory: Memory) -> float:
        return self.share**2 * (self.sampler.expected_replies + (self.sampler.scheme == "poisson"))

    def round_claims(self, round_: int) -> list[Guarantee]:
        return [GaussianReleases(self.claimed_multiplier, replace=self.replaces)]

    def run_claims(self) -> list[Guarantee]:
        count = self.sampler.most_participations(self.training.rounds)
        return [GaussianReleases(self.claimed_multiplier, count, replace=self.replaces)]
