"""Every shipped scenario runs, and the docs describe what is shipped."""

import re
from pathlib import Path

import pytest

import fedsemi
from fedsemi.scenario.copying import copy_shipped
from fedsemi.scenario.load import read_draft
from fedsemi.scenario.reference import reference
from fedsemi.scenario.shipped import headline, shipped_scenarios
from fedsemi.scenario.sweep import expand

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
# These need a download or a file of the user's. Their readers and models are tested on files made in those formats.
NOT_SELF_CONTAINED = {"own-data/huggingface", "paper/cifar10-last-layer", "paper/purchase100"}


@pytest.mark.parametrize("name", sorted(set(shipped_scenarios()) - NOT_SELF_CONTAINED))
def test_a_copy_of_the_scenario_runs_at_a_small_size(name, tmp_path, monkeypatch):
    monkeypatch.setattr("fedsemi.runner.audit.write_run_report", lambda result: None)
    draft = read_draft(copy_shipped(name, tmp_path)[0])
    cell = expand(draft)[-1].settings if draft.values.get("sweep") else {}
    small = {"training.rounds": 2, "audit.trials": 8, "audit.calibration_trials": 20, "compute.workers": 0, "sweep": {}}
    if "flower" not in draft.values:
        small |= {"audit.reference_size": 20, "audit.canaries": 50}
    result = fedsemi.run(draft.origin, tmp_path / "out", overrides=cell | small)
    assert result.rows and all(row.trials in (8, 50) for row in result.rows)


def test_every_scenario_says_what_it_is_for():
    assert all(headline(path).endswith(".") for path in shipped_scenarios().values())


def test_the_scenario_reference_is_current():
    assert (ROOT / "docs/scenario.md").read_text(encoding="utf-8") == reference() + "\n"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_docs_name_what_exists(page):
    text = page.read_text(encoding="utf-8")
    for link in re.findall(r"\]\((?!http)([^)#]+)", text):
        assert (page.parent / link).exists(), link
    for script in re.findall(r"benchmarks/\w+\.py", text):
        assert (ROOT / script).exists(), script
    for name in re.findall(r"fedsemi (?:run|init|check) ([a-z0-9/-]+)(?=[ `\n])", text):
        assert name in shipped_scenarios(), name
