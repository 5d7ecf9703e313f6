"""What a user's module does besides computing: drawing random numbers, and remembering the data it saw."""

import copy

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.instancenorm import _InstanceNorm

from fedsemi.core.errors import InputError


def training_effects(module: nn.Module, features: Tensor) -> tuple[bool, list[str]]:
    """Whether a forward pass in training draws random numbers, and the names of the state that it changes."""
    trial = copy.deepcopy(module).train()
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        before = torch.get_rng_state()
        trial(features.clone())
        draws = not torch.equal(before, torch.get_rng_state())
    old = module.state_dict()
    changed = [
        name
        for name, new in trial.state_dict().items()
        if isinstance(new, Tensor) and not (name in old and torch.equal(old[name], new))
    ]
    # These renormalise only the rows that they look up, which one batch may not show.
    changed += [
        f"{name}.weight".lstrip(".")
        for name, layer in module.named_modules()
        if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.max_norm is not None
    ]
    return draws, changed


def settle_state(module: nn.Module, changed: list[str], private: bool, record_level: bool) -> list[str]:
    """Refuse state that would carry clients' data past the noise. Returns notes on the state that may stay."""
    layers = dict(module.train().named_modules())
    written = dict.fromkeys(name.rpartition(".")[0] for name in changed)
    parameters = dict(module.named_parameters(remove_duplicate=False))
    faults = [
        f"{_described(layer, layers)} {_fault(layers[layer], [name for name in changed if _in(name, layer)])}"
        for layer in written
        if private or any(name in parameters for name in changed if _in(name, layer))
    ]
    if record_level:
        faults += [
            f"{_described(name, layers)} mixes the rows of a batch, so no row's gradient can be clipped alone. "
            f"Replace it with {_replacement(layer)}."
            for name, layer in layers.items()
            if isinstance(layer, _BatchNorm) and layer.training and name not in written
        ]
    if faults:
        more = [f"... and {len(faults) - 5} more."] if len(faults) > 5 else []
        raise InputError("\n  ".join(["model.kind: this model cannot be audited as it is:", *faults[:5], *more]))
    for layer in layers.values():
        if isinstance(layer, _BatchNorm | _InstanceNorm) and layer.training:
            layer.momentum = 0.0
            layer.register_forward_pre_hook(_use_batch_statistics)
    if not written:
        return []
    names = ", ".join(_described(name, layers) for name in list(written)[:5])
    return [f"Buffers are not aggregated, and normalisation uses each batch's own statistics: {names}."]


def _use_batch_statistics(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
    # A lone value has no spread, and takes the starting statistics.
    layer.training = inputs[0].numel() > inputs[0].shape[1]


def _in(name: str, layer: str) -> bool:
    return name.rpartition(".")[0] == layer


def _described(name: str, layers: dict[str, nn.Module]) -> str:
    return f"{f'layer {name!r}' if name else 'the module'} ({type(layers[name]).__name__})"


def _fault(layer: nn.Module, names: list[str]) -> str:
    state = ", ".join(dict.fromkeys(name.rpartition(".")[2] for name in names))
    if isinstance(layer, _BatchNorm):
        fix = f"Replace it with {_replacement(layer)}, or move frozen layers to model.backbone."
    elif isinstance(layer, _InstanceNorm):
        fix = "Set track_running_stats=False."
    elif isinstance(layer, nn.Embedding | nn.EmbeddingBag):
        fix = "Set max_norm=None."
    else:
        fix = "Keep it fixed, or make it a trained parameter."
    return f"writes clients' data into {state}, which would be released without noise. {fix}"


def _replacement(layer: _BatchNorm) -> str:
    return f"nn.GroupNorm(1, {layer.num_features})"
