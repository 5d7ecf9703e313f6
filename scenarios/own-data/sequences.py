"""Data and a model for own-model.toml. Copy this file and put your own in."""

import torch
from torch import nn
from torch.utils.data import TensorDataset

VOCABULARY, LENGTH, TOPICS = 40, 8, 4


def load():
    """One Dataset for each client. Half of a sequence's tokens come from the ten of its topic."""
    clients = []
    for size in torch.randint(5, 120, (60,)).tolist():
        topics = torch.multinomial(torch.rand(TOPICS) ** 3, size, replacement=True)
        typical = topics[:, None] * 10 + torch.randint(10, (size, LENGTH))
        tokens = torch.where(torch.rand(size, LENGTH) < 0.5, typical, torch.randint_like(typical, VOCABULARY))
        clients.append(TensorDataset(tokens, topics))
    return clients


class Reader(nn.Module):
    def __init__(self, num_classes):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, 8)
        self.recurrent = nn.GRU(8, 16, batch_first=True)
        self.head = nn.Sequential(nn.LayerNorm(16), nn.Dropout(0.1), nn.Linear(16, num_classes))

    def forward(self, tokens):
        states, _ = self.recurrent(self.embedding(tokens))
        return self.head(states.mean(1))
