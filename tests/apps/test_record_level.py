"""Record-level audits of apps that train with Opacus."""

from pathlib import Path

import pytest
from outcomes import kinds

import fedsemi
from fedsemi.core.errors import AuditError, InputError
from fedsemi.stats.accounting import GaussianReleases

APP = Path(__file__).with_name("dpsgd")
DEFAULTS = {"compute.workers": 0}
PAIRS = DEFAULTS | {"audit.attacks": ["aimed"]}
FEW = PAIRS | {"audit.pairs": 300}
ONE_ROUND, THREE_ROUNDS = (GaussianReleases(1.5, steps, 0.2).epsilon(1e-5) for steps in (5, 15))
# Of eight rounds, in each of which a client is seen to be drawn with a chance of a quarter.
SEEN_TURNS = 3.05
# Each with the claim that it just meets, where it reports none.
TRAPS = {
    "SkipsSteps": {},
    "DrawsAhead": {},
    "CountsSteps": {"audit.pairs": 100},
    "Unreplayable": {},
    "Budget": {},
    "OneWeakStep": {},
    "NewDataEachRound": {},
    "DrawnInAdvance": {"privacy.epsilon": THREE_ROUNDS},
    "SampledClients": {"privacy.epsilon": SEEN_TURNS, "data.clients": 4, "training.rounds": 8},
    "SamplesByHand": {},
    "Lipschitz": {"privacy.epsilon": THREE_ROUNDS},
}


@pytest.fixture
def audit(run):
    def audit(variant, overrides=None, size=FEW, **options):
        return run(APP, {"flower.run_config": {"variant": variant}} | (overrides or {}), size=size, **options)

    return audit


def message(result, kind):
    return next(finding.message for finding in result.findings if finding.kind == kind)


def test_a_restarted_accountant_is_refuted_against_the_apps_own_figure(audit):
    result = audit("Restarted", {"audit.trials": 4}, size=DEFAULTS | {"audit.pairs": 400})
    claim = result.claim
    assert (result.verdict, claim.unit, claim.source, claim.covers) == ("refuted", "record", "app", "run")
    assert claim.epsilon == pytest.approx(ONE_ROUND, abs=0.02)
    assert claim.epsilon < result.training.epsilon_lower < THREE_ROUNDS
    assert [(row.attack, row.observer, row.composed_steps) for row in result.rows] == [
        ("semi", "models", None),
        ("aimed", "steps", 15),
    ]
    assert f"reports {claim.epsilon:.2f} after each round; its 3 rounds spend at least 2." in message(
        result, "accounting"
    )
    assert any('set privacy.covers = "round"' in note for note in result.notes)


def test_a_record_level_claim_needs_opacus(run, app):
    with pytest.raises(InputError, match="does not import Opacus"):
        run(app("numpy_only"), {"privacy.unit": "record", "privacy.epsilon": 1.0})


@pytest.mark.parametrize(
    ("scenario", "words"),
    [
        ({"privacy": {"unit": "record"}}, 'record is "dp-sgd"'),
        ({"privacy": {"unit": "record"}, "flower": {"strategy": "programs:Budget"}}, "the clients here are"),
        ({"privacy": {"unit": "record"}, "flower": {"app": "dpsgd", "weight": 3}}, "audit of whole clients"),
        (
            {"privacy": {"unit": "record"}, "flower": {"app": "dpsgd"}, "audit": {"observer": "models"}},
            "sees the steps",
        ),
    ],
)
def test_keys_that_do_not_fit_the_unit_are_refused(scenario, words):
    with pytest.raises(InputError, match=words):
        fedsemi.check({"base": str(APP.parent)} | scenario)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("variant", "share"),
    [
        *((name, 0.9) for name in ("Sound", "Functorch", "SplitBatches", "FrozenBackbone", "Unequal", "Adaptive")),
        ("Ghost", 0.85),
        ("AdaptiveGhost", 0.8),
        ("Calibrated", 0.8),
        ("Decaying", 0.75),
        ("PerLayer", 0.65),
    ],
)
def test_sound_training_is_certified_near_its_claim(audit, variant, share):
    result = audit(variant, size=PAIRS)
    assert (result.verdict, kinds(result)) == ("not-refuted", {"neighbours"})
    assert share * result.claim.epsilon < result.epsilon_lower < result.claim.epsilon


@pytest.mark.slow
def test_a_public_rate_and_divisor_leave_no_finding(audit):
    assert not audit("PublicRate").findings


@pytest.mark.slow
@pytest.mark.parametrize(
    ("variant", "verdict", "kind", "words"),
    [
        ("CalibratedForOneRound", "refuted", "accounting", "ε = 2.00 over 5 steps, and a client takes 15"),
        ("AsksTooEarly", "refuted", "accounting", "after 10 steps, and a client takes 15"),
        ("Weighted", "refuted", "sampling", "favours one record"),
        ("Oversampled", "refuted", "sampling", "favours one record"),
        ("HigherRate", "refuted", "sampling", "its accountant is told 0.2"),
        ("Shuffled", "inconclusive", "sampling", "fixed size"),
        ("OldLoader", "inconclusive", "sampling", "fixed size"),
        ("SeedsSampler", "inconclusive", "sampling", "the same batches"),
        ("GhostNorm", "refuted", "sensitivity", "a length of 3"),
        ("OneBadClient", "refuted", "sensitivity", "a length of 3"),
        ("HalfNoise", "refuted", "noise", "the noise is 0.7"),
        ("SeedsByRound", "not-refuted", "fixed-seed", "the same noise"),
        ("SeedsEachRound", "inconclusive", "repeated-noise", "in several steps"),
    ],
)
def test_a_fault_is_named(audit, variant, verdict, kind, words):
    result = audit(variant, {"audit.pairs": 1000})
    assert result.verdict == verdict
    assert words in message(result, kind)


@pytest.mark.slow
def test_shuffling_is_no_fault_where_the_claim_does_not_count_on_sampling(audit):
    result = audit("Shuffled", {"privacy.epsilon": GaussianReleases(1.5, 3).epsilon(1e-5)})
    assert (result.verdict, kinds(result)) == ("not-refuted", {"neighbours"})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("variant", "words"),
    [
        ("LiveBatchNorm", "'0.running_mean'"),
        ("OwnBatches", "no DataLoader"),
        ("RandomSplit", "at random"),
        ("SamplesByHand", "at random"),
        ("KeepsSomeRecords", "changes between rounds"),
        ("Jittered", "changes between rounds"),
        ("ClipsByTheBatch", "max_grad_norm changes"),
        ("RateByTheBatch", "lr changes"),
        ("TrainsOnAfterwards", "other than by the steps"),
    ],
)
def test_what_replays_cannot_see_is_not_cleared(audit, variant, words):
    result = audit(variant)
    assert result.verdict == "inconclusive"
    assert words in result.doubt
    assert not any("raise audit.pairs" in note for note in result.notes)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("variant", "overrides", "error", "words"),
    [
        ("WrappedTwice", {}, AuditError, "already wrapped"),
        ("Silent", {}, InputError, "asks it for no ε"),
        ("PlainOptimiser", {"privacy.epsilon": 3.0}, InputError, "step the optimiser that this returns"),
        ("Sound", {"privacy.delta": 1e-6}, InputError, "reports its ε at δ = 1e-05"),
    ],
)
def test_code_that_cannot_be_audited_gets_a_message(audit, variant, overrides, error, words):
    with pytest.raises(error, match=words) as raised:
        audit(variant, overrides)
    assert "Traceback" not in str(raised.value)


@pytest.mark.slow
def test_other_readings_of_the_claim(audit):
    by_round = audit("Restarted", {"privacy.covers": "round"})
    assert (by_round.verdict, by_round.rows[0].composed_steps) == ("not-refuted", 5)
    assert by_round.certified_curve() is not None
    stated = audit("Restarted", {"privacy.epsilon": THREE_ROUNDS})
    assert (stated.verdict, kinds(stated)) == ("not-refuted", {"neighbours"})
    plan = fedsemi.check(APP, overrides={"privacy.noise_multiplier": 1.5})
    assert plan.claim.epsilon == pytest.approx(THREE_ROUNDS)
    assert fedsemi.check(APP, overrides={"privacy.unit": "client", "privacy.epsilon": 1.0}).claim.unit == "client"


@pytest.mark.slow
def test_global_models_show_a_real_record_where_there_is_little_noise(audit):
    result = audit("Quiet", {"audit.attacks": ["semi"], "privacy.epsilon": 0.5, "audit.trials": 64})
    assert result.verdict == "refuted"


@pytest.mark.slow
def test_a_legacy_client_with_engines_in_a_global_and_a_seed_on_import(run):
    scenario = {"base": str(APP), "flower": {"strategy": "dpsgd_legacy:strategy", "client": "dpsgd_legacy:client_fn"}}
    settings = {"training.rounds": 3, "data.clients": 2, "audit.rounds": [3], "audit.trials": 4, "audit.pairs": 300}
    result = run(scenario, settings, size=DEFAULTS)
    assert (result.verdict, kinds(result)) == ("not-refuted", {"fixed-seed", "neighbours"})
    assert 0.7 * THREE_ROUNDS < result.epsilon_lower < THREE_ROUNDS == pytest.approx(result.claim.epsilon, abs=0.02)


@pytest.mark.slow
def test_actors_give_the_same_bound(audit):
    assert audit("Sound", {"compute.workers": 1}).epsilon_lower == audit("Sound").epsilon_lower


@pytest.mark.slow
def test_the_shipped_example_and_its_faulty_twin(run):
    sound, faulty = (run(name, size=DEFAULTS) for name in ("flower/opacus", "flower/opacus-restarted"))
    assert (sound.verdict, faulty.verdict, faulty.findings[0].kind) == ("not-refuted", "refuted", "accounting")
    assert sound.epsilon_lower > 0.85 * GaussianReleases(1.1, 200, 0.05).epsilon(1e-5)


@pytest.mark.slow
def test_sound_twins_are_rarely_refuted(audit):
    twins = {"Sound": {}, "Decaying": {}, "Ghost": {}} | TRAPS
    verdicts = {
        (name, seed): audit(name, settings | {"seed": seed}, size=DEFAULTS).verdict
        for name, settings in twins.items()
        for seed in range(20)
    }
    refuted = [key for key, verdict in verdicts.items() if verdict == "refuted"]
    assert len(refuted) <= 1, refuted
