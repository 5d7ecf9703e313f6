"""A Flower app whose clients train with Opacus. It knows nothing of fedsemi."""

import json

import torch
from flwr.app import ArrayRecord, ConfigRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg
from opacus import PrivacyEngine
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

ROWS = 640
client, server = ClientApp(), ServerApp()


def network():
    return nn.Sequential(nn.Linear(64, 100), nn.ReLU(), nn.Linear(100, 10))


def records(partition):
    images, labels = (torch.tensor(values[partition * ROWS :][:ROWS]) for values in load_digits(return_X_y=True))
    return TensorDataset(images.float() / 16, labels)


@server.main()
def main(grid: Grid, context: Context) -> None:
    arrays, rounds = ArrayRecord(network().state_dict()), context.run_config["num-server-rounds"]
    FedAvg(fraction_evaluate=0.0).start(grid=grid, initial_arrays=arrays, num_rounds=rounds)


@client.train()
def train(message: Message, context: Context) -> Message:
    config, model, engine = context.run_config, network(), PrivacyEngine()
    model.load_state_dict(message.content["arrays"].to_torch_state_dict())
    # Nothing but context.state outlives a round, and a new engine knows of no earlier step.
    if config["carry-accountant"] and "accountant" in context.state:
        engine.accountant.history = list(map(tuple, json.loads(context.state["accountant"]["history"])))
    private, optimizer, loader = engine.make_private(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), lr=config["learning-rate"]),
        data_loader=DataLoader(records(context.node_config["partition-id"]), config["batch-size"]),
        noise_multiplier=config["noise-multiplier"],
        max_grad_norm=config["max-grad-norm"],
    )
    for images, labels in loader:
        optimizer.zero_grad()
        nn.functional.cross_entropy(private(images), labels).backward()
        optimizer.step()
    context.state["accountant"] = ConfigRecord({"history": json.dumps(engine.accountant.history)})
    metrics = MetricRecord({"epsilon": float(engine.get_epsilon(config["delta"])), "num-examples": ROWS})
    return Message(RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics}), reply_to=message)
