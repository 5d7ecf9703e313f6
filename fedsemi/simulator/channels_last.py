"""Running a user's convolutions with the channels last in memory, which is up to twice as fast."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode


class _ViewsMayCopy(TorchFunctionMode):
    """`x.view(len(x), -1)` is how most networks flatten, and in this layout it needs a copy."""

    def __init__(self) -> None:
        super().__init__()
        self._versions: list[tuple[Tensor, int]] = []

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        if function is Tensor.view and arguments[0].dim() == 4 and not arguments[0].is_contiguous():
            viewed, *shape = arguments
            arguments = (viewed.contiguous(), *shape)
            self._versions += [(tensor, tensor._version) for tensor in (viewed, arguments[0])]
        return function(*arguments, **(keywords or {}))

    @property
    def lost_a_write(self) -> bool:
        """Whether a tensor was changed in place after it was copied, or its copy was."""
        return any(tensor._version != version for tensor, version in self._versions)


def with_channels_last(module: nn.Module) -> Callable[[Tensor], Tensor]:
    """Lays out the module's trained weights anew, in place. If it writes through a view, they go back."""
    _lay_out(module, torch.channels_last)

    def forward(features: Tensor) -> Tensor:
        with _ViewsMayCopy() as views:
            outputs = module(features.clone())
        if not views.lost_a_write:
            return outputs
        _lay_out(module, torch.contiguous_format)
        return module(features)

    return forward


def suits_channels_last(module: nn.Module, features: Tensor) -> bool:
    """Code that reads strides, or views what it has transposed, would compute something else or fail."""
    try:
        return bool(_kernels(module)) and all(_agrees(module, features, training) for training in (False, True))
    except Exception:  # The usual layout works, or fails with an error of the user's own.
        return False


def _agrees(module: nn.Module, features: Tensor, training: bool) -> bool:
    usual, changed = (copy.deepcopy(module).train(training) for _ in range(2))
    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        before = torch.get_rng_state()
        expected, found = usual(features.clone()), with_channels_last(changed)(features.clone())
        found.sum().backward()
        # Two passes with dropout differ in any layout.
        draws = not torch.equal(before, torch.get_rng_state())
    return (training and draws) or bool((found - expected).norm() <= 1e-4 * expected.norm())


def _lay_out(module: nn.Module, layout: torch.memory_format) -> None:
    for tensor in _kernels(module):
        tensor.data = tensor.data.clone(memory_format=layout)


def _kernels(module: nn.Module) -> list[Tensor]:
    return [tensor for tensor in module.parameters() if tensor.requires_grad and tensor.dim() == 4]
