"""Sound mechanisms pass, audits come close to their claims, and too little noise is caught."""

from dataclasses import replace

import pytest
from scipy import stats
from small import TINY

from fedsemi.core.sampling import Sampler
from fedsemi.simulator.mechanisms.central import Central
from fedsemi.simulator.mechanisms.distributed import Distributed
from fedsemi.simulator.mechanisms.local import Local
from fedsemi.simulator.system import System

OPTIMISERS = ["fedavg", "fedavgm", "fedadam", "fedyogi", "fedadagrad"]
ALONE = {"training.clients_per_round": 1, "training.sampling": "fixed"}
# For each mechanism, a setting in which the global models show all that its claim covers.
TIGHT = {
    "central": {},
    "adaptive": {},
    "distributed": {},
    "ftrl": {"audit.rounds": [1], "privacy.noise_multiplier": 2.0},
    "local": ALONE,
    "dp-sgd": ALONE | {"canary.kind": "update", "training.batch_size": 64, "audit.reference_size": 300},
}


def tight(mechanism, **more):
    return TINY | {"privacy.mechanism": mechanism, "audit.trials": 10_000} | TIGHT[mechanism] | more


def weaken(monkeypatch, share):
    """The claim stays, and the system adds this share of the noise."""
    system_of = System.of

    def weakened(mechanism, *parts):
        return system_of(replace(mechanism, noise_multiplier=share * mechanism.noise_multiplier), *parts)

    monkeypatch.setattr(System, "of", weakened)


@pytest.mark.parametrize("optimiser", OPTIMISERS)
@pytest.mark.parametrize("mechanism", TIGHT)
def test_a_sound_mechanism_is_not_refuted_and_is_nearly_reached(audit, mechanism, optimiser):
    result = audit(tight(mechanism, **{"server.optimizer": optimiser}))
    assert result.verdict == "not-refuted"
    share = 0.85 if optimiser in ("fedavg", "fedavgm") else 0.7
    assert result.rows[0].epsilon_gaussian > share * result.claim.epsilon


@pytest.mark.parametrize("mechanism", TIGHT)
def test_too_little_noise_is_refuted(audit, monkeypatch, mechanism):
    weaken(monkeypatch, 0.75)
    result = audit(tight(mechanism))
    assert (result.verdict, result.exceeded) == ("refuted", "curve")


def test_far_too_little_noise_exceeds_epsilon_itself(audit, monkeypatch):
    weaken(monkeypatch, 0.2)
    result = audit(tight("central"))
    assert result.exceeded == "epsilon" and result.epsilon_lower > result.claim.epsilon


def test_an_update_canary_catches_missing_clipping(audit, monkeypatch):
    monkeypatch.setattr(Central, "weights", lambda self, norms, rows, memory: norms.new_ones(norms.shape))
    assert audit(TINY).exceeded == "epsilon"


def test_dropouts_take_their_noise_with_them(audit, monkeypatch):
    settings = tight("distributed", **{"training.dropout": 0.4, "privacy.min_survivors": 3})
    assert audit(settings).verdict == "not-refuted"
    # A claim that counts on the whole cohort's noise is false.
    monkeypatch.setattr(Distributed, "claimed_multiplier", Local.claimed_multiplier)
    assert audit(settings).verdict == "refuted"


@pytest.mark.parametrize("mechanism", ["central", "dp-sgd"])
def test_replacing_doubles_the_sensitivity(audit, mechanism):
    result = audit(tight(mechanism, **{"privacy.neighbours": "replace", "privacy.noise_multiplier": 2.0}))
    assert result.verdict == "not-refuted" and result.claim.epsilon == pytest.approx(4.377, abs=1e-3)
    assert result.rows[0].epsilon_gaussian > 0.85 * result.claim.epsilon


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"privacy.neighbours": "replace"},
        {"audit.game": "full", "audit.trials": 3000, "training.clients_per_round": 3, "data.clients": 9},
        {"privacy.mechanism": "ftrl", "privacy.noise_multiplier": 3.0},
        {"audit.game": "one-run", "audit.canaries": 3000, "data.features": 700, "training.rounds": 2},
    ],
    ids=["replay", "replace", "full", "ftrl", "one-run"],
)
def test_a_returning_client_tests_the_whole_run(audit, monkeypatch, settings):
    settings = TINY | {"canary.participation": "sampled", "audit.trials": 10_000} | settings
    sound = audit(settings)
    assert (sound.verdict, sound.claim.covers, sound.rows[0].round) == ("not-refuted", "run", None)
    assert sound.epsilon_lower > 0.15 * sound.training.epsilon
    if "audit.canaries" not in settings:
        weaken(monkeypatch, 0.55)
        assert audit(settings).verdict == "refuted"


def test_sampling_more_often_than_claimed_is_refuted(audit, monkeypatch):
    draw = Sampler.draw
    monkeypatch.setattr(Sampler, "draw", lambda self, *where: draw(replace(self, size=2 * self.size), *where))
    assert audit(TINY | {"canary.participation": "sampled", "audit.trials": 10_000}).verdict == "refuted"


def test_one_run(audit, monkeypatch):
    settings = {"audit.game": "one-run", "training.rounds": 20, "privacy.noise_multiplier": 2.0}
    result = audit(settings)
    assert result.verdict == "not-refuted" and result.epsilon_lower > 0.35 * result.claim.epsilon
    assert result.rows[0].trials == 10_000 and result.training.accuracy_with_canaries is not None
    weaken(monkeypatch, 0.4)
    assert audit(settings).verdict == "refuted"


def test_one_run_exposes_a_system_without_privacy(audit):
    (row,) = audit({"audit.game": "one-run", "audit.canaries": 1000, "privacy.mechanism": "none"}).rows
    assert row.epsilon_lower == pytest.approx(row.epsilon_ceiling) and row.auc > 0.99


@pytest.mark.parametrize("settings", [{}, {"audit.game": "one-run", "audit.canaries": 160}], ids=["replay", "one-run"])
def test_false_alarm_rate_of_whole_audits(audit, settings):
    """The mechanism is exactly Gaussian, so a p-value below 0.1 should come one time in ten at most."""
    small = TINY | {"training.rounds": 2, "training.sampling": "fixed", "audit.trials": 300, "audit.reference_size": 10}
    p_values = [audit(small | settings | {"seed": seed}).p_value for seed in range(60)]
    assert sum(p < 0.1 for p in p_values) <= stats.binom.ppf(0.999, 60, 0.1)
