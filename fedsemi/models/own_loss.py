"""A user's loss function, brought to the form that training and the attacks need."""

import copy
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fedsemi.core.errors import InputError
from fedsemi.core.usercode import load_object, users_traceback


@dataclass(frozen=True)
class OwnLoss:
    function: Callable[[Tensor, Tensor], Tensor]
    vectors: bool = False
    """Single outputs and their labels are passed as two float vectors, which is how torch's losses pair them."""
    per_row: bool = False
    """Whether the function gives one loss per row, and not their mean."""

    def __call__(self, outputs: Tensor, labels: Tensor) -> Tensor:
        if self.per_row:
            return self.raw(outputs, labels).reshape(-1).to(outputs.dtype)
        rows = zip(outputs.split(1), labels.split(1), strict=True)
        return torch.stack([self.raw(*row).reshape(()) for row in rows]).to(outputs.dtype)

    def on(self, device: torch.device) -> "OwnLoss":
        """A module may hold class weights. It is copied, since the user's own is tried on the CPU in every audit."""
        if not isinstance(self.function, nn.Module):
            return self
        return replace(self, function=copy.deepcopy(self.function).to(device))

    def raw(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """What the function itself returns. Its mean is the batch's loss, class weights included."""
        if self.vectors:
            return self.function(outputs.float().reshape(len(labels)), labels.float())
        return self.function(outputs.float(), labels)


class _NoBroadcast(TorchFunctionMode):
    """A column minus a vector sets every output against every label, and the mean of that looks like a loss."""

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        result = function(*arguments, **(keywords or {}))
        shapes = {tuple(item.shape) for item in arguments if isinstance(item, Tensor)}
        if isinstance(result, Tensor) and result.dim() == 2:
            rows, columns = result.shape
            if rows == columns > 1 and {(rows, 1), (rows,)} <= shapes:
                raise ValueError(f"The shapes [{rows}, 1] and [{rows}] broadcast. Give both the same shape.")
        return result


def own_loss(spec: str, base: Path, outputs: Tensor, labels: Tensor) -> OwnLoss:
    """The loss that `spec` names, tried on a batch of at least three rows."""
    function = load_object(spec, base, "model.loss")
    if outputs.shape[1:] == labels.shape:
        # With as many outputs as rows, the labels could pass for one row's targets.
        outputs, labels = outputs[1:], labels[1:]
    called = (
        f"model.loss: {spec} was called with outputs of shape {list(outputs.shape)} and labels of shape "
        f"{list(labels.shape)}, and"
    )
    try:
        loss, value = _tried(function() if isinstance(function, type) else function, outputs, labels)
    except Exception as error:
        raise InputError(f"{called} it failed:\n{users_traceback(error)}") from error
    if not isinstance(value, Tensor) or not value.requires_grad:
        raise InputError(f"{called} its result has no gradient. Return a tensor computed from the outputs.")
    if value.numel() not in (1, len(labels)):
        raise InputError(f"{called} it gave the shape {list(value.shape)}. Return the mean loss, or one for each row.")
    return replace(loss, per_row=value.numel() > 1)


def _tried(function: Callable[[Tensor, Tensor], Tensor], outputs: Tensor, labels: Tensor) -> tuple[OwnLoss, Any]:
    loss = OwnLoss(function)
    with warnings.catch_warnings(), _NoBroadcast():
        warnings.filterwarnings("error", "Using a target size")
        try:
            return loss, loss.raw(outputs, labels)
        except Exception:
            if outputs.numel() != len(labels):
                raise
            loss = replace(loss, vectors=True)
            return loss, loss.raw(outputs, labels)
