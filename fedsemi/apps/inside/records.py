"""Flower's records as arrays and flat vectors, and copies of them that share nothing which can change."""

import io
import math
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.compat.common import parameter
from numpy.lib import format as npy
from numpy.typing import NDArray

from fedsemi.apps.protocol import Model
from fedsemi.diagnosis.replayed import Layout, Vector

WEIGHT_KEY = "num-examples"
_NUMPY = "numpy.ndarray"
_VERSION_1 = b"\x93NUMPY\x01\x00"
_CONTAINERS = {RecordDict, ArrayRecord, ConfigRecord, MetricRecord, Array}
# Steps whose squares do not underflow in a norm.
_LEAST_STEP, _LEAST_HALF_STEP = 1e-15, 2**-11


def decoded(data: bytes) -> NDArray[Any]:
    """A read-only view. `np.load` parses the header anew each time, which would be most of a replay."""
    if not data.startswith(_VERSION_1):
        return np.load(io.BytesIO(data), allow_pickle=False)
    start = 10 + int.from_bytes(data[8:10], "little")
    shape, fortran, dtype = _parsed(data[8:start])
    return np.frombuffer(data, dtype, math.prod(shape), start).reshape(shape, order="F" if fortran else "C")


def encoded(values: NDArray[Any]) -> bytes:
    """The bytes that `np.save` gives."""
    values = np.asanyarray(values)
    if values.flags.c_contiguous and values.dtype.kind in "biuf" and type(values) is np.ndarray:
        return b"".join((_header(values.dtype, values.shape), values.reshape(-1).view(np.uint8).data))
    buffer = io.BytesIO()
    np.save(buffer, values, allow_pickle=False)
    return buffer.getvalue()


@lru_cache(4096)
def _parsed(header: bytes) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    return npy.read_array_header_1_0(io.BytesIO(header))


@lru_cache(4096)
def _header(dtype: np.dtype[Any], shape: tuple[int, ...]) -> bytes:
    buffer = io.BytesIO()
    npy.write_array_header_1_0(buffer, {"descr": npy.dtype_to_descr(dtype), "fortran_order": False, "shape": shape})
    return buffer.getvalue()


def speed_up_flower() -> None:
    """The same arrays and bytes as Flower's own functions give."""
    to_numpy, from_numpy = Array.numpy, Array.from_numpy_ndarray

    def numpy(array: Array) -> NDArray[Any]:
        return decoded(array.data).copy("K") if array.stype == _NUMPY else to_numpy(array)

    def from_numpy_ndarray(values: NDArray[Any]) -> Array:
        if not isinstance(values, np.ndarray):
            return from_numpy(values)
        return _array({"dtype": _named(values.dtype), "shape": values.shape, "stype": _NUMPY}, values)

    Array.numpy, Array.from_numpy_ndarray = numpy, staticmethod(from_numpy_ndarray)  # type: ignore[method-assign,assignment]
    parameter.bytes_to_ndarray = lambda tensor: decoded(tensor).copy("K")
    parameter.ndarray_to_bytes = encoded  # type: ignore[assignment]


_named = lru_cache(str)


def _array(fields: Mapping[str, Any], values: NDArray[Any]) -> Array:
    array = object.__new__(Array)
    vars(array).update({key: fields[key] for key in ("dtype", "shape", "stype")}, data=encoded(values))
    return array


def arrays_of(record: ArrayRecord) -> Model:
    """The legacy API leaves an Array's type and shape blank, so they are read from its bytes."""
    return {name: decoded(array.data) for name, array in record.items() if array.data.startswith(b"\x93NUMPY")}


def record_in(content: RecordDict, like: Mapping[str, tuple[int, ...]] | None = None) -> ArrayRecord:
    """The record that holds the model: Flower's usual one, or else the first. An empty one if none does."""
    for record in (content.get("arrays"), *content.values()):
        if type(record) is ArrayRecord and any(
            like is None or like.get(name) == values.shape for name, values in arrays_of(record).items()
        ):
            return record
    return ArrayRecord()


def shapes_of(model: Model) -> dict[str, tuple[int, ...]]:
    return {name: values.shape for name, values in model.items()}


def same_model(first: Model, second: Model) -> bool:
    return first.keys() == second.keys() and all(
        values.base is second[name].base or np.array_equal(values, second[name], equal_nan=True)
        for name, values in first.items()
    )


def flat(layout: Layout, model: Model) -> Vector:
    """Tensors that the model lacks are zero."""
    vector = np.zeros(layout.size)
    for name, place in layout.places.items():
        if name in model and model[name].shape == layout.shapes[name]:
            vector[place] = model[name].reshape(-1)[layout.picked.get(name, slice(None))]
    return vector


def moved(layout: Layout, model: Model, update: Vector) -> Model:
    result = dict(model)
    for name, place in layout.places.items():
        if name in model:
            result[name] = np.array(model[name], order="C")
            result[name].reshape(-1)[layout.picked.get(name, slice(None))] += update[place]
    return result


def nudged(layout: Layout, model: Model) -> Model:
    """With one coordinate moved by one ulp."""
    name = min(filter(model.__contains__, layout.shapes), key=lambda name: (not model[name].ndim, model[name].size))
    values = np.array(model[name], order="C")
    first = values.reshape(-1)[:1]
    first += max(float(np.spacing(np.abs(first))[0]), _LEAST_HALF_STEP if values.itemsize == 2 else _LEAST_STEP)
    return model | {name: values}


def write(record: ArrayRecord, model: Model) -> None:
    """In the record's own order and types."""
    for name, old in arrays_of(record).items():
        if name in model and model[name].shape == old.shape:
            record[name] = _array(vars(record[name]), model[name].astype(old.dtype, copy=False))


def copied_message(message: Message) -> Message:
    twin = object.__new__(Message)
    vars(twin).update(vars(message), _content=copied(vars(message)["_content"]))
    return twin


def copied(item: Any) -> Any:
    """FedAvg puts one RecordDict in all its messages, and Flower's DP wrappers rewrite replies in place.

    Flower's constructors check every value again, which would take most of fedsemi's time in a replay.
    """
    if type(item) is list:
        return item.copy()
    if type(item) not in _CONTAINERS:
        return item
    twin = object.__new__(type(item))
    vars(twin).update(vars(item))
    if type(item) is not Array:
        vars(twin)["_data"] = {name: copied(value) for name, value in vars(item)["_data"].items()}
    return twin


def weight_in(content: RecordDict) -> tuple[MetricRecord, str] | None:
    """The metric that most likely is a reply's weight: `num-examples`, or else its largest whole number."""
    found = [
        (name == WEIGHT_KEY, value, record, name)
        for record in content.metric_records.values()
        for name, value in record.items()
        if type(value) is int or (name == WEIGHT_KEY and type(value) is float)
    ]
    return max(found, key=lambda one: one[:2])[2:] if found else None
