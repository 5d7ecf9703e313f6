"""A model with a 0-d parameter."""

import torch
from torch import nn


class WithTemperature(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(64, 10)
        self.scale = nn.Parameter(torch.tensor(1.0))

    def forward(self, images):
        return self.scale * self.linear(images.flatten(1))
