"""Each fast kernel against its slow, obvious twin."""

import copy
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from small import CPU
from torch import nn

from fedsemi.simulator import cnn, products
from fedsemi.simulator.channels_last import suits_channels_last, with_channels_last
from fedsemi.simulator.normals import box_muller
from fedsemi.core.rng import Rng
from fedsemi.core.updates import Updates, in_tiles

needs_onednn = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")


def test_many_normals_have_the_normal_law_into_the_tails():
    values = Rng(CPU, 0, "law").normal(20_000_001).numpy()
    edges = np.array([-np.inf, -4.5, -4, *np.arange(-3.5, 3.6, 0.25), 4, 4.5, np.inf])
    counts = np.histogram(values, edges)[0]
    assert stats.chisquare(counts, len(values) * np.diff(stats.norm.cdf(edges))).pvalue > 0.001
    assert values.var(dtype=np.float64) == pytest.approx(1, abs=0.0012)


@pytest.mark.parametrize("power", [1, 2])
def test_many_normals_are_unrelated_at_every_lag(power):
    """A pair shares its radius, a draw spans several pieces, and two calls or streams must share nothing."""
    rng = Rng(CPU, 0, "lags")
    values = torch.cat([rng.normal(2**19), rng.normal(2**18), Rng(CPU, 0, "other").normal(2**18)]).double() ** power
    spectrum = torch.fft.rfft((values - values.mean()) / values.std())
    correlations = torch.fft.irfft(spectrum.abs().square())[1:] / len(values)
    assert float(correlations.abs().max()) < 6.5 / len(values) ** 0.5


def test_the_extreme_words_give_finite_normals():
    extremes = np.array([0, 1, -1, 2**31 - 1, -(2**31)], np.int32)
    words = np.array(np.meshgrid(extremes, extremes)).reshape(2, -1)
    box_muller(words, pairs := np.empty(words.shape, np.float32))
    assert np.abs(pairs).max() == pytest.approx(6.66, abs=0.01)


def test_noise_added_in_pieces_covers_every_value():
    values = torch.full((3, 200_001), 5.0)
    Rng(CPU, 0).add_normal(values, 2.0)
    for part in (values, values[-1, -20_000:]):
        assert (float(part.mean()), float(part.std())) == pytest.approx((5, 2), abs=0.05)


@needs_onednn
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("shape", [(30, 9000, 40), (30, 40, 9000), (130, 140, 150)])
def test_products_by_onednn(monkeypatch, shape, transposed):
    monkeypatch.setattr(products, "_MKL_IS_SLOW", True)
    rng, (rows, inner, columns) = Rng(CPU, 0), shape
    left, totals = rng.normal(2, rows, inner), rng.normal(2, rows, columns)
    right = rng.normal(2, columns, inner).mT if transposed else rng.normal(2, inner, columns + 3)[..., 3:]
    exact = left.double() @ right.double()
    expected = totals - 0.5 * exact
    assert products._suits_onednn(left, right)
    products.add_products(totals, left, right, -0.5)
    pairs = [(totals, expected), (products.matmul(left, right), exact), (products.matmul(left[1], right[1]), exact[1])]
    for found, wanted in pairs:
        torch.testing.assert_close(found, wanted.float(), atol=2e-3, rtol=0)


def outputs_and_gradients(forward, module, images):
    outputs = forward(images)
    return outputs, *torch.autograd.grad(outputs.square().mean(), list(module.parameters()))


@pytest.mark.parametrize("blocked", [False, pytest.param(True, marks=needs_onednn)])
@pytest.mark.parametrize("shape", [(1, 28, 28), (3, 21, 30)])
def test_the_built_in_cnn_in_each_layout(monkeypatch, shape, blocked):
    monkeypatch.setattr(cnn, "WIDE_VECTORS", blocked)
    torch.manual_seed(0)
    module, images = cnn.Cnn.of(shape, 5), torch.randn(16, *shape).relu()
    quick, plain = (
        outputs_and_gradients(forward, module, images)
        for forward in (partial(cnn.quick_forward, list(module.parameters())), module)
    )
    torch.testing.assert_close(quick, plain, atol=1e-5, rtol=1e-3)


class Viewing(nn.Module):
    def __init__(self, habit):
        super().__init__()
        self.habit, self.conv, self.head = habit, nn.Conv2d(3, 4, 3), nn.Linear(4 * 36, 2)

    def forward(self, images):
        hidden = self.conv(images)
        if self.habit == "writes" and self.training:
            hidden.view(len(hidden), -1).mul_(2)
        if self.habit == "strides":
            hidden = hidden.as_strided((len(hidden), 144), (144, 1))
        return self.head(hidden.view(len(hidden), -1))


@pytest.mark.parametrize("habit", ["none", "writes"])
def test_a_users_cnn_computes_the_same_with_its_channels_last(habit):
    torch.manual_seed(0)
    images, module = torch.randn(5, 3, 8, 8), Viewing(habit)
    assert suits_channels_last(module, images) and not suits_channels_last(Viewing("strides"), images)
    changed = copy.deepcopy(module)
    quick = outputs_and_gradients(with_channels_last(changed), changed, images)
    assert changed.conv(images).is_contiguous() == (habit == "writes")
    torch.testing.assert_close(quick, outputs_and_gradients(module, module, images))


@given(st.integers(1, 20_000), st.integers(1, 4), st.integers(1, 5), st.booleans())
def test_a_tiled_table_gives_the_weighted_sum(size, rows, trials, adds):
    rng = Rng(CPU, size)
    table, index, replied = rng.normal(rows, size), rng.integers(rows, trials, 3), rng.uniform(trials, 3) < 0.6
    weights, (padded, tiles) = rng.normal(trials, 3), in_tiles(table, torch.float32)
    total = Updates(padded, index, replied, weights, index, tiles).added_to(
        torch.ones(trials, size) if adds else None, weights, size
    )
    torch.testing.assert_close(total, adds + (table[index] * (weights * replied)[..., None]).sum(1))
