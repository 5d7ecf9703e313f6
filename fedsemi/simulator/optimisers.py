"""Server optimisers (Reddi et al. 2021, arXiv:2003.00295), and how an observer of the models undoes them."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from fedsemi.core.auditor import StepSums
from fedsemi.core.mechanism import Memory
from fedsemi.core.releases import Releases
from fedsemi.simulator.settings import Server


@dataclass(frozen=True)
class FedAvg:
    settings: Server

    def initial_memory(self, parameters: Tensor) -> Memory:
        return {}

    def direction(self, mean: Tensor, memory: Memory) -> tuple[Tensor, Memory]:
        """The model's step at a learning rate of 1, and the next memory."""
        return mean, {}

    def undo(self, direction: Tensor, memory: Memory) -> Tensor:
        """The mean update that gave this direction."""
        return direction

    def undone(self, memory: Memory, steps: set[int], gain: float) -> Callable[[Releases], StepSums]:
        """From models to the mean updates behind these steps, times `gain`. `memory` is that at the first model."""
        rate, last = self.settings.learning_rate, max(steps)

        def sums_of(seen: Releases) -> StepSums:
            sums, held = {}, memory
            for step in range(last + 1):
                mean = self.undo((seen.values[step + 1] - seen.values[step]).div_(rate), held)
                if step < last:
                    held = self.direction(mean, held)[1]
                if step in steps:
                    sums[step] = mean.mul_(gain)
            return sums

        return sums_of


class FedAvgM(FedAvg):
    def initial_memory(self, parameters: Tensor) -> Memory:
        return {"momentum": torch.zeros_like(parameters)}

    def direction(self, mean: Tensor, memory: Memory) -> tuple[Tensor, Memory]:
        momentum = mean.add(memory["momentum"], alpha=self.settings.momentum)
        return momentum, {"momentum": momentum}

    def undo(self, direction: Tensor, memory: Memory) -> Tensor:
        return direction.sub(memory["momentum"], alpha=self.settings.momentum)


class FedAdagrad(FedAvg):
    def initial_memory(self, parameters: Tensor) -> Memory:
        second = torch.full_like(parameters, self.settings.adaptivity**2)
        return {"momentum": torch.zeros_like(parameters), "second_moment": second}

    def direction(self, mean: Tensor, memory: Memory) -> tuple[Tensor, Memory]:
        momentum = torch.lerp(mean, memory["momentum"], self.settings.momentum)
        second = self._second_moment(mean.square(), memory["second_moment"])
        divisor = second.sqrt().add_(self.settings.adaptivity)
        return torch.div(momentum, divisor, out=divisor), {"momentum": momentum, "second_moment": second}

    def undo(self, direction: Tensor, memory: Memory) -> Tensor:
        return self._preimage(direction, memory, memory["second_moment"], 1.0)

    def _second_moment(self, square: Tensor, previous: Tensor) -> Tensor:
        return square.add_(previous)

    def _preimage(self, r: Tensor, memory: Memory, a: Tensor, b: float) -> Tensor:
        """Solve r·√(a + b·g²) = c + e·g for the mean update g. Of two solutions, this is the smaller.

        `lerp` on a mask of 0 and 1 chooses exactly, and several times faster than `where`.
        """
        e = 1 - self.settings.momentum
        c = torch.add(self.settings.momentum * memory["momentum"], r, alpha=-self.settings.adaptivity)
        r2 = r.square()
        leading = torch.rsub(r2, e * e, alpha=b)
        root = (leading * a).addcmul_(c, c, value=b).clamp_(min=0).sqrt_().mul_(r)
        # Two forms of one solution; each is used where it subtracts no near-equal numbers.
        constant = r2.mul_(a).addcmul_(c, c, value=-1)
        agreeing = (c * r).gt_(0)
        pivot = root.sub_(c, alpha=e).addcmul_(c, agreeing, value=2 * e)
        divisor = leading.clamp_(min=torch.finfo(r.dtype).eps * e * e).lerp_(pivot, agreeing)
        return pivot.lerp_(constant, agreeing).div_(divisor)


class FedAdam(FedAdagrad):
    def undo(self, direction: Tensor, memory: Memory) -> Tensor:
        beta2 = self.settings.beta2
        return self._preimage(direction, memory, beta2 * memory["second_moment"], 1 - beta2)

    def _second_moment(self, square: Tensor, previous: Tensor) -> Tensor:
        return square.lerp_(previous, self.settings.beta2)


class FedYogi(FedAdagrad):
    def undo(self, direction: Tensor, memory: Memory) -> Tensor:
        previous, change = memory["second_moment"], 1 - self.settings.beta2
        shrinking, growing = (self._preimage(direction, memory, previous, b) for b in (-change, change))
        return torch.where(shrinking.square() < previous, shrinking, growing)

    def _second_moment(self, square: Tensor, previous: Tensor) -> Tensor:
        return torch.addcmul(previous, square, (square - previous).sign_(), value=1 - self.settings.beta2)


OPTIMISERS = {
    "fedavg": FedAvg,
    "fedavgm": FedAvgM,
    "fedadam": FedAdam,
    "fedyogi": FedYogi,
    "fedadagrad": FedAdagrad,
}
