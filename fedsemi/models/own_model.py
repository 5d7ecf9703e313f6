"""A user's own module: building it, and trying it on a few rows before anything trains."""

import inspect
import math
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

from fedsemi.core.errors import InputError
from fedsemi.core.usercode import load_object, users_code, users_traceback
from fedsemi.models.model import Loss, cross_entropy, squared_error


class MainOutput(nn.Module):
    """Takes the logits from a module that returns more, as Hugging Face's do."""

    def __init__(self, inner: nn.Module) -> None:
        super().__init__()
        self.inner = inner

    def forward(self, features: Tensor) -> Tensor:
        result = self.inner(features)
        return result["logits"] if isinstance(result, Mapping) else result[0]


def binary_cross_entropy(outputs: Tensor, labels: Tensor) -> Tensor:
    logits = outputs.reshape(labels.shape)
    return functional.binary_cross_entropy_with_logits(logits, labels.to(logits.dtype), reduction="none")


def call_factory(spec: str, base: Path, key: str, row_shape: tuple[int, ...], outputs: int) -> nn.Module:
    """The module that `spec` builds, in single precision on the CPU. Arguments are passed by their names."""
    factory = load_object(spec, base, key)
    if isinstance(factory, nn.Module) or not callable(factory):
        raise InputError(f"{key}: {spec} is a {type(factory).__name__}. Name a function or class that builds one.")
    width = math.prod(row_shape)
    offered = {"input_shape": row_shape, "num_features": width, "num_classes": outputs}
    required = [
        name
        for name, parameter in inspect.signature(factory).parameters.items()
        if parameter.default is parameter.empty
        and parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    ]
    if unknown := [name for name in required if name not in offered]:
        raise InputError(
            f"{key}: {spec} needs {', '.join(unknown)}, which fedsemi cannot supply. "
            f"Give defaults, or ask for any of: {', '.join(offered)}."
        )
    with users_code(f"{key} ({spec})"):
        module = factory(**{name: offered[name] for name in required})
    if not isinstance(module, nn.Module):
        raise InputError(f"{key}: {spec} returned a {type(module).__name__}. Return a torch.nn.Module.")
    for layer in module.modules():
        if isinstance(layer, nn.Embedding | nn.EmbeddingBag):
            layer.sparse = False  # Updates are dense vectors.
    return module.to("cpu", torch.float32)


def takes_tokens(module: nn.Module, features: Tensor) -> bool:
    """Whether these whole numbers should reach the module as integers."""
    embeds = any(isinstance(layer, nn.Embedding | nn.EmbeddingBag) for layer in module.modules())
    if _failure(module, features.long() if embeds else features.float()) is None:
        return embeds
    # If neither kind works, the error to show is the one for the likelier kind.
    return embeds != (_failure(module, features.float() if embeds else features.long()) is None)


def tried(module: nn.Module, features: Tensor, name: str) -> nn.Module:
    """The module, once it has run on these rows, made to return a tensor."""
    if error := _failure(module, features):
        kind = str(features.dtype).removeprefix("torch.")
        raise InputError(
            f"{name} failed on a {kind} batch of shape {list(features.shape)}. Make it fit the data.\n"
            f"{users_traceback(error)}"
        ) from error
    with torch.no_grad():
        result = module(features.clone())
    if isinstance(result, Tensor):
        return module
    if isinstance(result, Mapping) and "logits" in result:
        return MainOutput(module)
    if isinstance(result, tuple | list) and result and isinstance(result[0], Tensor):
        return MainOutput(module)
    raise InputError(f"{name} returned a {type(result).__name__}. Return a tensor with one entry for each row.")


def default_loss(outputs: Tensor, rows: int, classes: int | None, name: str) -> Loss:
    if outputs.shape in ((rows,), (rows, 1)) and classes in (None, 2):
        return squared_error if classes is None else binary_cross_entropy
    if classes is not None and outputs.dim() == 2 and len(outputs) == rows and outputs.shape[1] >= classes:
        return cross_entropy
    need = "one value" if classes is None else f"a logit for each of the {classes} classes"
    raise InputError(
        f"{name} returns the shape {list(outputs.shape)} for {rows} rows, and each row needs {need}. "
        "Change its last layer, or name a model.loss."
    )


def _failure(module: nn.Module, features: Tensor) -> Exception | None:
    try:
        with torch.no_grad():
            module.eval()(features.clone())
    except Exception as error:
        return error
    return None
