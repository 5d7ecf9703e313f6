"""Many rows, early stopping and extended runs are all further looks, and each is paid for."""

import numpy as np
import pytest
from scipy import stats
from small import TINY

from fedsemi import epsilon_lower_bound
from fedsemi.core.method import Evidence
from fedsemi.core.records import Claim
from fedsemi.runner.analysis import Analyst
from fedsemi.stats.bound import TrialScores
from fedsemi.stats.curves import Gaussian
from fedsemi.stats.looks import stopping_points

RUNS = 120
CLAIM = Claim(epsilon=4.377, delta=1e-5, unit="client", neighbours="add-remove", covers="round")


def analyst(rows):
    return Analyst(Gaussian(1.0), CLAIM, confidence=0.95, rows=rows, tests_run=False, look_share=1.0)


def test_false_alarm_rate_of_the_headline_over_many_rows():
    rng, reader, corrected, pointwise = np.random.default_rng(0), analyst(12), 0, 0
    for _ in range(RUNS):
        rows = [TrialScores(*rng.normal(size=(2, 200))) for _ in range(12)]
        best = min(rows, key=lambda scores: scores.p_value(Gaussian(0.0)))
        reading = reader.read(Evidence("semi", 1, best, {}), None)
        corrected, pointwise = corrected + (reading.corrected_epsilon > 0), pointwise + (reading.row.epsilon_lower > 0)
    assert corrected <= stats.binom.ppf(0.999, RUNS, 0.05) < pointwise


def test_false_alarm_rate_of_early_stopping():
    rng, counts = np.random.default_rng(1), stopping_points(8000, stop_early=True)
    assert counts == (250, 500, 1000, 2000, 4000, 8000)
    reader, smallest = analyst(1), []
    for _ in range(RUNS):
        absent, present = rng.normal([[0], [1]], size=(2, 8000))
        looks = [TrialScores(absent[:count], present[:count]) for count in counts]
        smallest.append(min(reader.p_value(Evidence("semi", 1, one, {}, looks=len(counts))) for one in looks))
    corrected, uncorrected = (np.sum(np.array(smallest) * factor < 0.1) for factor in (1, 1 / len(counts)))
    assert corrected <= stats.binom.ppf(0.999, RUNS, 0.1) < uncorrected


def test_stopping_early_saves_trials_only_when_refuted(audit, monkeypatch):
    settings = TINY | {"audit.stop_early": True, "audit.trials": 16_000, "audit.rounds": [1, 2]}
    sound = audit(settings)
    assert [row.trials for row in sound.rows] == [16_000, 16_000] and not sound.stopped_early
    expected = epsilon_lower_bound(*sound.scores(), delta=1e-5, confidence=1 - 0.05 / 7)
    assert sound.rows[0].epsilon_lower == pytest.approx(expected.epsilon)
    monkeypatch.setattr("fedsemi.simulator.mechanisms.central.Central.weights", lambda _, norms, *rest: norms * 0 + 1)
    broken = audit(settings)
    assert broken.verdict == "refuted" and broken.stopped_early and [row.trials for row in broken.rows] == [250]


def test_raising_trials_extends_a_run_at_a_stricter_level(audit):
    settings = TINY | {"audit.estimator": "clopper-pearson", "audit.attacks": ["semi"]}
    first = audit(settings | {"audit.trials": 1000})
    old_scores, raised = np.array(first.scores()), audit(settings | {"audit.trials": 3000}, first.folder)
    np.testing.assert_array_equal(np.array(raised.scores())[:, :1000], old_scores)
    assert raised.scenario.audit.calibration_trials == 250 and any("look 2" in note for note in raised.notes)
    same_trials = audit(
        settings | {"audit.trials": 3000, "audit.calibration_trials": 250, "audit.confidence": 1 - 0.05 / 6}
    )
    assert raised.epsilon_lower == pytest.approx(same_trials.epsilon_lower)
    assert raised.p_value == pytest.approx(min(6 * same_trials.p_value, 1))
    assert audit(settings | {"audit.trials": 1000}, first.folder).rows == first.rows
    assert any("look 3" in note for note in audit(settings | {"audit.trials": 2000}, first.folder).notes)
