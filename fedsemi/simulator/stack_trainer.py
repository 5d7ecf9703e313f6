"""Many clients at once as batched matrix products, for linear layers with ReLUs between them.

Activations are indexed as clients × features × rows.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.linalg import vecdot, vector_norm

from fedsemi.core.mechanism import StepPrivacy, clip_factors
from fedsemi.core.rng import Rng
from fedsemi.core.workspace import SECONDS_PER_CALL
from fedsemi.models.model import Model, cross_entropy, squared_error
from fedsemi.simulator.batches import Batch
from fedsemi.simulator.trainer import pull, rough_step_seconds

# A group's batches and parameters should stay in a CPU's cache, and should fill a GPU.
_GROUP_VALUES = {"cpu": 2**20, "cuda": 2**27}
# From this many outputs, BLAS prefers the transposed product.
_WIDE = 64
_SECONDS_PER_PRODUCT = 1e-10


class Gradient(Protocol):
    """Of one layer's weight and bias, row by row."""

    def squares(self) -> Tensor:
        """Its squared norms, as clients × rows."""

    def descend(self, weight: Tensor, bias: Tensor, factors: Tensor | None, rate: float) -> None:
        """Take a step in place, with each row's gradient times its factor. It can be called once."""


class LinearGradient(NamedTuple):
    """A row's is error ⊗ (input, 1), so its norm needs no gradient."""

    inputs: Tensor
    error: Tensor
    input_squares: Tensor | None = None

    def squares(self) -> Tensor:
        squares = vecdot(self.inputs, self.inputs, dim=1) if self.input_squares is None else self.input_squares
        return self.error.square().sum(1).mul_(squares + 1)

    def descend(self, weight: Tensor, bias: Tensor, factors: Tensor | None, rate: float) -> None:
        error = self.error if factors is None else self.error.mul_(factors)
        weight.baddbmm_(error, self.inputs.mT, alpha=-rate)
        bias.sub_(error.sum(2, keepdim=True), alpha=rate)


@dataclass(frozen=True)
class StackTrainer:
    model: Model

    @staticmethod
    def handles(model: Model) -> bool:
        if type(model.module) is not nn.Sequential or model.loss not in (cross_entropy, squared_error):
            return False
        layers = list(model.module)
        if layers and type(layers[0]) is nn.Flatten:
            del layers[0]
        linear = (len(layers) + 1) // 2
        alternating = [type(layer) for layer in layers] == [nn.Linear, nn.ReLU] * (linear - 1) + [nn.Linear]
        # Frozen, tied and missing parameters all show in the count.
        return alternating and len(model.shapes) == 2 * linear

    def clients_at_once(self, batch_values: int, device_type: str) -> int:
        return max(_GROUP_VALUES[device_type] // (batch_values + self.model.size), 1)

    def step_seconds(self, rows: int, private: bool) -> float:
        return rough_step_seconds(self.model.size, rows, private, _SECONDS_PER_PRODUCT, SECONDS_PER_CALL)

    def descend(
        self,
        start: Tensor,
        batches: Iterable[Batch],
        rate: float,
        privacy: StepPrivacy | None,
        rng: Rng | None,
        proximal_mu: float = 0.0,
    ) -> Tensor:
        # For one client a step is mostly the overhead of its calls, which inference mode cuts.
        with torch.inference_mode():
            anchors = self._tensors(start)
            tensors = [part.clone(memory_format=torch.contiguous_format) for part in anchors]
            for batch in batches:
                self._step(tensors, batch, rate, privacy, rng, partial(pull, tensors, anchors, rate * proximal_mu))
        return torch.cat([tensor.flatten(1) for tensor in tensors], 1)

    def outputs(self, parameters: Tensor, features: Tensor) -> Tensor:
        tensors = self._tensors(parameters)
        rows = features.reshape(len(features), -1).T.expand(len(parameters), -1, -1)
        return _forward(tensors[::2], tensors[1::2], rows)[-1].mT

    def _tensors(self, flat: Tensor) -> list[Tensor]:
        """Weights and biases in turn, the biases as columns."""
        return [torch.atleast_3d(part) for part in self.model.named(flat).values()]

    def _step(
        self,
        tensors: list[Tensor],
        batch: Batch,
        rate: float,
        privacy: StepPrivacy | None,
        rng: Rng | None,
        pull_back: Callable[[], None],
    ) -> None:
        gradients, factors = self._gradients(tensors, batch), None
        pull_back()
        if privacy:
            assert rng is not None
            first, *others = (gradient.squares() for gradient in gradients)
            norms = sum(others, first).sqrt_().mul_(batch.divisor[:, None])
            factors = clip_factors(norms, privacy.clip_norm).unsqueeze(1)
            noise_step = -rate * privacy.noise_multiplier * privacy.clip_norm / batch.divisor
            for tensor in tensors:
                tensor.addcmul_(rng.normal(*tensor.shape), _by_client(noise_step, tensor))
            if batch.planted:
                gradient, sampled = batch.planted
                share = sampled * clip_factors(vector_norm(gradient, dim=1), privacy.clip_norm) / batch.divisor
                for tensor, part in zip(tensors, self._tensors(gradient), strict=True):
                    tensor.addcmul_(part, _by_client(share, tensor), value=-rate)
        for weight, bias, layer in zip(tensors[::2], tensors[1::2], gradients, strict=True):
            layer.descend(weight, bias, factors, rate)

    def _gradients(self, tensors: list[Tensor], batch: Batch) -> list[Gradient]:
        weights = tensors[::2]
        inputs = _forward(weights, tensors[1::2], batch.features.reshape(*batch.mask.shape, -1).mT)
        errors = [self._output_error(inputs.pop(), batch)]
        for weight, activation in zip(weights[:0:-1], inputs[:0:-1], strict=True):
            errors.insert(0, product(weight.mT, errors[0]).mul_(activation.sign()))
        return [LinearGradient(inputs[0], errors[0], batch.squares), *map(LinearGradient, inputs[1:], errors[1:])]

    def _output_error(self, outputs: Tensor, batch: Batch) -> Tensor:
        """The derivative by the outputs of each row's loss, over the batch's divisor."""
        labels = batch.labels.unsqueeze(1)
        if self.model.loss is squared_error:
            error = outputs.sub_(labels).mul_(2)
        else:
            error = outputs.softmax(1).scatter_(1, labels, -1.0, reduce="add")
        return error.mul_(batch.shares)


def _by_client(values: Tensor, like: Tensor) -> Tensor:
    return values.view(-1, *[1] * (like.dim() - 1))


def product(weight: Tensor, columns: Tensor) -> Tensor:
    """weight @ columns. BLAS is fastest when the longer side of the result is the contiguous one."""
    return torch.bmm(columns.mT, weight.mT).mT if weight.shape[1] >= _WIDE else torch.bmm(weight, columns)


def _forward(weights: list[Tensor], biases: list[Tensor], rows: Tensor) -> list[Tensor]:
    """The input of every layer, and then the outputs."""
    activations = [rows]
    for weight, bias in zip(weights, biases, strict=True):
        outputs = product(weight, activations[-1]).add_(bias)
        activations.append(outputs if weight is weights[-1] else outputs.relu_())
    return activations
