"""A model's quality on some rows, and pre-training on the auditor's."""

import math

import torch
from torch import Tensor

from fedsemi.core.errors import DivergedError
from fedsemi.core.shards import Shards
from fedsemi.core.subject import Quality
from fedsemi.core.training import Schedule
from fedsemi.data.dataset import Rows
from fedsemi.models.language import LanguageModel
from fedsemi.models.model import Model
from fedsemi.simulator.language_trainer import LanguageTrainer
from fedsemi.simulator.local import LocalTraining
from fedsemi.simulator.stages import Stage, if_long, unshown
from fedsemi.simulator.system import System

# A CNN's activations for so many rows still fit a CPU's cache.
_ROWS_AT_ONCE = 256
# So many tokens give a perplexity to about a tenth, and the same ones in each round give its change far better.
_TEST_TOKENS = 2_000
# Heavy noise can take a perplexity past the largest float.
_LARGEST_LOG = 700.0


def evaluate(
    system: System, parameters: Tensor, table: Shards, test: Rows, where: str, stage: Stage = unshown
) -> Quality:
    if isinstance(system.model, LanguageModel):
        return _perplexity(LanguageTrainer(system.model), parameters, table, test, where, stage)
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


def tested_rows(model: Model, test: Rows) -> Rows:
    """For a language model, the first. They are in a random order."""
    return test[: math.ceil(_TEST_TOKENS / model.row_tokens)] if isinstance(model, LanguageModel) else test


def _perplexity(
    trainer: LanguageTrainer, parameters: Tensor, table: Shards, test: Rows, where: str, stage: Stage
) -> Quality:
    tokens, counts = table.gather(torch.as_tensor(tested_rows(trainer.model, test), device=parameters.device))
    total, seconds = 0.0, trainer.forward_seconds(float(counts.sum()))
    with if_long(stage, f"Measuring the perplexity {where}", len(counts), seconds) as advance:
        for places, _ in trainer.model.text.passes(tokens):
            total += float(trainer.outputs(parameters, tokens[places])[0] @ counts[places])
            advance(len(places))
    if not math.isfinite(loss := total / max(float(counts.sum()), 1)):
        raise DivergedError.at(f"the test loss {where}")
    return Quality(loss, None, math.exp(min(loss, _LARGEST_LOG)))


def starting_parameters(system: System, table: Shards, public: Rows, epochs: int) -> Tensor:
    """The model before round 1: its initial weights, after any epochs of pre-training on `public` rows."""
    parameters = system.model.parameters_of(system.model.module)[None]
    if not epochs:
        return parameters
    shards = table.dealt(public, [0, len(public)])
    schedule = Schedule(system.local.schedule.batch_size, epochs)
    plain = LocalTraining(system.local.trainer, schedule, system.local.learning_rate)
    return parameters + plain.updates(parameters, shards, shards.everyone, system.rng("pre-training"))
