"""The aimed audit of the simulator, through the public API."""

import json
from pathlib import Path

import numpy as np
import pytest
from scipy import optimize, special, stats

import fedsemi
from fedsemi import InputError
from fedsemi.plugins import GaussianReleases

# 5,110 parameters.
MLP = {"model.kind": "mlp", "model.hidden": [68]}


@pytest.fixture
def aimed(audit):
    def aimed(overrides=None, out=None):
        usual = {"base": str(Path(__file__).parent), "audit.attacks": ["aimed"], "audit.pairs": 1000}
        return audit(usual | (overrides or {}), out)

    return aimed


@pytest.mark.parametrize(
    ("mechanism", "observer", "least"),
    [
        ("central", "models", 0.97),
        ("adaptive", "models", 0.9),
        ("distributed", "models", 0.9),
        ("ftrl", "models", 0.9),
        ("local", "messages", 0.9),
        ("dp-sgd", "steps", 0.9),
    ],
)
def test_each_claim_is_certified_by_the_observer_that_it_covers(aimed, mechanism, observer, least):
    result = aimed(MLP | {"privacy.mechanism": mechanism, "audit.rounds": [3]})
    (row,) = result.rows
    assert (row.round, row.observer, row.trials, result.verdict) == (3, observer, 1000, "not-refuted")
    assert least < result.epsilon_lower / result.claim.epsilon <= 1
    assert row.composed_steps == (2 if mechanism == "dp-sgd" else None)
    assert 0 < result.training.epsilon_lower <= result.training.epsilon


@pytest.mark.parametrize("optimizer", ["fedavg", "fedavgm", "fedadam"])
def test_the_whole_run_is_certified_beside_the_round(aimed, optimizer):
    result = aimed(MLP | {"training.rounds": 8, "server.optimizer": optimizer})
    assert 0.88 < result.training.epsilon_lower / result.training.epsilon <= 1
    rounds, certified, claimed = result.epsilon_by_round()
    assert rounds[-1] == 8 == result.training.composed_steps and certified[-1] == result.training.epsilon_lower
    assert (np.diff(certified) > 0).all() and (certified < claimed).all()


def test_a_claim_on_the_run_gets_one_composed_row(aimed):
    result = aimed(MLP | {"canary.participation": "sampled"})
    (row,) = result.rows
    assert (row.round, row.composed_steps) == (None, 4)
    assert 0.88 * result.claim.epsilon < result.epsilon_lower == result.training.epsilon_lower < result.claim.epsilon


def test_it_is_a_default_beside_semi_unless_another_canary_or_game_is_chosen():
    def attacks(**overrides):
        return fedsemi.check({"data": {"source": "digits"}}, overrides=overrides).work["attacks"]

    assert attacks() == attacks(**{"privacy.mechanism": "dp-sgd"}) == attacks(canary={"kind": "update"})
    assert attacks() == ["semi", "aimed"]
    assert attacks(canary={"kind": "natural"}) == attacks(audit={"game": "full"}) == ["semi"]


def test_too_few_parameters_for_an_exact_null_leave_it_out_or_refuse_it():
    tiny = {"data": {"source": "synthetic", "features": 2, "classes": 2}}
    assert fedsemi.check(tiny).work["attacks"] == ["semi"]
    with pytest.raises(InputError, match="at least 10 trained parameters"):
        fedsemi.check(tiny, overrides={"audit.attacks": ["aimed"]})


def test_an_observer_whom_the_claim_does_not_cover_is_refused(aimed):
    with pytest.raises(InputError, match=r"audit.observer.*would accuse a sound system"):
        aimed({"audit.observer": "messages"})
    weaker, covered = (aimed({"privacy.mechanism": "local", "audit.observer": sees}) for sees in ("models", "auto"))
    assert 0 < weaker.epsilon_lower < 0.4 * covered.epsilon_lower


def test_pairs_are_never_handed_out_as_trials(aimed):
    result = aimed({"audit.attacks": ["aimed", "semi"]})
    stored = json.loads((result.folder / "result.json").read_text())
    assert [row["attack"] for row in stored["rows"]] == ["semi", "aimed"]
    assert [stored["rows"][1][key] for key in ("auc", "tpr_at_fpr", "epsilon_gaussian")] == [None] * 3
    assert len(result.scores()[0]) == 2000
    with pytest.raises(InputError, match="no independent trials"):
        result.scores(1)
    # The headline pays for having looked at both rows.
    assert result.rows[0].epsilon_lower < result.epsilon_lower < result.rows[1].epsilon_lower


def test_either_test_can_refute_and_the_result_says_which(aimed):
    short = aimed(MLP | {"privacy.mechanism": "mechanisms:Short", "privacy.options.share": 0.96})
    assert (short.verdict, short.refutes[0]) == ("refuted", "round")
    forgetful = aimed({"privacy.mechanism": "mechanisms:ForgetfulAccountant"})
    assert (forgetful.verdict, forgetful.refutes, forgetful.exceeded) == ("refuted", ["run"], "epsilon")
    assert forgetful.epsilon_lower < forgetful.claim.epsilon


def test_the_two_tests_and_the_rows_share_the_error_rate(aimed, monkeypatch):
    monkeypatch.setattr("fedsemi.stats.certified.Pairs.p_value", lambda pairs, claim: 0.01)
    assert aimed({"audit.rounds": [1, 2, 3]}).p_value == pytest.approx(0.06)
    monkeypatch.setattr("fedsemi.audit.methods.aimed.statistics.composed_p_value", lambda *_: 0.0008)
    assert (aimed().p_value, aimed().verdict) == (pytest.approx(0.0016), "not-refuted")


def test_raising_pairs_keeps_the_old_ones_and_is_another_look(aimed, tmp_path):
    def pairs(result):
        return np.load(result.folder / "scores" / "round-0004.npz")["aimed.pairs"]

    first = aimed({"audit.pairs": 700}, tmp_path / "run")
    before = pairs(first)
    assert aimed({"audit.pairs": 700}, tmp_path / "run").timing == first.timing
    second = aimed({"audit.pairs": 701}, tmp_path / "run")
    assert np.array_equal(pairs(second)[:700], before) and len(np.unique(pairs(second)[:, 1])) == 701
    assert second.epsilon_lower < first.epsilon_lower and any("look 2" in note for note in second.notes)


def test_calibration_and_the_scan_use_no_counted_seed(aimed, monkeypatch):
    from fedsemi.simulator.steps import ModelsStep

    views, uses = ModelsStep.views, {}

    def spy(step, directions, pairs, rng):
        found = views(step, directions, pairs, rng)
        if directions is None and step.replay.start.round == 3:
            for row in found:
                uses.setdefault(float(row[0]), set()).add(rng._name[0])
        return found

    monkeypatch.setattr(ModelsStep, "views", spy)
    aimed({"audit.pairs": 100})
    assert {"pairs", "scan", "calibration pairs"} == set.union(*uses.values())
    assert all(len(purposes) == 1 for purposes in uses.values())


def test_an_audit_that_may_stop_early_spends_few_trials_once_pairs_refute(aimed):
    broken = {"privacy.mechanism": "mechanisms:Short", "privacy.options.share": 0.9, "audit.stop_early": True}
    result = aimed(broken | {"audit.attacks": ["semi", "aimed"], "audit.trials": 64_000})
    assert result.verdict == "refuted" and result.stopped_early and result.rows[0].trials == 250


@pytest.mark.parametrize("name", ["DrawnAhead", "Unseeded", "Budget", "Decaying", "Double"])
def test_a_sound_plug_in_is_not_refuted(aimed, name):
    result = aimed(
        {
            "privacy.mechanism": f"mechanisms:{name}",
            "audit.attacks": ["semi", "aimed"],
            "training.clients_per_round": 30,
        }
    )
    assert result.verdict == "not-refuted" and result.training.epsilon_lower < result.training.epsilon
    if name in ("DrawnAhead", "Decaying"):
        assert result.epsilon_lower > 0.9 * result.claim.epsilon
        assert result.training.epsilon_lower > 0.75 * result.training.epsilon
    assert any("valid but weak" in note for note in result.notes) == (name == "Unseeded")


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("InItself", "noise that every replay would share"),
        ("InItsModule", "noise that every replay would share"),
        ("FixedSeed", "noise that every replay would share"),
        ("RunOnly", 'set canary.participation = "sampled"'),
        ("NoisyServer", "State `observers`"),
        ("Counter", "a tensor with one row"),
    ],
)
def test_a_plug_in_that_would_be_misjudged_is_refused(aimed, name, reason):
    with pytest.raises(InputError, match=reason):
        aimed({"privacy.mechanism": f"mechanisms:{name}"})


def test_an_attack_that_mixes_trials_is_refused(aimed):
    with pytest.raises(fedsemi.AuditError, match="beside other trials"):
        aimed({"audit.attacks": ["mechanisms:BesideOthers"]})


def test_one_secret_participation_is_not_composed_as_if_drawn_afresh(aimed):
    everyone = {"training.rounds": 2, "training.clients_per_round": 30, "privacy.noise_multiplier": 0.4}
    result = aimed(everyone | {"privacy.mechanism": "mechanisms:OneSecretRound", "audit.pairs": 4000})
    assert (result.verdict, result.training.composed_steps) == ("not-refuted", 1)
    assert result.training.epsilon_lower < result.training.epsilon


@pytest.mark.parametrize("name", ["ByRows", "SquaredNorm", "TwoBareValues"])
def test_the_canary_is_the_worst_that_the_mechanism_lets_in(aimed, name):
    broken = {"privacy.mechanism": f"mechanisms:{name}", "data.alpha": 0.3, "privacy.clip_norm": 0.1}
    assert aimed(broken | {"audit.attacks": ["semi", "aimed"]}).verdict == "refuted"


def test_sparse_releases_still_show_the_nodes_of_a_tree(aimed):
    sparse = {"privacy.mechanism": "ftrl", "training.rounds": 7, "audit.rounds": [1], "audit.release_every": 2}
    assert 0.93 < aimed(sparse).epsilon_lower / GaussianReleases(1.0, 2).epsilon(1e-5) <= 1


def test_the_weakest_round_of_a_schedule_is_found(aimed):
    assert aimed({"privacy.mechanism": "mechanisms:Decaying", "audit.rounds": "auto"}).rows[0].round == 4


def test_a_public_schedule_is_composed_at_its_own_count(aimed):
    result = aimed({"training.sampling": "cyclic", "training.rounds": 7})
    assert result.training.composed_steps == 3
    assert 0.85 < result.training.epsilon_lower / result.training.epsilon <= 1


def test_participation_that_the_observer_sees_is_mixed_over_its_count(aimed):
    def excess(epsilon):
        mu = np.sqrt(np.arange(1, 13))
        deltas = special.ndtr(mu / 2 - epsilon / mu) - np.exp(epsilon) * special.ndtr(-mu / 2 - epsilon / mu)
        return stats.binom.pmf(np.arange(1, 13), 12, 0.1) @ deltas - 1e-5

    result = aimed(MLP | {"privacy.mechanism": "local", "training.rounds": 12, "training.clients_per_round": 3})
    assert 0.88 < result.training.epsilon_lower / optimize.brentq(excess, 1, 30) <= 1


def test_the_rate_is_measured_on_the_sampler_and_not_read_from_the_settings(aimed, monkeypatch):
    from fedsemi.core.sampling import Sampler

    sound, draw = aimed(), Sampler.draw

    def everyone(sampler, round_, trials, rng):
        return draw(Sampler("fixed", sampler.population, sampler.population), round_, trials, rng)

    monkeypatch.setattr(Sampler, "draw", everyone)
    assert (sound.refutes, aimed().refutes) == ([], ["run"])


@pytest.mark.parametrize("trials", [50_000, pytest.param(10**6, marks=pytest.mark.slow)])
def test_the_certified_curve_agrees_with_the_roc_of_independent_trials(aimed, trials):
    both = {"audit.attacks": ["semi", "aimed"], "audit.trials": trials, "audit.pairs": 4000}
    # With next to no learning, the honest clients hide the canary from neither attack.
    result = aimed(both | {"training.learning_rate": 1e-4})
    absent, present = result.scores()
    fprs = np.geomspace(100 / trials, 0.1, 6)
    seen = np.array([(present > threshold).mean() for threshold in np.quantile(absent, 1 - fprs)])
    certified, error = np.interp(fprs, *result.certified_curve()), 3 / np.sqrt(fprs * trials)
    print(np.round(certified / seen, 3))
    assert (certified < seen * (1 + error)).all() and (certified > seen * (0.88 - error)).all()


@pytest.mark.slow
def test_noise_at_097_of_the_claim_is_refuted_on_the_reference_job(tmp_path, monkeypatch):
    monkeypatch.setattr("fedsemi.runner.audit.write_run_report", lambda result: None)
    short = {"base": str(Path(__file__).parent), "privacy.mechanism": "mechanisms:Short", "compute.workers": 0}
    runs = (
        fedsemi.run("fashion-dp-fedavg", tmp_path / str(seed), overrides=short | {"seed": seed}) for seed in range(20)
    )
    p_values = [result.p_value for result in runs]
    print(p_values)
    assert sum(p_value <= 0.001 for p_value in p_values) >= 19
