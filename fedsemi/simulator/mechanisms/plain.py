"""No privacy: FedAvg's mean, weighted by the clients' rows."""

from __future__ import annotations

from functools import cached_property
from typing import TYPE_CHECKING

from fedsemi.core.mechanism import Mechanism, Memory, Release, Sums

if TYPE_CHECKING:
    from torch import Tensor

    from fedsemi.core.rng import Rng
    from fedsemi.core.updates import Updates


class Plain(Mechanism):
    private = False
    takes_extra_clients = True

    def weights(self, norms: Tensor, rows: Tensor, memory: Memory) -> Tensor:
        return (rows / self._mean_rows).expand_as(norms)

    def tally(self, updates: Updates, memory: Memory) -> Tensor:
        return (self.weights(updates.norms, updates.rows, memory) * updates.replied).sum(1)

    def release(self, sums: Sums, round_: int, memory: Memory, rng: Rng) -> Release:
        # An empty cohort's sum is zero, and so is its mean.
        return Release(sums.vector.div_(sums.tally.clamp(min=1e-30)[:, None]), {})

    def dilution(self, weight: float) -> float:
        return 1 + weight / self.divisor

    @cached_property
    def _mean_rows(self) -> float:
        return float(self.client_rows.mean())
