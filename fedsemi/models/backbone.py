"""Frozen layers at the start of a model. Their features are computed once, and stand in for the data."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from rich.console import Console
from rich.progress import track
from torch import Tensor, nn

from fedsemi.core.errors import InputError
from fedsemi.core.threads import MOST_THREADS, in_threads, one_thread_per_task
from fedsemi.core.usercode import users_code
from fedsemi.data.dataset import Features
from fedsemi.data.limits import MAX_VALUES, check_values
from fedsemi.models.model import trained_parameters
from fedsemi.models.own_layers import training_effects

# Few enough that a large backbone's activations stay small.
_ROWS_AT_ONCE = 64
# Features may take this many times the memory of the rows that they replace, or else 1 GiB.
_MOST_GROWTH = 2
_SMALL_VALUES = 2**28
# Batches of two sizes add up in different orders.
_ROUNDING: dict[str, Any] = {"rtol": 1e-3, "atol": 1e-4}


def frozen_layers(module: nn.Module, features: Tensor, rows: int) -> int:
    """How many of a Sequential's first layers compute a fixed function that is worth computing once."""
    if type(module) is not nn.Sequential or module._forward_hooks or module._forward_pre_hooks:
        return 0
    room = min(max(_MOST_GROWTH * features[0].numel(), _SMALL_VALUES // rows), MAX_VALUES // rows)
    best, has_weights = 0, False
    for index, layer in enumerate(module):
        if trained_parameters(layer) or any(training_effects(layer, features)):
            break
        with torch.no_grad():
            training, output = (layer.train(mode)(features.clone()) for mode in (True, False))
            if not (_is_features(output, len(features)) and torch.equal(training, output)):
                break
            # A layer that mixes rows gives a row no features of its own.
            if not torch.allclose(layer(features[:1].clone()), output[:1], **_ROUNDING):
                break
        features, has_weights = output, has_weights or any(True for _ in layer.parameters())
        if has_weights and features[0].numel() <= room:
            best = index + 1
    return best


def _is_features(output: object, rows: int) -> bool:
    return isinstance(output, Tensor) and output.is_floating_point() and output.shape[:1] == (rows,)


def extract(backbone: Callable[[Tensor], Tensor], features: Features, where: str) -> NDArray[np.float32]:
    """On the CPU, in batches of one thread each, so that every machine of a kind gets the same features."""

    def batch(start: int) -> NDArray[np.float32]:
        rows = torch.tensor(features[start : start + _ROWS_AT_ONCE])
        with users_code(where), torch.no_grad():
            output = backbone(rows)
        if not _is_features(output, len(rows)) or not output.isfinite().all():
            raise InputError(f"{where} should return finite real numbers, as a tensor with one entry a row.")
        return output.reshape(len(rows), *(output.shape[1:] or (1,))).numpy()

    starts = range(0, len(features), _ROWS_AT_ONCE)
    with one_thread_per_task() as cores:
        batches = track(
            in_threads(batch, starts, min(cores, MOST_THREADS)),
            "Computing the frozen features",
            len(starts),
            console=Console(stderr=True),
            transient=True,
            disable=not sys.stderr.isatty(),
        )
        for start, part in zip(starts, batches, strict=True):
            if start == 0:
                check_values(len(features), part[0].size, f"The output of {where}")
                computed = np.empty((len(features), *part.shape[1:]), np.float32)
            computed[start : start + len(part)] = part
    return computed
