"""A model's quality on some rows, and pre-training on the auditor's."""

import math

import torch
from torch import Tensor

from fedsemi.core.errors import DivergedError
from fedsemi.core.shards import Shards
from fedsemi.core.subject import Quality
from fedsemi.core.training import Schedule
from fedsemi.data.dataset import Rows
from fedsemi.simulator.local import LocalTraining
from fedsemi.simulator.system import System

# A CNN's activations for so many rows still fit a CPU's cache.
_ROWS_AT_ONCE = 256


def evaluate(system: System, parameters: Tensor, table: Shards, test: Rows, where: str) -> Quality:
    loss = correct = 0.0
    classifies = not table.labels.is_floating_point()
    for rows in torch.as_tensor(test, device=system.device).split(_ROWS_AT_ONCE):
        features, labels = table.gather(rows)
        (outputs,) = system.local.trainer.outputs(parameters, features)
        loss += float(system.model.loss(outputs, labels).sum())
        if classifies:
            guesses = outputs.argmax(1) if outputs[0].numel() > 1 else outputs.flatten() > 0
            correct += float((guesses == labels).sum()) / labels[0].numel()
    if not math.isfinite(loss):
        raise DivergedError.at(f"the test loss {where}")
    return Quality(loss / len(test), correct / len(test) if classifies else None)


def starting_parameters(system: System, table: Shards, public: Rows, epochs: int) -> Tensor:
    """The model before round 1: its initial weights, after any epochs of pre-training on `public` rows."""
    parameters = system.model.parameters_of(system.model.module)[None]
    if not epochs:
        return parameters
    shards = table.dealt(public, [0, len(public)])
    schedule = Schedule(system.local.schedule.batch_size, epochs)
    plain = LocalTraining(system.local.trainer, schedule, system.local.learning_rate)
    return parameters + plain.updates(parameters, shards, shards.everyone, system.rng("pre-training"))
