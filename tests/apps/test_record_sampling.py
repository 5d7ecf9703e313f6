"""What is measured of a sampler, and what is composed from it."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from opacus.utils.uniform_sampler import UniformWithReplacementSampler
from torch.utils.data import BatchSampler, RandomSampler, SequentialSampler, WeightedRandomSampler

from fedsemi.apps.dpsgd.draws import ClientSteps
from fedsemi.apps.dpsgd.protocol import Draws, Probed, Records, ScannedStep, Source
from fedsemi.apps.inside import streams
from fedsemi.apps.inside.dpsgd import sampling
from fedsemi.stats.participation import Hidden

ROWS = range(60)


@pytest.fixture(autouse=True)
def few_draws(monkeypatch):
    monkeypatch.setattr(sampling, "_MOST_BATCHES", 1500)
    states = streams.capture()
    yield
    streams.restore(states)


def measured(sampler, seed=0):
    return sampling.Sampling(sampler, np.array(ROWS), (seed,), streams.reseed).draws(shift=1.0)


def poisson(rate):
    return UniformWithReplacementSampler(num_samples=len(ROWS), sample_rate=rate, steps=3)


class Budgeted:
    """Poisson sampling, until a record has been drawn five times."""

    def __init__(self):
        self.drawn = torch.zeros(len(ROWS))

    def __iter__(self):
        for _ in range(3):
            chosen = (torch.rand(len(ROWS)) < 0.2) & (self.drawn < 5)
            self.drawn += chosen
            yield chosen.nonzero().flatten().tolist()


@pytest.mark.parametrize(
    ("make", "independent", "fault"),
    [
        (lambda: poisson(0.2), "batches", None),
        (lambda: BatchSampler(RandomSampler(ROWS), 20, False), "epochs", "fixed-size"),
        (lambda: BatchSampler(SequentialSampler(ROWS), 20, False), "nothing", "fixed-size"),
        (lambda: BatchSampler(SequentialSampler(ROWS), 60, False), "nothing", None),
        (lambda: BatchSampler(RandomSampler(ROWS, True), 20, False), "batches", "repeats"),
        (lambda: BatchSampler(WeightedRandomSampler([9.0] + [1.0] * 59, 60), 20, False), "batches", "favours"),
        (lambda: list(poisson(0.2)), "nothing", "scheduled"),
        (Budgeted, "nothing", "scheduled"),
    ],
)
def test_only_fresh_draws_count_as_independent(make, independent, fault):
    draws = measured(make())
    assert (draws.independent, draws.fault) == (independent, fault)


def test_a_favoured_record_is_found_and_its_rate_is_not_overstated():
    rates, limits = torch.full((60,), 0.1), []
    rates[7] = 0.3
    for seed in range(5):
        draws = measured(poisson(rates), seed)
        assert draws.favoured == 7
        limits.append(Hidden(draws.hits[0], draws.draws).lower_rate(0.001))
    assert 0.2 < min(limits) <= max(limits) < 0.3


def test_a_record_that_was_lucky_is_not_taken_for_favoured():
    for seed in range(5):
        draws = measured(poisson(0.1), seed)
        assert draws.favoured is None
        assert 0.09 < Hidden(draws.hits[0], draws.draws).lower_rate(0.001) < 0.1


def scanned(shifts, data, independent):
    """Epochs of three steps, one in each round."""
    draws = Draws(independent, [1] if independent == "batches" else [1, 2, 3], 4, False, 1, 3, None, 0.25, None)
    records = {key: Records(str(key), frozenset([bytes(key)]), 1) for key in data}
    steps = []
    for number, shift in enumerate(shifts):
        epoch, place = divmod(number, 3)
        source = Source(records[data[epoch]], draws, epoch, (place,), (), True)
        steps.append(ScannedStep(epoch + 1, None, Probed(np.array([shift]), 1.0), source, 1.0, 1.0, None, None))
    return ClientSteps(steps)


@settings(max_examples=40, derandomize=True, deadline=None)
@given(
    st.lists(st.floats(0.1, 5), min_size=12, max_size=12),
    st.lists(st.integers(0, 2), min_size=4, max_size=4),
    st.sampled_from(["batches", "epochs", "nothing"]),
)
def test_draws_are_of_one_data_set_and_at_their_best_protected_step(shifts, data, independent):
    scan = scanned(shifts, data, independent).scan(None)
    epochs = max(map(data.count, data))
    assert len(scan.draws) == {"batches": 3 * epochs, "epochs": epochs, "nothing": 1}[independent]
    assert len({data[step // 3] for step in scan.steps}) == 1
    for draw, step in zip(scan.draws, scan.steps, strict=True):
        first = step - step % draw.places
        assert shifts[step] == pytest.approx(min(shifts[first : first + draw.places]), rel=1e-3)
