"""Each rule of "What keeps a bound valid" in docs/claims.md, checked on results and on the stored trials alone."""

import math
from itertools import combinations

import numpy as np
import pytest
from scipy import special, stats
from small import TINY

from fedsemi import epsilon_lower_bound

SIDES = ("absent", "present")
# So little is trained that scores are the noise and the canary, all but alone.
QUIET = TINY | {"training.learning_rate": 1e-4}
# Few enough trials that a leak's p-value does not underflow.
SHORT = TINY | {"audit.rounds": [1], "audit.trials": 250}
ALONE = {"training.clients_per_round": 1, "training.sampling": "fixed"}


def blocks(folder, purpose, round_):
    paths = sorted(folder.glob(f"trials/round-{round_:04}/{purpose}-*.npz"))
    assert paths
    return paths


def stored(folder, purpose, round_, side):
    return np.concatenate([np.load(path)[f"semi.{side}"] for path in blocks(folder, purpose, round_)])


def shift(folder, purpose, round_, by, sides=("present",)):
    """Moves stored `semi` scores, as a leak would. The next run in this folder reads its result from them."""
    for path in blocks(folder, purpose, round_):
        with np.load(path) as saved:
            arrays = dict(saved)
        np.savez(path, **arrays | {f"semi.{side}": arrays[f"semi.{side}"] + by for side in sides})
    (folder / "result.json").unlink()


@pytest.fixture
def leaky(audit):
    """An audit whose trials of round 1 break the claim, so that its p-value is small enough to show a factor."""

    def leaky(settings):
        folder = audit(settings).folder
        shift(folder, "counted", 1, 1.5)
        result = audit(settings, folder)
        assert 0 < result.p_value < 1e-3
        return result

    return leaky


def bound(result, row, level):
    return epsilon_lower_bound(*result.scores(row), delta=1e-5, confidence=1 - level)


def same(value):
    return pytest.approx(value, rel=1e-6, abs=0)


class TestNothingIsChosenOnCountedTrials:
    def test_more_trials_change_neither_the_canary_nor_a_fitted_score(self, audit):
        # Momentum behind sparse releases cannot be undone, so the score is fitted.
        settings = TINY | {"server.optimizer": "fedavgm", "audit.release_every": 2, "audit.calibration_trials": 40}
        few, more = (audit(settings | {"audit.trials": trials}) for trials in (40, 80))
        assert stored(few.folder, "counted", 4, "absent").ndim == 2
        np.testing.assert_allclose(np.array(more.scores())[:, :40], few.scores(), rtol=1e-9)

    def test_thresholds_come_from_the_calibration_trials(self, audit):
        settings = TINY | {"audit.estimator": "clopper-pearson"}
        result = audit(settings)
        assert result.epsilon_lower > 0.8
        shift(result.folder, "calibration", 4, 1000, SIDES)
        assert audit(settings, result.folder).epsilon_lower == 0

    def test_the_round_is_chosen_by_prediction_before_any_trial(self, audit):
        result = audit(TINY | {"audit.rounds": "auto", "canary.kind": "natural"})
        chosen = max(result.predicted_by_round, key=result.predicted_by_round.get)
        assert [row.round for row in result.rows] == [chosen]
        assert [path.name for path in (result.folder / "trials").iterdir()] == [f"round-{chosen:04}"]


class TestNoDrawServesTwoTrials:
    def test_sides_purposes_and_rounds_are_independent(self, audit):
        sizes = {"audit.trials": 2000, "audit.calibration_trials": 2000, "audit.estimator": "clopper-pearson"}
        folder = audit(QUIET | sizes | {"audit.rounds": [1, 2]}).folder
        keys = [
            (purpose, round_, side) for purpose in ("counted", "calibration") for round_ in (1, 2) for side in SIDES
        ]
        for one, other in combinations(keys, 2):
            correlation = np.corrcoef(stored(folder, *one), stored(folder, *other))[0, 1]
            assert abs(correlation) < 5 / math.sqrt(2000), (one, other)

    def test_no_batch_or_block_repeats_another(self, audit):
        result = audit(TINY | {"audit.trials": 70_000})
        assert len(blocks(result.folder, "counted", 4)) > 1
        for scores in result.scores():
            # A few float32 scores meet by chance.
            assert len(np.unique(scores)) > 0.99 * len(scores)

    @pytest.mark.parametrize(
        "settings",
        [
            {"privacy.mechanism": "distributed"},
            {"privacy.mechanism": "local"} | ALONE,
            {"privacy.mechanism": "dp-sgd", "canary.kind": "update", "training.batch_size": 1000} | ALONE,
        ],
        ids=lambda settings: settings["privacy.mechanism"],
    )
    def test_a_replay_draws_the_clients_noise_afresh(self, audit, settings):
        result = audit(QUIET | settings | {"training.learning_rate": 1e-2, "audit.reference_size": 300})
        assert result.verdict == "not-refuted" and result.claim.epsilon == pytest.approx(4.377, abs=1e-3)
        assert all(len(np.unique(scores)) > 0.99 * len(scores) for scores in result.scores())
        assert abs(np.corrcoef(*result.scores())[0, 1]) < 5 / math.sqrt(2000)
        # That of N(0, 1) against N(1, 1): noise that was partly frozen would hide less.
        assert result.rows[0].auc == pytest.approx(special.ndtr(0.5**0.5), abs=0.025)


class TestEveryLookIsPaidFor:
    def test_the_headline_and_the_verdict_pay_for_each_round_and_attack(self, leaky):
        one = leaky(SHORT)
        six = leaky(SHORT | {"audit.rounds": [1, 2, 3], "audit.attacks": ["semi", "cosine"]})
        assert six.rows[0] == one.rows[0] and six.p_value == same(6 * one.p_value)
        strict = bound(six, 0, 0.05 / 6)
        assert (six.epsilon_lower, six.epsilon_gaussian) == (same(strict.epsilon), same(strict.epsilon_gaussian))
        assert one.epsilon_lower == same(bound(one, 0, 0.05).epsilon)

    def test_a_sweeps_verdict_pays_for_each_cell(self, audit):
        settings = SHORT | {"sweep": {"seed": [0, 1, 2]}}
        sweep = audit(settings)
        shift(sweep.cells[0].result.folder, "counted", 1, 1.5)
        sweep = audit(settings, sweep.folder)
        assert sweep.p_value == same(3 * sweep.cells[0].result.p_value) and 0 < sweep.p_value < 1e-3

    def test_stopping_early_pays_for_every_planned_look_and_row(self, leaky):
        fixed = leaky(SHORT)
        # It may stop at 250, 500, 1,000, 2,000 or 4,000 trials, in either of two rounds.
        early = leaky(TINY | {"audit.rounds": [1, 2], "audit.trials": 4000, "audit.stop_early": True})
        assert [row.trials for row in early.rows] == [250] and early.p_value == same(10 * fixed.p_value)
        assert early.rows[0].epsilon_lower == same(bound(early, 0, 0.05 / 5).epsilon)
        assert early.epsilon_lower == same(bound(early, 0, 0.05 / 10).epsilon)

    def test_each_change_of_the_trial_count_pays_more(self, audit, leaky):
        folder = leaky(SHORT | {"audit.trials": 350}).folder
        for trials, share in ((300, 1 / 6), (250, 1 / 12)):
            fresh = leaky(SHORT | {"audit.trials": trials})
            again = audit(SHORT | {"audit.trials": trials}, folder)
            assert again.p_value == same(fresh.p_value / share)
            assert again.epsilon_lower == same(bound(again, 0, 0.05 * share).epsilon)

    def test_calibration_stays_frozen_when_trials_are_raised(self, audit):
        settings = TINY | {"audit.estimator": "clopper-pearson"}
        folder = audit(settings | {"audit.trials": 1000}).folder
        before = stored(folder, "calibration", 4, "absent")
        audit(settings | {"audit.trials": 4000}, folder)
        np.testing.assert_array_equal(stored(folder, "calibration", 4, "absent"), before)


def test_one_run_gives_each_canary_a_fair_coin_and_bounds_a_fixed_number_of_guesses(audit):
    canaries, tail = 4000, 60
    result = audit({"audit.game": "one-run", "audit.canaries": canaries, "training.rounds": 8})
    absent, present = result.scores()
    assert stats.binomtest(len(present), canaries).pvalue > 1e-3
    included = np.argsort(np.concatenate([absent, present])) >= len(absent)
    correct = np.sum(~included[:tail]) + np.sum(included[-tail:])
    # Corollary 5.4 of Steinke, Nasr and Jagielski (2023) has to reach the error rate at the bound.
    at_least = stats.binom.sf(correct - 1 - np.arange(correct + 1), 2 * tail, special.expit(result.epsilon_lower))
    slope = np.max((at_least[1:] - at_least[0]) / np.arange(1, correct + 1))
    assert result.epsilon_lower > 1 and at_least[0] + 2 * canaries * 1e-5 * slope == pytest.approx(0.05, rel=1e-4)


def test_infinite_scores_count_like_any_others():
    absent, present = np.random.default_rng(0).normal([[0], [1]], size=(2, 1000))
    finite, infinite = (
        epsilon_lower_bound(absent, np.where(present > absent.max(), top, present), delta=1e-5) for top in (99, np.inf)
    )
    assert finite == infinite and finite.epsilon > 1
