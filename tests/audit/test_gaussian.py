"""The low-rank likelihood ratios against dense Gaussian densities."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from fedsemi.audit.attacks.semi import mixed
from fedsemi.core.gaussian import GaussianPair, Spectrum


def dense(spectrum):
    basis = spectrum.basis
    return basis.T @ (spectrum.values[:, None] * basis) + spectrum.floor * torch.eye(basis.shape[1])


@given(st.integers(1, 9), st.integers(1, 9), st.sampled_from([3.0, 4.0]), st.floats(0, 2), st.integers(0, 99))
def test_the_log_ratio_is_that_of_two_densities(rows, size, absent, noise, seed):
    rng = np.random.default_rng(seed)
    samples, shift, centre, points = (rng.normal(size=(count, size)) for count in (rows, 1, 1, 5))
    pair = GaussianPair(Spectrum.of_rows(torch.tensor(samples), floor=0.3), absent, 3.0, noise)
    covariance, identity = samples.T @ samples + 0.3 * np.eye(size), np.eye(size)
    with_ = stats.multivariate_normal(centre[0] + shift[0], 3.0 * covariance + noise * identity)
    without = stats.multivariate_normal(centre[0], absent * covariance + noise * identity)
    for shifts in (shift, shift.repeat(5, 0)):
        ratio = pair.log_ratio(torch.tensor(shifts), torch.tensor(centre))(torch.tensor(points))
        assert ratio.numpy() == pytest.approx(with_.logpdf(points) - without.logpdf(points), abs=1e-4)
    distance = shift[0] @ np.linalg.solve(with_.cov, shift[0])
    assert float(pair.distance(torch.tensor(shift))) == pytest.approx(distance, rel=1e-5)


def test_the_papers_formula():
    unit_variance = Spectrum(torch.zeros(0, 1), torch.zeros(0), floor=1.0)
    ratio = GaussianPair.of_replacement(unit_variance, 10).log_ratio(torch.tensor([[3.0]]))
    assert float(ratio(torch.tensor([[10 * 0.7]]))) == pytest.approx(1.613791, abs=1e-5)


def test_shrinking_and_truncating_keep_the_total_variance():
    generator = torch.Generator().manual_seed(0)
    rows, vector = torch.randn(6, 20, generator=generator), torch.randn(1, 20, generator=generator)
    spectrum = Spectrum.of_rows(rows.clone())
    for changed in (spectrum.shrunk(6), spectrum.above(float(spectrum.values[2]))):
        assert changed.floor > 0
        assert float(dense(changed).trace()) == pytest.approx(float(rows.square().sum()), rel=1e-4)
    torch.testing.assert_close(dense(spectrum.plus(vector)), rows.T @ rows + vector.T @ vector, atol=1e-4, rtol=1e-4)


def test_the_ratio_of_a_sampled_canary():
    points = np.linspace(-3, 3, 7)
    log_ratio, density = torch.tensor(1.5 * points - 1.5**2 / 2), stats.norm.pdf
    with_, opposite = (0.8 * density(points) + 0.2 * density(points - shift) for shift in (1.5, -1.5))
    assert mixed(log_ratio, 0.2).numpy() == pytest.approx(np.log(with_ / density(points)))
    assert mixed(log_ratio, 0.2, torch.tensor(1.5**2)).numpy() == pytest.approx(np.log(with_ / opposite))
