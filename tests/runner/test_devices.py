"""The CUDA path: as far as a CPU can test it, and on a GPU under the `cuda` marker. Needs neither Ray nor Flower."""

import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from small import SCORED_ATTACKS, SMALL, TINY, small_subject
from tiny_language import SECRET

import fedsemi
from fedsemi import InputError
from fedsemi.core.seeds import seeded_globals
from fedsemi.simulator.system import System

FEW = {"audit.trials": 8, "audit.reference_size": 20, "training.rounds": 2, "training.clients_per_round": 2}
PATHS = {
    "adaptive": {"privacy.mechanism": "adaptive", "server.optimizer": "fedyogi", "canary.kind": "crafted"},
    "distributed": {"privacy.mechanism": "distributed", "training.dropout": 0.3, "privacy.neighbours": "replace"},
    "ftrl": {"privacy.mechanism": "ftrl", "audit.release_every": 2, "canary.kind": "mislabelled"},
    "blt": {"privacy.mechanism": "blt", "canary.client": "all", "training.proximal_mu": 0.1},
    "skellam": {"privacy.mechanism": "skellam", "training.dropout": 0.3},
    # A cohort large enough that the canary is drawn in some of the few trials.
    "none": {
        "privacy.mechanism": "none",
        "model.kind": "cnn",
        "canary.participation": "sampled",
        "training.clients_per_round": 10,
    },
    "dp-sgd": {"privacy.mechanism": "dp-sgd", "privacy.neighbours": "replace", "model.pretrain_epochs": 1},
    "full": {"audit.game": "full", "audit.rounds": "uniform", "audit.attacks": SCORED_ATTACKS, "model.kind": "mlp"},
    "one-run": {"audit.game": "one-run", "audit.canaries": 40},
    "aimed": {"audit.attacks": ["aimed"], "audit.pairs": 100, "server.optimizer": "fedavgm"},
    "mean": {"audit.game": "mean"},
}
CODE = """
import torch
from torch import nn

SEEN = set()
weighted = nn.CrossEntropyLoss(torch.linspace(1, 2, 10))

class Rows(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer, self.head = layer, nn.Linear(8, 10)

    def forward(self, images):
        SEEN.add((images.requires_grad, torch.backends.cudnn.enabled))
        result = self.layer(images.reshape(-1, 8, 8))
        return self.head((result[0] if isinstance(result, tuple) else result).mean(1))

def attention():
    return Rows(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True))

def recurrent():
    return Rows(nn.LSTM(8, 8, batch_first=True))

def dropout():
    return nn.Sequential(nn.Flatten(), nn.Dropout(0.5), nn.Linear(64, 10))

def convolution():
    layers = nn.Unflatten(1, (1, 8, 8)), nn.Conv2d(1, 4, 3), nn.Tanh()
    return nn.Sequential(nn.Flatten(), *layers, nn.Flatten(), nn.Linear(144, 10))
"""
OWN = {
    "attention": {"model.kind": "device_nets:attention", "canary.kind": "crafted"},
    "recurrent": {"model.kind": "device_nets:recurrent", "canary.kind": "crafted"},
    "dropout": {"model.kind": "device_nets:dropout", "canary.kind": "natural", "audit.game": "full"},
    "convolution": {"model.kind": "device_nets:convolution", "privacy.mechanism": "dp-sgd"},
    "loss": {"model.loss": "device_nets:weighted", "canary.kind": "outlier"},
}
LANGUAGE = {
    "lora": {"canary.text": SECRET},
    "lora under dp-sgd": {"canary.text": SECRET, "privacy.mechanism": "dp-sgd", "audit.rounds": [2]},
    "every weight": {"model.lora_rank": 0, "server.optimizer": "fedadam"},
}


@pytest.fixture
def own(tmp_path, monkeypatch):
    """Settings under which the models above are found."""
    (tmp_path / "device_nets.py").write_text(CODE)
    monkeypatch.setattr("fedsemi.audit.canaries.crafted._ITERATIONS", 3)
    return FEW | {"base": str(tmp_path)}


@pytest.fixture
def pretended_gpu(monkeypatch):
    """torch reports one card of 3 GiB, and its generator's state is a number."""
    card = SimpleNamespace(total_memory=3 * 2**30, state=-1)
    for name, stand_in in {
        "is_available": lambda: True,
        "device_count": lambda: 1,
        "get_device_properties": lambda device: card,
        "get_rng_state": lambda device: card.state,
        "set_rng_state": lambda state, device: setattr(card, "state", state),
        "manual_seed_all": lambda seed: setattr(card, "state", seed),
    }.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    return card


def kernel_settings():
    backends = torch.backends
    return {
        "tf32": (backends.cuda.matmul.allow_tf32, backends.cudnn.allow_tf32),
        "search": backends.cudnn.benchmark,
        "repeatable": (backends.cudnn.deterministic, torch.are_deterministic_algorithms_enabled()),
        "fused attention": backends.cuda.mem_efficient_sdp_enabled(),
    }


@pytest.mark.parametrize("path", [*PATHS, "lora under dp-sgd"])
def test_no_tensor_is_made_on_the_default_device(audit, request, path):
    """On a GPU, such a tensor would be on the CPU. Here it would be on `meta`, where it has no values."""
    settings = FEW | PATHS[path] if path in PATHS else request.getfixturevalue("language") | LANGUAGE[path]
    expected = audit(settings)
    threads = torch.get_num_threads()
    # The default device belongs to one thread.
    torch.set_num_threads(1)
    try:
        with torch.device("meta"):
            assert audit(settings).rows == expected.rows
    finally:
        torch.set_num_threads(threads)


def test_crafted_works_through_attention(audit, own):
    assert np.isfinite(audit(own | OWN["attention"]).scores()).all()


def test_crafted_differentiates_recurrent_layers_without_cudnn(audit, own):
    audit(own | OWN["recurrent"])
    # Only the crafting asks for the gradient of an input.
    assert sorted(sys.modules["device_nets"].SEEN) == [(False, True), (True, False)]


def test_a_loss_module_follows_the_model_and_the_users_own_stays(own):
    subject = small_subject(own | OWN["loss"])
    system = System.of(subject.mechanism, subject.inputs.model, subject.server, 0, torch.device("meta"))
    assert system.model.loss.function.weight.is_meta and sys.modules["device_nets"].weighted.weight.is_cpu


def test_kernels_are_exact_and_repeatable_during_an_audit_alone(audit, own, tmp_path, monkeypatch, pretended_gpu):
    hasty = "torch.backends.cudnn.benchmark = torch.backends.cuda.matmul.allow_tf32 = True"
    (tmp_path / "device_nets.py").write_text(CODE + hasty)
    before, during, save = kernel_settings(), [], np.savez
    monkeypatch.setattr(np, "savez", lambda *args, **kw: (during.append(kernel_settings()), save(*args, **kw)))
    audit(own | OWN["dropout"])
    assert during[0] == {"tf32": (False, False), "search": False, "repeatable": (True, True), "fused attention": False}
    assert kernel_settings() == before


def test_users_code_finds_the_gpus_generator_seeded_and_leaves_it_unmoved(pretended_gpu):
    states = []
    for seed in (0, 0, 1):
        with seeded_globals(seed, "model"):
            states.append(pretended_gpu.state)
    assert states[0] == states[1] != states[2] and pretended_gpu.state == -1


def test_an_audit_that_fits_the_machine_but_not_the_card_is_refused(pretended_gpu):
    settings = {"model.kind": "mlp", "model.hidden": [1000, 1000]}
    assert fedsemi.check(SMALL, overrides=settings).claim.epsilon > 0
    pretended_gpu.total_memory = 2**31
    with pytest.raises(InputError, match="the GPU"):
        fedsemi.check(SMALL, overrides=settings | {"compute.device": "auto"})


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without CUDA")
def test_asking_for_a_missing_gpu_is_an_error(audit):
    with pytest.raises(InputError, match="no CUDA device"):
        audit({"compute.device": "cuda"})


@pytest.mark.cuda
@pytest.mark.parametrize("path", PATHS | OWN)
def test_cuda_runs_every_path_and_repeats_it(audit, own, device, path):
    settings = own | (PATHS | OWN)[path] | {"compute.device": device}

    def measured():
        result = audit(settings)
        # Pairs are no scores.
        return np.concatenate(result.certified_curve() if path == "aimed" else result.scores())

    first = measured()
    torch.manual_seed(1)
    assert np.isfinite(first).all()
    np.testing.assert_array_equal(measured(), first)


@pytest.mark.cuda
@pytest.mark.parametrize("path", LANGUAGE)
def test_cuda_audits_a_language_model_and_repeats_it(audit, language, device, path):
    first, again, cpu = (audit(language | LANGUAGE[path] | {"compute.device": one}) for one in (device, device, "cpu"))
    assert first.verdict == "not-refuted" and first.rows == again.rows and first.rows[-1].epsilon_lower > 0
    assert first.training.initial_perplexity == pytest.approx(cpu.training.initial_perplexity, rel=1e-4)


@pytest.mark.cuda
def test_cuda_estimates_the_time(language, device):
    for settings in ({}, language):
        assert fedsemi.check(SMALL, overrides=settings | {"compute.device": device}).facts["time_seconds"] > 0


@pytest.mark.cuda
def test_cuda_agrees_with_the_cpu(audit, device):
    cpu, cuda = (audit(TINY | {"audit.trials": 100_000, "compute.device": one}) for one in ("cpu", device))
    assert cuda.verdict == "not-refuted" and cuda.rows[0].auc == pytest.approx(cpu.rows[0].auc, abs=0.006)


@pytest.mark.cuda
def test_cuda_draws_of_users_code_repeat(device):
    draws = []
    for outside in (1, 2):
        torch.manual_seed(outside)
        with seeded_globals(0, "model"):
            draws.append(torch.nn.functional.dropout(torch.ones(100, device=device)))
    assert torch.equal(*draws)
