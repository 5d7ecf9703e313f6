import math
import tomllib

import pytest
import tomli_w
from hypothesis import given
from hypothesis import strategies as st

from fedsemi import InputError, Scenario
from fedsemi.scenario.defaults import resolve
from fedsemi.scenario.load import known_keys, parse_overrides, read_draft
from fedsemi.scenario.sweep import expand
from fedsemi.scenario.unused import idle_notes


def resolved(values=None, **overrides):
    return resolve(read_draft(values or {}).overridden(overrides).validated())


def value_of(scenario, key):
    table, name = key.split(".")
    return getattr(getattr(scenario, table), name)


def test_all_problems_are_reported_at_once(tmp_path):
    path = tmp_path / "bad.toml"
    path.write_text(
        '[data]\nclients = 5\nsource = "nowhere.csv"\n[training]\nrounds = 3\nclients_per_round = 6\nbatchsize = 1\n'
        '[privacy]\nclip_norm = "big"\n[audit]\nrounds = [4]\nnoise_multiplier = 2\n'
    )
    with pytest.raises(InputError) as error:
        read_draft(path).validated()
    message = str(error.value)
    assert message.startswith(f"{path} has 6 problems")
    for expected in [
        "training.batchsize: unknown key. Did you mean batch_size?",
        "audit.noise_multiplier: unknown key. Did you mean privacy.noise_multiplier?",
        "privacy.clip_norm: should be a valid number",
        "audit.rounds: round 4 is past the last round, 3",
        "training.clients_per_round: a cohort of 6 is larger than the population",
        "nowhere.csv",
    ]:
        assert expected in message


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"training.rounds": "many", "audit.rounds": [40]}, "has 1 problem"),
        ({"training.rounds": True}, "training.rounds"),
        ({"training.rounds": 10**6}, "10000"),
        ({"audit.trials": 10**12}, "audit.trials"),
        ({"audit.trials": 10**8, "audit.rounds": "all"}, "limit"),
        ({"data.clients": 10**7}, "data.clients"),
        ({"privacy.clip_norm": math.nan}, "finite"),
        ({"privacy.target_epsilon": math.nan}, "target_epsilon"),
        ({"privacy.noise_multiplier": 1, "privacy.target_epsilon": 3}, "Keep one"),
        ({"privacy.epsilon": 3}, "target_epsilon"),
        ({"privacy.mechanism": "ftrl", "training.sampling": "poisson"}, "cyclic"),
        ({"privacy.mechanism": "distributed", "training.sampling": "poisson"}, 'holds for "fixed" or "cyclic" alone'),
        ({"privacy.mechanism": "distributed", "privacy.min_survivors": 11}, "abort"),
        ({"privacy.mechanism": "distributed", "privacy.min_survivors": 8, "training.dropout": 0.5}, "95% of rounds"),
        ({"audit.rounds": [0]}, "counted from 1"),
        ({"audit.rounds": "uniform"}, '"full"'),
        ({"audit.attacks": ["semi-max"]}, '"full"'),
        ({"audit.attacks": ["best"]}, "one of: semi"),
        ({"audit.attacks": ["loss-diff"], "canary.kind": "update"}, "has no data"),
        ({"audit.attacks": ["lira"], "audit.game": "mean"}, "needs a model"),
        ({"audit.attacks": ["semi-paper"], "training.clients_per_round": 1}, "at least 2"),
        ({"audit.estimator": "clopper-pearson", "audit.calibration_trials": 0}, "calibration"),
        ({"audit.game": "one-run", "privacy.mechanism": "local"}, "one-run"),
        ({"canary.participation": "sampled", "audit.rounds": [3]}, "every round"),
        ({"privacy": 3}, r"written \[privacy\]"),
    ],
)
def test_refusals(overrides, message):
    with pytest.raises(InputError, match=message):
        resolved(**overrides)


@pytest.mark.parametrize(
    ("overrides", "key", "expected"),
    [
        ({}, "audit.rounds", [10]),
        ({"training.rounds": 3}, "audit.rounds", [3]),
        ({}, "audit.attacks", ["semi", "aimed"]),
        ({"canary.kind": "natural"}, "audit.attacks", ["semi"]),
        ({}, "audit.trials", 10_000),
        ({"audit.attacks": ["semi"]}, "audit.trials", 100_000),
        ({"audit.trials": 1e5}, "audit.trials", 100_000),
        ({"audit.game": "full"}, "audit.trials", 2000),
        ({"privacy.mechanism": "dp-sgd"}, "audit.trials", 2000),
        ({"privacy.mechanism": "dp-sgd"}, "canary.kind", "outlier"),
        ({"privacy.mechanism": "ftrl"}, "training.sampling", "cyclic"),
        ({"privacy.mechanism": "distributed", "training.dropout": 0.2}, "privacy.min_survivors", 5),
        ({"data.clients": 4}, "training.clients_per_round", 4),
        ({"privacy.target_epsilon": 3}, "privacy.noise_multiplier", None),
        ({"training.local_steps": 3}, "training.local_epochs", None),
        ({"audit.estimator": "clopper-pearson", "audit.attacks": ["semi"]}, "audit.calibration_trials", 10_000),
    ],
)
def test_defaults_follow_their_context(overrides, key, expected):
    scenario = resolved(**overrides)
    assert value_of(scenario, key) == expected
    assert resolved(tomllib.loads(tomli_w.dumps(scenario.as_dict()))) == scenario


def test_a_key_without_effect_is_pointed_out():
    assert idle_notes(resolved()) == idle_notes(resolved(**{"privacy.mechanism": "none"})) == []
    (note,) = idle_notes(resolved(**{"server.momentum": 0.5, "audit.canaries": 99}))
    assert note.endswith("audit.canaries, server.momentum.")


def test_an_override_clears_its_rival():
    written = {"privacy": {"noise_multiplier": 2.0}, "training": {"local_epochs": 3}}
    scenario = resolved(written, **{"privacy.target_epsilon": 4, "training.local_steps": 2})
    assert (scenario.privacy.noise_multiplier, scenario.training.local_epochs) == (None, None)


def test_a_scenario_object_keeps_its_defaults_open():
    assert resolved(Scenario.model_validate({"training": {"rounds": 2}})).audit.rounds == [2]


def test_set_takes_toml_or_bare_words():
    texts = ["a=1e3", "b = digits", 'c=["x", 1]', "d=[semi, cosine]", "e=app:make", "f=true"]
    expected = {"a": 1000.0, "b": "digits", "c": ["x", 1], "d": ["semi", "cosine"], "e": "app:make", "f": True}
    assert parse_overrides(texts) == expected
    with pytest.raises(InputError, match="KEY=VALUE"):
        parse_overrides(["audit.trials"])


def test_a_file_saved_on_windows_reads_the_same(tmp_path):
    text, path = "# ε\n[training]\nrounds = 7\n", tmp_path / "windows.toml"
    path.write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert read_draft(path).validated().training.rounds == 7
    path.write_bytes(text.encode("utf-16"))
    with pytest.raises(InputError, match="Save it again as UTF-8"):
        read_draft(path)
    path.write_text('[data]\nsource = "C:\\Users\\data.csv"\n')
    with pytest.raises(InputError, match="Windows paths"):
        read_draft(path)


VALUES = st.recursive(
    st.one_of(st.integers(), st.floats(), st.booleans(), st.sampled_from(["auto", "all", "", "ftrl", "a:b", "."])),
    lambda inner: st.one_of(st.lists(inner, max_size=2), st.dictionaries(st.sampled_from(["kind", "x"]), inner)),
    max_leaves=3,
)


@given(st.lists(st.dictionaries(st.sampled_from(known_keys()), VALUES, max_size=4), min_size=10, max_size=10))
def test_any_values_give_a_scenario_or_a_message(attempts):
    for overrides in attempts:
        try:
            assert isinstance(resolved(**overrides), Scenario)
        except InputError as error:
            assert str(error).startswith("the scenario")


def test_a_sweep_names_cells_by_their_own_values():
    def cells(noises):
        return expand(read_draft({"sweep": {"privacy": {"noise_multiplier": noises}, "seed": [0, 1]}}))

    few, more = cells([1.0, 2]), cells([0.5, 1, 2.0])
    assert [(cell.scenario.privacy.noise_multiplier, cell.scenario.seed) for cell in few] == [
        (1, 0),
        (1, 1),
        (2, 0),
        (2, 1),
    ]
    assert {cell.folder_name for cell in few} < {cell.folder_name for cell in more}


def test_keys_on_one_axis_move_together_until_one_is_overridden():
    draft = read_draft({"sweep": {"training.rounds, seed": [[2, 7], [5, 8]]}})
    for overrides, expected in [({}, [(2, 7), (5, 8)]), ({"training.rounds": 3}, [(3, 7), (3, 8)])]:
        cells = expand(draft.overridden(overrides))
        assert [(cell.scenario.training.rounds, cell.scenario.seed) for cell in cells] == expected


@pytest.mark.parametrize(
    ("sweep", "message"),
    [
        ({"training.rounds": [5, 0]}, "At training.rounds = 0"),
        ({"privacy.noise": [1]}, "unknown key"),
        ({"seed, training.rounds": [[1, 2], [3]]}, "needs 2 values"),
        ({"server.momentum": [0.5, 0.9]}, "no effect in any cell"),
        ({"seed": 3}, "list of the values"),
        ({"compute.workers": [0, 1]}, "cannot be swept"),
        ({"seed": list(range(200)), "training.rounds": list(range(1, 200))}, "limit is 1,000"),
    ],
)
def test_every_cell_of_a_sweep_is_checked_first(sweep, message):
    with pytest.raises(InputError, match=message):
        expand(read_draft({"sweep": sweep}))
