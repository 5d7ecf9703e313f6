"""The reference job's local training as people write it: in plain PyTorch, and with Opacus."""

import torch
from torch import nn
from torch.nn import functional


def local_epoch(model: nn.Module, features, labels, batch: int, rate: float) -> None:
    optimiser = torch.optim.SGD(model.parameters(), lr=rate)
    for rows in torch.randperm(len(labels)).split(batch):
        optimiser.zero_grad()
        functional.cross_entropy(model(features[rows]), labels[rows]).backward()
        optimiser.step()


def federated_round(model: nn.Module, train, clients: int, cohort: int, clip: float | None) -> None:
    """`train(client)` trains `model` in place. With `clip`, updates are clipped and their sum is noised."""
    start = nn.utils.parameters_to_vector(model.parameters()).detach()
    total = torch.zeros_like(start)
    for client in torch.randperm(clients)[:cohort].tolist():
        nn.utils.vector_to_parameters(start.clone(), model.parameters())
        train(client)
        update = nn.utils.parameters_to_vector(model.parameters()).detach() - start
        total += update * min(1.0, clip / float(update.norm())) if clip else update
    if clip:
        total += clip * torch.randn_like(total)
    nn.utils.vector_to_parameters(start + total / cohort, model.parameters())


def opacus_epoch(model: nn.Module, mode: str, rows: int, batch: int, rate: float, clip: float):
    """A function that trains one private epoch. The engine is set up once, and no DataLoader slows it down."""
    from opacus import PrivacyEngine

    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(torch.arange(rows)), batch_size=batch)
    parts = PrivacyEngine().make_private(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), lr=rate),
        criterion=nn.CrossEntropyLoss(),
        data_loader=loader,
        noise_multiplier=1.0,
        max_grad_norm=clip,
        grad_sample_mode=mode,
    )
    wrapped, optimiser = parts[:2]
    criterion = parts[2] if mode == "ghost" else nn.CrossEntropyLoss()

    def epoch(features, labels) -> None:
        for _ in range(len(loader)):
            (chosen,) = (torch.rand(rows) < batch / rows).nonzero(as_tuple=True)
            optimiser.zero_grad()
            criterion(wrapped(features[chosen]), labels[chosen]).backward()
            optimiser.step()

    return epoch
