"""The law of the noise, and the sums of stored updates."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from small import CPU

from fedsemi.core.rng import Rng
from fedsemi.core.updates import Updates


def test_many_normals_have_the_normal_law_into_the_tails():
    values = Rng(CPU, 0, "law").normal(20_000_001).numpy()
    edges = np.array([-np.inf, -4.5, -4, *np.arange(-3.5, 3.6, 0.25), 4, 4.5, np.inf])
    counts = np.histogram(values, edges)[0]
    assert stats.chisquare(counts, len(values) * np.diff(stats.norm.cdf(edges))).pvalue > 0.001
    assert values.var(dtype=np.float64) == pytest.approx(1, abs=0.0012)


@pytest.mark.parametrize("power", [1, 2])
def test_many_normals_are_unrelated_at_every_lag(power):
    """Two calls or streams must share nothing."""
    rng = Rng(CPU, 0, "lags")
    values = torch.cat([rng.normal(2**19), rng.normal(2**18), Rng(CPU, 0, "other").normal(2**18)]).double() ** power
    spectrum = torch.fft.rfft((values - values.mean()) / values.std())
    correlations = torch.fft.irfft(spectrum.abs().square())[1:] / len(values)
    assert float(correlations.abs().max()) < 6.5 / len(values) ** 0.5


def test_noise_added_in_pieces_covers_every_value():
    values = torch.full((3, 200_001), 5.0)
    Rng(CPU, 0).add_normal(values, 2.0)
    for part in (values, values[-1, -20_000:]):
        assert (float(part.mean()), float(part.std())) == pytest.approx((5, 2), abs=0.05)


@given(st.integers(1, 20_000), st.integers(1, 4), st.integers(1, 5), st.booleans())
def test_a_table_of_updates_gives_the_weighted_sum(size, rows, trials, adds):
    rng = Rng(CPU, size)
    table, index, replied = rng.normal(rows, size), rng.integers(rows, trials, 3), rng.uniform(trials, 3) < 0.6
    weights = rng.normal(trials, 3)
    total = Updates(table, index, replied, weights, index).added_to(torch.ones(trials, size) if adds else None, weights)
    torch.testing.assert_close(total, adds + (table[index] * (weights * replied)[..., None]).sum(1))
