"""Programs that the auditor was not written for."""

import random

import numpy as np
import pytest
import torch
from outcomes import kinds
from safetensors.numpy import load_file

from fedsemi.core.errors import AuditError, InputError

LAPLACE = {"privacy.epsilon": 1.0, "privacy.covers": "round"}
SAVED_GENERATOR = {"flower.mods": ["programs:saves_its_generator"], "training.rounds": 20, "audit.rounds": [20]}
FEWEST = {"audit.trials": 8, "audit.calibration_trials": 20}


@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        ("OwnGenerators", {}),
        ("with_module_state", {"training.rounds": 3, "audit.rounds": [2]}),
        ("Poisson", {"training.dropout": 0.1}),
        ("Evaluates", {}),
        ("SendsControls", {}),
        ("PlainSum", {"flower.mods": ["programs:share_of_noise", "programs:counts_in_context"]}),
        ("Sound", {"flower.mods": ["programs:seeds_globals"], "privacy.neighbours": "replace"}),
    ],
)
def test_a_sound_program_leaks_just_what_it_claims(run_strategy, name, overrides):
    result = run_strategy(name, overrides)
    assert (result.verdict, result.findings) == ("not-refuted", [])
    assert result.rows[0].epsilon_predicted == pytest.approx(result.claim.epsilon, rel=0.1)
    assert 0.62 < result.rows[0].auc < (0.98 if "privacy.neighbours" in overrides else 0.88)


@pytest.mark.parametrize(
    ("name", "overrides", "kind", "words"),
    [
        ("NoNoise", {}, "noise", "has no noise"),
        ("SomeCoordinates", {}, "noise", "6 coordinates of '1.weight' are released with no noise"),
        ("HalfNoiseOnATensor", {}, "noise", "10 coordinates of '1.bias'"),
        ("SeededByRound", {}, "repeated-noise", "the same noise"),
        ("KeptNoise", {}, "repeated-noise", "Later rounds repeat"),
        ("KeptNoise", {"audit.rounds": [2]}, "repeated-noise", "the same noise"),
        ("LooseClip", {}, "sensitivity", "norm 1.5 get through"),
        ("ClipsCoordinates", {}, "sensitivity", "one by one"),
        ("OneRoundLate", {}, "sensitivity", "by 3.0"),
        ("LittleSystemEntropy", {}, "noise", "of what the claim needs"),
    ],
)
def test_a_fault_is_refuted_and_named(run_strategy, name, overrides, kind, words):
    result = run_strategy(name, overrides)
    assert (result.verdict, kinds(result)) == ("refuted", {kind})
    assert words in result.findings[0].message


@pytest.mark.parametrize(
    ("name", "round_", "kind"),
    [
        ("FadingNoise", 7, "noise"),
        ("SkipsNoiseOnce", 4, "noise"),
        ("LateUnnoisedTensor", 7, "noise"),
        ("GrowingClip", 7, "sensitivity"),
        ("LateSharedDraws", 7, "repeated-noise"),
        ("LateCarryOver", 6, "carry-over"),
        ("FadingRate", 1, None),
        ("WarmsUp", 6, None),
    ],
)
def test_the_weakest_round_of_a_schedule_is_audited_by_default(run_strategy, name, round_, kind):
    result = run_strategy(name, {"training.rounds": 7})
    assert [row.round for row in result.rows] == [round_]
    assert (result.verdict, kinds(result)) == (("refuted", {kind}) if kind else ("not-refuted", set()))


def test_noise_of_the_right_size_and_another_shape_is_refuted(run_strategy):
    result = run_strategy("Uniform", {"training.rounds": 1, "audit.trials": 600, "audit.calibration_trials": 150})
    assert result.verdict == "refuted"


@pytest.mark.parametrize("name", ["LargestAfterNoise", "Coarse"])
def test_a_sparse_release_is_not_taken_for_a_fault(run_strategy, name):
    result = run_strategy(name, {"data.features": 60})
    assert (result.verdict, result.findings) == ("not-refuted", [])


def test_laplace_noise_is_held_to_its_line_and_not_to_a_gaussian_curve(run_strategy):
    sound, faulty = (run_strategy(name, LAPLACE) for name in ("Laplace", "LaplaceOnL2"))
    assert (sound.verdict, sound.claim.epsilon, sound.findings) == ("not-refuted", 1.0, [])
    assert faulty.findings


def test_a_claim_on_the_run_keeps_the_benefit_of_sampling(run_strategy):
    """With no noise at all, a client that one round in five samples is (0, 0.2)-private."""
    claim = {"privacy.epsilon": 0.1, "privacy.delta": 0.2, "training.rounds": 1}
    whole, one = (run_strategy("NoiselessPoisson", claim | {"privacy.covers": covers}) for covers in ("run", "round"))
    assert (whole.verdict, whole.claim.covers) == ("not-refuted", "run")
    assert one.verdict == "refuted"


@pytest.mark.parametrize(
    ("name", "overrides", "error", "words"),
    [
        ("Fails", {}, AuditError, r'(?s)round 2:.*programs.py", line \d+, in draw.*ZeroDivisionError'),
        ("Sound", {"flower.mods": ["programs:failing_mod"]}, AuditError, r"(?s)partition \d, in round 1:.*KeyError"),
        ("Sound", {"flower.mods": ["programs:refusing_mod"]}, AuditError, "Every client .* round 1: not today"),
        ("Deaf", {}, AuditError, "never reaches the aggregate"),
        ("NeverAggregates", {}, AuditError, "returned no arrays"),
        ("Locked", {}, InputError, "cannot be copied.*lock"),
        ("OwnLoop", {}, InputError, "without having called Strategy.start"),
        ("legacy", {}, InputError, "legacy API"),
        ("counted", {}, InputError, "not a flwr.serverapp.strategy.Strategy"),
        ("SecretSeed", {}, InputError, "before that round"),
        ("DrawsAhead", {"training.rounds": 3, "audit.rounds": [2]}, InputError, "before that round"),
        ("LateSecretSeed", {"audit.rounds": [2]}, InputError, "before that round"),
        ("PlainSum", SAVED_GENERATOR, InputError, "not in context.state"),
        ("Normalises", {}, InputError, "no way to be absent"),
        ("waits", {}, InputError, "waits for more nodes than the 10"),
        ("Sound", {"flower.mods": ["programs:counted"]}, InputError, "is not a mod"),
    ],
)
def test_what_cannot_be_audited_says_why(run_strategy, name, overrides, error, words):
    with pytest.raises(error, match=words):
        run_strategy(name, overrides)


def test_a_run_repeats_resumes_and_leaves_the_callers_generators_alone(run_strategy, capsys):
    def draws():
        return random.random(), np.random.random(), float(torch.rand(()))

    def seed():
        random.seed(1), np.random.seed(1), torch.manual_seed(1)

    seed()
    expected, settings = draws(), {"flower.mods": ["programs:seeds_globals"], "audit.horizon": 1}
    seed()
    short = run_strategy("Unseeded", settings | FEWEST)
    assert draws() == expected
    assert capsys.readouterr().out == ""
    longer = settings | FEWEST | {"audit.trials": 36}
    resumed, fresh = run_strategy("Unseeded", longer, out=short.folder), run_strategy("Unseeded", longer)
    np.testing.assert_array_equal(resumed.scores(), fresh.scores())
    snapshots = sorted((fresh.folder / "snapshots").iterdir())
    assert [path.name for path in snapshots] == [f"round-000{round_}.safetensors" for round_ in range(3)]
    assert set(load_file(snapshots[-1])) == {"1.weight", "1.bias"}


def test_a_trunk_that_cannot_be_repeated_is_not_resumed(run_strategy):
    first = run_strategy("SystemEntropy", FEWEST | {"training.rounds": 1})
    with pytest.raises(InputError, match="cannot be resumed"):
        run_strategy("SystemEntropy", FEWEST | {"training.rounds": 1, "audit.trials": 16}, out=first.folder)


@pytest.mark.slow
def test_ray_actors_give_the_same_scores(run_strategy):
    settings = {"flower.mods": ["programs:counts_in_context"], "training.rounds": 3, "audit.rounds": [2]}
    here, there = (run_strategy("with_module_state", settings | {"compute.workers": workers}) for workers in (0, 2))
    np.testing.assert_array_equal(here.scores(), there.scores())
