"""The same in PyTorch."""

import torch
from task import CLASSES, FEATURES, rows_of
from torch.utils.data import DataLoader, TensorDataset


def trained(arrays, partition, optimiser=torch.optim.SGD, rate=1.0):
    model = torch.nn.Linear(FEATURES, CLASSES)
    model.load_state_dict(dict(zip(("weight", "bias"), map(torch.tensor, arrays), strict=True)))
    steps = optimiser(model.parameters(), lr=rate)
    for features, labels in DataLoader(TensorDataset(*map(torch.tensor, rows_of(partition))), 10, shuffle=True):
        steps.zero_grad()
        torch.nn.functional.cross_entropy(model(features), labels).backward()
        steps.step()
    return [tensor.numpy() for tensor in model.state_dict().values()]
