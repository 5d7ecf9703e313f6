"""Mechanisms, attacks and canaries from outside the package. The examples are the manual's own code blocks."""

import re
from pathlib import Path

import numpy as np
import pytest
from outcomes import contents, imports, tracing_imports
from small import TINY

import fedsemi
from fedsemi import AuditError, InputError
from fedsemi.stats.curves import Gaussian

PAGE = (Path(__file__).parents[1] / "docs/plugins.md").read_text(encoding="utf-8")
FILES = dict(re.findall(r"```\w+\n# (\S+)\n(.*?)```", PAGE, re.DOTALL))
MECHANISM, ATTACK, CANARY = "decaying:DecayingNoise", "trimmed:Trimmed", "backdoor:Backdoor"
ALL = {"privacy.mechanism": MECHANISM, "audit.attacks": ["semi", ATTACK], "canary.kind": CANARY, "audit.trials": 100}
DRAWS_AHEAD = """
from fedsemi import plugins

class AtTheStart(plugins.Central):
    def initial_memory(self, parameters, rng):
        return {"noise": rng.normal(1, self.training.rounds, parameters.shape[1])}

    def release(self, sums, round_, memory, rng):
        noise = memory["noise"][:, round_ - 1] * self.noise_multiplier * self.clip_norm * SHARE
        return plugins.Release((sums.vector + noise) / self.divisor, memory)

class OneRoundAhead(plugins.Central):
    def release(self, sums, round_, memory, rng):
        noise = memory.get("next", rng.normal(*sums.vector.shape)) * self.noise_multiplier * self.clip_norm * SHARE
        return plugins.Release((sums.vector + noise) / self.divisor, {"next": rng.normal(*sums.vector.shape)})
"""


@pytest.fixture
def code(tmp_path):
    folder = tmp_path / "code"
    folder.mkdir()
    for name, text in FILES.items():
        (folder / name).write_text(text, encoding="utf-8")
    return folder


@pytest.fixture
def plugged(audit, code):
    return lambda overrides, out=None: audit({"base": str(code)} | overrides, out)


def edit(path, old, new):
    text = path.read_text(encoding="utf-8")
    assert text.count(old) == 1
    path.write_text(text.replace(old, new), encoding="utf-8")


def test_each_example_is_short():
    assert len(FILES) == 4 and all(len(text.splitlines()) < 40 for text in FILES.values())


def test_the_manuals_sweep_runs_on_ray_actors_with_each_plug_ins_options(code, tmp_path, monkeypatch):
    together = {"audit.options.limit, canary.options.label": [[2.5, 3], [0.1, 3], [2.5, 7]]}
    overrides = {"sweep": {"privacy.options.decay": [0.8, 1.0]} | together, "audit.trials": 500}
    monkeypatch.setattr("fedsemi.runner.audit.write_run_report", lambda result: None)
    here, on_ray = (
        fedsemi.run(
            code / "plugins.toml", tmp_path / f"out-{workers}", overrides=overrides | {"compute.workers": workers}
        )
        for workers in (0, 2)
    )
    assert on_ray.verdict == "not-refuted" and not on_ray.failed
    assert sum(log.read_text().count("Ray actor ready") for log in on_ray.folder.rglob("run.log")) == 2
    results = [cell.result for cell in on_ray.cells]
    assert [result.rows for result in results] == [cell.result.rows for cell in here.cells]
    claims = [Gaussian(1 / (2 * decay**3)).epsilon(1e-5) for decay in (0.8, 1.0) for _ in range(3)]
    assert [result.claim.epsilon for result in results] == pytest.approx(claims)

    first, other_limit, other_label = results[:3]
    assert [row.attack for row in first.rows] == ["semi", ATTACK] and first.rows[1].auc > 0.65
    assert np.array_equal(first.scores(0), other_limit.scores(0))
    assert not np.allclose(first.scores(1), other_limit.scores(1))
    assert not np.allclose(first.scores(0), other_label.scores(0))


def test_a_report_of_plug_ins_needs_neither_them_nor_torch(code, command, tmp_path):
    sweep = fedsemi.run(code / "plugins.toml", tmp_path / "out", overrides={"audit.trials": 50, "compute.workers": 0})
    for path in code.glob("*.py"):
        path.unlink()
    for folder, shown in ((sweep.folder, "decay"), (sweep.cells[0].result.folder, MECHANISM)):
        (folder / "report.html").unlink()
        done = command("report", folder, env=tracing_imports())
        assert done.returncode == 0 and "matplotlib" in imports(done) and "torch" not in imports(done)
        assert shown in (folder / "report.html").read_text(encoding="utf-8")


class TestAMechanismIsAuditedAgainstItsOwnClaim:
    SETTINGS = TINY | {"privacy.mechanism": MECHANISM, "privacy.noise_multiplier": 2.0, "audit.trials": 10_000}
    SETTINGS |= {"privacy.options.decay": 0.8}

    @pytest.mark.parametrize("attack", ["semi", "aimed"])
    def test_a_sound_one_is_nearly_reached_though_it_leaks_more_than_central_claims(self, plugged, attack):
        result = plugged(self.SETTINGS | {"audit.attacks": [attack]})
        assert result.claim.epsilon == pytest.approx(Gaussian(1 / (2 * 0.8**3)).epsilon(1e-5))
        whole_run = Gaussian(sum((2 * 0.8**earlier) ** -2 for earlier in range(4)) ** 0.5)
        assert result.training.epsilon == pytest.approx(whole_run.epsilon(1e-5))
        reached = result.rows[0].epsilon_gaussian if attack == "semi" else result.epsilon_lower
        assert result.verdict == "not-refuted" and reached > 0.85 * result.claim.epsilon > Gaussian(1 / 2).epsilon(1e-5)

    @pytest.mark.parametrize("attack", ["semi", "aimed"])
    def test_a_copy_whose_noise_decays_a_round_early_is_refuted(self, plugged, code, attack):
        edit(code / "decaying.py", "shape) * self.multiplier(round_)", "shape) * self.multiplier(round_ + 1)")
        assert plugged(self.SETTINGS | {"audit.attacks": [attack]}).verdict == "refuted"

    def test_a_target_sizes_its_noise(self, plugged):
        training = plugged(TINY | {"privacy.mechanism": MECHANISM, "privacy.target_epsilon": 3}).training
        mu = sum((training.noise_multiplier * 0.9**earlier) ** -2 for earlier in range(4)) ** 0.5
        assert Gaussian(mu).epsilon(1e-5) == pytest.approx(3, abs=0.01)

    def test_a_bare_claim_is_tested_too(self, plugged, code):
        stated = "plugins.GaussianReleases(self.multiplier(round_), replace=self.replaces)"
        edit(code / "decaying.py", stated, "plugins.EpsilonDelta(0.5, 1e-5)")
        result = plugged(self.SETTINGS)
        assert (result.claim.epsilon, result.verdict, result.exceeded) == (0.5, "refuted", "epsilon")


@pytest.mark.parametrize(("share", "verdict"), [(1, "not-refuted"), (0.6, "refuted")])
@pytest.mark.parametrize(("game", "attack"), [("replay", "semi"), ("full", "semi"), ("replay", "aimed")])
@pytest.mark.parametrize("name", ["AtTheStart", "OneRoundAhead"])
def test_noise_that_is_drawn_ahead_is_drawn_anew_in_each_trial(plugged, code, name, game, attack, share, verdict):
    (code / "ahead.py").write_text(f"{DRAWS_AHEAD}\nSHARE = {share}\n")
    few = {"training.rounds": 2, "training.clients_per_round": 2, "training.batch_size": 60}
    result = plugged(TINY | few | {"privacy.mechanism": f"ahead:{name}", "audit.game": game, "audit.attacks": [attack]})
    assert result.verdict == verdict
    assert result.rows[0].auc > 0.73 if attack == "semi" else result.epsilon_lower > 0.8 * result.claim.epsilon


@pytest.mark.parametrize("kept", ["NOISE", "self.__dict__.setdefault('noise', torch.randn(650))"])
def test_noise_that_is_kept_outside_the_memory_is_refused(plugged, code, kept):
    edit(code / "decaying.py", "rng.normal(*sums.vector.shape)", kept)
    edit(code / "decaying.py", "import plugins", "import plugins\nimport torch\nNOISE = torch.randn(650)")
    with pytest.raises(InputError, match="DecayingNoise has noise that every replay would share"):
        plugged(ALL)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"privacy.mechanism": "centrl"}, "privacy.mechanism.*module:name.*Did you mean central"),
        ({"privacy.mechanism": "decayed:DecayingNoise"}, "privacy.mechanism: no module 'decayed'"),
        ({"audit.attacks": ["trimmed:Trim"]}, "audit.attacks.*has no 'Trim'. It defines: Trimmed"),
        ({"canary.kind": ATTACK}, "canary.kind.*subclass of fedsemi.plugins.Canary"),
        ({"audit.attacks": [MECHANISM]}, "audit.attacks.*subclass of fedsemi.plugins.Attack"),
        ({"privacy.mechanism": "os:getcwd"}, "privacy.mechanism.*subclass of fedsemi.plugins.Mechanism"),
        ({"privacy.mechanism": "fedsemi.plugins:Mechanism"}, "states no claim.*round_claims and run_claims"),
        ({"privacy.options.decai": 0.5}, "privacy.options.decai: unknown option. Did you mean decay"),
        ({"privacy.options.decay": 2}, "privacy.options.decay: should be less than or equal to 1; got 2"),
        ({"canary.options.label": "three"}, "canary.options.label: should be a valid integer"),
        ({"audit.options.label": 1}, "audit.options.label: unknown option.*limit"),
        ({"sweep": {"audit.options.limit": [1.0, "x"]}}, r"audit.options.limit.*At audit.options.limit = x"),
    ],
)
def test_a_wrong_name_class_or_option_is_named_before_anything_runs(plugged, tmp_path, overrides, message):
    with pytest.raises(InputError, match=message):
        plugged(ALL | overrides, tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        ("trimmed.py", "most) @ direction", "most)[:3] @ direction", "Trimmed.* 3 scores for"),
        ("trimmed.py", "most) @ direction", "most) * direction", "Trimmed.*several numbers for each trial"),
        ("trimmed.py", "def scorer", "def scoring", "(?s)Trimmed.*override scorer"),
        ("trimmed.py", "Options(plugins.Options)", "Options", "Trimmed.Options should be a subclass"),
        ("backdoor.py", "plugins.Contribution(data=", "(", "Backdoor.draw should return a Contribution"),
        ("backdoor.py", "data=plugins.Shards.single(images, labels)", "update=torch.ones(650)", r"not \[1, 650\]"),
        ("backdoor.py", "plugins.Shards.single(images, labels)", "candidates(2)", "Backdoor.*2 clients"),
        ("backdoor.py", "single(images,", "single(images[..., :4],", "Backdoor.draw.*shape"),
        ("decaying.py", "/ self.divisor,", "[0],", "DecayingNoise.release.*shape"),
        ("decaying.py", "plugins.Release(", "(", "DecayingNoise.release should return a Release"),
        # Right for one run, but a batch of trials would share its noise and be refuted for it.
        ("decaying.py", "*sums.vector.shape", "sums.vector.shape[1]", "DecayingNoise.*same noise"),
    ],
)
def test_a_wrong_shape_is_named(plugged, code, file, old, new, message):
    edit(code / file, old, new)
    with pytest.raises((InputError, AuditError), match=message):
        plugged(ALL)


HOOKS = "defaults problems check notes round_claims run_claims most_exposed initial_memory weights tally"
HOOKS += " add_client_noise release noise_variance windows"


@pytest.mark.parametrize(
    ("file", "method"),
    [*(("decaying.py", hook) for hook in HOOKS.split()), ("trimmed.py", "scorer"), ("backdoor.py", "draw")],
)
def test_an_exception_in_a_plug_in_shows_its_line(plugged, code, file, method):
    (code / file).write_text(f"{FILES[file]}\n    def {method}(*arguments):\n        return {{}}['missing']\n")
    with pytest.raises((InputError, AuditError), match=rf"(?s){file}.*in {method}.*KeyError: 'missing'") as failure:
        plugged(ALL)
    assert str(Path(fedsemi.__file__).parent) not in str(failure.value)


def test_an_exception_in_a_trial_shows_its_line(plugged, code):
    edit(code / "trimmed.py", "after - before", "after - befor")
    with pytest.raises(AuditError, match=r"(?s)plug-in Trimmed.*trimmed.py.*befor"):
        plugged(ALL)


@pytest.mark.parametrize("spec", [MECHANISM, ATTACK, CANARY])
def test_an_edited_plug_in_is_not_resumed(plugged, code, spec):
    first = plugged(ALL)
    assert plugged(ALL, first.folder) == first
    before = {path: content for path, content in contents(first.folder).items() if path.name != "run.log"}
    edit(code / f"{spec.partition(':')[0]}.py", "self.options.", "1 * self.options.")
    with pytest.raises(InputError, match=f"code of {spec} changed"):
        plugged(ALL | {"audit.trials": 200}, first.folder)
    assert before.items() <= contents(first.folder).items()


def test_other_options_are_not_resumed(plugged):
    folder = plugged(ALL | {"canary.options.label": 1}).folder
    with pytest.raises(InputError, match=r"canary\.options\.label was 1, and is now 2"):
        plugged(ALL | {"canary.options.label": 2}, folder)
