"""A user's loss function, brought to the form that training and the attacks need."""

import copy
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path

import torch
from torch import Tensor, nn

from fedsemi.core.errors import InputError
from fedsemi.core.usercode import load_object, users_traceback


@dataclass(frozen=True)
class OwnLoss:
    function: Callable[[Tensor, Tensor], Tensor]
    flat_outputs: bool = False
    """A single output is passed as a vector, so that it does not broadcast against the labels."""
    real_labels: bool = False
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
        outputs = outputs.float().reshape(len(labels)) if self.flat_outputs else outputs.float()
        return self.function(outputs, labels.float() if self.real_labels else labels)


def own_loss(spec: str, base: Path, outputs: Tensor, labels: Tensor) -> OwnLoss:
    """The loss that `spec` names, tried on a batch of at least two rows."""
    function = load_object(spec, base, "model.loss")
    faults = []
    for flat_outputs, real_labels in product((False, True), repeat=2):
        try:
            function = function() if isinstance(function, type) else function
            with warnings.catch_warnings():
                warnings.filterwarnings("error", "Using a target size")
                value = OwnLoss(function, flat_outputs, real_labels).raw(outputs, labels)
        except Exception as error:
            faults.append(f"it failed:\n{users_traceback(error)}")
            continue
        if not isinstance(value, Tensor) or not value.requires_grad:
            faults.append("its result has no gradient. Return a tensor computed from the outputs.")
        elif value.numel() not in (1, len(labels)):
            faults.append(f"it gave the shape {list(value.shape)}. Return the mean loss, or one for each row.")
        else:
            return OwnLoss(function, flat_outputs, real_labels, per_row=value.numel() > 1)
    raise InputError(
        f"model.loss: {spec} was called with outputs of shape {list(outputs.shape)} and labels of shape "
        f"{list(labels.shape)}, and {faults[0]}"
    )
