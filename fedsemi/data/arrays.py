"""Data given as arrays: by an npz file, LEAF's JSON or a user's function."""

import math
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedsemi.core.errors import InputError
from fedsemi.core.notes import Note
from fedsemi.data.dataset import Dataset, Features, Labels, Rows
from fedsemi.data.labels import STRAY_FRACTION, numeric_labels, stray_fractions, text_labels
from fedsemi.data.limits import check_file, check_values, unpacked_size
from fedsemi.data.settings import Data

_FEATURE_KEYS = ("x", "features", "images", "data", "inputs")
_LABEL_KEYS = ("y", "labels", "label", "targets", "target")
_CLIENT_KEYS = ("clients", "client", "client_ids", "client_id", "users", "groups")
_RAGGED = "Give one array of equal rows, with a vector `clients` that says who holds each."


def read_npz(path: Path) -> dict[str, NDArray[Any]]:
    check_file(path)
    try:
        unpacked_size(path)
        with np.load(path, allow_pickle=False) as arrays:
            return {name: np.asarray(array) for name, array in arrays.items()}
    except (ValueError, OSError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        if "allow_pickle" in str(error):
            raise InputError(f"{path} holds Python objects, and loading them could run code. {_RAGGED}") from None
        raise InputError(f"{path} cannot be read: {error}. Save it again with numpy.savez.") from None


def named_arrays(arrays: Mapping[str, Any], data: Data, origin: str) -> Dataset:
    """Arrays called x, y and clients or the like, perhaps in a train and a test part."""
    named = {str(name).lower(): name for name in arrays}
    used = set()

    def pick(keys: tuple[str, ...], part: str) -> Any:
        forms = ("{0}_test", "test_{0}") if part == "test" else ("{0}", "{0}_train", "train_{0}")
        for name in (form.format(key.lower()) for key in keys for form in forms):
            if name in named:
                used.add(named[name])
                return arrays[named[name]]
        return None

    label_keys = (data.label_column,) if data.label_column else _LABEL_KEYS
    features, labels = pick(_FEATURE_KEYS, "train"), pick(label_keys, "train")
    clients = pick((data.client_column,) if data.client_column else _CLIENT_KEYS, "train")
    if features is None or labels is None or (data.client_column and clients is None):
        raise InputError(
            f"{origin} holds {', '.join(map(str, arrays)) or 'nothing'}. Call the features x, the labels "
            f"{label_keys[0]}, and the vector of clients, if any, {data.client_column or 'clients'}."
        )
    test = pick(_FEATURE_KEYS, "test"), pick(label_keys, "test")
    has_test = test[0] is not None and test[1] is not None
    notes = unused_notes([name for name in arrays if name not in used])
    return array_dataset(features, labels, data, origin, clients, test if has_test else None, notes)


def unused_notes(names: list[Any]) -> list[Note]:
    """An entry may be called after a client."""
    quoting = f"Not used: {', '.join(map(str, names))}."
    return [Note(f"Not used: {len(names):,} of the source's entries.", quoting)] if names else []


def array_dataset(
    features: Any,
    labels: Any,
    data: Data,
    origin: str,
    clients: Any = None,
    test: tuple[Any, Any] | None = None,
    notes: list[Note] | None = None,
) -> Dataset:
    """`clients` covers the training rows."""
    notes = list(notes or ())
    x, y = _paired(features, labels, origin)
    training = len(x)
    owners, names = (None, ()) if clients is None else _owners(as_array(clients, "clients", origin), training, origin)
    if test is not None:
        test_x, test_y = _paired(*test, f"{origin} (test part)")
        if (test_x.shape[1:], test_y.shape[1:]) != (x.shape[1:], y.shape[1:]):
            raise InputError(
                f"{origin} has training rows of shape {x.shape[1:]} with labels {y.shape[1:]}, and test rows "
                f"of {test_x.shape[1:]} with {test_y.shape[1:]}. Make them alike."
            )
        x, y = np.concatenate([x, test_x]), np.concatenate([y, test_y])
    test_rows = None if test is None else np.arange(training, len(x))
    return Dataset(_features(x, data, origin, notes), *_labels(y, data, origin), test_rows, owners, tuple(notes), names)


def as_array(values: Any, what: str, origin: str) -> NDArray[Any]:
    if hasattr(values, "detach"):
        values = values.detach().cpu()
    try:
        array = np.asarray(values)
    except (ValueError, TypeError):
        raise InputError(f"{origin}: the {what} differ in shape. Pad them to one length. {_RAGGED}") from None
    if array.dtype == object and all(isinstance(item, str) for item in array.flat):
        return array.astype(str)
    return array


def _paired(features: Any, labels: Any, origin: str) -> tuple[NDArray[Any], NDArray[Any]]:
    x, y = as_array(features, "features", origin), as_array(labels, "labels", origin)
    if x.ndim == 0 or y.ndim == 0 or len(x) != len(y) or x.size == 0:
        raise InputError(
            f"{origin} has features of shape {x.shape} and labels of shape {y.shape}. "
            "Both need one entry for each row, and at least one row."
        )
    check_values(len(x), math.prod(x.shape[1:]), origin)
    return x, y


def _features(x: NDArray[Any], data: Data, origin: str, notes: list[Note]) -> Features:
    if x.dtype.kind not in "biuf":
        raise InputError(f"{origin}: the features are {x.dtype}, not numbers. Encode them, or use a table.")
    x = x[:, None] if x.ndim == 1 else x
    if x.dtype == np.uint8 and x.ndim > 2 and data.scale == "auto" and x.max() > 1:
        notes.append(Note("The features are 8-bit images, and are divided by 255."))
        return np.divide(x, 255, dtype=np.float32, order="C")
    if x.dtype.kind in "iu":
        return np.ascontiguousarray(x, np.int64)
    with np.errstate(over="ignore"):
        x = np.ascontiguousarray(x, np.float32)
    _refuse_unless_finite(x, "features", origin)
    return x


def _labels(y: NDArray[Any], data: Data, origin: str) -> tuple[Labels, tuple[str, ...] | None]:
    where = f"{origin}, the label"
    y = y.reshape(len(y), -1)
    if y.shape[1] != 1:
        if y.dtype.kind not in "biuf" or not (((y == 0) | (y == 1)).all() and (y.sum(1) == 1).all()):
            raise InputError(f"{where} has {y.shape[1]} values a row, and is not one-hot. Give one a row.")
        return y.argmax(1), tuple(map(str, range(y.shape[1])))
    if y.dtype.kind in "US":
        names, codes = np.unique(y[:, 0], return_inverse=True)
        return text_labels(codes, names.astype(str).tolist(), data, where)
    if y.dtype.kind not in "biuf":
        raise InputError(f"{where} is {y.dtype}. Give a number or a text for every row.")
    _refuse_unless_finite(y, "labels", origin)
    if (stray := stray_fractions(y[:, 0].astype(np.float64), data)).any():
        raise InputError(f"{where} of row {stray.argmax()} (counted from 0), {y[stray.argmax(), 0]}, {STRAY_FRACTION}")
    return numeric_labels(y[:, 0].astype(np.float64), data, where, indices=True)


def _owners(clients: NDArray[Any], rows: int, origin: str) -> tuple[Rows, tuple[str, ...]]:
    if clients.size != rows or clients.dtype == object:
        raise InputError(
            f"{origin} has {rows:,} training rows, and clients of shape {clients.shape} and type "
            f"{clients.dtype}. Give one client's name or number for each row."
        )
    if clients.dtype.kind == "f":
        _refuse_unless_finite(clients, "clients", origin)
    names, owners = np.unique(clients.ravel(), return_inverse=True)
    return owners, tuple(name.decode(errors="replace") if isinstance(name, bytes) else str(name) for name in names)


def _refuse_unless_finite(values: NDArray[Any], what: str, origin: str) -> None:
    finite = np.isfinite(values).reshape(len(values), -1).all(1)
    if not finite.all():
        raise InputError(
            f"{origin}: the {what} of row {finite.argmin()} (counted from 0) are NaN or infinite. "
            "Fill them in or remove the row."
        )
