"""A NumPyClient that keeps its PrivacyEngine in a global, and is evaluated."""

import torch
from dpsgd_variants import DELTA, Sound
from flwr.client import NumPyClient
from flwr.server.strategy import FedAvg
from opacus import PrivacyEngine
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
ENGINES = {}


class Client(NumPyClient):
    def __init__(self, partition):
        features = torch.randn(100, 200, generator=torch.Generator().manual_seed(partition))
        self.loader = DataLoader(TensorDataset(features, features[:, :4].argmax(1)), 20, shuffle=True, num_workers=1)
        self.model, self.partition = Sound.network(), partition

    def get_parameters(self, config):
        return [values.numpy() for values in self.model.state_dict().values()]

    def load(self, parameters):
        self.model.load_state_dict(dict(zip(self.model.state_dict(), map(torch.tensor, parameters), strict=True)))

    def fit(self, parameters, config):
        self.load(parameters)
        if config["round"] == 1:
            ENGINES[self.partition] = PrivacyEngine()
        engine, optimizer = ENGINES[self.partition], torch.optim.Adam(self.model.parameters())
        self.model, optimizer, loader = engine.make_private(
            module=self.model, optimizer=optimizer, data_loader=self.loader, noise_multiplier=1.5, max_grad_norm=1.0
        )
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        for features, labels in loader:
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(self.model(features), labels).backward()
            optimizer.step()
            schedule.step()
        return self.get_parameters({}), 100, {"epsilon": float(engine.get_epsilon(delta=DELTA))}

    @torch.no_grad()
    def evaluate(self, parameters, config):
        self.load(parameters)
        return sum(float(torch.nn.functional.cross_entropy(self.model(x), y)) for x, y in self.loader), 100, {}


def client_fn(context):
    return Client(context.node_config["partition-id"]).to_client()


def strategy():
    return FedAvg(on_fit_config_fn=lambda round_: {"round": round_})
