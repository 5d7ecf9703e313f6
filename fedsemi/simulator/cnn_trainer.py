"""Many clients of the built-in CNN at once. A convolution is a batched product with the images' 3 × 3 patches.

Images are indexed as (clients · rows) × channels × height × width, with the channels last in memory.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.linalg import vector_norm
from torch.nn import functional

from fedsemi.models.cnn import Cnn
from fedsemi.models.model import Model, cross_entropy, squared_error
from fedsemi.simulator.batches import Batch
from fedsemi.simulator.stack_trainer import Gradient, LinearGradient, StackTrainer, product
from fedsemi.simulator.trainer import rough_step_seconds

# A step holds about so many values for each pixel.
_VALUES_PER_PIXEL = 128
# Patches are copied in runs along whichever is longer: from so many channels on those, and otherwise an image's rows.
_MANY_CHANNELS = 8


@dataclass(frozen=True)
class _Convolved:
    """A convolution, its pooling and its ReLU."""

    patches: Tensor
    convolved: Tensor
    chosen: Tensor
    outputs: Tensor

    @classmethod
    def of(cls, images: Tensor, weight: Tensor, bias: Tensor) -> "_Convolved":
        clients, patches = len(weight), _patches(images, len(weight))
        convolved = torch.bmm(patches, weight.permute(0, 1, 3, 4, 2).flatten(2).mT)
        convolved = convolved.view(len(images), *images.shape[2:], -1).permute(0, 3, 1, 2)
        pooled, chosen = functional.max_pool2d(convolved, 2, 2, return_indices=True)
        # The bias commutes with pooling, which leaves it a quarter of the values.
        pooled.permute(0, 2, 3, 1).view(clients, -1, bias.shape[1]).add_(bias.mT).relu_()
        return cls(patches, convolved, chosen, pooled)

    def backward(self, error: Tensor) -> tuple["_ConvolutionGradient", Tensor]:
        """With the error before pooling. Each row's own gradient costs no more than their sum would."""
        error, clients = self.outputs.sign().mul_(error), len(self.patches)
        window = [2, 2], [2, 2], [0, 0], [1, 1], False
        spread = torch.ops.aten.max_pool2d_with_indices_backward(error, self.convolved, *window, self.chosen)
        by_row = self.patches.unflatten(1, (len(error) // clients, -1)).flatten(0, 1)
        by_kernel = torch.bmm(by_row.mT, spread.flatten(2).mT).flatten(1)
        return _ConvolutionGradient(
            *(part.unflatten(0, (clients, -1)) for part in (by_kernel, error.sum((2, 3))))
        ), spread


@dataclass(frozen=True)
class _ConvolutionGradient:
    """Each part is clients × rows × values."""

    by_kernel: Tensor
    by_bias: Tensor

    def squares(self) -> Tensor:
        return vector_norm(self.by_kernel, dim=2).square_().add_(self.by_bias.square().sum(2))

    def descend(self, weight: Tensor, bias: Tensor, factors: Tensor | None, rate: float) -> None:
        parts = self.by_kernel, self.by_bias
        by_kernel, by_bias = (part.sum(1, keepdim=True) if factors is None else factors @ part for part in parts)
        weight.sub_(by_kernel.view(len(weight), 3, 3, -1, weight.shape[1]).permute(0, 4, 3, 1, 2), alpha=rate)
        bias.sub_(by_bias.mT, alpha=rate)


def _patches(images: Tensor, clients: int) -> Tensor:
    """As clients × (rows · pixels) × (3 · 3 · channels)."""
    padded, size = functional.pad(images, (1, 1, 1, 1)).unflatten(0, (clients, -1)), 9 * images.shape[1]
    patches = padded.unfold(3, 3, 1).unfold(4, 3, 1).permute(0, 1, 3, 4, 5, 6, 2)
    if images.shape[1] < _MANY_CHANNELS:
        return patches.permute(0, 4, 5, 6, 1, 2, 3).reshape(clients, size, -1).mT
    return patches.reshape(clients, -1, size)


def _input_error(error: Tensor, weight: Tensor) -> Tensor:
    """Each client is one group of a convolution: the error's patches would be twice the size of the input's."""
    clients, kernel = len(weight), weight.flatten(0, 1).to(memory_format=torch.channels_last)
    grouped = error.unflatten(0, (clients, -1)).permute(1, 3, 4, 0, 2).flatten(3).permute(0, 3, 1, 2)
    found = functional.conv_transpose2d(grouped, kernel, padding=1, groups=clients)
    return found.unflatten(1, (clients, -1)).transpose(0, 1).flatten(0, 1)


class CnnTrainer(StackTrainer):
    @staticmethod
    def handles(model: Model) -> bool:
        return isinstance(model.module, Cnn) and model.loss in (cross_entropy, squared_error)

    def clients_at_once(self, batch_values: int, device_type: str) -> int:
        return super().clients_at_once(_VALUES_PER_PIXEL * batch_values, device_type)

    def step_seconds(self, rows: int, private: bool) -> float:
        return rough_step_seconds(self.model.size, rows, private)

    def outputs(self, parameters: Tensor, features: Tensor) -> Tensor:
        groups = parameters.split(self.clients_at_once(features.numel(), features.device.type))
        found = [_forward(self._tensors(group), features.expand(len(group), *features.shape))[-1] for group in groups]
        return torch.cat(found).mT

    def _gradients(self, tensors: list[Tensor], batch: Batch) -> list[Gradient]:
        first, second, hidden, outputs = _forward(tensors, batch.features)
        error = self._output_error(outputs, batch)
        later, spread = second.backward(torch.bmm(error.mT, tensors[4]).view(second.outputs.shape))
        return [first.backward(_input_error(spread, tensors[2]))[0], later, LinearGradient(hidden, error)]


def _forward(tensors: list[Tensor], images: Tensor) -> tuple[_Convolved, _Convolved, Tensor, Tensor]:
    """From clients × rows × images to both convolutions, and the last layer's input and output."""
    first = _Convolved.of(images.flatten(0, 1), *tensors[:2])
    second = _Convolved.of(first.outputs, *tensors[2:4])
    hidden = second.outputs.reshape(*images.shape[:2], -1).mT
    return first, second, hidden, product(tensors[4], hidden).add_(tensors[5])
