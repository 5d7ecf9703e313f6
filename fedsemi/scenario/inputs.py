"""The `[data]` and `[model]` tables."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from fedsemi.data.limits import MAX_CLASSES, MAX_COLUMNS, MAX_VALUES
from fedsemi.errors import did_you_mean
from fedsemi.scenario.table import MAX_CLIENTS, Count, Positive, Problem, Table, Whole
from fedsemi.usercode import is_spec, spec_problem

NAMED_SOURCES = ("digits", "synthetic", "fashion-mnist", "mnist", "cifar10")
NAMED_MODELS = ("softmax", "linear", "mlp", "cnn")
_RELATIVE = "Paths start from the scenario's folder."


class Data(Table):
    """The data set and its division among clients."""

    source: str = "fashion-mnist"
    """`digits`, `synthetic`, `fashion-mnist`, `mnist` or `cifar10`; a table (CSV, TSV, xlsx, JSON, JSON Lines or
    Parquet); an npz file; a folder of LEAF or IDX files; or `module:function`, which runs that module."""
    clients: Annotated[Count, Field(le=MAX_CLIENTS)] = 100
    """The population. Under `natural` the data decides it."""
    partition: Literal["iid", "dirichlet", "natural", "auto"] = "iid"
    """How rows go to clients. By default `dirichlet` where `alpha` is given, `natural` with a
    `client_column`, and `auto` for your other data: `natural` if it names clients, else `iid`."""
    alpha: Positive = 0.5
    """The Dirichlet concentration. Smaller means more skew, in labels and in size."""
    reference: Annotated[float, Field(gt=0, lt=1)] = 0.2
    """The auditor's share of the training rows: canaries, mock clients and pre-training."""
    label_column: str | None = None
    """The column to predict. By default `label`, or the first of a table without a header."""
    client_column: str | None = None
    """The column that says which client holds each row."""
    drop_columns: list[str] = Field(default=[])
    """Columns to leave out."""
    text_columns: list[str] = Field(default=[])
    """Columns to read as categories although they hold numbers, such as postcodes. A label or client column
    listed here is taken as spelt."""
    header: bool = True
    """Whether a table's columns have names. If not, they are called `"1"`, `"2"`, and so on."""
    decimal: Literal[".", ","] | None = None
    """A table's decimal mark. Needed only where every number could be read both ways, like 1,500."""
    scale: Literal["auto", "standard", "none"] = "auto"
    """`auto` standardises a table's numbers, and divides pixels of 0 to 255 by 255. `standard` also
    standardises arrays. `none` leaves your values as they are."""
    rows: Annotated[Count, Field(le=10_000_000)] = 10_000
    """Rows of the `synthetic` source."""
    features: Annotated[Count, Field(le=MAX_COLUMNS)] = 20
    """Features of the `synthetic` source."""
    classes: Annotated[Whole, Field(ge=0, le=MAX_CLASSES)] = 10
    """Classes of the `synthetic` source. For any source, 0 makes the label continuous; that is the default
    with the `linear` model."""


class Model(Table):
    """The model that the federation trains."""

    kind: str = "softmax"
    """`softmax`, `linear` (regression), `mlp`, `cnn`, or `module:function` returning an `nn.Module`, which
    runs that module."""
    hidden: list[Count] = Field(default=[128], min_length=1)
    """Widths of the `mlp`'s hidden layers."""
    backbone: str | None = None
    """`module:function` returning a frozen `nn.Module`. Its features are computed once, and `kind` is trained
    on them."""
    weights: str | None = None
    """Starting weights of `kind`: a safetensors or npz file, or a state dict saved by `torch.save`."""
    loss: str | None = None
    """`module:function` of (outputs, labels), giving a batch's mean loss or one loss per row. By default
    cross-entropy, or squared error for a continuous label."""
    pretrain_epochs: Annotated[Whole, Field(ge=0, le=10_000)] = 0
    """Epochs of plain SGD on the reference share, before the private rounds."""

    @property
    def code(self) -> dict[str, str]:
        """The user's code, by the key that names it."""
        kind = None if self.kind in NAMED_MODELS else self.kind
        specs = {"model.kind": kind, "model.backbone": self.backbone, "model.loss": self.loss}
        return {key: spec for key, spec in specs.items() if spec is not None}


def resolve_data(data: Data, model: Model) -> Data:
    if data.states("alpha"):
        partition = "dirichlet"
    elif data.source in NAMED_SOURCES:
        partition = "iid"
    else:
        partition = "natural" if data.client_column else "auto"
    return data.with_defaults(partition=partition, classes=0 if model.kind == "linear" else 10)


def uses_files(data: Data, model: Model) -> bool:
    """Whether these tables name a path or module, which is looked up from the scenario's base."""
    return data.source not in NAMED_SOURCES or bool(model.code) or model.weights is not None


def located(name: str, base: Path) -> Path:
    return base / Path(name).expanduser()


def input_problems(data: Data, model: Model, base: Path) -> Iterator[Problem]:
    yield from _source_problems(data, base)
    for key, spec in model.code.items():
        if key == "model.kind" and ":" not in spec:
            choices = f"Use one of {', '.join(NAMED_MODELS)}, or module:function."
            yield Problem(key, f"no model {spec!r}.{did_you_mean(spec, NAMED_MODELS)} {choices}")
        elif problem := spec_problem(spec, base):
            yield Problem(key, problem)
    if model.weights is not None and not _exists(model.weights, base):
        yield Problem("model.weights", f"no file {str(base / model.weights)!r}. {_RELATIVE}")


def _source_problems(data: Data, base: Path) -> Iterator[Problem]:
    source = data.source
    if source in NAMED_SOURCES:
        for key in ("label_column", "client_column", "drop_columns", "text_columns"):
            if getattr(data, key):
                yield Problem(
                    f"data.{key}",
                    f"{source} has no columns. Set data.source to your table.",
                    ("data.source",),
                )
        if data.partition == "natural" and not data.client_column:
            yield Problem(
                "data.partition",
                f'{source} does not say who holds each row. Use "iid" or "dirichlet".',
                ("data.source",),
            )
        if source == "synthetic" and data.rows * max(data.features, data.classes) > MAX_VALUES:
            yield Problem("data.rows", f"the limit is {MAX_VALUES:,} values in all. Use fewer rows or features.")
    elif _exists(source, base):
        return
    elif is_spec(source):
        if problem := spec_problem(source, base):
            yield Problem("data.source", problem)
    else:
        yield Problem(
            "data.source",
            f"no file or folder {str(base / source)!r}.{did_you_mean(source, NAMED_SOURCES)} {_RELATIVE} "
            f"The other sources are {', '.join(NAMED_SOURCES)} and module:function.",
        )


def _exists(name: str, base: Path) -> bool:
    try:
        return bool(name) and located(name, base).exists()
    except (OSError, RuntimeError):  # A name that is too long, or an unknown ~user.
        return False
