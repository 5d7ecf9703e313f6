"""Many clients at once as batched matrix products, for linear layers with ReLUs between them.

Activations are indexed as clients × features × rows.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from torch.linalg import vector_norm

from fedsemi.core.mechanism import StepPrivacy, clip_factors
from fedsemi.core.rng import Rng
from fedsemi.core.workspace import SECONDS_PER_CALL, SECONDS_PER_VALUE
from fedsemi.models.model import Model, cross_entropy, squared_error
from fedsemi.simulator.batches import Batch
from fedsemi.simulator.trainer import pull

# A group's batches and parameters should stay in a CPU's cache, and should fill a GPU.
_GROUP_VALUES = {"cpu": 2**20, "cuda": 2**27}
# From this many outputs, BLAS prefers the transposed product.
_WIDE = 64
_SECONDS_PER_PRODUCT = 1e-10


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
        return (_SECONDS_PER_PRODUCT * rows + private * SECONDS_PER_VALUE) * self.model.size + SECONDS_PER_CALL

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
        weights, biases = tensors[::2], tensors[1::2]
        inputs = _forward(weights, biases, batch.features.reshape(*batch.mask.shape, -1).mT)
        errors = [self._output_error(inputs.pop(), batch.labels.unsqueeze(1))]
        for weight, activation in zip(weights[:0:-1], inputs[:0:-1], strict=True):
            errors.insert(0, _product(weight.mT, errors[0]).mul_(activation.sign()))
        pull_back()
        divisor = batch.divisor.view(-1, 1, 1)
        shares = batch.mask.unsqueeze(1) / divisor
        if privacy:
            assert rng is not None and batch.squares is not None
            shares *= clip_factors(_gradient_norms(batch.squares, inputs, errors), privacy.clip_norm).unsqueeze(1)
            noise_step = -rate * privacy.noise_multiplier * privacy.clip_norm / divisor
            for tensor in tensors:
                tensor.addcmul_(rng.normal(*tensor.shape), noise_step)
            if batch.planted:
                gradient, sampled = batch.planted
                clipped = clip_factors(vector_norm(gradient, dim=1), privacy.clip_norm)
                share = (sampled * clipped).view(-1, 1, 1) / divisor
                for tensor, part in zip(tensors, self._tensors(gradient), strict=True):
                    tensor.addcmul_(part, share, value=-rate)
        for weight, bias, activation, error in zip(weights, biases, inputs, errors, strict=True):
            weight.baddbmm_(error.mul_(shares), activation.mT, alpha=-rate)
            bias.sub_(error.sum(2, keepdim=True), alpha=rate)

    def _output_error(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """The derivative of each row's loss by the outputs."""
        if self.model.loss is squared_error:
            return outputs.sub_(labels).mul_(2)
        return outputs.softmax(1).scatter_(1, labels, -1.0, reduce="add")


def _product(weight: Tensor, columns: Tensor) -> Tensor:
    """weight @ columns. BLAS is fastest when the longer side of the result is the contiguous one."""
    return torch.bmm(columns.mT, weight.mT).mT if weight.shape[1] >= _WIDE else torch.bmm(weight, columns)


def _forward(weights: list[Tensor], biases: list[Tensor], rows: Tensor) -> list[Tensor]:
    """The input of every layer, and then the outputs."""
    activations = [rows]
    for weight, bias in zip(weights, biases, strict=True):
        product = _product(weight, activations[-1]).add_(bias)
        activations.append(product if weight is weights[-1] else product.relu_())
    return activations


def _gradient_norms(row_squares: Tensor, inputs: list[Tensor], errors: list[Tensor]) -> Tensor:
    """A linear layer's per-example gradient is error ⊗ (input, 1), so its norm needs no gradient."""
    input_squares = [row_squares, *(activation.square().sum(1) for activation in inputs[1:])]
    layers = [error.square().sum(1).mul_(squares + 1) for squares, error in zip(input_squares, errors, strict=True)]
    return sum(layers[1:], layers[0]).sqrt_()
