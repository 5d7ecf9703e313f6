"""Whole Flower apps, with their own clients."""

from pathlib import Path

import pytest
from outcomes import kinds

import fedsemi
from fedsemi.core.errors import AuditError, InputError

SMALL = {"num-server-rounds": 1, "clients-per-round": 3, "batch-size": 200}
NOISE_IN_TRAIN = """
    after, before = model.state_dict(), msg.content["arrays"].to_torch_state_dict()
    norm = sum((after[name] - before[name]).square().sum() for name in after).sqrt()
    for name, tensor in after.items():
        update = (tensor - before[name]) * 0.5 / norm.clamp(min=0.5)
        tensor.copy_(before[name] + update + SHARE * 0.5 / 3**0.5 * tensor.clone().normal_())
    metrics = MetricRecord({"train_loss"
""".strip("\n")


def configured(**values):
    return {"flower.run_config": SMALL | {name.replace("_", "-"): value for name, value in values.items()}}


def test_the_quickstart_layout_is_audited_as_it_is(run, app, tmp_path, monkeypatch):
    scenario, _ = app
    folder = Path(scenario["flower"]["app"])
    monkeypatch.chdir(folder)
    files = {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}
    sound, faulty = run(scenario), run(scenario, configured(noise_multiplier=0.2, batch_size=32))
    assert (sound.verdict, kinds(sound), sound.scenario.training.rounds) == ("not-refuted", {"metrics"}, 3)
    assert (
        "'train_loss' of training, 'eval_loss' of evaluation, 'eval_acc'"
        in sound.worded(show_data=True).findings[0].message
    )
    assert sound.rows[0].auc > 0.6
    assert (faulty.verdict, kinds(faulty)) == ("refuted", {"metrics", "noise"})
    assert {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")} == files


@pytest.mark.parametrize(("share", "verdict"), [(1.0, "not-refuted"), (0.2, "refuted")])
def test_noise_in_the_train_function_is_drawn_in_every_trial_and_in_both_worlds(run, app, share, verdict):
    scenario, edit = app
    edit("client_app.py", '    metrics = MetricRecord({"train_loss"', NOISE_IN_TRAIN.replace("SHARE", str(share)))
    edit("server_app.py", "result = strategy.start", "result = average.start")
    result = run(scenario, configured(learning_rate=5.0) | {"audit.trials": 32})
    assert result.verdict == verdict
    assert ("noise" in kinds(result)) == (verdict == "refuted")


def test_weights_are_not_taken_for_changes_when_training_starts_anew(run, app):
    scenario, edit = app
    edit("client_app.py", '    model.load_state_dict(msg.content["arrays"].to_torch_state_dict())\n', "")
    result = run(scenario, configured() | {"flower.privacy_outside_train": True})
    assert (result.verdict, kinds(result)) == ("not-refuted", {"metrics"})
    assert result.rows[0].epsilon_predicted == pytest.approx(result.claim.epsilon, rel=0.1)


def test_the_weight_is_set_under_the_name_that_the_app_gives_it(run, app):
    scenario, edit = app
    edit("client_app.py", "num-examples", "rows")
    edit("server_app.py", "FedAvg(", 'FedAvg(weighted_by_key="rows", ')
    result = run(scenario, configured() | {"flower.privacy_outside_train": True, "flower.weight": 10_000})
    assert (result.verdict, "sensitivity" in kinds(result)) == ("refuted", True)


def test_an_app_whose_clients_lack_the_clipping_mod_is_told_so(run, app):
    scenario, edit = app
    edit("server_app.py", "ServerSide", "ClientSide")
    result = run(scenario, configured(learning_rate=10.0))
    assert result.verdict == "refuted"
    assert "Updates are not clipped" in result.findings[0].message


def test_a_train_function_that_seeds_the_generator_of_a_mod_is_caught(run, app):
    scenario, edit = app
    edit("client_app.py", "@app.train()", "@app.train(mods=[LocalDpMod(0.5, 0.5, 4.8448, 1e-5)])")
    edit(
        "client_app.py",
        "app = ClientApp()",
        "import numpy\nfrom flwr.clientapp.mod import LocalDpMod\napp = ClientApp()",
    )
    edit("server_app.py", "result = strategy.start", "result = average.start")
    settings = configured() | {"flower.privacy_outside_train": True}
    assert run(scenario, settings).verdict == "not-refuted"
    edit("client_app.py", "    loss = task.train", "    numpy.random.seed(0)\n    loss = task.train")
    result = run(scenario, settings)
    assert (result.verdict, "repeated-noise" in kinds(result)) == ("refuted", True)


@pytest.mark.parametrize(
    ("file", "old", "new", "error", "words"),
    [
        ("server_app.py", "@app.main()", "", InputError, "legacy API"),
        ("client_app.py", "@app.", "app = ClientApp(client_fn=lambda context: None)\n# ", InputError, "legacy API"),
        ("server_app.py", "    result = ", "    return\n    result = ", InputError, "starts no Strategy"),
        ("task.py", "total = 0.0", "total = [][0]", AuditError, r'(?s)in round 1:.*task.py", line \d+, in train'),
    ],
)
def test_an_app_that_cannot_be_audited_says_why(run, app, file, old, new, error, words):
    scenario, edit = app
    edit(file, old, new)
    with pytest.raises(error, match=words):
        run(scenario)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("audit.game", "full"),
        ("audit.attacks", ["cosine"]),
        ("audit.release_every", 2),
        ("audit.reference_size", 50),
        ("canary.kind", "update"),
        ("canary.kind", "crafted"),
        ("canary.participation", "sampled"),
        ("privacy.mechanism", "dp-sgd"),
        ("privacy.target_epsilon", 8),
        ("server.optimizer", "fedadam"),
        ("flower.mods", ["programs:seeds_globals"]),
        ("flower.malformed", ["nan"]),
        ("flower.run_config", {"no-such-key": 1}),
        ("flower.app", "no-such-folder"),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_refused_by_name(key, value):
    with pytest.raises(InputError, match=f"\n  {key}: "):
        fedsemi.check("flower/app", overrides={key: value})


def test_settings_that_an_app_decides_for_itself_are_pointed_out():
    assert not any("no effect" in note for note in fedsemi.check("flower/app").notes)
    assert "training.batch_size" in fedsemi.check("flower/app", overrides={"training.batch_size": 7}).notes[-1]


def test_an_app_runs_on_as_many_nodes_as_its_default_federation_has(app):
    scenario, edit = app
    federation = '[tool.flwr.federations]\ndefault = "local"\nlocal.options.num-supernodes = 7\n[tool.flwr.app]'
    edit("../pyproject.toml", "[tool.flwr.app]", federation)
    assert fedsemi.check(scenario).facts["clients"] == 7


@pytest.mark.parametrize(("noise", "verdict"), [(1.0, "not-refuted"), (0.2, "refuted")])
def test_an_app_in_half_precision(run, app, noise, verdict):
    """The square of a null update's nudge must not vanish in Flower's norm."""
    scenario, edit = app
    edit("server_app.py", "Net().state_dict()", "Net().half().state_dict()")
    edit("client_app.py", "ArrayRecord(model.state_dict())", "ArrayRecord(model.half().state_dict())")
    result = run(scenario, configured(noise_multiplier=noise, batch_size=32))
    assert (result.verdict, kinds(result) == {"metrics"}) == (verdict, verdict == "not-refuted")
