"""Fitting a scenario's model to its data: built-in or the user's, with its weights, loss and frozen layers."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor, nn

from fedsemi.data.encoding import scaled
from fedsemi.data.split import Split
from fedsemi.errors import InputError
from fedsemi.models.backbone import extract, frozen_layers
from fedsemi.simulator.channels_last import suits_channels_last
from fedsemi.models.model import Model, build_model, state_fingerprint, trained_parameters
from fedsemi.models.own_layers import settle_state, training_effects
from fedsemi.models.own_loss import own_loss
from fedsemi.models.own_model import call_factory, default_loss, takes_tokens, tried
from fedsemi.models.per_example import hooks_agree
from fedsemi.models.weights import load_weights
from fedsemi.notes import Note
from fedsemi.scenario.inputs import located
from fedsemi.scenario.schema import Scenario
from fedsemi.seeds import seeded_globals
from fedsemi.usercode import load_object, source_fingerprint, users_code

_PROBE_ROWS = 5


@dataclass(frozen=True)
class Assembly:
    model: Model
    split: Split
    """With its features as the first layer takes them."""
    frozen: nn.Module | None = None
    """The layers before `model`."""
    frozen_fingerprint: str = ""

    @property
    def frozen_parameters(self) -> int:
        tensors = [*self.model.module.parameters(), *(self.frozen.parameters() if self.frozen else ())]
        return sum(tensor.numel() for tensor in tensors if not tensor.requires_grad)


def assemble(scenario: Scenario, split: Split) -> Assembly:
    settings, base = scenario.model, scenario.base_folder
    if not settings.code and settings.weights is None:
        split = _for_built_in(scenario, split)
        return Assembly(_built_in(scenario, split, split.features.shape[1:]), split)
    # Imports come first, so that what they draw does not move the starting weights.
    with seeded_globals(scenario.seed, "import"):
        for key, spec in settings.code.items():
            load_object(spec, base, key)
    with seeded_globals(scenario.seed, "model"), torch.device("cpu"):
        return _assemble_own(scenario, split)


def _assemble_own(scenario: Scenario, split: Split) -> Assembly:
    settings, base = scenario.model, scenario.base_folder
    name, own = f"model.kind ({settings.kind})", "model.kind" in settings.code
    classes = None if split.classes is None else len(split.classes)
    frozen: list[nn.Module] = []

    def built(key: str, row_shape: tuple[int, ...]) -> nn.Module:
        return call_factory(settings.code[key], base, key, row_shape, classes or 1)

    if settings.backbone:
        backbone = built("model.backbone", split.features.shape[1:])
        split = _for_module(scenario, split, backbone)
        features, labels = _probe(split)
        frozen.append(tried(backbone, features, f"model.backbone ({settings.backbone})").requires_grad_(False))
        features = torch.from_numpy(extract(frozen[0], features.numpy(), "model.backbone"))
        shape = tuple(features.shape[1:])
        module = built("model.kind", shape) if own else _built_in(scenario, split, shape).module
    elif own:
        module = built("model.kind", split.features.shape[1:])
        split = _for_module(scenario, split, module)
        features, labels = _probe(split)
    else:
        split = _for_built_in(scenario, split)
        module = _built_in(scenario, split, split.features.shape[1:]).module
        features, labels = _probe(split)

    # Lazy layers get their shapes in the first pass, so the weights follow it.
    as_built, module = module, tried(module, features, name)
    if settings.weights is not None:
        load_weights(as_built, located(settings.weights, base))
    if not trained_parameters(module):
        raise InputError(f"{name} has no trainable parameter. Set requires_grad on those to train.")
    with users_code(name):
        if count := frozen_layers(module, features, len(split.labels)):
            assert isinstance(module, nn.Sequential)
            frozen.append(module[:count].eval())
            module, features = module[count:], frozen[-1](features)
        model, notes = _checked(scenario, module, features, labels, classes)
    code = "".join(source_fingerprint(spec, base) for spec in settings.code.values())
    if not frozen:
        return Assembly(replace(model, code=code), _noted(split, *notes))
    notes.append(f"The frozen layers run once, and turn each row into {features[0].numel():,} features.")
    front = nn.Sequential(*frozen)
    code += f"{count}{state_fingerprint(front)}"
    return Assembly(replace(model, code=code), _noted(split, *notes), front, code)


def _checked(
    scenario: Scenario, module: nn.Module, features: Tensor, labels: Tensor, classes: int | None
) -> tuple[Model, list[str]]:
    settings, name = scenario.model, f"model.kind ({scenario.model.kind})"
    stochastic, changed = training_effects(module, features)
    notes = settle_state(module, changed, scenario.privacy.mechanism != "none", scenario.record_level)
    with torch.enable_grad():
        outputs = module.eval()(features.clone())
        if not outputs.requires_grad or outputs.shape[:1] != labels.shape:
            raise InputError(
                f"{name} should return one entry for each row, computed from its trainable parameters. For "
                f"{len(labels)} rows it gave the shape {list(outputs.shape)}"
                f"{'' if outputs.requires_grad else ' with no gradient'}."
            )
        loss = (
            own_loss(settings.loss, scenario.base_folder, outputs, labels)
            if settings.loss
            else default_loss(outputs, len(labels), classes, name)
        )
        model = Model(module, loss, stochastic, channels_last=suits_channels_last(module, features))
        if scenario.record_level and not hooks_agree(model, features, labels):
            model = replace(model, hooks_work=False)
            notes.append("Opacus's hooks do not fit this model, so DP-SGD takes gradients row by row, slowly.")
    return model, notes


def _built_in(scenario: Scenario, split: Split, row_shape: tuple[int, ...]) -> Model:
    return build_model(scenario.model, row_shape, len(split.classes) if split.classes else None, scenario.seed)


def _probe(split: Split) -> tuple[Tensor, Tensor]:
    """A few rows to try a module on. Among integers, those with the extremes, which an embedding must hold."""
    rows = np.resize(split.reference, _PROBE_ROWS)
    if split.features.dtype == np.int64:
        rows[:2] = np.array([split.features.argmin(), split.features.argmax()]) // split.features[0].size
    return torch.tensor(split.features[rows]), torch.tensor(split.labels[rows])


def _for_module(scenario: Scenario, split: Split, module: nn.Module) -> Split:
    sample = _probe(split)[0]
    if torch.equal(sample, sample.long()) and takes_tokens(module, sample):
        tokens = split.features.astype(np.int64, copy=False)
        if np.array_equal(tokens, split.features):
            return _noted(replace(split, features=tokens), "The features reach the model as integer tokens.")
    return _real(scenario, split)


def _real(scenario: Scenario, split: Split) -> Split:
    if split.features.dtype == np.float32:
        return split
    notes: list[Note] = []
    features = scaled(split.features, split.reference, scenario.data, notes)
    return replace(split, features=features, notes=(*split.notes, *notes))


def _for_built_in(scenario: Scenario, split: Split) -> Split:
    """`cnn` takes channels × height × width; images also come flat, without a channel, or with it last."""
    split = _real(scenario, split)
    features, shape = split.features, split.features.shape[1:]
    side = math.isqrt(shape[0])
    if scenario.model.kind != "cnn":
        return split
    if len(shape) == 1 and side**2 == shape[0] and side >= 8:
        features = features.reshape(-1, 1, side, side)
    elif len(shape) == 2:
        features = features[:, None]
    elif len(shape) == 3 and shape[2] <= 4 < shape[0]:
        features = features.transpose(0, 3, 1, 2).copy()
    else:
        return split
    note = f"Rows of shape {list(shape)} are taken as images of {list(features.shape[1:])}."
    return _noted(replace(split, features=features), note)


def _noted(split: Split, *notes: str) -> Split:
    return replace(split, notes=(*split.notes, *map(Note, notes))) if notes else split
