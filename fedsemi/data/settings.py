"""The `[data]` table."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from fedsemi.core.settings import MAX_CLIENTS, Count, Positive, Table, Whole
from fedsemi.data.limits import MAX_CLASSES, MAX_COLUMNS

NAMED_SOURCES = ("digits", "synthetic", "fashion-mnist", "mnist", "cifar10")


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
    language_column: str | None = None
    """The text that a [language model](language-models.md) trains on. No label or other feature is read."""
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


def located(name: str, base: Path) -> Path:
    return base / Path(name).expanduser()
