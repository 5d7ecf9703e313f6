"""`blt` and `banded`: the noise that they really add, against their claims, dp-accounting and the tree."""

from itertools import combinations, pairwise

import dp_accounting as dp
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from small import CPU, TINY, small_subject

from fedsemi import InputError
from fedsemi.core.mechanism import Sums
from fedsemi.core.rng import Rng
from fedsemi.core.sampling import Sampler
from fedsemi.simulator.mechanisms import blt
from fedsemi.simulator.mechanisms.banded import Banded
from fedsemi.simulator.mechanisms.blt import Blt

BOTH = ["blt", "banded"]


def subject_of(mechanism, rounds, separation, **more):
    settings = {"privacy.mechanism": mechanism, "training.rounds": rounds, "training.clients_per_round": 1}
    return small_subject(TINY | settings | {"data.clients": separation, "audit.rounds": [1]} | more)


class UnitDraws(Rng):
    """The t-th draw is the t-th unit vector, so that a release shows the weight of each draw in it."""

    drawn = 0

    def normal(self, *shape):
        self.drawn += 1
        return torch.nn.functional.one_hot(torch.tensor([self.drawn - 1]), shape[1]).float()


def noise_matrix(mechanism):
    """Rounds × draws, in clip norms, and the size of the memory after each round."""
    rounds, rng, memory, rows, sizes = mechanism.training.rounds, UnitDraws(CPU, 0), {}, [], []
    for round_ in range(1, rounds + 1):
        release = mechanism.release(Sums(torch.zeros(1, rounds), torch.ones(1)), round_, memory, rng)
        memory = release.memory
        rows.append(release.mean * mechanism.divisor / mechanism.clip_norm)
        sizes.append(len(memory))
    return torch.cat(rows).double().numpy(), sizes


def gaussian_epsilon(sensitivity):
    accountant = dp.pld.PLDAccountant(value_discretization_interval=1e-3)
    return accountant.compose(dp.GaussianDpEvent(1 / sensitivity)).get_epsilon(1e-5)


@pytest.mark.parametrize("mechanism", BOTH)
@pytest.mark.parametrize(
    ("more", "separation", "factor"),
    [({}, 4, 1), ({"training.min_separation": 3}, 3, 1), ({"privacy.neighbours": "replace"}, 4, 2)],
)
def test_the_claims_are_those_of_the_noise_that_is_added(mechanism, more, separation, factor):
    subject = subject_of(mechanism, 10, 4, **{"privacy.noise_multiplier": 3.0, "audit.rounds": [8]} | more)
    whitened = np.linalg.inv(noise_matrix(subject.mechanism)[0])
    schedules = [
        turns
        for count in range(1, 5)
        for turns in combinations(range(10), count)
        if all(later - earlier >= separation for earlier, later in pairwise(turns))
    ]
    # With absolute values, this bounds any updates that a client may send in those turns.
    worst = max(np.abs(whitened.T @ whitened)[np.ix_(turns, turns)].sum() for turns in schedules) ** 0.5
    assert subject.description.training.epsilon == pytest.approx(gaussian_epsilon(factor * worst), abs=0.01)
    one_round = gaussian_epsilon(factor * np.linalg.norm(whitened[:, 7]))
    assert subject.description.claim.epsilon == pytest.approx(one_round, abs=0.01)


@given(st.sampled_from(BOTH), st.integers(1, 40), st.integers(1, 12))
def test_any_run_has_a_column_that_the_claim_holds_for(mechanism, rounds, separation):
    mechanism = subject_of(mechanism, rounds, separation).mechanism
    column = mechanism.coefficients
    assert column[0] == 1 and column[-1] >= 0 and (np.diff(column) <= 0).all()
    noise, _ = noise_matrix(mechanism)
    for round_ in {1, rounds // 2 + 1, rounds}:
        (window,) = mechanism.windows(round_)
        seen = np.array(window.weights) @ noise[window.first - 1 : window.rounds[-1]]
        claimed = mechanism.round_claims(round_)[0].unsampled.mu
        assert 0.99 * claimed < window.weight(round_) / np.linalg.norm(seen) < 1.0001 * claimed
        assert seen @ seen == pytest.approx(window.noise, rel=0.02)


@pytest.mark.parametrize(("rounds", "separation"), [(30, 10), (64, 64), (200, 20)])
def test_both_add_less_error_to_the_running_sum_than_the_tree(rounds, separation):
    def errors(mechanism):
        noise, _ = noise_matrix(subject_of(mechanism, rounds, separation, **{"privacy.target_epsilon": 3}).mechanism)
        return np.square(noise.cumsum(0)).sum(1)

    tree = errors("ftrl")
    for mechanism in BOTH:
        assert errors(mechanism).mean() < 0.5 * tree.mean() and errors(mechanism).max() < 0.5 * tree.max()


def test_the_memory_does_not_grow_with_the_rounds():
    (buffers,) = set(noise_matrix(subject_of("blt", 300, 100).mechanism)[1])
    assert buffers <= blt.MOST_BUFFERS
    assert max(noise_matrix(subject_of("banded", 30, 10, **{"privacy.bands": 4}).mechanism)[1]) == 3


@pytest.mark.parametrize(
    ("settings", "key"), [({"training.min_separation": 5}, "min_separation"), ({"privacy.bands": 5}, "privacy.bands")]
)
def test_a_separation_that_the_sampler_cannot_keep_is_refused(settings, key):
    with pytest.raises(InputError, match=key):
        subject_of("banded", 10, 4, **settings)


AIMED = {"training.rounds": 9, "privacy.target_epsilon": 4, "audit.attacks": ["aimed"], "audit.pairs": 400}


@pytest.mark.parametrize("mechanism", [*BOTH, "ftrl"])
def test_one_round_and_the_whole_run_are_nearly_reached(audit, mechanism):
    result = audit(AIMED | {"privacy.mechanism": mechanism, "audit.rounds": [4]})
    assert result.verdict == "not-refuted" and result.training.composed_steps is None
    assert 0.9 < result.epsilon_lower / result.claim.epsilon <= 1
    assert 0.9 < result.training.epsilon_lower / result.training.epsilon <= 1


@pytest.mark.parametrize("mechanism", BOTH)
def test_independent_trials_hear_the_later_rounds_too(audit, mechanism):
    result = audit(TINY | {"privacy.mechanism": mechanism, "audit.rounds": [2], "audit.trials": 10_000})
    assert result.verdict == "not-refuted" and result.epsilon_gaussian > 0.85 * result.claim.epsilon


def test_a_blt_that_counts_its_turns_as_independent_is_refuted(audit, monkeypatch):
    def composed(self):
        precision = sum(self.round_claims(turn)[0].unsampled.mu ** 2 for turn in self.worst_turns())
        return [type(self.round_claims(1)[0])(precision**-0.5)]

    monkeypatch.setattr(Blt, "run_claims", composed)
    assert audit(AIMED | {"privacy.mechanism": "blt", "training.rounds": 15}).refutes == ["run"]


@pytest.mark.parametrize("kind", [Blt, Banded])
def test_noise_that_is_not_scaled_to_the_columns_is_refuted(audit, monkeypatch, kind):
    release = kind.release

    def unscaled(self, sums, round_, memory, rng):
        sums.vector.mul_(float(self.scales[round_ - 1]))
        whole = release(self, sums, round_, memory, rng)
        whole.mean.div_(float(self.scales[round_ - 1]))
        return whole

    monkeypatch.setattr(kind, "release", unscaled)
    assert "round" in audit(AIMED | {"privacy.mechanism": kind.__name__.lower(), "audit.rounds": [4]}).refutes


def test_a_sampler_that_breaks_the_separation_is_refuted(audit, monkeypatch):
    monkeypatch.setattr(Sampler, "chance", lambda self, client, round_: float(round_ % 2))
    assert audit(AIMED | {"privacy.mechanism": "banded"}).refutes == ["run"]
