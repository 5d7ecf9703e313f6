"""Users' own modules, losses, weights and backbones."""

import numpy as np
import pytest
import safetensors.torch
import torch
from small import CPU

import fedsemi
from fedsemi.core.errors import AuditError, InputError
from fedsemi.core.mechanism import StepPrivacy
from fedsemi.core.rng import Rng
from fedsemi.core.shards import Shards
from fedsemi.core.training import Schedule
from fedsemi.core.usercode import load_object
from fedsemi.runner.inputs import InputCache
from fedsemi.scenario.defaults import resolve
from fedsemi.scenario.load import read_draft
from fedsemi.simulator.batches import Batch
from fedsemi.simulator.local import LocalTraining, fastest_trainer
from fedsemi.simulator.loop_trainer import LoopTrainer

CODE = """
import torch
from torch import nn
from torch.nn import functional as F

SEEN = []

def vectors():
    x = torch.randn(400, 6)
    return x, x[:, :3].argmax(1)

def two_classes():
    x = torch.randn(400, 6)
    return x, x[:, 0] > 0

def values():
    x = torch.randn(400, 6)
    return x, x[:, 0] / 2

def counts():
    x = torch.randint(12, (400, 6))
    return x, x[:, 0] % 3

def plain(num_features, num_classes):
    return nn.Sequential(nn.Linear(num_features, 8), nn.Tanh(), nn.Linear(8, num_classes))

def single():
    return nn.Linear(6, 1).double()

def normed():
    return nn.Sequential(nn.LazyLinear(8), nn.GroupNorm(2, 8), nn.Dropout(0.3), nn.LayerNorm(8), nn.Linear(8, 3))

def batch_norm(tracks=True):
    return nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8, track_running_stats=tracks), nn.Linear(8, 3))

def bare_batch_norm():
    return batch_norm(False)

class Embedded(nn.Module):
    def __init__(self, size=12, **options):
        super().__init__()
        self.embedding, self.head = nn.Embedding(size, 4, sparse=True, **options), nn.Linear(4, size)
    def forward(self, tokens):
        return self.head(self.embedding(tokens)[:, 0])

def short():
    return Embedded(11)

def renormed():
    return Embedded(max_norm=100.0)

def tied():
    module = Embedded()
    module.head.weight = module.embedding.weight
    return module

class Reused(Embedded):
    def forward(self, tokens):
        return {"logits": F.linear(self.embedding(tokens).mean(1), self.embedding.weight)}

class Recurrent(Embedded):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(4, 4)
    def forward(self, tokens):
        return self.head(self.lstm(self.embedding(tokens.T))[0][-1])

class Remembering(nn.Linear):
    def __init__(self):
        super().__init__(6, 3)
        self.register_buffer("last", torch.zeros(6))
    def forward(self, x):
        if self.training:
            self.last.copy_(x[0])
        return super().forward(x)

class Counting(nn.Linear):
    def __init__(self):
        super().__init__(6, 5)
        self.requires_grad_(False)
    def forward(self, x):
        SEEN.append(len(x))
        return super().forward(x)

def frozen_first():
    return nn.Sequential(Counting(), nn.ReLU(), nn.Dropout(0.1), nn.Linear(5, 3))

def frozen_last():
    return nn.Sequential(nn.Linear(6, 6), Counting())

class Moody(nn.Linear):
    def __init__(self):
        super().__init__(6, 3)
    def forward(self, x):
        assert len(x) < 20, "too many"
        return super().forward(x)

def narrow():
    return nn.Linear(6, 2)

def needy(depth): ...

def nothing(): ...

def weighted(outputs, labels):
    return F.cross_entropy(outputs, labels, torch.tensor([1.0, 5.0, 0.2]))

def subtracted(outputs, labels):
    return (outputs - labels).square().mean()

def indexed(outputs, labels):
    return (outputs[:, 0] - labels).square()

def crossed(outputs, labels):
    return (outputs.flatten() - labels[:, None]).square().mean()

def five():
    return nn.Linear(6, 5)

def detached(outputs, labels):
    return torch.tensor(1.0)
"""
DP_SGD = {"mechanism": "dp-sgd"}


@pytest.fixture
def scenario(tmp_path):
    (tmp_path / "mine.py").write_text(CODE)

    def scenario(kind, source="vectors", privacy=None, **model):
        return {
            "base": str(tmp_path),
            "data": {"source": f"mine:{source}", "clients": 8},
            "model": {"kind": kind if kind == "softmax" else f"mine:{kind}"} | model,
            "training": {"rounds": 2, "clients_per_round": 2, "learning_rate": 0.5},
            "privacy": privacy or {},
            "audit": {"trials": 300, "pairs": 100, "reference_size": 20},
            "compute": {"workers": 0, "device": "cpu"},
        }

    return scenario


def inputs_of(scenario):
    return InputCache().load(resolve(read_draft(scenario).validated()))


def batch_of(inputs, rows=10):
    features, labels = (torch.tensor(array[:rows]) for array in (inputs.split.features, inputs.split.labels))
    return Batch(features[None], labels[None], torch.ones(1, rows, dtype=torch.bool), torch.tensor([rows]))


def step(inputs, privacy=None):
    model = inputs.model
    start = model.parameters_of(model.module)[None]
    return (start - LoopTrainer(model).descend(start, [batch_of(inputs)], 1.0, privacy, Rng(CPU, 0)))[0]


def gradient(model, loss):
    trained = [tensor for tensor in model.module.parameters() if tensor.requires_grad]
    return torch.cat([part.flatten() for part in torch.autograd.grad(loss, trained, materialize_grads=True)])


@pytest.mark.parametrize(("kind", "source"), [("normed", "vectors"), ("Recurrent", "counts")])
def test_an_own_model_is_audited_and_repeats(scenario, tmp_path, kind, source):
    settings = scenario(kind, source, {"noise_multiplier": 0.5})
    first, second = (fedsemi.run(settings, tmp_path / name) for name in "ab")
    assert first.verdict == "not-refuted" and 1.5 < first.epsilon_lower < first.claim.epsilon
    assert first.rows == second.rows


def test_a_recurrent_model_is_audited_at_record_level(scenario, tmp_path):
    settings = scenario("Recurrent", "counts", DP_SGD | {"noise_multiplier": 0.3})
    settings["data"]["clients"], settings["audit"]["trials"] = 100, 100
    settings["training"]["clients_per_round"], settings["canary"] = 1, {"kind": "update"}
    result = fedsemi.run(settings, tmp_path / "run")
    assert result.verdict == "not-refuted" and result.rows[0].auc > 0.8


@pytest.mark.parametrize(
    ("kind", "source", "hooks_work"),
    [
        ("plain", "vectors", True),
        ("frozen_last", "vectors", True),
        ("Embedded", "counts", True),
        ("tied", "counts", True),
        ("Reused", "counts", False),
        ("Recurrent", "counts", False),
    ],
)
def test_dp_sgd_clips_each_rows_true_gradient(scenario, kind, source, hooks_work):
    inputs = inputs_of(scenario(kind, source, DP_SGD))
    model, batch = inputs.model, batch_of(inputs)
    rows = zip(batch.features[0].split(1), batch.labels[0].split(1), strict=True)
    gradients = torch.stack([gradient(model, model.loss(model.module(x), y).sum()) for x, y in rows])
    limit = float(gradients.norm(dim=1).median())
    clipped = gradients * (limit / gradients.norm(dim=1, keepdim=True)).clamp(max=1)
    assert model.hooks_work == hooks_work
    assert torch.allclose(step(inputs, StepPrivacy(limit, 0.0)), clipped.mean(0), atol=1e-5)


def test_only_trainable_parameters_count_and_tied_ones_once(scenario):
    assert inputs_of(scenario("frozen_last")).model.size == 6 * 6 + 6
    assert inputs_of(scenario("tied", "counts")).model.size == 12 * 4 + 12


def test_integers_are_tokens_for_embeddings_alone(scenario):
    kinds = [inputs_of(scenario(kind, "counts")).split.features.dtype for kind in ("Embedded", "plain", "softmax")]
    assert kinds == [np.int64, np.float32, np.float32]


@pytest.mark.parametrize(
    ("kind", "source", "privacy", "words"),
    [
        ("batch_norm", "vectors", {}, r"layer '1' \(BatchNorm1d\).*running_mean.*nn.GroupNorm\(1, 8\)"),
        ("bare_batch_norm", "vectors", DP_SGD, "layer '1'.*mixes the rows.*GroupNorm"),
        ("Remembering", "vectors", {}, "into last, which would be released without noise"),
        ("renormed", "counts", {}, "layer 'embedding'.*max_norm=None"),
        ("short", "counts", {}, r"int64 batch of shape \[5, 6\].*mine.py.*IndexError"),
        ("narrow", "vectors", {}, "each of the 3 classes"),
        ("narrow", "values", {}, "needs one value"),
        ("Counting", "vectors", {}, "no trainable parameter"),
        ("needy", "vectors", {}, "needs depth.*num_classes"),
        ("nothing", "vectors", {}, "returned a NoneType"),
    ],
)
def test_an_unfit_model_is_refused_before_training(scenario, kind, source, privacy, words):
    with pytest.raises(InputError, match=f"(?s)model.kind.*{words}"):
        fedsemi.check(scenario(kind, source, privacy))


def test_batch_norm_trains_without_dp_even_on_a_lone_row(scenario, tmp_path):
    settings = scenario("batch_norm", privacy={"mechanism": "none"})
    settings["training"] |= {"batch_size": 11, "rounds": 6, "sampling": "fixed", "learning_rate": 0.1}
    assert set(inputs_of(settings).split.clients.sizes % 11) == {1}
    assert fedsemi.run(settings, tmp_path / "run").training.accuracy > 0.7


def test_a_late_failure_shows_the_users_line(scenario, tmp_path):
    with pytest.raises(AuditError, match=r"(?s)mine.py.*too many"):
        fedsemi.run(scenario("Moody"), tmp_path / "run")


@pytest.mark.parametrize(
    ("kind", "source", "loss"),
    [
        ("plain", "vectors", "torch.nn:CrossEntropyLoss"),
        ("single", "values", "torch.nn.functional:mse_loss"),
        ("single", "values", "mine:subtracted"),
        ("single", "values", "mine:indexed"),
        ("single", "two_classes", "torch.nn:BCEWithLogitsLoss"),
    ],
)
def test_own_losses_equal_the_defaults(scenario, kind, source, loss):
    own, default = inputs_of(scenario(kind, source, loss=loss)), inputs_of(scenario(kind, source))
    batch = batch_of(own)
    outputs = own.model.module(batch.features[0]).double()
    assert torch.allclose(*(inputs.model.loss(outputs, batch.labels[0]) for inputs in (own, default)), atol=1e-6)
    assert torch.allclose(step(own), step(default), atol=1e-6)


def test_a_loss_keeps_its_class_weights_and_needs_a_gradient(scenario, tmp_path):
    inputs = inputs_of(scenario("plain", loss="mine:weighted"))
    batch, weighted = batch_of(inputs), load_object("mine:weighted", tmp_path, "")
    expected = gradient(inputs.model, weighted(inputs.model.module(batch.features[0]), batch.labels[0]))
    assert torch.allclose(step(inputs), expected, atol=1e-6)
    with pytest.raises(InputError, match=r"model\.loss.*no gradient"):
        inputs_of(scenario("plain", loss="mine:detached"))


@pytest.mark.parametrize(
    ("kind", "loss", "words"),
    [("single", "mine:crossed", "broadcast"), ("five", "mine:subtracted", "size"), ("five", "torch.nn:L1Loss", "size")],
)
def test_a_loss_that_broadcasts_is_refused(scenario, kind, loss, words):
    with pytest.raises(InputError, match=rf"(?s)model\.loss.*{words}"):
        inputs_of(scenario(kind, "values", loss=loss))


SAVERS = {
    "w.pt": lambda state, path: torch.save({f"_module.{name}": item for name, item in state.items()}, path),
    "w.safetensors": safetensors.torch.save_file,
    "w.npz": lambda state, path: np.savez(path, *state.values()),
}


@pytest.mark.parametrize("name", SAVERS)
def test_starting_weights_are_loaded_and_fingerprinted(scenario, tmp_path, name):
    before = inputs_of(scenario("plain"))
    SAVERS[name]({key: value + 1 for key, value in before.model.module.state_dict().items()}, tmp_path / name)
    after = inputs_of(scenario("plain", weights=name))
    start, loaded = (inputs.model.parameters_of(inputs.model.module) for inputs in (before, after))
    assert torch.equal(loaded, start + 1) and after.fingerprints["model"] != before.fingerprints["model"]
    with pytest.raises(InputError, match=f"{name} does not fit the model"):
        inputs_of(scenario("softmax", weights=name))


def test_a_weights_file_runs_no_code(scenario, tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    torch.save({"0.weight": Trap()}, tmp_path / "w.pt")
    with pytest.raises(InputError, match="could run code"):
        inputs_of(scenario("plain", weights="w.pt"))
    assert not (tmp_path / "ran").exists()


def test_a_resolved_scenario_with_the_datas_own_clients_runs_as_it_is(tmp_path):
    overrides = {"audit.trials": 200, "training.rounds": 2, "compute.workers": 0}
    first = fedsemi.run("own-data/hospitals", tmp_path / "a", overrides=overrides)
    assert fedsemi.run(tmp_path / "a/scenario.toml", tmp_path / "b").rows == first.rows


def test_a_huge_built_in_model_is_refused_unbuilt():
    with pytest.raises(InputError, match=r"model\.hidden.*the limit is"):
        fedsemi.check({"data": {"source": "digits"}, "model": {"kind": "mlp", "hidden": [10**6, 10**6]}})


def test_edited_code_never_reuses_a_run_folder(scenario, tmp_path):
    fedsemi.run(scenario("plain"), tmp_path / "run")
    (tmp_path / "mine.py").write_text(CODE.replace("Tanh", "ReLU"))
    with pytest.raises(InputError, match="model"):
        fedsemi.run(scenario("plain"), tmp_path / "run")


@pytest.mark.parametrize(("kind", "model"), [("frozen_first", {}), ("softmax", {"backbone": "mine:Counting"})])
def test_frozen_features_are_computed_once_for_a_whole_sweep(scenario, tmp_path, kind, model):
    settings = scenario(kind, **model) | {"sweep": {"privacy.noise_multiplier": [0.5, 1.0]}}
    assert fedsemi.run(settings, tmp_path / "run").verdict == "not-refuted"
    # The few rows on which a model is tried come in batches of at most five.
    assert sum(rows for rows in load_object("mine:SEEN", tmp_path, "") if rows > 5) == 400


def test_splitting_off_frozen_layers_keeps_the_function(scenario):
    inputs = inputs_of(scenario("frozen_first"))
    raw = torch.tensor(inputs.assembly.split.features)
    assert [type(layer).__name__ for layer in inputs.model.module] == ["Dropout", "Linear"]
    assert torch.allclose(torch.tensor(inputs.split.features), inputs.assembly.frozen(raw), atol=1e-6)


def test_uneven_and_one_class_clients_train_as_they_would_alone(scenario, tmp_path):
    sizes = [1, 1, 2, 3, 5, 40, 49, 300, 500]
    clients = np.repeat(range(len(sizes)), sizes)
    np.savez(
        tmp_path / "a.npz", x=np.random.default_rng(0).normal(size=(len(clients), 6)), y=clients % 3, clients=clients
    )
    settings = scenario("softmax") | {"data": {"source": "a.npz"}}
    inputs = inputs_of(settings)
    split, model = inputs.split, inputs.model
    shards = Shards.single(torch.tensor(split.features), torch.tensor(split.labels)).dealt(
        split.clients.rows, split.clients.offsets
    )
    local, start = LocalTraining(fastest_trainer(model), Schedule(50, 2), 0.1), model.parameters_of(model.module)[None]
    everyone = torch.arange(len(sizes))
    alone = torch.cat([local.updates(start, shards, client, None) for client in everyone.split(1)])
    assert torch.allclose(local.updates(start, shards, everyone, None), alone, atol=1e-6)

    facts = fedsemi.check(settings).facts
    assert (facts["rows"], facts["features"], facts["classes"], facts["clients"]) == (901, 6, 3, 9)
    assert facts["client_rows"]["min"] == 1 and facts["parameters"] == 21
    assert fedsemi.run(settings, tmp_path / "run").verdict == "not-refuted"


@pytest.mark.parametrize("shape", [(64,), (8, 8), (8, 8, 1)])
def test_the_cnn_takes_images_in_any_layout(scenario, tmp_path, shape):
    images = np.random.default_rng(0).random((50, 1, 8, 8), np.float32)
    np.savez(tmp_path / "a.npz", x=images.reshape(50, *shape), y=np.arange(50) % 2)
    settings = scenario("softmax") | {"data": {"source": "a.npz", "clients": 2}, "model": {"kind": "cnn"}}
    assert np.array_equal(inputs_of(settings).split.features, images)


@pytest.mark.parametrize(("name", "clients"), [("hospitals", 12), ("own-model", 60)])
def test_the_shipped_examples_fit_their_data(name, clients):
    assert fedsemi.check(f"own-data/{name}").facts["clients"] == clients
