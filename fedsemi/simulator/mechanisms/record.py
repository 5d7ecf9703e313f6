"""Record-level DP: each client runs DP-SGD (Abadi et al. 2016), and the server takes a plain mean."""

from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from fedsemi.data.dataset import Rows
from fedsemi.simulator.local import Schedule
from fedsemi.simulator.mechanisms.base import Covers, Mechanism
from fedsemi.simulator.optimisers import Memory
from fedsemi.simulator.trainer import StepPrivacy
from fedsemi.stats.accounting import Exposure, worst


class RecordLevel(Mechanism):
    @property
    def step_privacy(self) -> StepPrivacy:
        return StepPrivacy(self.scenario.privacy.clip_norm, self.noise_multiplier)

    def weights(self, norms: Tensor, rows: Tensor, memory: Memory) -> Tensor:
        return torch.ones_like(norms)

    def exposures(self, covers: Covers) -> list[Exposure]:
        (single,), schedule = super().exposures("round"), self._schedule
        return [
            replace(single, count=turns * schedule.steps(rows), rate=schedule.sample_rate(rows))
            for rows, turns in self._exposed(covers)
        ]

    @cached_property
    def hosts(self) -> Rows:
        """The clients whose records are the most exposed. The claim is theirs, and one of them hosts the canary."""
        covers: Covers = "run" if self.scenario.sampled else "round"
        exposures = self.exposures(covers)
        place = exposures.index(worst(exposures, self.scenario.privacy.delta)) if self.noise_multiplier > 0 else 0
        rows, turns = self._exposed(covers)[place]
        # Clients that fit in one batch share a schedule.
        batch = self._schedule.batch_size
        return np.flatnonzero(
            (np.maximum(self.client_rows, batch) == max(rows, batch)) & (self._turns(covers) == turns)
        )

    @cached_property
    def _schedule(self) -> Schedule:
        return Schedule.of(self.scenario.training)

    def _turns(self, covers: Covers) -> Rows:
        """The most rounds that each client can take part in."""
        rounds, sampler = self.scenario.training.rounds if covers == "run" else 1, self.sampler
        if covers == "round" or sampler.scheme != "cyclic":
            return np.full(sampler.population, rounds)
        return (rounds * sampler.size - np.arange(sampler.population) - 1) // sampler.population + 1

    def _exposed(self, covers: Covers) -> list[tuple[int, int]]:
        """For each total of steps, the rows and turns of the smallest client, whose sample rate is the highest."""
        kinds = np.unique(np.column_stack([self.client_rows, self._turns(covers)]), axis=0)[::-1].tolist()
        return sorted({turns * self._schedule.steps(rows): (rows, turns) for rows, turns in kinds if turns}.values())
