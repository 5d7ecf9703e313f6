"""Any value that the schema accepts gives a right result, or a message that names its cause."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st
from small import SMALL, TINY

import fedsemi
from fedsemi import AuditError, InputError
from fedsemi.stats.accounting import GaussianReleases

ADAM, ADAPTIVE, RECORDS = (
    {"server.optimizer": "fedadam"},
    {"privacy.mechanism": "adaptive"},
    {"privacy.mechanism": "dp-sgd"},
)


@pytest.mark.parametrize(
    ("key", "value", "context"),
    [
        ("privacy.noise_multiplier", 1e-300, {}),
        ("privacy.noise_multiplier", 1e6, {}),
        ("privacy.noise_multiplier", 1e6, {"model.kind": "mlp"}),
        ("privacy.noise_multiplier", 1e6, RECORDS),
        ("privacy.clip_norm", 1e-25, {}),
        ("privacy.clip_norm", 1e-9, {}),
        ("privacy.clip_norm", 1e-9, {"audit.game": "one-run", "audit.canaries": 40}),
        ("privacy.clip_norm", 1e25, {}),
        ("privacy.clip_norm", 1e300, {}),
        ("training.learning_rate", 1e300, {}),
        ("training.learning_rate", 1e-12, RECORDS),
        ("server.learning_rate", 1e-300, {}),
        ("server.learning_rate", 1e-9, {}),
        ("server.learning_rate", 1e300, {}),
        ("server.adaptivity", 1e9, ADAM),
        ("server.adaptivity", 1e300, ADAM),
    ],
)
def test_a_value_that_cannot_be_audited_is_named(audit, key, value, context):
    with pytest.raises((InputError, AuditError), match=key):
        audit(TINY | context | {key: value})


@pytest.mark.parametrize("key", ["privacy.clip_learning_rate", "privacy.count_noise", "privacy.noise_multiplier"])
def test_an_adaptive_norm_that_runs_away_names_its_cause(audit, key):
    with pytest.raises(AuditError, match=key):
        audit(TINY | ADAPTIVE | {key: 1e6})


@pytest.mark.parametrize("participation", ["once", "sampled"])
def test_next_to_no_noise_is_seen_and_not_refuted(audit, participation):
    result = audit(TINY | {"privacy.noise_multiplier": 1e-6, "canary.participation": participation})
    assert result.verdict == "not-refuted" and result.epsilon_lower > 4
    # Each release that holds the client costs μ²/2, and it may be in all four.
    assert result.training.epsilon == pytest.approx(4 * 1e12 / 2, rel=1e-4)


@pytest.mark.parametrize("clip_norm", [1e-6, 1e12])
def test_the_clip_norm_changes_no_power_inside_its_range(audit, clip_norm):
    result = audit(TINY | {"privacy.clip_norm": clip_norm})
    assert result.verdict == "not-refuted"
    assert result.rows[0].auc == pytest.approx(0.5 + math.erf(0.5) / 2, abs=0.02)


def test_check_refuses_a_value_out_of_range():
    with pytest.raises(InputError, match=r"privacy\.clip_norm: 1e-25 is too small"):
        fedsemi.check(SMALL, overrides=TINY | {"privacy.clip_norm": 1e-25})


def test_the_closed_form_for_little_noise_meets_the_accountant():
    below, above = (GaussianReleases(noise, 30, 0.1).epsilon(1e-5) for noise in (0.00093, 0.00094))
    assert above <= below <= 1.05 * above


@given(st.floats(-8.9, -3.2), st.integers(1, 10**7), st.floats(1e-6, 1))
def test_less_noise_never_claims_more(log_noise, count, rate):
    less, more = (GaussianReleases(factor * 10**log_noise, count, rate) for factor in (1, 1.01))
    assert 0 <= more.epsilon(1e-5) <= less.epsilon(1e-5) <= less.unsampled.epsilon(1e-5) < math.inf
