"""The distributed Skellam mechanism: its integers, its noise, and its claim."""

import math

import dp_accounting as dp
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats
from small import CPU, small_subject

from fedsemi import InputError
from fedsemi.core.rng import Rng
from fedsemi.core.updates import Updates
from fedsemi.simulator.mechanisms.skellam import Skellam, SkellamReleases

SIZE = 650
AIMED = {"privacy.mechanism": "skellam", "privacy.target_epsilon": 8, "audit.attacks": ["aimed"], "audit.pairs": 1000}


def skellam(**more):
    return small_subject({"privacy.mechanism": "skellam"} | more).mechanism


def sent(mechanism, table, trials=1, seed=0):
    seats = torch.arange(len(table)).expand(trials, -1)
    return mechanism.contribute([Updates.of(table, seats, seats >= 0, seats)], SIZE, {}, [Rng(CPU, seed)])


@given(st.integers(6, 32), st.floats(-3, 6), st.booleans(), st.integers(0, 1000))
def test_a_message_is_whole_numbers_within_the_modulus_and_the_claimed_norm(bits, log_norm, spike, seed):
    mechanism = skellam(**{"privacy.bits": bits, "privacy.noise_multiplier": 0})
    update = torch.eye(1, SIZE) if spike else torch.nn.functional.normalize(Rng(CPU, seed).normal(1, SIZE))
    vector = sent(mechanism, update * 10**log_norm, 20, seed).vector.double()
    assert torch.equal(vector, vector.round()) and vector.abs().max() <= 2 ** (bits - 1)
    assert vector.norm(dim=1).max() <= mechanism.rounded_norm


@pytest.mark.parametrize("bits", [10, 18])
def test_the_sum_of_messages_decodes_to_the_clipped_mean_and_the_stated_noise(bits):
    mechanism, table = skellam(**{"privacy.bits": bits}), Rng(CPU, 1).normal(10, SIZE)
    sums = sent(mechanism, table, 200)
    # Secure aggregation leaves any multiple of the modulus.
    sums.vector.add_(3 * 2**bits)
    errors = mechanism.release(sums, 1, {}, Rng(CPU, 2)).mean * 10 - 0.5 * torch.nn.functional.normalize(table).sum(0)
    assert float(errors.var()) == pytest.approx(mechanism.noise_variance(1, {}), rel=0.02)
    assert float(errors.mean(0).var()) == pytest.approx(float(errors.var()) / 200, rel=0.2)


def test_the_noise_is_skellam_and_shrinks_with_the_replies():
    mechanism = skellam(**{"privacy.bits": 5, "privacy.noise_multiplier": 0.5})
    noise = mechanism.noise(torch.tensor([4.0]), 100_000, Rng(CPU, 0)).long()
    law, values = stats.skellam(*[0.2 * (0.5 * mechanism.unit_norm) ** 2] * 2), np.arange(-4, 5)
    assert [float((noise == value).float().mean()) for value in values] == pytest.approx(law.pmf(values), abs=0.004)


@pytest.mark.parametrize(("shift", "variance"), [(1, 2.0), (3, 20.0), (5, 400.0)])
def test_the_bound_covers_the_exact_divergence(shift, variance):
    values = np.arange(-250, 251)
    absent, present = (np.log(special.ive(np.abs(values - at), variance).clip(1e-300)) for at in (0, shift))
    kept = np.minimum(absent, present) > -600
    exact = [special.logsumexp((a * present + (1 - a) * absent)[kept]) / (a - 1) for a in (2, 3, 4)]
    bound = SkellamReleases(shift, shift, variance).divergences[:3]
    assert (exact <= bound).all() and (bound < 2.5 * np.array(exact)).all()


def test_with_enough_bits_the_claim_is_dp_accountings_for_gaussian_noise():
    def claimed(bits):
        settings = {"privacy.mechanism": "skellam", "privacy.noise_multiplier": 4.0, "privacy.bits": bits}
        return small_subject(settings).description.training.epsilon

    gaussian = dp.rdp.RdpAccountant(range(2, 64)).compose(dp.GaussianDpEvent(4.0), 2).get_epsilon(1e-5)
    assert claimed(18) == pytest.approx(gaussian, rel=1e-3) and claimed(8) > 1.5 * gaussian


@given(st.floats(-2, 6))
def test_poisson_rates_stay_far_below_what_saturates_on_cuda(log_noise):
    mechanism = skellam(**{"privacy.bits": 32, "privacy.noise_multiplier": 10**log_noise})
    assert (mechanism.noise_multiplier * mechanism.unit_norm) ** 2 / 2 < 2**30


def test_too_few_bits_are_refused():
    with pytest.raises(InputError, match=r"privacy\.bits"):
        skellam(**{"privacy.bits": 4, "training.clients_per_round": 20})


def test_it_is_nearly_reached(audit):
    result = audit(AIMED)
    assert result.verdict == "not-refuted" and 0.85 < result.epsilon_lower / result.claim.epsilon <= 1
    assert result.training.epsilon == pytest.approx(8, abs=0.01)


def test_a_claim_that_forgets_the_rounding_is_refuted(audit, monkeypatch):
    """Here it is always away from zero, and the claim takes the update to be as long as before."""
    settings = AIMED | {"privacy.bits": 8}
    assert audit(settings).verdict == "not-refuted"
    monkeypatch.setattr(Skellam, "rounded", lambda self, values, rng: values.sign() * values.abs().ceil())
    monkeypatch.setattr(Skellam, "rounded_norm", property(lambda self: self.unit_norm))
    assert audit(settings).verdict == "refuted"


def test_poisson_rates_that_are_halved_twice_are_refuted(audit, monkeypatch):
    noise = Skellam.noise
    monkeypatch.setattr(Skellam, "noise", lambda self, replies, *rest: noise(self, replies / 2, *rest))
    result = audit(AIMED)
    assert result.exceeded == "epsilon" and result.epsilon_lower < math.sqrt(3) * result.claim.epsilon
