"""The built-in convolutional network."""

from torch import nn

from fedsemi.core.errors import InputError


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
