"""The canary's ways into a step: as a per-example gradient, or under ghost clipping as a row of linear layers."""

from copy import copy
from functools import cache
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from fedsemi.apps.inside.dpsgd.watch import Step
from fedsemi.core.errors import AuditError
from fedsemi.diagnosis.replayed import Layout, Vector

# An audit in so many dimensions is within 2% of one in any number.
_MOST_COORDINATES = 2**13
# A row's input is so much longer than its output gradient that the bias takes none of the clip norm.
_INPUT_LENGTH = 1e3


class Entry(Protocol):
    sizes: list[int]
    parameters: list[Any]
    """Whose gradients it changes."""
    holders: list[Any]
    """The objects, besides the optimiser, whose settings a step may change."""

    def longest(self) -> float:
        """Of the real batch's per-example gradients."""

    def enter(self, gradient: Vector | None, copies: int, rows: int) -> None:
        """A batch in which so many rows have this gradient, and the others none."""

    def release(self) -> Tensor:
        """Of the parameters' gradients."""


def entry_for(step: Step) -> Entry:
    return _Ghost(step) if step.ghost else _PerExample(step)


class _PerExample:
    def __init__(self, step: Step) -> None:
        self._optimizer, self.parameters, self.holders = step.optimizer, step.optimizer.params, list[Any]()
        self.sizes, self._picked = _sample_of(tuple(tuple(one.shape) for one in self.parameters))

    def longest(self) -> float:
        squares = sum(one.reshape(len(one), -1).norm(dim=1) ** 2 for one in self._optimizer.grad_samples if len(one))
        return float(torch.as_tensor(squares).max()) ** 0.5

    def enter(self, gradient: Vector | None, copies: int, rows: int) -> None:
        parts = [None] * len(self.sizes) if gradient is None else torch.from_numpy(gradient).split(self.sizes)
        for parameter, picked, part in zip(self.parameters, self._picked, parts, strict=True):
            sample = parameter.new_zeros(rows, parameter.numel())
            if part is not None:
                sample[:copies, picked] = part.to(sample.dtype)
            parameter.grad_sample, parameter.summed_grad = sample.view(rows, *parameter.shape), None

    def release(self) -> Tensor:
        return torch.cat([one.grad.reshape(-1)[at] for one, at in zip(self.parameters, self._picked, strict=True)])


@cache
def _sample_of(shapes: tuple[tuple[int, ...], ...]) -> tuple[list[int], list[Any]]:
    layout = Layout.sampled({str(place): shape for place, shape in enumerate(shapes)}, _MOST_COORDINATES)
    return layout.sizes, [
        torch.from_numpy(layout.picked[name]) if name in layout.picked else slice(None) for name in layout.shapes
    ]


class _Ghost:
    """A row's gradient at a linear layer has rank one. The longer factor is the canary, and the other is fixed."""

    def __init__(self, step: Step) -> None:
        self._loss, hooks, trained = step.ghost, step.ghost.module, set(step.optimizer.params)
        hooked = [one for one in hooks.iterate_submodules(hooks._module) if type(one) is nn.Linear]
        layers: list[Any] = [layer for layer in hooked if layer.weight in trained]
        if not layers:
            raise AuditError(
                "Under ghost clipping the canary enters at a linear layer, and your model trains none. Audit it with "
                'grad_sample_mode="hooks", which is the same mechanism.'
            )
        before = np.cumsum([0, *(max(layer.weight.shape) for layer in layers[:-1])])
        self._layers = layers[: int((before < _MOST_COORDINATES).sum())]
        self.sizes = [max(layer.weight.shape) for layer in self._layers]
        self.parameters, self.holders = list(hooks.trainable_parameters), [hooks]

    def longest(self) -> float:
        norms = self._loss.module.get_norm_sample()
        return float(norms.max()) if len(norms) else 0.0

    def enter(self, gradient: Vector | None, copies: int, rows: int) -> None:
        for parameter in self.parameters:
            parameter.grad, parameter.summed_grad = torch.zeros_like(parameter), None
            parameter._norm_sample = parameter.new_zeros(rows)
        whole = torch.zeros(sum(self.sizes)) if gradient is None else torch.from_numpy(gradient)
        length, loss, losses = float(whole.norm()), copy(self._loss), []
        with torch.enable_grad():
            for layer, part in zip(self._layers, (whole / (length or 1)).split(self.sizes), strict=True):
                inputs, outputs = (layer.weight.new_zeros(rows, size) for size in layer.weight.shape[::-1])
                drawn, fixed = (inputs, outputs) if _is_wide(layer) else (outputs, inputs)
                drawn[:copies], fixed[:copies, 0] = part, 1
                losses.append((layer((inputs * _INPUT_LENGTH).requires_grad_()) * outputs).sum(1))
            loss.loss_per_sample = torch.stack(losses).sum(0) * (length / _INPUT_LENGTH)
            loss.backward()

    def release(self) -> Tensor:
        return torch.cat([one.weight.grad[0] if _is_wide(one) else one.weight.grad[:, 0] for one in self._layers])


def _is_wide(layer: Any) -> bool:
    return bool(layer.in_features >= layer.out_features)
