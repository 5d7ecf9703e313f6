"""Flower's records as flat vectors, and copies of them that share nothing which can change."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.app.message.message import make_message
from numpy.typing import NDArray

from fedsemi.core.errors import AuditError

Vector = NDArray[Any]
WEIGHT_KEY = "num-examples"
_CONTAINERS = {RecordDict, ArrayRecord, ConfigRecord, MetricRecord, Array}


@dataclass(frozen=True)
class Layout:
    """The global model's arrays by name. Vectors follow this order, whatever order a record has."""

    shapes: dict[str, tuple[int, ...]]

    @classmethod
    def of(cls, record: ArrayRecord) -> "Layout":
        return cls({name: tuple(array.shape) for name, array in record.items()})

    @cached_property
    def places(self) -> dict[str, slice]:
        ends = list(accumulate(map(math.prod, self.shapes.values()), initial=0))
        return {name: slice(*ends[place : place + 2]) for place, name in enumerate(self.shapes)}

    @cached_property
    def size(self) -> int:
        return sum(map(math.prod, self.shapes.values()))

    def flat(self, record: Mapping[str, Array]) -> Vector:
        """Arrays that the record lacks are zero."""
        vector = np.zeros(self.size)
        for name in self.shared(record):
            vector[self.places[name]] = record[name].numpy().ravel()
        return vector

    def released(self, record: ArrayRecord, round_: int) -> Vector:
        if len(self.shared(record)) != len(self.shapes) or len(record) != len(self.shapes):
            raise AuditError(
                f"In round {round_} your strategy returned the arrays {Layout.of(record).shapes}, and the model "
                f"before it had {self.shapes}. An audit needs the same names and shapes in every round."
            )
        return self.flat(record)

    def shared(self, record: Mapping[str, Array]) -> list[str]:
        return [name for name, array in record.items() if self.shapes.get(name) == tuple(array.shape)]

    def model_in(self, content: RecordDict) -> ArrayRecord:
        """The record that holds the model: Flower's usual one, or else the first. An empty one if none does."""
        for record in (content.get("arrays"), *content.values()):
            if type(record) is ArrayRecord and self.shared(record):
                return record
        return ArrayRecord()

    def write(self, record: ArrayRecord, vector: Vector) -> None:
        for name in self.shared(record):
            values = vector[self.places[name]].reshape(self.shapes[name])
            record[name] = Array.from_numpy_ndarray(values.astype(record[name].dtype))


def copied_message(message: Message) -> Message:
    return make_message(message.metadata, copied(message.content)) if message.has_content() else message


def copied(item: Any) -> Any:
    """FedAvg puts one RecordDict in all its messages, and Flower's DP wrappers rewrite replies in place.

    Flower's constructors check every value again, which would take most of fedsemi's time in a replay.
    """
    if type(item) is list:
        return item.copy()
    if type(item) not in _CONTAINERS:
        return item
    twin = object.__new__(type(item))
    twin.__dict__.update(item.__dict__)
    if type(item) is not Array:
        twin.__dict__["_data"] = {name: copied(value) for name, value in item.items()}
    return twin


def same_arrays(first: ArrayRecord, second: ArrayRecord) -> bool:
    return len(first) == len(second) and all(
        name in second and array.data == second[name].data for name, array in first.items()
    )


def weight_key(content: RecordDict) -> str:
    """The metric that most likely is a reply's weight: `num-examples`, or else its largest whole number."""
    metrics = _metrics_in(content)
    whole = {name: value for name, value in metrics.items() if type(value) is int}
    return WEIGHT_KEY if WEIGHT_KEY in metrics else max(whole, key=whole.__getitem__, default=WEIGHT_KEY)


def weight_in(content: RecordDict) -> float:
    return float(np.max(_metrics_in(content).get(weight_key(content), 1)))


def _metrics_in(content: RecordDict) -> dict[str, Any]:
    return {name: value for record in content.metric_records.values() for name, value in record.items()}
