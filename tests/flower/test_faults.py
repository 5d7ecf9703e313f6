"""The shipped faults and their sound twins."""

import re

import pytest

from fedsemi.scenario.shipped import shipped_scenarios

FILES = {name.removeprefix("faults/"): path for name, path in shipped_scenarios().items() if name.startswith("faults/")}
TWINS = [name for name in FILES if name.startswith("sound-")]
FAULTS = {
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
QUICK = ["few-replies", "forgotten-mod", "heavy-client", "median", "nan", "one-key", "scalar-tensor"]


def assert_caught(result, name):
    kind, words = FAULTS[name]
    assert (result.verdict, result.findings[0].kind) == ("refuted", kind)
    assert words in result.findings[0].message


def test_every_fault_names_a_sound_twin():
    named = {name: re.search(r"twin is faults/(\S+)\.", path.read_text()) for name, path in FILES.items()}
    assert {match[1] for name, match in named.items() if name not in TWINS} == set(TWINS)
    assert set(FILES) == {*FAULTS, *TWINS, "metrics", "adaptive-clipping"}


@pytest.mark.parametrize("name", QUICK)
def test_a_gross_fault_is_caught_in_a_few_trials(run, name):
    assert_caught(run(f"faults/{name}", {"training.rounds": 1, "audit.trials": 32}), name)


def test_unnoised_metrics_are_a_finding_and_no_refutation(run):
    result = run("faults/metrics", {"training.rounds": 1, "audit.trials": 32})
    assert (result.verdict, [finding.kind for finding in result.findings]) == ("not-refuted", ["metrics"])


@pytest.mark.slow
@pytest.mark.parametrize("name", FAULTS)
def test_every_fault_is_caught_with_default_settings(run, name):
    assert_caught(run(f"faults/{name}", size={"audit.trials": 2000}), name)


@pytest.mark.slow
def test_sound_twins_are_rarely_refuted(run):
    size = {"audit.trials": 64, "audit.calibration_trials": 20, "compute.workers": 0, "training.rounds": 2}
    results = {(name, seed): run(f"faults/{name}", {"seed": seed}, size=size) for name in TWINS for seed in range(20)}
    refuted = [key for key, result in results.items() if result.verdict == "refuted"]
    accused = [key for key, result in results.items() if result.findings]
    # A p-value is valid at every level, and far more runs reach this one than a verdict's.
    suspect = [key for key, result in results.items() if result.p_value <= 0.05]
    print(f"Of {len(results)} runs, refuted: {refuted}; with findings: {accused}; p ≤ 0.05: {suspect}")
    assert len(refuted) <= 2
    assert len(accused) <= 2
    assert len(suspect) <= 0.1 * len(results)
