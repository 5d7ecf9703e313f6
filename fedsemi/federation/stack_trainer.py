"""Many clients at once as batched matrix products, for linear layers with ReLUs between them.

Activations are laid out as clients × features × rows, in which narrow products run fastest.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.linalg import vector_norm

from fedsemi.federation.batches import Batch
from fedsemi.federation.models import Model, cross_entropy, squared_error
from fedsemi.federation.rng import Rng
from fedsemi.federation.trainer import StepPrivacy, clip_factors

# A group's batches and parameters should stay in a CPU's cache, and should fill a GPU.
_GROUP_VALUES = {"cpu": 2**20, "cuda": 2**27}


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

    def descend(
        self,
        start: Tensor,
        batches: Iterable[Batch],
        rate: float,
        privacy: StepPrivacy | None,
        rng: Rng | None,
    ) -> Tensor:
        tensors = [
            part.clone(memory_format=torch.contiguous_format) for part in self.model.named(start).values()
        ]
        weights, biases = tensors[::2], tensors[1::2]
        for batch in batches:
            inputs = _forward(weights, biases, batch.features.reshape(*batch.mask.shape, -1).mT)
            errors = [self._output_error(inputs.pop(), batch.labels)]
            for weight, activation in zip(weights[:0:-1], inputs[:0:-1], strict=True):
                errors.insert(0, torch.bmm(weight.mT, errors[0]).mul_(activation.sign()))
            steps = -rate / batch.divisor[:, None]
            shares = batch.mask * steps
            if privacy:
                assert rng is not None
                shares *= clip_factors(_gradient_norms(inputs, errors), privacy.clip_norm)
                additions = self.model.named(
                    _noise_and_planted(batch, privacy, self.model.size, rng)
                ).values()
                for tensor, addition in zip(tensors, additions, strict=True):
                    tensor.view(len(steps), -1).addcmul_(addition.view(len(steps), -1), steps)
            for weight, bias, activation, error in zip(weights, biases, inputs, errors, strict=True):
                error *= shares[:, None]
                weight.baddbmm_(error, activation.mT)
                bias += error.sum(2)
        return torch.cat([tensor.view(len(start), -1) for tensor in tensors], 1)

    def outputs(self, parameters: Tensor, features: Tensor) -> Tensor:
        tensors = list(self.model.named(parameters).values())
        rows = features.reshape(len(features), -1).T.expand(len(parameters), -1, -1)
        return _forward(tensors[::2], tensors[1::2], rows)[-1].mT

    def _output_error(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """The derivative of each row's loss by the outputs."""
        if self.model.loss is squared_error:
            return outputs.sub_(labels[:, None]).mul_(2)
        return outputs.softmax(1).scatter_add_(
            1, labels[:, None], outputs.new_full((), -1).expand_as(labels[:, None])
        )


def _forward(weights: list[Tensor], biases: list[Tensor], rows: Tensor) -> list[Tensor]:
    """The input of every layer, and then the outputs."""
    activations = [rows]
    for weight, bias in zip(weights, biases, strict=True):
        product = torch.bmm(weight, activations[-1]).add_(bias[:, :, None])
        activations.append(product if weight is weights[-1] else product.relu_())
    return activations


def _gradient_norms(inputs: list[Tensor], errors: list[Tensor]) -> Tensor:
    """A linear layer's per-example gradient is error ⊗ (input, 1), so its norm needs no gradient."""
    squares = [
        error.square().sum(1) * (_squared_columns(activation) + 1)
        for activation, error in zip(inputs, errors, strict=True)
    ]
    return torch.stack(squares).sum(0).sqrt_()


def _squared_columns(activation: Tensor) -> Tensor:
    # vector_norm is vectorised along contiguous memory only.
    return (
        vector_norm(activation.mT, dim=2).square_()
        if activation.stride(1) == 1
        else activation.square().sum(1)
    )


def _noise_and_planted(batch: Batch, privacy: StepPrivacy, size: int, rng: Rng) -> Tensor:
    total = rng.normal(len(batch.mask), size).mul_(privacy.noise_multiplier * privacy.clip_norm)
    if batch.planted:
        gradient, sampled = batch.planted
        total.addcmul_(sampled[:, None] * clip_factors(vector_norm(gradient), privacy.clip_norm), gradient)
    return total
