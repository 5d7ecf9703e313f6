"""A canary, and the unit that it adds to a round's sum."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fedsemi.simulator.batches import Shards
from fedsemi.simulator.local import LocalTraining
from fedsemi.simulator.optimisers import Memory
from fedsemi.simulator.system import System
from fedsemi.simulator.trainer import clip_factors
from fedsemi.core.updates import norms_of


@dataclass(frozen=True)
class Canary:
    """A vector sent as it is, or else data: a client's rows, or under DP-SGD one record."""

    rows: int
    vector: Tensor | None = None
    data: Shards | None = None

    @classmethod
    def of_data(cls, data: Shards) -> "Canary":
        return cls(len(data.rows), data=data)

    def units(self, system: System, models: Tensor) -> Tensor:
        """The unclipped unit at each model, or a single one where it is the same at all.

        The auditing client takes its rows in one fixed order, so the observer can repeat its training.
        """
        if self.vector is not None:
            return self.vector
        assert self.data is not None
        trials = torch.arange(len(models), device=models.device)
        return unit_training(system).updates(models, self.data, torch.zeros_like(trials), None, trials)

    def clipped_units(self, system: System, models: Tensor, memory: Memory) -> Tensor:
        units = self.units(system, models)
        return units * unit_weights(system, units, torch.full((1,), self.rows, device=units.device), memory)


def unit_training(system: System) -> LocalTraining:
    return system.local.gradient_step if system.local.privacy else system.local


def unit_weights(system: System, units: Tensor, rows: Tensor, memory: Memory) -> Tensor:
    """The factor with which each unit enters the sum, as a column."""
    norms = norms_of(units)[:, None]
    if system.local.privacy:
        return clip_factors(norms, system.local.privacy.clip_norm)
    return system.mechanism.weights(norms, rows[:, None], memory)
