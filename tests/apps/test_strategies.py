"""Programs that the auditor was not written for."""

import numpy as np
import pytest
from outcomes import kinds
from safetensors.numpy import load_file

from fedsemi.core.errors import AuditError, InputError

slow = pytest.mark.slow
LAPLACE = {"privacy.epsilon": 1.0, "privacy.covers": "round"}
SAVED_GENERATOR = {"flower.mods": ["programs:saves_its_generator"], "training.rounds": 8, "audit.rounds": [8]}
NAN_ESCAPES = {"sensitivity"}
SECOND = {"training.rounds": 3, "audit.rounds": [2]}
FEWEST = {"audit.trials": 8, "audit.pairs": 16}


def quick_or_slow(cases, quick):
    return [pytest.param(*case, marks=[] if case[0] in quick else slow, id=case[0]) for case in cases]


SOUND = [
    ("OwnGenerators", {}, {"fixed-seed"}),
    ("with_module_state", SECOND, {"fixed-seed"}),
    ("SystemEntropy", {}, set()),
    ("Locked", {}, set()),
    ("legacy", {}, {"failure", "sensitivity", "metrics"}),
    ("Poisson", {"training.dropout": 0.1, "data.clients": 40}, {"fixed-seed"}),
    ("Evaluates", {}, set()),
    ("SendsControls", {}, set()),
    ("NeedsSomeUpdate", {}, set()),
    ("ByCount", {}, {"neighbours"}),
    ("PlainSum", {"flower.mods": ["programs:share_of_noise", "programs:counts_in_context"]}, NAN_ESCAPES),
    ("Sound", {"flower.mods": ["programs:seeds_globals"]}, set()),
    # Their noise is fixed by the state from which the round would be replayed.
    ("DrawsAhead", SECOND, set()),
    ("SecretSeed", {}, set()),
    ("LateSecretSeed", SECOND, set()),
    ("PlainSum", SAVED_GENERATOR, NAN_ESCAPES),
]
FAULTY = [
    ("NoNoise", {}, "noise", "has no noise"),
    ("SomeCoordinates", {}, "noise", "6 coordinates of '1.weight' are released with no noise"),
    ("SomeBareByChance", {"data.features": 60}, "noise", "not always the same ones"),
    ("HalfNoiseOnATensor", {"audit.trials": 200}, "noise", "10 coordinates of '1.bias'"),
    ("Correlated", {"training.rounds": 6}, "noise", "correlated between rounds"),
    ("SeededByRound", {}, "repeated-noise", "the same noise"),
    ("KeptNoise", {}, "repeated-noise", "Other rounds repeat"),
    ("KeptNoise", {"audit.rounds": [2]}, "repeated-noise", "Other rounds repeat"),
    ("LooseClip", {}, "sensitivity", "norm 1.5 get through"),
    ("ClipsCoordinates", {}, "sensitivity", "one by one"),
    ("OneRoundLate", {}, "sensitivity", "by 3.0"),
    ("FreeQuantile", {"training.rounds": 4, "audit.trials": 100}, "carry-over", "size of the next rounds' noise"),
    ("LittleUnreplayable", {"audit.trials": 60}, "noise", "of what the claim needs"),
]


@pytest.mark.parametrize(
    ("name", "overrides", "found"), quick_or_slow(SOUND, {"with_module_state", "DrawsAhead", "ByCount"})
)
def test_a_sound_program_leaks_just_what_it_claims(run_strategy, name, overrides, found):
    result = run_strategy(name, overrides)
    assert (result.verdict, kinds(result)) == ("not-refuted", found)
    assert 0.8 < result.epsilon_lower / result.claim.epsilon < 1.01


@pytest.mark.parametrize(
    ("name", "overrides", "kind", "words"), quick_or_slow(FAULTY, {"SomeCoordinates", "Correlated"})
)
def test_a_fault_is_refuted_and_named(run_strategy, name, overrides, kind, words):
    result = run_strategy(name, overrides)
    assert (result.verdict, kinds(result)) == ("refuted", {kind})
    assert words in result.findings[0].message


SCHEDULES = [
    ("FadingNoise", 7, "noise"),
    ("SkipsNoiseOnce", 4, "noise"),
    ("LateUnnoisedTensor", 7, "noise"),
    ("GrowingClip", 7, "sensitivity"),
    ("LateSharedDraws", 7, "repeated-noise"),
    ("LateCarryOver", 6, "carry-over"),
    ("FadingRate", 1, None),
    ("WarmsUp", 5, None),
]


@pytest.mark.parametrize(("name", "round_", "kind"), quick_or_slow(SCHEDULES, {"SkipsNoiseOnce"}))
def test_the_weakest_round_of_a_schedule_is_audited_by_default(run_strategy, name, round_, kind):
    result = run_strategy(name, {"training.rounds": 7})
    assert {row.round for row in result.rows} == {round_}
    assert (result.verdict, kinds(result)) == (("refuted", {kind}) if kind else ("not-refuted", set()))


def test_trials_refute_only_what_fails_both_for_a_null_update_and_for_no_reply(run_strategy):
    result = run_strategy("CentredCount", {"audit.attacks": ["semi"], "audit.trials": 100, "data.features": 200})
    assert (result.verdict, kinds(result)) == ("not-refuted", {"neighbours"})
    assert result.rows[0].auc < 0.82, "against a null update it is 0.89"


@slow
def test_noise_of_the_right_size_and_another_shape_is_refuted(run_strategy):
    assert run_strategy("Uniform", {"training.rounds": 1}, size={"compute.workers": 0}).verdict == "refuted"


@slow
@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        ("LargestAfterNoise", {"data.features": 60}),
        ("Coarse", {"data.features": 60}),
        ("SkipsRounds", {}),
        ("Unreplayable", {}),
        ("Sound", {"privacy.neighbours": "replace"}),
        ("Sound", {"canary.kind": "natural"}),
    ],
)
def test_an_unusual_sound_program_is_not_taken_for_a_fault(run_strategy, name, overrides):
    result = run_strategy(name, overrides)
    assert (result.verdict, result.findings) == ("not-refuted", [])


@slow
def test_laplace_noise_is_held_to_its_line_and_not_to_a_gaussian_curve(run_strategy):
    sound, faulty = (run_strategy(name, LAPLACE) for name in ("Laplace", "LaplaceOnL2"))
    assert (sound.verdict, sound.claim.epsilon, sound.findings) == ("not-refuted", 1.0, [])
    assert (faulty.verdict, bool(faulty.findings)) == ("refuted", True)


def test_an_audit_that_could_not_have_refuted_is_inconclusive(run_strategy):
    result = run_strategy("Sound", {"privacy.epsilon": 10.0, "privacy.covers": "round", "audit.attacks": ["semi"]})
    assert (result.verdict, "even if your code added no noise" in result.doubt) == ("inconclusive", True)


REFUSED = [
    ("Fails", {}, AuditError, r'(?s)round 2:.*programs.py", line \d+, in draw.*ZeroDivisionError'),
    ("Sound", {"flower.mods": ["programs:failing_mod"]}, AuditError, r"(?s)partition \d, in round 1:.*KeyError"),
    ("Sound", {"flower.mods": ["programs:refusing_mod"]}, AuditError, "Every client .* round 1: not today"),
    ("Sound", {"flower.mods": ["programs:counted"]}, InputError, "is not a mod"),
    ("Deaf", {}, AuditError, "never reaches the aggregate"),
    ("NeverAggregates", {}, AuditError, "aggregates no replies"),
    ("counted", {}, InputError, "not a strategy of either"),
    ("waits", {}, InputError, "waits for more nodes than the 10"),
]


@pytest.mark.parametrize(("name", "overrides", "error", "words"), quick_or_slow(REFUSED, {"Fails", "Deaf"}))
def test_what_cannot_be_audited_says_why(run_strategy, name, overrides, error, words):
    with pytest.raises(error, match=words):
        run_strategy(name, overrides)


@slow
def test_a_run_repeats_and_resumes(run_strategy, capfd):
    settings = FEWEST | {"flower.mods": ["programs:seeds_globals"], "audit.horizon": 1}
    short = run_strategy("Unseeded", settings)
    assert capfd.readouterr().out == ""
    longer = settings | {"audit.trials": 36}
    resumed, fresh = run_strategy("Unseeded", longer, out=short.folder), run_strategy("Unseeded", longer)
    np.testing.assert_array_equal(resumed.scores(), fresh.scores())
    snapshots = sorted((fresh.folder / "snapshots").iterdir())
    assert [path.name for path in snapshots] == [f"round-000{round_}.safetensors" for round_ in range(3)]
    assert set(load_file(snapshots[-1])) == {"1.weight", "1.bias"}
