"""Groups of the built-in CNN, against the module itself under Opacus."""

import pytest
import torch
from small import CPU

from fedsemi.core.mechanism import StepPrivacy
from fedsemi.core.rng import Rng
from fedsemi.models.cnn import Cnn
from fedsemi.models.model import Model, cross_entropy
from fedsemi.simulator.batches import Batch
from fedsemi.simulator.cnn_trainer import CnnTrainer
from fedsemi.simulator.loop_trainer import LoopTrainer


@pytest.mark.parametrize("privacy", [None, StepPrivacy(0.7, 0.0)])
@pytest.mark.parametrize("shape", [(1, 12, 12), (3, 9, 14)])
def test_each_client_of_a_group_trains_as_it_would_alone(monkeypatch, shape, privacy):
    torch.manual_seed(0)
    model = Model(Cnn.of(shape, 5), cross_entropy)
    starts = model.parameters_of(model.module) + 0.05 * torch.randn(3, model.size)
    rows = torch.randn(3, 6, *shape).relu(), torch.randint(5, (3, 6)), torch.ones(3, 6).bool(), torch.full((3,), 6)
    together = CnnTrainer(model).descend(starts, [Batch(*rows)] * 2, 0.1, privacy, Rng(CPU, 0))
    for client in torch.arange(3)[:, None]:
        batches = [Batch(*(part[client] for part in rows))] * 2
        alone = LoopTrainer(model).descend(starts[client], batches, 0.1, privacy, Rng(CPU, 0))
        torch.testing.assert_close(together[client], alone, atol=1e-5, rtol=1e-4)

    monkeypatch.setattr(CnnTrainer, "clients_at_once", lambda *_: 2)
    found, expected = (trainer(model).outputs(starts, rows[0][0]) for trainer in (CnnTrainer, LoopTrainer))
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-4)
