"""Running a user's convolutions with the channels last in memory, which is up to twice as fast."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode


class _ViewsMayCopy(TorchFunctionMode):
    """`x.view(len(x), -1)` is how most networks flatten, and in this layout it needs a copy."""

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        if function is Tensor.view and arguments[0].dim() == 4:
            arguments = (arguments[0].contiguous(), *arguments[1:])
        return function(*arguments, **(keywords or {}))


def with_channels_last(module: nn.Module) -> Callable[[Tensor], Tensor]:
    """Lays out the module's trained weights anew, in place."""
    for tensor in _kernels(module):
        tensor.data = tensor.data.to(memory_format=torch.channels_last)

    def forward(features: Tensor) -> Tensor:
        with _ViewsMayCopy():
            return module(features)

    return forward


def suits_channels_last(module: nn.Module, features: Tensor) -> bool:
    """Code that writes through a view, or reads strides, would compute something else."""
    if not _kernels(module):
        return False
    usual, changed = (copy.deepcopy(module).eval() for _ in range(2))
    try:
        with torch.random.fork_rng(devices=[]), torch.enable_grad():
            forward = with_channels_last(changed)
            expected, found = usual(features.clone()), forward(features.clone())
            changed.train()
            forward(features.clone()).sum().backward()
    except Exception:  # The usual layout works, or fails with an error of the user's own.
        return False
    return bool((found - expected).norm() <= 1e-4 * expected.norm())


def _kernels(module: nn.Module) -> list[Tensor]:
    return [tensor for tensor in module.parameters() if tensor.requires_grad and tensor.dim() == 4]
