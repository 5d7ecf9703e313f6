"""The `[data]` and `[model]` tables."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from fedsemi.scenario.table import MAX_CLIENTS, Count, Positive, Problem, Table, Whole

NAMED_SOURCES = ("digits", "synthetic", "fashion-mnist")
NAMED_MODELS = ("softmax", "linear", "mlp", "cnn")


class Data(Table):
    """The data set and its division among clients."""

    source: str = "fashion-mnist"
    """`digits`, `synthetic` or `fashion-mnist`."""
    clients: Annotated[Count, Field(le=MAX_CLIENTS)] = 100
    """The population."""
    partition: Literal["iid", "dirichlet", "natural"] = "iid"
    """How rows go to clients. `dirichlet` where `alpha` is given."""
    alpha: Positive = 0.5
    """The Dirichlet concentration. Smaller means more skew, in labels and in size."""
    reference: Annotated[float, Field(gt=0, lt=1)] = 0.2
    """The auditor's share of the training rows: canaries, mock clients and pre-training."""
    rows: Annotated[Count, Field(le=10_000_000)] = 10_000
    """Rows of the `synthetic` source."""
    features: Annotated[Count, Field(le=100_000)] = 20
    """Features of the `synthetic` source."""
    classes: Annotated[Whole, Field(ge=0, le=10_000)] = 10
    """Classes of the `synthetic` source; 0, the default with the `linear` model, gives a continuous label."""


class Model(Table):
    """The model that the federation trains."""

    kind: str = "softmax"
    """`softmax`, `linear` (regression), `mlp` or `cnn`."""
    hidden: list[Count] = Field(default=[128], min_length=1)
    """Widths of the `mlp`'s hidden layers."""
    pretrain_epochs: Annotated[Whole, Field(ge=0, le=10_000)] = 0
    """Epochs of plain SGD on the reference share, before the private rounds."""


def resolve_data(data: Data, model: Model) -> Data:
    return data.with_defaults(
        partition="dirichlet" if data.states("alpha") else "iid", classes=0 if model.kind == "linear" else 10
    )


def uses_files(data: Data, model: Model) -> bool:
    """Whether these tables name a path or module, which is looked up from the scenario's base."""
    return data.source not in NAMED_SOURCES or model.kind not in NAMED_MODELS


def input_problems(data: Data, model: Model, base: Path) -> Iterator[Problem]:
    if data.source not in NAMED_SOURCES:
        yield Problem("data.source", f"no source {data.source!r}. Use one of: {', '.join(NAMED_SOURCES)}.")
    if model.kind not in NAMED_MODELS:
        yield Problem("model.kind", f"no model {model.kind!r}. Use one of: {', '.join(NAMED_MODELS)}.")
