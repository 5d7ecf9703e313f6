"""A model as one flat vector of its trainable parameters."""

import copy
import hashlib
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from fedsemi.core.errors import InputError
from fedsemi.core.seeds import numpy_rng
from fedsemi.models.cnn import Cnn
from fedsemi.models.own_loss import OwnLoss
from fedsemi.models.settings import ModelSettings

# From outputs and labels to one loss per row.
Loss = Callable[[Tensor, Tensor], Tensor]
MAX_BUILT_IN_PARAMETERS = 250_000_000


def cross_entropy(outputs: Tensor, labels: Tensor) -> Tensor:
    return functional.cross_entropy(outputs, labels, reduction="none")


def squared_error(outputs: Tensor, labels: Tensor) -> Tensor:
    return (outputs.reshape(labels.shape) - labels).square()


@dataclass(frozen=True)
class Model:
    module: nn.Module
    loss: Loss
    stochastic: bool = False
    """Whether training draws from torch's global generator, as dropout does. Threads cannot share that."""
    hooks_work: bool = True
    """Whether Opacus's hooks give this module's per-example gradients."""
    code: str = ""
    """A hash of the user's code and frozen layers. Empty for a built-in model."""

    @cached_property
    def shapes(self) -> dict[str, torch.Size]:
        return {name: tensor.shape for name, tensor in self.module.named_parameters() if tensor.requires_grad}

    @cached_property
    def size(self) -> int:
        return sum(shape.numel() for shape in self.shapes.values())

    @cached_property
    def fingerprint(self) -> str:
        return hashlib.sha256(f"{self.shapes}{state_fingerprint(self.module)}{self.code}".encode()).hexdigest()

    def on(self, device: torch.device) -> "Model":
        """The module moves in place."""
        self.module.to(device)
        return replace(self, loss=self.loss.on(device)) if isinstance(self.loss, OwnLoss) else self

    def parameters_of(self, module: nn.Module) -> Tensor:
        return self.flat(dict(module.named_parameters())).detach()

    def flat(self, named: dict[str, Tensor]) -> Tensor:
        return torch.cat([named[name].reshape(-1) for name in self.shapes])

    def named(self, flat: Tensor) -> dict[str, Tensor]:
        """Views of `flat` by parameter name. Leading dimensions are kept."""
        parts = flat.split([shape.numel() for shape in self.shapes.values()], -1)
        return {
            name: part.reshape(flat.shape[:-1] + shape)
            for (name, shape), part in zip(self.shapes.items(), parts, strict=True)
        }

    def instance(self, flat: Tensor) -> nn.Module:
        """A module of the caller's own with these parameters. Frozen ones are shared, not copied."""
        return self._with_values({name: part.clone() for name, part in self.named(flat).items()})

    def sharing(self, flat: Tensor) -> nn.Module:
        """Like `instance`, but its trained parameters are views of `flat`."""
        return self._with_values(self.named(flat))

    def _with_values(self, values: dict[str, Tensor]) -> nn.Module:
        copies = {
            id(tensor): nn.Parameter(values[name]) if name in values else tensor
            for name, tensor in self.module.named_parameters()
        }
        return copy.deepcopy(self.module, copies)


def trained_parameters(module: nn.Module) -> list[Tensor]:
    return [tensor for tensor in module.parameters() if tensor.requires_grad]


def state_fingerprint(module: nn.Module) -> str:
    digest = hashlib.sha256()
    for tensor in (*module.parameters(), *module.buffers()):
        digest.update(tensor.detach().cpu().contiguous().numpy().data)
    return digest.hexdigest()


def build_model(settings: ModelSettings, row_shape: tuple[int, ...], classes: int | None, seed: int) -> Model:
    """A built-in model for rows of this shape. `classes` is None for a continuous label."""
    if settings.kind == "linear" and classes is not None:
        raise InputError('model.kind: "linear" is for a continuous label, and this data has classes. Use "softmax".')
    if settings.kind == "softmax" and classes is None:
        raise InputError('model.kind: "softmax" is for classes, and this label is continuous. Use "linear".')
    outputs = classes or 1
    with torch.random.fork_rng(devices=[]), torch.device("cpu"):
        torch.default_generator.manual_seed(int(numpy_rng(seed, "model").integers(2**62)))
        if settings.kind == "cnn":
            module: nn.Module = Cnn.of(row_shape, outputs)
        else:
            module = _linear_stack(
                [math.prod(row_shape), *(settings.hidden if settings.kind == "mlp" else []), outputs]
            )
    return Model(module, squared_error if classes is None else cross_entropy)


def _linear_stack(widths: list[int]) -> nn.Module:
    if (size := sum((inputs + 1) * outputs for inputs, outputs in pairwise(widths))) > MAX_BUILT_IN_PARAMETERS:
        raise InputError(
            f"model.hidden: layers of widths {widths} have {size:,} parameters, and the limit is "
            f"{MAX_BUILT_IN_PARAMETERS:,}. Use narrower layers."
        )
    layers: list[nn.Module] = [nn.Flatten()]
    for inputs, outputs in pairwise(widths):
        layers += [nn.Linear(inputs, outputs), nn.ReLU()]
    return nn.Sequential(*layers[:-1])
