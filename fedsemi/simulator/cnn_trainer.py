"""Many clients of the built-in CNN at once, each as one group of a grouped convolution.

Images are indexed as rows × (clients · channels) × height × width, with the channels last in memory.
"""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.linalg import vector_norm
from torch.nn import functional

from fedsemi.core.workspace import SECONDS_PER_VALUE
from fedsemi.models.cnn import Cnn
from fedsemi.models.model import Model, cross_entropy, squared_error
from fedsemi.simulator.batches import Batch
from fedsemi.simulator.stack_trainer import Gradient, LinearGradient, StackTrainer, product

# A step holds about so many values for each pixel.
_VALUES_PER_PIXEL = 64
# A convolution uses each weight many times, and a step makes some fifty calls.
_SECONDS_PER_PRODUCT, _SECONDS_PER_STEP = 1e-9, 1e-3
# Patches are copied in runs along whichever is longer: from so many channels on those, and otherwise an image's rows.
_MANY_CHANNELS = 8


@dataclass(frozen=True)
class _Convolved:
    """A convolution, its pooling and its ReLU."""

    images: Tensor
    kernel: Tensor
    clients: int
    convolved: Tensor
    chosen: Tensor
    outputs: Tensor

    @classmethod
    def of(cls, images: Tensor, weight: Tensor, bias: Tensor) -> "_Convolved":
        kernel = weight.flatten(0, 1).to(memory_format=torch.channels_last)
        convolved = functional.conv2d(images, kernel, padding=1, groups=len(weight))
        pooled, chosen = functional.max_pool2d(convolved, 2, 2, return_indices=True)
        # The bias commutes with pooling, which leaves it a quarter of the values.
        return cls(images, kernel, len(weight), convolved, chosen, pooled.add_(bias.reshape(-1, 1, 1)).relu_())

    def gradient(self, error: Tensor) -> "_ConvolutionGradient":
        error = self.outputs.sign().mul_(error)
        window = [2, 2], [2, 2], [0, 0], [1, 1], False
        spread = torch.ops.aten.max_pool2d_with_indices_backward(error, self.convolved, *window, self.chosen)
        return _ConvolutionGradient(self, spread, error.sum((2, 3)).view(len(error), self.clients, -1).permute(1, 2, 0))


@dataclass(frozen=True)
class _ConvolutionGradient:
    layer: _Convolved
    error: Tensor
    by_bias: Tensor
    """Clients × channels × rows."""

    def input_error(self) -> Tensor:
        return functional.conv_transpose2d(self.error, self.layer.kernel, padding=1, groups=self.layer.clients)

    def squares(self) -> Tensor:
        return vector_norm(self._by_kernel, dim=(2, 3, 4, 5)).square_().add_(self.by_bias.square().sum(1))

    def descend(self, weight: Tensor, bias: Tensor, factors: Tensor | None, rate: float) -> None:
        layer = self.layer
        if factors is None:
            shape, groups = layer.kernel.shape, layer.clients
            total = torch.nn.grad.conv2d_weight(layer.images, shape, self.error, padding=1, groups=groups)
            weight.sub_(total.unflatten(0, (groups, -1)), alpha=rate)
            bias.sub_(self.by_bias.sum(2, keepdim=True), alpha=rate)
        else:
            weight.sub_(self._by_kernel.mul_(factors.view(len(weight), -1, 1, 1, 1, 1)).sum(1), alpha=rate)
            bias.baddbmm_(self.by_bias, factors.mT, alpha=-rate)

    @cached_property
    def _by_kernel(self) -> Tensor:
        """Each row's gradient, as clients × rows × the kernel's shape. It costs about as much as their sum."""
        clients, (rows, _, height, width) = self.layer.clients, self.error.shape
        padded = functional.pad(self.layer.images, (1, 1, 1, 1)).unflatten(1, (clients, -1))
        patches, channels = padded.unfold(3, 3, 1).unfold(4, 3, 1).permute(1, 0, 5, 6, 2, 3, 4), padded.shape[2]
        if channels < _MANY_CHANNELS:
            patches = patches.reshape(clients * rows, -1, height * width)
        else:
            patches = patches.permute(0, 1, 5, 6, 2, 3, 4).reshape(clients * rows, height * width, -1).mT
        errors = self.error.unflatten(1, (clients, -1)).permute(1, 0, 3, 4, 2).flatten(2, 3).flatten(0, 1)
        return torch.bmm(patches, errors).view(clients, rows, 3, 3, channels, -1).permute(0, 1, 5, 4, 2, 3)


class CnnTrainer(StackTrainer):
    @staticmethod
    def handles(model: Model) -> bool:
        return isinstance(model.module, Cnn) and model.loss in (cross_entropy, squared_error)

    def clients_at_once(self, batch_values: int, device_type: str) -> int:
        # A CPU's kernels for grouped convolutions are slower than one call for each group.
        return 1 if device_type == "cpu" else super().clients_at_once(_VALUES_PER_PIXEL * batch_values, device_type)

    def step_seconds(self, rows: int, private: bool) -> float:
        return (_SECONDS_PER_PRODUCT * rows + private * SECONDS_PER_VALUE) * self.model.size + _SECONDS_PER_STEP

    def outputs(self, parameters: Tensor, features: Tensor) -> Tensor:
        groups = parameters.split(self.clients_at_once(features.numel(), features.device.type))
        found = [_forward(self._tensors(group), features.expand(len(group), *features.shape))[-1] for group in groups]
        return torch.cat(found).mT

    def _gradients(self, tensors: list[Tensor], batch: Batch) -> list[Gradient]:
        first, second, hidden, outputs = _forward(tensors, batch.features)
        error = self._output_error(outputs, batch)
        later = second.gradient(torch.bmm(error.mT, tensors[4]).transpose(0, 1).reshape(second.outputs.shape))
        return [first.gradient(later.input_error()), later, LinearGradient(hidden, error)]


def _forward(tensors: list[Tensor], images: Tensor) -> tuple[_Convolved, _Convolved, Tensor, Tensor]:
    """From clients × rows × images to both convolutions, and the last layer's input and output."""
    first = _Convolved.of(images.transpose(0, 1).flatten(1, 2), *tensors[:2])
    second = _Convolved.of(first.outputs, *tensors[2:4])
    hidden = second.outputs.reshape(images.shape[1], len(images), -1).permute(1, 2, 0)
    return first, second, hidden, product(tensors[4], hidden).add_(tensors[5])
