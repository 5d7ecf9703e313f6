"""Weights from a file. No format that is read here can run code."""

import pickle
from collections.abc import Mapping
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor, nn

from fedsemi.core.errors import InputError
from fedsemi.data.arrays import read_npz
from fedsemi.data.limits import check_file

# What Opacus and DataParallel put before every name.
_WRAPPERS = ("_module.", "module.")


def load_weights(module: nn.Module, path: Path, key: str = "model.weights", trained_only: bool = False) -> None:
    """With `trained_only`, the file may lack what is not trained, and may hold more than the module has."""
    own, given = module.state_dict(keep_vars=True), _read(path, key)
    if list(given) == [f"arr_{index}" for index in range(len(own))]:
        given = dict(zip(own, given.values(), strict=True))  # Flower's list of arrays.
    for prefix in _WRAPPERS:
        if own.keys().isdisjoint(given):
            given = {name.removeprefix(prefix): tensor for name, tensor in given.items()}
    if own.keys().isdisjoint(given):
        given = _matched_by_shape(own, given)
    if trained_only:
        own = {name: tensor for name, tensor in own.items() if tensor.requires_grad or name in given}
        given = {name: tensor for name, tensor in given.items() if name in own} or given
    # Tied weights are saved under one of their names.
    covered = {id(own[name]) for name in given if name in own}
    faults = [f"it lacks {name}" for name, tensor in own.items() if id(tensor) not in covered]
    for name, tensor in given.items():
        if name not in own:
            faults.append(f"the model has no {name}")
        elif tensor.shape != own[name].shape:
            faults.append(f"{name} is {list(tensor.shape)} where the model has {list(own[name].shape)}")
        elif not tensor.isfinite().all() and isinstance(own[name], nn.Parameter):
            faults.append(f"{name} is not finite")
    if faults:
        more = f"; and {len(faults) - 6} more" if len(faults) > 6 else ""
        raise InputError(
            f"{key}: {path} does not fit the model: {'; '.join(faults[:6])}{more}. "
            "Save the state dict of the model that model.kind builds."
        )
    module.load_state_dict(given, strict=False)


def _matched_by_shape(own: dict[str, Tensor], given: dict[str, Tensor]) -> dict[str, Tensor]:
    """Another program has other names for the same layers. Where no two shapes are alike, they identify them."""
    names = {tensor.shape: name for name, tensor in own.items()}
    if len(names) == len(own) == len(given) and {tensor.shape for tensor in given.values()} == set(names):
        return {names[tensor.shape]: tensor for tensor in given.values()}
    return given


def _read(path: Path, key: str) -> dict[str, Tensor]:
    check_file(path)
    suffix = path.suffix.lower()
    try:
        if suffix == ".npz":
            content = {name: torch.tensor(array) for name, array in read_npz(path).items()}
        elif suffix == ".safetensors":
            content = safetensors.torch.load_file(path)
        else:
            content = torch.load(path, "cpu", weights_only=True)
    except InputError:
        raise
    except pickle.UnpicklingError:
        raise InputError(
            f"{key}: {path} holds more than tensors, and loading it could run code. "
            "Save module.state_dict(), not the module."
        ) from None
    except Exception as error:  # Each of these readers fails on a damaged file in ways of its own.
        raise InputError(f"{key}: {path} cannot be read: {error!s:.200}. Save it again.") from None
    if not isinstance(content, Mapping) or not all(isinstance(item, Tensor) for item in content.values()):
        raise InputError(f"{key}: {path} is not a state dict. Save module.state_dict() alone.")
    return {str(name): tensor for name, tensor in content.items()}
