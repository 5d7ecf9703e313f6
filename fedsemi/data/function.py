"""Data that a user's function returns: arrays, a data frame, a torch Dataset, or one of these per client."""

import math
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import torch
from numpy.typing import NDArray

from fedsemi.core.errors import InputError
from fedsemi.core.notes import Note
from fedsemi.core.seeds import seeded_globals
from fedsemi.core.usercode import load_object, users_code
from fedsemi.data.arrays import array_dataset, as_array, named_arrays, unused_notes
from fedsemi.data.dataset import Dataset
from fedsemi.data.limits import check_values
from fedsemi.data.settings import Data
from fedsemi.data.table import from_arrow
from fedsemi.data.tabular import tabular_dataset

_ARRAYS = (np.ndarray, torch.Tensor, pd.Series, pd.DataFrame)
_FORMS = (
    "Return (features, labels), (features, labels, clients), a data frame, a torch Dataset, or a list "
    "or dict with one (features, labels) or Dataset for each client."
)


def call_source(data: Data, base: Path, seed: int) -> Dataset:
    origin = f"data.source ({data.source})"
    with seeded_globals(seed, "import"):
        function = load_object(data.source, base, "data.source")
    if not callable(function):
        raise InputError(f"{origin} is not a function. Name one that takes no arguments. {_FORMS}")
    # A Dataset runs the user's code at each access, so the block covers the reading too.
    with seeded_globals(seed, "source"), users_code(origin):
        return _interpret(function(), data, origin)


def _interpret(result: Any, data: Data, origin: str) -> Dataset:
    if isinstance(result, pd.DataFrame):
        try:
            content = pa.Table.from_pandas(result, preserve_index=False)
        except pa.ArrowException as error:
            raise InputError(f"{origin}: {error.args[-1]}. Give it one type, as with .astype(str).") from None
        return tabular_dataset(from_arrow(content, origin), data, data.label_column or "label")
    if isinstance(result, Mapping):
        if any(isinstance(value, _ARRAYS) for value in result.values()):
            return named_arrays(result, data, origin)
        if "train" in result:
            test = _rows(result["test"], data, origin) if "test" in result else None
            unused = unused_notes([name for name in result if name not in ("train", "test")])
            return array_dataset(*_rows(result["train"], data, origin), data, origin, None, test, unused)
        return _per_client(result, data, origin)
    if isinstance(result, tuple | list) and result:
        as_arrays = isinstance(result[0], _ARRAYS) or (type(result) is tuple and type(result[0]) is list)
        if as_arrays and len(result) in (2, 3):
            return array_dataset(result[0], result[1], data, origin, *result[2:])
        if not _is_example(result[0]):
            return _per_client(dict(enumerate(result)), data, origin)
    return array_dataset(*_rows(result, data, origin), data, origin)


def _is_example(item: Any) -> bool:
    """Whether this is one (features, label), and not a client's rows."""
    return (
        isinstance(item, tuple | list) and len(item) == 2 and (np.isscalar(item[1]) or getattr(item[1], "ndim", 1) == 0)
    )


def _per_client(parts: Mapping[Any, Any], data: Data, origin: str) -> Dataset:
    pairs = {name: _rows(part, data, f"{origin}, client {name!r}") for name, part in parts.items()}
    held = [pair for pair in pairs.values() if len(pair[1])]
    shapes = {(x.shape[1:], y.shape[1:]) for x, y in held}
    if len(shapes) != 1:
        found = " and ".join(str(x) for x, _ in list(shapes)[:2]) or "none"
        raise InputError(f"{origin}: the clients' rows should have one shape, and have {found}. {_FORMS}")
    features, labels = (np.concatenate(arrays) for arrays in zip(*held, strict=True))
    owners = np.repeat(np.arange(len(held)), [len(y) for _, y in held])
    notes = [Note(f"{len(pairs) - len(held):,} clients have no rows, and are left out.")] * (len(held) < len(pairs))
    names = tuple(str(name) for name, (_, y) in pairs.items() if len(y))
    return replace(array_dataset(features, labels, data, origin, owners, None, notes), owner_names=names)


def _rows(part: Any, data: Data, origin: str) -> tuple[NDArray[Any], NDArray[Any]]:
    """The features and labels of a pair of arrays, or of a Dataset."""
    if isinstance(part, torch.utils.data.DataLoader):
        part = part.dataset
    if isinstance(part, torch.utils.data.TensorDataset):
        part = part.tensors
    if isinstance(part, tuple | list) and len(part) == 2 and not _is_example(part[0]):
        features, labels = part
    elif isinstance(part, (*_ARRAYS, str, Mapping)) or not hasattr(part, "__getitem__"):
        raise InputError(f"{origin} gave a {type(part).__name__}. {_FORMS}")
    else:
        features, labels = _examples(part, data, origin)
    x, y = as_array(features, "features", origin), as_array(labels, "labels", origin)
    if x.shape[:1] != y.shape[:1] or not y.ndim:
        raise InputError(f"{origin} has features of shape {x.shape} and labels of shape {y.shape}. {_FORMS}")
    return x, y


def _examples(dataset: Any, data: Data, origin: str) -> tuple[list[Any], list[Any]]:
    streamed = isinstance(dataset, torch.utils.data.IterableDataset) or not hasattr(dataset, "__len__")
    features, labels = [], []
    for item in dataset if streamed else (dataset[index] for index in range(len(dataset))):
        x, y = _named_example(item, data, origin) if isinstance(item, Mapping) else _pair(item, origin)
        features.append(as_array(x, "features", origin))
        labels.append(as_array(y, "labels", origin))
        check_values(len(features) if streamed else len(dataset), math.prod(features[-1].shape), origin)
    return features, labels


def _pair(item: Any, origin: str) -> Any:
    if not isinstance(item, tuple | list) or len(item) != 2:
        raise InputError(f"{origin} has an item {item!r:.60}. Each should be (features, label), or a dict.")
    return item


def _named_example(item: Mapping[str, Any], data: Data, origin: str) -> tuple[Any, Any]:
    """A row of a Hugging Face data set, as flwr-datasets returns them."""
    label = data.label_column or "label"
    others = [name for name in item if name not in (label, *data.drop_columns)]
    if label not in item or len(others) != 1:
        raise InputError(
            f"{origin} has rows with {', '.join(item)}. Name the label with data.label_column, and list all "
            "but one other in data.drop_columns. To use several columns, return a data frame."
        )
    return item[others[0]], item[label]
