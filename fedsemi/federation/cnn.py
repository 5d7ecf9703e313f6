"""The built-in convolutional network, and its fastest layouts on a CPU."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from fedsemi.errors import InputError
from fedsemi.federation.products import WIDE_VECTORS

# Below this many pixels in a batch, converting to the blocked layout costs more than it saves.
_BLOCKED_PIXELS = 2**13


class Cnn(nn.Sequential):
    """Pooling before the ReLU gives the same function for a quarter of the ReLU's work."""

    @classmethod
    def of(cls, row_shape: tuple[int, ...], outputs: int) -> "Cnn":
        if len(row_shape) != 3 or min(row_shape[1:]) < 4:
            raise InputError(
                f'model.kind: "cnn" needs images of at least 4 × 4, and rows have the shape {row_shape}. Use "mlp".'
            )
        channels, height, width = row_shape
        return cls(
            nn.Conv2d(channels, 16, 3, padding=1),
            nn.MaxPool2d(2),
            nn.ReLU(),
            nn.Conv2d(16, 32, 3, padding=1),
            nn.MaxPool2d(2),
            nn.ReLU(),
            nn.Flatten(),
            nn.Linear(32 * (height // 4) * (width // 4), outputs),
        )

    def quick_forward(self, images: Tensor) -> Tensor:
        """The same function as `forward`, but without hooks or second derivatives."""
        blocked = WIDE_VECTORS and images.is_cpu and images[:, 0].numel() >= _BLOCKED_PIXELS
        return self._blocked(images) if blocked else self._channels_last(images)

    def _blocked(self, images: Tensor) -> Tensor:
        """In oneDNN's own layout, where 16 channels fill one vector register."""
        first, pool, relu, second, _, _, flatten, linear = self
        pooled = pool(second(relu(pool(first(images.to_mkldnn())))))
        return linear(flatten(relu(pooled.to_dense())))

    def _channels_last(self, images: Tensor) -> Tensor:
        layers: list[Any] = list(self)
        first, pool, relu, second, _, _, _, linear = layers
        # The bias commutes with pooling too.
        hidden = pool(functional.conv2d(images, _last(first.weight), padding=1)) + first.bias[:, None, None]
        hidden = relu(pool(functional.conv2d(relu(hidden), _last(second.weight), second.bias, padding=1)))
        # Reordering the weights is cheaper than reordering a batch and its gradient.
        weight = linear.weight.unflatten(1, (hidden.shape[1], -1)).mT.flatten(1)
        return functional.linear(hidden.permute(0, 2, 3, 1).flatten(1), weight, linear.bias)


def _last(weight: Tensor) -> Tensor:
    return weight.to(memory_format=torch.channels_last)
