"""A model's quality on the test rows, and pre-training on the auditor's."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fedsemi.data.dataset import Rows
from fedsemi.data.partition import Partition
from fedsemi.errors import DivergedError
from fedsemi.simulator.local import LocalTraining, Schedule, everyone
from fedsemi.simulator.system import System

DIVERGED_FACTOR = 20
_ROWS_AT_ONCE = 256


@dataclass(frozen=True)
class Quality:
    loss: float
    accuracy: float | None
    """None for a continuous label."""

    def has_diverged_from(self, first: "Quality", factor: float = DIVERGED_FACTOR) -> bool:
        return self.loss > factor * max(first.loss, 0.1)


def evaluate(system: System, parameters: Tensor, test: Rows, where: str) -> Quality:
    loss = correct = 0.0
    classifies = not system.clients.labels.is_floating_point()
    for rows in torch.as_tensor(test, device=system.device).split(_ROWS_AT_ONCE):
        features, labels = system.clients.gather(rows)
        (outputs,) = system.local.trainer.outputs(parameters, features)
        loss += float(system.model.loss(outputs, labels).sum())
        if classifies:
            guesses = outputs.argmax(1) if outputs[0].numel() > 1 else outputs.flatten() > 0
            correct += float((guesses == labels).sum()) / labels[0].numel()
    if not math.isfinite(loss):
        raise DivergedError.at(f"the test loss {where}")
    return Quality(loss / len(test), correct / len(test) if classifies else None)


def starting_parameters(system: System, public: Rows) -> Tensor:
    """The model before round 1: its initial weights, after any pre-training on `public` rows."""
    parameters = system.model.parameters_of(system.model.module)[None]
    if not (epochs := system.scenario.model.pretrain_epochs):
        return parameters
    shards = system.clients.dealt(Partition(public, np.array([0, len(public)])))
    schedule = Schedule(system.local.schedule.batch_size, epochs)
    plain = LocalTraining(system.local.trainer, schedule, system.local.learning_rate)
    return parameters + plain.updates(parameters, shards, everyone(shards), system.rng("pre-training"))
