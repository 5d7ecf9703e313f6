"""The shipped faults and their sound twins."""

import re

import pytest
from outcomes import kinds
from traps import TRAPS

from fedsemi.scenario.shipped import shipped_scenarios

FILES = {name.removeprefix("faults/"): path for name, path in shipped_scenarios().items() if name.startswith("faults/")}
TWINS = [name for name in FILES if name.startswith("sound-")]
FAULTS = {
    "adaptive-clipping": ("sensitivity", "get through"),
    "clip-after-average": ("sensitivity", "as far as all 5 together"),
    "clip-per-layer": ("sensitivity", "2.0 times as large"),
    "fedadagrad": ("sensitivity", "multiplies a small average update"),
    "fedadam": ("sensitivity", "multiplies a small average update"),
    "few-replies": ("sensitivity", "each carries 5.0 times"),
    "forgotten-mod": ("sensitivity", "not clipped"),
    "heavy-client": ("sensitivity", "3.6 times an equal share"),
    "key-order": ("sensitivity", "in each other's place"),
    "krum": ("sensitivity", "evenly divided"),
    "local-sensitivity": ("noise", "The noise is 0.22"),
    "low-noise": ("noise", "The noise is 0.8"),
    "median": ("sensitivity", "evenly divided"),
    "momentum": ("carry-over", "as momentum does"),
    "nan": ("sensitivity", "A NaN"),
    "one-key": ("repeated-noise", "the same random draws"),
    "reseeded": ("repeated-noise", "the same noise"),
    "scalar-tensor": ("sensitivity", "misses 'scale'"),
    "server-rate": ("sensitivity", "by 3.0"),
    "unnoised-bias": ("noise", "'1.bias' are released with no noise"),
}
QUICK = ["heavy-client", "median", "one-key"]
DEFAULTS = {"compute.workers": 0}


def assert_caught(result, name):
    kind, words = FAULTS[name]
    assert (result.verdict, result.findings[0].kind) == ("refuted", kind)
    assert words in result.findings[0].message


def test_every_fault_names_a_sound_twin():
    named = {name: re.search(r"twin is faults/(\S+)\.", path.read_text()) for name, path in FILES.items()}
    assert {match[1] for name, match in named.items() if name not in TWINS} == set(TWINS)
    assert set(FILES) == {*FAULTS, *TWINS, "metrics"}


@pytest.mark.parametrize("name", QUICK)
def test_a_gross_fault_is_caught_in_a_few_trials(run, name):
    assert_caught(run(f"faults/{name}", {"training.rounds": 1, "audit.trials": 32}), name)


@pytest.mark.slow
def test_unnoised_metrics_are_a_finding_and_no_refutation(run):
    results = [run(f"faults/{name}") for name in ("metrics", "sound-stock")]
    assert [(one.verdict, "metrics" in kinds(one)) for one in results] == [
        ("not-refuted", True),
        ("not-refuted", False),
    ]


@pytest.mark.slow
@pytest.mark.parametrize("name", FAULTS)
def test_every_fault_is_caught_with_default_settings(run, name):
    assert_caught(run(f"faults/{name}", size=DEFAULTS), name)


@pytest.mark.slow
def test_sound_twins_are_rarely_refuted(run, run_strategy):
    verdicts = {}
    for seed in range(20):
        verdicts |= {(name, seed): run(f"faults/{name}", {"seed": seed}, size=DEFAULTS).verdict for name in TWINS}
        for name, settings in TRAPS.items():
            verdicts[name, seed] = run_strategy(name, settings | {"seed": seed}, size=DEFAULTS).verdict
    others = {key: verdict for key, verdict in verdicts.items() if verdict != "not-refuted"}
    assert list(others.values()) in ([], ["refuted"]), others
