import numpy as np
import pytest

from fedsemi.stats.mean_game import exact_errors

TRIALS = 20_000


def errors(result, attack, threshold):
    absent, present = result.scores(next(row for row in result.rows if row.attack == attack))
    return np.mean(absent > threshold), np.mean(present <= threshold)


def mean_game(audit, rounds, **more):
    attacks = ["semi", "semi-unif", "semi-max", "final"]
    return audit(
        {"audit.game": "mean", "audit.trials": TRIALS, "audit.attacks": attacks, "training.rounds": rounds} | more
    )


def test_the_closed_form():
    assert exact_errors(1, 10, 9, 0.3) == pytest.approx((0.23036431, 0.41198135), abs=1e-8)


@pytest.mark.parametrize(("dimension", "threshold"), [(1, 0.3), (12, 0.0), (12, 1.0)])
def test_simulated_errors_match_the_closed_forms(audit, dimension, threshold):
    result = mean_game(audit, 4, **{"mean.dimension": dimension, "mean.mahalanobis": 9, "audit.rounds": [2]})
    assert errors(result, "semi", threshold) == pytest.approx(exact_errors(dimension, 10, 9, threshold), abs=0.011)
    assert errors(result, "final", threshold) == pytest.approx(exact_errors(dimension, 40, 9, threshold), abs=0.011)


def test_semi_keeps_its_power_as_the_run_grows_and_the_final_release_loses_it(audit):
    results = [mean_game(audit, rounds, **{"audit.rounds": "uniform"}) for rounds in (1, 4, 16)]
    aucs = {
        attack: [result.rows[place].auc for result in results]
        for place, attack in enumerate(["semi", "unif", "max", "final"])
    }
    assert np.ptp(aucs["semi"]) < 0.01
    assert aucs["final"][0] == pytest.approx(aucs["semi"][0]) and np.all(np.diff(aucs["final"]) < -0.08)
    assert aucs["semi"][2] > aucs["unif"][2] > aucs["max"][2] > aucs["final"][2]
    hit_rates = [result.rows[2].tau_hit_rate for result in results]
    assert hit_rates[0] == 1 and hit_rates[2] > 4 / 16 and results[2].rows[0].tau_hit_rate is None
