"""Flower's records as vectors, and the random streams of an app's process."""

import io
import random
import subprocess
import sys

import numpy as np
import torch
from hypothesis import given, strategies
from hypothesis.extra.numpy import array_shapes, arrays

from fedsemi.apps.inside import records, streams
from fedsemi.diagnosis.replayed import Layout

shapes = array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=3)


@given(arrays(strategies.sampled_from(["f2", "<f4", ">f8", "i8", "?"]), shapes), strategies.booleans())
def test_arrays_are_the_bytes_that_numpy_writes(values, transposed):
    values, saved = values.T if transposed else values, io.BytesIO()
    np.save(saved, values)
    assert records.encoded(values) == saved.getvalue()
    np.testing.assert_array_equal(records.decoded(saved.getvalue()), values, strict=True)


@given(strategies.lists(array_shapes(min_dims=0, max_dims=3, max_side=3), min_size=1, max_size=4))
def test_a_vector_survives_a_record_in_any_order_and_a_copy_shares_nothing(shapes):
    model = {f"array {place}": np.zeros(shape, np.float32) for place, shape in enumerate(shapes)}
    record = records.ArrayRecord({name: records.Array(values) for name, values in reversed(model.items())})
    content = records.RecordDict({"arrays": record, "config": records.ConfigRecord({"list": [1]})})
    layout = Layout(records.shapes_of(model), {"array 0": np.array([0])})
    vector, copy = np.arange(1.0, layout.size + 1), records.copied(content)
    assert copy == content
    records.write(copy["arrays"], records.moved(layout, model, vector))
    copy["config"]["list"].append(2)
    np.testing.assert_array_equal(records.flat(layout, records.arrays_of(copy["arrays"])), vector)
    assert not records.flat(layout, records.arrays_of(record)).any()
    assert content["config"]["list"] == [1]


def test_generators_are_found_wherever_they_are_held_and_those_in_step_stay_in_step(monkeypatch):
    local, twin = np.random.default_rng(1), np.random.default_rng(1)
    held = {"deep": [(torch.Generator(),)], "bound": random.Random(3).random, "old": np.random.RandomState(2)}
    monkeypatch.setattr(streams.gc, "get_objects", lambda: [local, twin, held, held["deep"], held["bound"]])
    found = streams.Held()

    def draws(seed):
        found.reseed((seed,))
        torchs = float(torch.rand((), generator=held["deep"][0][0]))
        return np.array([local.random(), twin.random(), torchs, held["bound"](), held["old"].random()])

    assert (draws(0) == draws(0)).all()
    assert (draws(0) != draws(2**32)).all()
    assert len(set(draws(0))) == 4


def test_the_systems_entropy_follows_the_seed():
    script = """
import os, random, secrets, numpy
from fedsemi.apps.inside import streams
streams.follow_seeds()
for seed in (1, 1, 2):
    streams.reseed((seed,))
    print(os.urandom(8).hex(), secrets.randbits(60), numpy.random.default_rng().random(), random.Random().random())
"""
    lines = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    first, again, other = (line.split() for line in lines.splitlines())
    assert first == again
    assert not set(first) & set(other)
