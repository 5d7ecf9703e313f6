"""The frozen backbone of cifar10-last-layer.toml: ResNet-50, pre-trained on ImageNet."""

import torch
from torch import nn
from torch.nn import functional
from transformers import AutoModel


class Features(nn.Module):
    def __init__(self):
        super().__init__()
        self.resnet = AutoModel.from_pretrained("microsoft/resnet-50")
        self.register_buffer("mean", torch.tensor([0.485, 0.456, 0.406])[:, None, None])
        self.register_buffer("spread", torch.tensor([0.229, 0.224, 0.225])[:, None, None])

    def forward(self, images):
        enlarged = functional.interpolate((images - self.mean) / self.spread, size=64, mode="bilinear")
        return self.resnet(enlarged).pooler_output.flatten(1)
