"""Run folders of every released format must open, whole. Never write these folders again: add one for a new format."""

import json
import shutil
from pathlib import Path

import pytest
import safetensors.numpy

import fedsemi
from fedsemi.report.write import rebuild_report

STORED = sorted((Path(__file__).parents[1] / "stored").iterdir())
ATTACKS = {"format-1": ["semi", "cosine"], "format-2": ["semi", "aimed"]}


def as_far_as(stored, loaded):
    """`loaded` without the fields that later formats added."""
    if isinstance(stored, dict):
        return {key: as_far_as(value, loaded[key]) for key, value in stored.items()}
    if isinstance(stored, list):
        return [as_far_as(*pair) for pair in zip(stored, loaded, strict=True)]
    return loaded


@pytest.mark.parametrize("folder", STORED, ids=lambda folder: folder.name)
def test_a_stored_run_opens_whole(folder, tmp_path):
    result = fedsemi.load(shutil.copytree(folder, tmp_path / "moved"))
    stored, loaded = json.loads((folder / "result.json").read_text(encoding="utf-8")), json.loads(result.to_json())
    assert as_far_as(stored, loaded) | {"format": stored["format"]} == stored
    assert result.scenario.audit.attacks == ATTACKS[folder.name] and len(result.rows) == 4
    for row in result.rows:
        if row.attack == "aimed":
            fpr, tpr = result.certified_curve(row)
            assert len(fpr) > 2 and (tpr >= fpr).all()
            continue
        bound = fedsemi.epsilon_lower_bound(*result.scores(row), delta=result.claim.delta)
        assert (bound.epsilon, bound.auc) == pytest.approx((row.epsilon_lower, row.auc), abs=1e-4)
    assert result.claimed_curve() is not None
    if result.scenario.canary.kind == "crafted":
        assert result.canary_images(1).shape[1:] == (1, 8, 8)
    assert safetensors.numpy.load_file(result.folder / "snapshots/round-0002.safetensors")["1.weight"].shape == (10, 64)
    assert "Not refuted" in rebuild_report([result.folder], None).read_text(encoding="utf-8")


def test_a_newer_format_is_refused(tmp_path):
    (tmp_path / "result.json").write_text('{"format": 99}')
    with pytest.raises(fedsemi.InputError, match="Upgrade"):
        fedsemi.load(tmp_path)
