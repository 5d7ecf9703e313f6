"""Fitting a scenario's model to its data: built-in or the user's, with its weights, loss and frozen layers."""

import math
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from fedsemi.core.errors import InputError
from fedsemi.core.notes import Note
from fedsemi.core.seeds import seeded_globals
from fedsemi.core.usercode import load_object, source_fingerprint, users_code
from fedsemi.data.encoding import scaled
from fedsemi.data.settings import Data, located
from fedsemi.data.split import Split
from fedsemi.models.backbone import extract, frozen_layers
from fedsemi.models.language import LanguageModel, own_row_loss
from fedsemi.models.model import Model, build_model, state_fingerprint, trained_parameters
from fedsemi.models.own_layers import settle_state, training_effects
from fedsemi.models.own_loss import own_loss
from fedsemi.models.own_model import call_factory, default_loss, takes_tokens, tried
from fedsemi.models.per_example import hooks_agree
from fedsemi.models.pretrained import Tokeniser, load_pretrained, predicted_tokens, vmap_agrees
from fedsemi.models.settings import ModelSettings
from fedsemi.models.weights import load_weights

# Unlike any usual width or number of classes, so that a mixed-up dimension shows.
_PROBE_ROWS = 5
# The digits are the smallest images in use, and RGBA has the most channels.
_LEAST_SIDE, _MOST_CHANNELS = 8, 4


@dataclass(frozen=True)
class Recipe:
    """All that a model is built from, but the data itself."""

    model: ModelSettings
    data: Data
    base: Path
    seed: int
    private: bool
    """Whether the mechanism claims any privacy."""
    record_level: bool


@dataclass(frozen=True)
class Assembly:
    model: Model
    split: Split
    """With its features as the first layer takes them."""
    frozen: nn.Module | None = None
    """The layers before `model`."""
    frozen_fingerprint: str = ""
    tokeniser: Tokeniser | None = None

    @property
    def frozen_parameters(self) -> int:
        tensors = [*self.model.module.parameters(), *(self.frozen.parameters() if self.frozen else ())]
        return sum(tensor.numel() for tensor in tensors if not tensor.requires_grad)


def assemble(recipe: Recipe, split: Split) -> Assembly:
    settings, base = recipe.model, recipe.base
    if settings.pretrained is not None:
        with seeded_globals(recipe.seed, "model"), torch.device("cpu"):
            return _assemble_language(recipe, split)
    if not settings.code and settings.weights is None:
        split = _for_built_in(recipe, split)
        return Assembly(_built_in(recipe, split, split.features.shape[1:]), split)
    # Imports come first, so that what they draw does not move the starting weights.
    with seeded_globals(recipe.seed, "import"):
        for key, spec in settings.code.items():
            load_object(spec, base, key)
    with seeded_globals(recipe.seed, "model"), torch.device("cpu"):
        return _assemble_own(recipe, split)


def _assemble_language(recipe: Recipe, split: Split) -> Assembly:
    settings = recipe.model
    if not split.texts:
        raise InputError(f"data.language_column: {recipe.data.source} is no table. Give a table or a data frame.")
    module, tokeniser = load_pretrained(settings, recipe.base)
    if settings.weights is not None:
        load_weights(module, located(settings.weights, recipe.base), trained_only=True)
    tokens, cut = tokeniser(split.texts)
    labels = predicted_tokens(tokens)
    if not (labels[split.reference].any() and labels[split.test].any()):
        raise InputError(
            f"model.kind: the tokeniser of {settings.pretrained} finds no tokens to predict in data.language_column. "
            "Save the model with its tokeniser, and name a column of sentences."
        )
    model = LanguageModel(
        module,
        own_row_loss,
        row_tokens=float(labels[split.reference].mean()),
        vmaps=bool(settings.lora_rank) and vmap_agrees(module),
    )
    notes = [f"{cut:,} texts are cut to their first {tokeniser.width - 1:,} tokens (model.max_tokens)."] * bool(cut)
    return Assembly(
        model, _noted(replace(split, features=tokens, labels=labels, texts=()), *notes), tokeniser=tokeniser
    )


def _assemble_own(recipe: Recipe, split: Split) -> Assembly:
    settings, base = recipe.model, recipe.base
    name, own = f"model.kind ({settings.kind})", "model.kind" in settings.code
    classes = None if split.classes is None else len(split.classes)
    frozen: list[nn.Module] = []

    def built(key: str, row_shape: tuple[int, ...]) -> nn.Module:
        return call_factory(settings.code[key], base, key, row_shape, classes or 1)

    if settings.backbone:
        backbone = built("model.backbone", split.features.shape[1:])
        split = _for_module(recipe, split, backbone)
        features, labels = _probe(split)
        frozen.append(tried(backbone, features, f"model.backbone ({settings.backbone})").requires_grad_(False))
        features = torch.from_numpy(extract(frozen[0], features.numpy(), "model.backbone"))
        shape = tuple(features.shape[1:])
        module = built("model.kind", shape) if own else _built_in(recipe, split, shape).module
    elif own:
        module = built("model.kind", split.features.shape[1:])
        split = _for_module(recipe, split, module)
        features, labels = _probe(split)
    else:
        split = _for_built_in(recipe, split)
        module = _built_in(recipe, split, split.features.shape[1:]).module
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
        model, notes = _checked(recipe, module, features, labels, classes)
    code = "".join(source_fingerprint(spec, base) for spec in settings.code.values())
    if not frozen:
        return Assembly(replace(model, code=code), _noted(split, *notes))
    notes.append(f"The frozen layers run once, and turn each row into {features[0].numel():,} features.")
    front = nn.Sequential(*frozen)
    code += f"{count}{state_fingerprint(front)}"
    return Assembly(replace(model, code=code), _noted(split, *notes), front, code)


def _checked(
    recipe: Recipe, module: nn.Module, features: Tensor, labels: Tensor, classes: int | None
) -> tuple[Model, list[str]]:
    settings, name = recipe.model, f"model.kind ({recipe.model.kind})"
    stochastic, changed = training_effects(module, features)
    notes = settle_state(module, changed, recipe.private, recipe.record_level)
    with torch.enable_grad():
        outputs = module.eval()(features.clone())
        if not outputs.requires_grad or outputs.shape[:1] != labels.shape:
            raise InputError(
                f"{name} should return one entry for each row, computed from its trainable parameters. For "
                f"{len(labels)} rows it gave the shape {list(outputs.shape)}"
                f"{'' if outputs.requires_grad else ' with no gradient'}."
            )
        loss = (
            own_loss(settings.loss, recipe.base, outputs, labels)
            if settings.loss
            else default_loss(outputs, len(labels), classes, name)
        )
        model = Model(module, loss, stochastic)
        if recipe.record_level and not hooks_agree(model, features, labels):
            model = replace(model, hooks_work=False)
            notes.append("Opacus's hooks do not fit this model, so DP-SGD takes gradients row by row, slowly.")
    return model, notes


def _built_in(recipe: Recipe, split: Split, row_shape: tuple[int, ...]) -> Model:
    return build_model(recipe.model, row_shape, len(split.classes) if split.classes else None, recipe.seed)


def _probe(split: Split) -> tuple[Tensor, Tensor]:
    """A few rows to try a module on. Among integers, those with the extremes, which an embedding must hold."""
    rows = np.resize(split.reference, _PROBE_ROWS)
    if split.features.dtype == np.int64:
        rows[:2] = np.array([split.features.argmin(), split.features.argmax()]) // split.features[0].size
    return torch.tensor(split.features[rows]), torch.tensor(split.labels[rows])


def _for_module(recipe: Recipe, split: Split, module: nn.Module) -> Split:
    sample = _probe(split)[0]
    if torch.equal(sample, sample.long()) and takes_tokens(module, sample):
        tokens = split.features.astype(np.int64, copy=False)
        if np.array_equal(tokens, split.features):
            return _noted(replace(split, features=tokens), "The features reach the model as integer tokens.")
    return _real(recipe, split)


def _real(recipe: Recipe, split: Split) -> Split:
    if split.features.dtype == np.float32:
        return split
    notes: list[Note] = []
    features = scaled(split.features, split.reference, recipe.data, notes)
    return replace(split, features=features, notes=(*split.notes, *notes))


def _for_built_in(recipe: Recipe, split: Split) -> Split:
    """`cnn` takes channels × height × width; images also come flat, without a channel, or with it last."""
    split = _real(recipe, split)
    features, shape = split.features, split.features.shape[1:]
    side = math.isqrt(shape[0])
    if recipe.model.kind != "cnn":
        return split
    if len(shape) == 1 and side**2 == shape[0] and side >= _LEAST_SIDE:
        features = features.reshape(-1, 1, side, side)
    elif len(shape) == 2:
        features = features[:, None]
    elif len(shape) == 3 and shape[2] <= _MOST_CHANNELS < shape[0]:
        features = features.transpose(0, 3, 1, 2).copy()
    else:
        return split
    note = f"Rows of shape {list(shape)} are taken as images of {list(features.shape[1:])}."
    return _noted(replace(split, features=features), note)


def _noted(split: Split, *notes: str) -> Split:
    return replace(split, notes=(*split.notes, *map(Note, notes))) if notes else split
