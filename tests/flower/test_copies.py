"""Copies of records, and the global random streams."""

import random
import secrets

import numpy as np
import torch
from flwr.app import Array, ArrayRecord, ConfigRecord, RecordDict
from hypothesis import given, strategies
from hypothesis.extra.numpy import array_shapes

from fedsemi.flower import streams
from fedsemi.flower.records import Layout, copied

shapes = strategies.lists(array_shapes(min_dims=0, max_dims=3, max_side=3), min_size=1, max_size=4)


@given(shapes)
def test_a_vector_survives_a_record_in_any_order_and_a_copy_shares_nothing(shapes):
    record = ArrayRecord({f"array {place}": Array(np.zeros(shape, np.float32)) for place, shape in enumerate(shapes)})
    layout, content = Layout.of(record), RecordDict({"arrays": record, "config": ConfigRecord({"list": [1]})})
    vector, copy = np.arange(1.0, layout.size + 1), copied(content)
    assert copy == content
    layout.write(copy["arrays"], vector)
    copy["config"]["list"].append(2)
    np.testing.assert_array_equal(layout.flat(dict(reversed(list(copy["arrays"].items())))), vector)
    assert not layout.flat(record).any()
    assert content["config"]["list"] == [1]


@given(strategies.integers(0, 2**62))
def test_streams_repeat_by_name_and_use_all_of_a_seed(seed):
    def draws(seed):
        with streams.own_streams():
            streams.reseed((seed, "test"))
            unseeded = np.random.default_rng().random()
            return np.array([random.random(), np.random.random(), torch.rand(()), secrets.randbits(50), unseeded])

    assert (draws(seed) == draws(seed)).all()
    assert (draws(seed) != draws(seed + 2**32)).all()
    with streams.own_streams():
        streams.reseed((seed, "test"))
    assert random._urandom.__name__ == "urandom"
