"""Record-level DP: each client runs DP-SGD (Abadi et al. 2016), and the server takes a plain mean."""

from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from fedsemi.data.dataset import Rows
from fedsemi.federation.local import Schedule
from fedsemi.federation.mechanisms.base import Covers, Mechanism
from fedsemi.federation.optimisers import Memory
from fedsemi.federation.trainer import StepPrivacy
from fedsemi.stats.accounting import Exposure, worst


class RecordLevel(Mechanism):
    @property
    def step_privacy(self) -> StepPrivacy:
        return StepPrivacy(self.scenario.privacy.clip_norm, self.noise_multiplier)

    def weights(self, norms: Tensor, rows: Tensor, memory: Memory) -> Tensor:
        return torch.ones_like(norms)

    def exposures(self, covers: Covers) -> list[Exposure]:
        (rounds,) = super().exposures(covers)
        return [
            replace(rounds, count=rounds.count * self._schedule.steps(rows), rate=self._schedule.sample_rate(rows))
            for rows in self._exposed_sizes
        ]

    @cached_property
    def hosts(self) -> Rows:
        """The clients whose records are the most exposed. The claim is theirs, and one of them hosts the canary."""
        rows = self._exposed_sizes[0]
        if self.noise_multiplier > 0:
            exposures = self.exposures("run" if self.scenario.sampled else "round")
            rows = self._exposed_sizes[exposures.index(worst(exposures, self.scenario.privacy.delta))]
        # Clients that fit in one batch share a schedule.
        batch = self._schedule.batch_size
        return np.flatnonzero(np.maximum(self.client_rows, batch) == max(rows, batch))

    @cached_property
    def _schedule(self) -> Schedule:
        return Schedule.of(self.scenario.training)

    @cached_property
    def _exposed_sizes(self) -> list[int]:
        """For each number of steps the smallest client, whose sample rate is the highest."""
        smallest = {self._schedule.steps(rows): rows for rows in np.unique(self.client_rows)[::-1].tolist()}
        return sorted(smallest.values())
