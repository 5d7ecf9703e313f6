"""No privacy: FedAvg's mean, weighted by the clients' rows."""

from functools import cached_property

from torch import Tensor

from fedsemi.simulator.mechanisms.base import Covers, Mechanism, Release, Sums
from fedsemi.simulator.optimisers import Memory
from fedsemi.core.rng import Rng
from fedsemi.core.updates import Updates
from fedsemi.stats.accounting import Exposure


class Plain(Mechanism):
    def weights(self, norms: Tensor, rows: Tensor, memory: Memory) -> Tensor:
        return (rows / self._mean_rows).expand_as(norms)

    def tally(self, updates: Updates, memory: Memory) -> Tensor:
        return (self.weights(updates.norms, updates.rows, memory) * updates.replied).sum(1)

    def release(self, sums: Sums, round_: int, memory: Memory, rng: Rng) -> Release:
        # An empty cohort's sum is zero, and so is its mean.
        return Release(sums.vector.div_(sums.tally.clamp(min=1e-30)[:, None]), {})

    def exposures(self, covers: Covers) -> list[Exposure]:
        return []

    @cached_property
    def _mean_rows(self) -> float:
        return float(self.client_rows.mean())
