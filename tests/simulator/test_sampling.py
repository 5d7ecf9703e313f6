import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from small import CPU

from fedsemi.core.rng import Rng
from fedsemi.core.sampling import Sampler


def membership(sampler, trials, round_=1):
    cohort = sampler.draw(round_, trials, Rng(CPU, 0))
    return torch.zeros(trials, sampler.population).scatter_add_(1, cohort.clients, cohort.replied.float())


@pytest.mark.parametrize(("size", "dropout"), [(3, 0.0), (12, 0.25), (40, 0.0)])
@pytest.mark.parametrize("scheme", ["poisson", "fixed"])
def test_every_client_is_drawn_at_the_stated_rate(scheme, size, dropout):
    drawn, rate = membership(Sampler(scheme, 40, size, dropout), 20_000), size / 40 * (1 - dropout)
    assert drawn.max() == 1
    assert drawn.mean(0).numpy() == pytest.approx(rate, abs=0.013)
    variance = 40 * rate * (1 - rate) if scheme == "poisson" else size * dropout * (1 - dropout)
    assert float(drawn.sum(1).var()) == pytest.approx(variance, rel=0.04)


@given(st.integers(1, 12), st.integers(1, 12), st.integers(1, 30))
def test_the_cyclic_schedule_is_what_the_claim_assumes(size, spare, rounds):
    sampler = Sampler("cyclic", size + spare - 1, size)
    drawn = torch.cat([membership(sampler, 1, round_) for round_ in range(1, rounds + 1)])
    assert drawn.sum(0).max() == sampler.most_participations(rounds)
    assert drawn[:, -1].tolist() == [sampler.chance(sampler.population - 1, t) for t in range(1, rounds + 1)]


def test_streams_are_repeatable_distinct_and_normal():
    assert torch.equal(Rng(CPU, 1, "a", 2).normal(50), Rng(CPU, 1, "a", 2).normal(50))
    firsts = torch.stack([Rng(CPU, 1, "a", name).normal(32) for name in range(3000)])
    assert len(firsts.unique(dim=0)) == 3000
    assert stats.kstest(firsts[:, 0], "norm").pvalue > 0.001


def test_streams_hold_more_than_32_bits_of_seed():
    """torch's own seeding would give every stream the same initial seed field, and words that follow from it."""
    generator = Rng(CPU, 1).generator
    reseeded = torch.Generator().manual_seed(generator.initial_seed())
    assert not torch.equal(torch.rand(4, generator=generator), torch.rand(4, generator=reseeded))
