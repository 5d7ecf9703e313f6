"""Every shipped scenario runs, and the docs describe what is shipped."""

import re
from pathlib import Path

import numpy as np
import pytest
from tiny_language import save_model

import fedsemi
from fedsemi.scenario.copying import copy_shipped
from fedsemi.scenario.load import read_draft
from fedsemi.scenario.reference import reference
from fedsemi.scenario.shipped import headline, shipped_scenarios
from fedsemi.scenario.sweep import expand

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
HUB_MODELS = {
    "own-data/huggingface": "sentence-transformers/all-MiniLM-L6-v2",
    "paper/cifar10-last-layer": "microsoft/resnet-50",
}

# The slow tests run these at full size, and the quick ones run their sound twins.
ONLY_STARTED = [name for name in shipped_scenarios() if re.match(r"faults/(?!sound-)", name)]


def stand_in_data(name, folder, cifar_archive):
    """Overrides for the scenarios whose data cannot be shipped, or whose model is slow: a small one in its format."""
    if name.startswith("language/"):
        return {"model.kind": save_model(folder / "tiny"), "audit.rounds": [2]}
    if name == "paper/cifar10-last-layer":
        (folder / "cifar-10-python.tar.gz").write_bytes(cifar_archive())
        return {"data.source": "cifar-10-python.tar.gz", "data.clients": 4}
    if name == "paper/purchase100":
        rng = np.random.default_rng(0)
        table = np.c_[np.arange(500) % 100 + 1, rng.integers(2, size=(500, 600))]
        np.savetxt(folder / "dataset_purchase", table, "%d", ",")
        return {"data.clients": 4}
    return {}


@pytest.mark.parametrize("name", shipped_scenarios())
def test_a_copy_of_the_scenario_runs_at_a_small_size(name, tmp_path, monkeypatch, cifar_archive):
    if name in HUB_MODELS:
        from transformers import AutoConfig

        try:
            AutoConfig.from_pretrained(HUB_MODELS[name])
        except OSError:
            pytest.skip("Hugging Face cannot be reached, and the model is not in its cache")
    monkeypatch.setattr("fedsemi.runner.audit.write_run_report", lambda result: None)
    draft = read_draft(copy_shipped(name, tmp_path)[0])
    cell = expand(draft)[-1].settings if draft.values.get("sweep") else {}
    small = {"training.rounds": 2, "audit.trials": 8, "audit.calibration_trials": 20, "compute.workers": 0, "sweep": {}}
    small |= {"audit.pairs": 16}
    if "flower" not in draft.values:
        small |= {"audit.reference_size": 20, "audit.canaries": 50}
    elif name.startswith("faults/"):
        # The slow tests run these in full. A refutation's diagnosis would take most of the time here.
        small |= {"training.rounds": 1, "audit.attacks": ["aimed"]}
    if isinstance(draft.values.get("audit", {}).get("rounds"), list):
        small |= {"audit.rounds": [1, 2]}
    small |= stand_in_data(name, tmp_path, cifar_archive)
    if name in ONLY_STARTED:
        assert fedsemi.check(draft.origin, overrides=small).claim.epsilon > 0
        return
    result = fedsemi.run(draft.origin, tmp_path / "out", overrides=cell | small)
    assert result.rows and all(row.trials in (8, 16, 50) for row in result.rows)


def test_every_scenario_says_what_it_is_for():
    assert all(headline(path).endswith(".") for path in shipped_scenarios().values())


def test_the_scenario_reference_is_current():
    assert (ROOT / "docs/scenario.md").read_text(encoding="utf-8") == reference() + "\n"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_docs_name_what_exists(page):
    text = page.read_text(encoding="utf-8")
    for link in re.findall(r"\]\((?!http)([^)#]+)", text):
        assert (page.parent / link).exists(), link
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#([^)]+)", text):
        headings = re.findall(r"^#+ (.+)", (page.parent / (target or page.name)).read_text(encoding="utf-8"), re.M)
        assert anchor in [re.sub(r"[^\w -]", "", one.lower()).replace(" ", "-") for one in headings], anchor
    for script in re.findall(r"benchmarks/\w+\.py", text):
        assert (ROOT / script).exists(), script
    for name in re.findall(r"fedsemi (?:run|init|check) ([a-z0-9/-]+)(?=[ `\n])", text):
        assert name in (*shipped_scenarios(), "my-app"), name
