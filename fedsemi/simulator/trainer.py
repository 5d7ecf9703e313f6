"""The interface of the local trainers."""

from collections.abc import Iterable
from typing import Protocol

import torch
from torch import Tensor

from fedsemi.core.mechanism import StepPrivacy
from fedsemi.core.rng import Rng
from fedsemi.core.workspace import SECONDS_PER_VALUE
from fedsemi.simulator.batches import Batch


class Trainer(Protocol):
    def clients_at_once(self, batch_values: int, device_type: str) -> int:
        """How many clients `descend` should take when each one's batch has this many values."""

    def step_seconds(self, rows: int, private: bool) -> float:
        """A rough cost of one client's step, which depends on no timing."""

    def descend(
        self,
        start: Tensor,
        batches: Iterable[Batch],
        rate: float,
        privacy: StepPrivacy | None,
        rng: Rng | None,
        proximal_mu: float = 0.0,
    ) -> Tensor:
        """Each client's parameters after SGD from its own row of `start`. Without `rng`, it is deterministic.

        FedProx's pull towards `start` depends on no row, so under DP-SGD it is neither clipped nor noised.
        """

    def outputs(self, parameters: Tensor, features: Tensor) -> Tensor:
        """Models × rows × outputs, in evaluation mode."""


def rough_step_seconds(size: int, rows: int, private: bool, product: float = 1e-9, calls: float = 1e-3) -> float:
    """By default of a network that uses each weight many times, as a convolution does, in some fifty calls."""
    return (product * rows + private * SECONDS_PER_VALUE) * size + calls


def pull(tensors: list[Tensor], anchors: Iterable[Tensor], share: float) -> None:
    """FedProx's part of a step, in place. It comes after the gradient is taken and before that is applied."""
    if share:
        with torch.no_grad():
            torch._foreach_lerp_(tensors, list(anchors), share)
