"""The CUDA path, as far as a machine without a GPU can test it."""

import numpy as np
import pytest
import torch
from small import TINY

from fedsemi import InputError
from fedsemi.runner.ray_pool import placement
from fedsemi.scenario.catalog import ATTACKS
from fedsemi.scenario.schema import Compute

FEW = {"audit.trials": 8, "audit.reference_size": 20, "training.rounds": 2, "training.clients_per_round": 2}
PATHS = {
    "adaptive": {"privacy.mechanism": "adaptive", "server.optimizer": "fedyogi", "canary.kind": "crafted"},
    "distributed": {"privacy.mechanism": "distributed", "training.dropout": 0.3, "privacy.neighbours": "replace"},
    "ftrl": {"privacy.mechanism": "ftrl", "audit.release_every": 2, "canary.kind": "mislabelled"},
    "none": {"privacy.mechanism": "none", "model.kind": "cnn", "canary.participation": "sampled"},
    "dp-sgd": {"privacy.mechanism": "dp-sgd", "privacy.neighbours": "replace", "model.pretrain_epochs": 1},
    "full": {"audit.game": "full", "audit.rounds": "uniform", "audit.attacks": list(ATTACKS), "model.kind": "mlp"},
    "one-run": {"audit.game": "one-run", "audit.canaries": 40},
    "mean": {"audit.game": "mean"},
}


@pytest.mark.parametrize("path", PATHS)
def test_no_tensor_is_made_on_the_default_device(audit, path):
    """On a GPU, such a tensor would be on the CPU. Here it would be on `meta`, where it has no values."""
    expected = audit(FEW | PATHS[path])
    threads = torch.get_num_threads()
    # The default device belongs to one thread.
    torch.set_num_threads(1)
    try:
        with torch.device("meta"):
            assert audit(FEW | PATHS[path]).rows == expected.rows
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize(
    ("settings", "resources", "expected"),
    [
        ({}, {"CPU": 8}, (8, 0)),
        ({}, {"CPU": 8, "GPU": 2}, (2, 1)),
        ({"device": "cpu"}, {"CPU": 8, "GPU": 2}, (8, 0)),
        ({"workers": 5}, {"CPU": 8, "GPU": 2}, (5, 0.3333)),
        ({"gpus_per_worker": 0.3}, {"CPU": 8, "GPU": 2}, (6, 0.3)),
        ({"gpus_per_worker": 0.1}, {"CPU": 8, "GPU": 2}, (8, 0.1)),
    ],
)
def test_placement(settings, resources, expected):
    assert placement(Compute(**settings), resources) == expected


@pytest.mark.parametrize("settings", [{"gpus_per_worker": 0.5, "workers": 3}, {"device": "cuda", "workers": 1}])
def test_a_placement_that_cannot_be_met_is_refused(settings):
    with pytest.raises(InputError, match="GPU"):
        placement(Compute(**settings), {"CPU": 8, "GPU": 1 if "gpus_per_worker" in settings else 0})


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without CUDA")
def test_asking_for_a_missing_gpu_is_an_error(audit):
    with pytest.raises(InputError, match="no CUDA device"):
        audit({"compute.device": "cuda"})


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
@pytest.mark.parametrize("path", PATHS)
def test_cuda_runs_every_path(audit, path):
    result = audit(FEW | PATHS[path] | {"compute.device": "cuda"})
    assert np.isfinite(np.concatenate(result.scores())).all()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_cuda_agrees_with_the_cpu(audit):
    cpu, cuda = (audit(TINY | {"audit.trials": 100_000, "compute.device": device}) for device in ("cpu", "cuda"))
    assert cuda.verdict == "not-refuted" and cuda.rows[0].auc == pytest.approx(cpu.rows[0].auc, abs=0.006)
