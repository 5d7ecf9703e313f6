"""Apps of each form, audited with no edit."""

import pytest
from outcomes import kinds

import fedsemi
from fedsemi.core.errors import AuditError, InputError
from fedsemi.scenario.shipped import shipped_scenarios

slow = pytest.mark.slow
ONE = {"privacy.noise_multiplier": 1.0}
DEFAULTS = {"compute.workers": 0}
# What Flower's own clipping does with a null update, and with a NaN.
STOCK = {"failure", "sensitivity"}
TRAINED = 'arrays = task.trained(message.content["arrays"].to_numpy_ndarrays(), context.node_config["partition-id"])'
UNWRAPPED = ("numpy_only.py", "result = strategy.start", "result = average.start")
UNCLIPPED = ("own_loop.py", "task.clipped(reply - model)", "(reply - model)")
CLIPS = f"""{TRAINED}
    start = task.flat(message.content["arrays"].to_numpy_ndarrays())
    arrays = task.shaped(start + task.clipped(task.flat(arrays) - start) + SHARE * task.np.random.normal(size=650))"""


@slow
@pytest.mark.parametrize("form", ["message", "legacy", "secagg", "own_loop", "shares", "numpy_only"])
def test_at_default_settings_a_sound_app_is_certified_and_its_twin_refuted(run, app, form):
    def audited(noise):
        if form != "message":
            return run(app(form, noise=noise), ONE, size=DEFAULTS)
        folder = shipped_scenarios()["flower/app"].with_name("quickstart-pytorch")
        return run(folder, ONE | {"flower.run_config": {"noise-multiplier": noise}}, size=DEFAULTS)

    sound, faulty = audited(1.0), audited(0.95)
    assert (sound.verdict, faulty.verdict) == ("not-refuted", "refuted")
    assert sound.epsilon_lower >= (0.90 if form == "secagg" else 0.93) * sound.claim.epsilon
    assert "noise" in kinds(faulty) - kinds(sound)


@pytest.mark.parametrize(
    ("form", "found"),
    [("numpy_only", STOCK), ("own_loop", set()), pytest.param("secagg", {"failure"}, marks=slow)],
)
def test_a_few_pairs_certify_most_of_a_sound_claim(run, app, form, found):
    result = run(app(form), ONE | {"audit.attacks": ["aimed"]})
    assert (result.verdict, kinds(result) - {"sensitivity"}) == ("not-refuted", found - {"sensitivity"})
    assert 0.85 < result.epsilon_lower / result.claim.epsilon < 1.01


def test_noise_inside_a_torch_train_function_is_drawn_in_every_replay(run, app):
    result = run(app("shares", noise=0.6, rounds=1), ONE | {"audit.attacks": ["aimed"], "audit.pairs": 16})
    assert (result.verdict, kinds(result)) == ("refuted", {"noise"})
    # The true ε at this noise is 8.0, and stored replies would show no noise at all.
    assert 6 < result.epsilon_lower < 8.1
    assert any("enters as its gradient" in note for note in result.notes)


def test_check_reads_the_claim_the_nodes_and_the_rounds(app):
    folder = app("numpy_only", ("numpy_only.py", "fraction_train=0.5", "fraction_train=0.1"), noise=2.0, rounds=7)
    plan = fedsemi.check(folder)
    assert (plan.claim.source, plan.claim.covers, plan.training.noise_multiplier) == ("app", "round", 2.0)
    assert (plan.facts["clients"], plan.work["training_rounds"]) == (50, 7)
    assert "DifferentialPrivacyServerSideFixedClipping: noise multiplier 2.0, clip norm 0.5" in plan.notes[0]
    stated = fedsemi.check(folder, overrides={"privacy.epsilon": 3, "data.clients": 20, "training.rounds": 2})
    assert (stated.claim.source, stated.claim.covers, stated.claim.epsilon) == ("scenario", "run", 3)
    assert (stated.facts["clients"], stated.work["training_rounds"]) == (20, 2)


def test_an_app_runs_on_as_many_nodes_as_it_asks_for(app):
    federation = '[tool.flwr.federations]\ndefault = "local"\nlocal.options.num-supernodes = 7\n[tool.flwr.app.config]'
    stated = app("numpy_only", ("pyproject.toml", "[tool.flwr.app.config]", federation))
    waiting = app("secagg", ("secagg.py", "fraction_fit=0.5", "fraction_fit=0.25, min_available_clients=20"))
    assert [fedsemi.check(folder).facts["clients"] for folder in (stated, waiting)] == [7, 20]
    with pytest.raises(InputError, match=r"waits for more nodes than the 12 that there are\. It wants 20"):
        fedsemi.check(waiting, overrides={"data.clients": 12})


def test_a_claim_that_changes_during_the_run_is_not_guessed(run, app):
    second = "    strategy.noise_multiplier /= 2\n    strategy.start(grid, result.arrays, 2)"
    with pytest.raises(InputError, match="changes its DP settings"):
        run(app("numpy_only", ("numpy_only.py", "    assert result.arrays", second)))


@slow
@pytest.mark.parametrize(("kept", "verdict"), [("self.bare", "inconclusive"), ("arrays", "not-refuted")])
def test_another_model_that_is_sent_for_evaluation_is_probed(run, app, kept, verdict):
    strategy = f"""
class FedAvg(FedAvg):
    def aggregate_train(self, server_round, replies):
        self.bare, metrics = super().aggregate_train(server_round, replies)
        return self.bare.copy(), metrics

    def configure_evaluate(self, server_round, arrays, config, grid):
        halved = ArrayRecord([array / 2 for array in {kept}.to_numpy_ndarrays()])
        return [Message(RecordDict({{"arrays": halved}}), next(iter(grid.get_node_ids())), "evaluate")]

    def aggregate_evaluate(self, server_round, replies):
        return None

@client.evaluate()
def evaluate(message, context):
    return Message(RecordDict(), reply_to=message)

@client.train()"""
    assert run(app("numpy_only", ("numpy_only.py", "@client.train()", strategy))).verdict == verdict


def test_without_a_claim_the_key_to_set_is_named(app):
    with pytest.raises(InputError, match=r"--set privacy\.epsilon="):
        fedsemi.check(app("own_loop"))


def test_a_local_claim_is_read_from_the_mod_and_tested_on_the_reply(run, app):
    """Averaged with four others, this reply would be within the claim."""
    mod = "from flwr.clientapp.mod import LocalDpMod\n@client.train(mods=[LocalDpMod(0.5, 0.25, 2.0, 1e-5)])"
    result = run(app("numpy_only", UNWRAPPED, ("numpy_only.py", "@client.train()", mod), rounds=1))
    assert (result.claim.epsilon, result.claim.covers, result.claim.observer) == (2.0, "round", "messages")
    assert (result.verdict, "noise" in kinds(result)) == ("refuted", True)


def test_where_nothing_clips_only_a_longer_update_would_refute(run, app, command):
    folder = app("own_loop", UNCLIPPED, noise=20.0, rounds=2)
    few = ["audit.attacks=[aimed]", "audit.pairs=16", "privacy.noise_multiplier=1"]
    done = command("run", folder, *(word for one in few for word in ("--set", one)))
    assert done.returncode == 4, done.stderr
    assert "Inconclusive" in done.stdout
    assert "flower.privacy_outside_train" in done.stdout
    declared = run(folder, ONE | {"flower.privacy_outside_train": True, "audit.attacks": ["aimed"], "audit.pairs": 16})
    assert (declared.verdict, "not clipped" in declared.findings[0].message) == ("refuted", True)


@slow
@pytest.mark.parametrize(
    ("edits", "noise", "verdict"),
    [
        ([UNCLIPPED], 1.0, "refuted"),
        ([UNCLIPPED, ("numpy_only.py", TRAINED, CLIPS.replace("SHARE", "0"))], 1.0, "not-refuted"),
        ([UNCLIPPED, ("numpy_only.py", TRAINED, CLIPS.replace("SHARE", "0"))], 0.7, "refuted"),
        ([UNCLIPPED, ("numpy_only.py", TRAINED, CLIPS.replace("SHARE", "0.5 / 5**0.5"))], 0.0, "inconclusive"),
        ([UNCLIPPED, ("numpy_only.py", TRAINED, CLIPS.replace("SHARE", "0.1 / 5**0.5"))], 0.0, "refuted"),
    ],
)
def test_a_train_function_without_torch_that_clips_or_adds_noise(run, app, edits, noise, verdict):
    assert run(app("own_loop", *edits, noise=noise), ONE).verdict == verdict


@slow
@pytest.mark.parametrize(("noise", "verdict"), [(1.0, "not-refuted"), (0.7, "refuted")])
def test_a_torch_train_function_that_clips_for_a_server_that_does_not(run, app, noise, verdict):
    edits = [UNCLIPPED, ("own_loop.py", "from numpy_only", "from shares"), ("shares.py", " + share)", ")")]
    result = run(app("own_loop", *edits, noise=noise), ONE)
    assert (result.verdict, result.epsilon_lower > 3.5) == (verdict, True)


@slow
def test_error_feedback_in_later_turns_does_not_count_against_one_round(run, app):
    feeds_back = """task.flat(arrays)
    update = update + (context.state["rest"].to_numpy_ndarrays()[0] if "rest" in context.state else 0)
    context.state["rest"] = ArrayRecord([update - task.clipped(update)])
    share ="""
    edits = [("shares.py", "task.flat(arrays)\n    share =", feeds_back), ("shares.py", "train=0.5", "train=1.0")]
    settings = {"data.clients": 5, "audit.attacks": ["aimed"], "audit.pairs": 16}
    result = run(app("shares", *edits), ONE | settings)
    assert (result.verdict, kinds(result)) == ("not-refuted", set())
    assert result.epsilon_lower > 3


@slow
def test_a_script_with_no_app_folder(run, app):
    flower = {"strategy": "legacy:strategy", "client": "legacy:client_fn"}
    result = run({"base": str(app("legacy")), "flower": flower, "training": {"rounds": 2}})
    assert (result.verdict, result.claim.source, kinds(result)) == ("not-refuted", "app", STOCK | {"metrics"})
    assert result.epsilon_lower > 3.7


@slow
def test_weights_are_not_taken_for_changes_when_training_starts_anew(run, app):
    anew = ("numpy_only.py", 'message.content["arrays"].to_numpy_ndarrays()', "task.initial()")
    result = run(app("numpy_only", anew, noise=4.0))
    assert (result.verdict, result.epsilon_lower > 0.8 * result.claim.epsilon) == ("not-refuted", True)


@slow
def test_the_weight_is_set_under_the_name_that_the_app_gives_it(run, app):
    edits = [("numpy_only.py", "num-examples", "rows"), ("numpy_only.py", "FedAvg(", 'FedAvg(weighted_by_key="rows", ')]
    result = run(app("numpy_only", *edits), {"flower.weight": 10_000})
    assert (result.verdict, "times an equal share" in result.findings[0].message) == ("refuted", True)


@slow
def test_a_train_function_that_seeds_the_generator_of_a_mod_is_caught(run, app):
    mod = "from flwr.clientapp.mod import LocalDpMod\n@client.train(mods=[LocalDpMod(0.5, 0.5, 4.0, 1e-5)])"
    edits = [UNWRAPPED, ("numpy_only.py", "@client.train()", mod)]
    assert run(app("numpy_only", *edits)).verdict == "not-refuted"
    result = run(app("numpy_only", *edits, ("numpy_only.py", TRAINED, f"task.np.random.seed(0)\n    {TRAINED}")))
    assert (result.verdict, "repeated-noise" in kinds(result)) == ("refuted", True)


@slow
@pytest.mark.parametrize(("noise", "verdict"), [(1.0, "not-refuted"), (0.5, "refuted")])
def test_an_app_in_half_precision(run, app, noise, verdict):
    """The square of a null update's nudge must not vanish in Flower's norm."""
    assert run(app("numpy_only", ("task.py", '"f4"', '"f2"'), noise=noise), ONE).verdict == verdict


@pytest.mark.parametrize(
    ("edit", "error", "words"),
    [
        (("numpy_only.py", "    result = ", "    return\n    result = "), InputError, "asks no client to train"),
        (("numpy_only.py", "import task", "import tusk"), InputError, "importing numpy_only failed"),
        (
            ("task.py", "    for batch in", "    assert not weight.any()\n    for batch in"),
            AuditError,
            r'(?s)partition \d, in round 2:.*apps/app-0/task.py", line \d+, in trained\n    assert not weight',
        ),
    ],
)
def test_an_app_that_cannot_be_audited_says_why(run, app, edit, error, words):
    with pytest.raises(error, match=words):
        run(app("numpy_only", edit))


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("audit.game", "full"),
        ("audit.attacks", ["cosine"]),
        ("audit.release_every", 2),
        ("audit.reference_size", 50),
        ("canary.kind", "crafted"),
        ("canary.participation", "sampled"),
        ("privacy.mechanism", "dp-sgd"),
        ("privacy.target_epsilon", 8),
        ("server.optimizer", "fedadam"),
        ("flower.mods", ["programs:seeds_globals"]),
        ("flower.client", "programs:seeds_globals"),
        ("flower.run_config", {"no-such-key": 1}),
        ("flower.app", "no-such-folder"),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_refused_by_name(key, value):
    with pytest.raises(InputError, match=f"\n  {key}: "):
        fedsemi.check("flower/app", overrides={key: value})
