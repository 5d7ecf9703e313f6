"""DP-SGD on a small CNN, in three clients of 2,000 images."""

import json
import time

import numpy as np
import torch
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg
from opacus import PrivacyEngine
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

CLIENTS, ROUNDS, ROWS, BATCH = 3, 3, 2000, 64
client, server = ClientApp(), ServerApp()


def network():
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 8, 2, padding=3), nn.Tanh(), nn.MaxPool2d(2, 1)),
        *(nn.Conv2d(16, 32, 4, 2), nn.Tanh(), nn.MaxPool2d(2, 1)),
        *(nn.Flatten(), nn.Linear(512, 32), nn.Tanh(), nn.Linear(32, 10)),
    )


def trained(model, data, partition, history):
    """Returns the seconds of a step."""
    with np.load(data) as arrays:
        images, labels = (torch.tensor(arrays[name][partition * ROWS :][:ROWS]) for name in ("images", "labels"))
    engine = PrivacyEngine()
    engine.accountant.history = history
    private, optimizer, loader = engine.make_private(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), lr=0.5),
        data_loader=DataLoader(TensorDataset(images.view(-1, 1, 28, 28).float(), labels.long()), BATCH),
        noise_multiplier=1.1,
        max_grad_norm=1.0,
    )
    began = time.perf_counter()
    for images, labels in loader:
        optimizer.zero_grad()
        nn.functional.cross_entropy(private(images), labels).backward()
        optimizer.step()
    seconds = (time.perf_counter() - began) / len(loader)
    engine.get_epsilon(1e-5)
    return seconds


@server.main()
def main(grid, context):
    FedAvg(fraction_evaluate=0.0).start(grid, ArrayRecord(network().state_dict()), ROUNDS)


@client.train()
def train(message, context):
    model, kept = network(), context.state.get("accountant", {"history": "[]"})
    model.load_state_dict(message.content["arrays"].to_torch_state_dict())
    history = list(map(tuple, json.loads(kept["history"])))
    trained(model, context.run_config["data"], context.node_config["partition-id"], history)
    context.state["accountant"] = ConfigRecord({"history": json.dumps(history)})
    content = {"arrays": ArrayRecord(model.state_dict()), "metrics": MetricRecord({"num-examples": ROWS})}
    return Message(RecordDict(content), reply_to=message)
