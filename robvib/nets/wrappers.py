"""Deterministic wrappers around trained networks: ensembles and temperature scaling."""

import torch
from torch import Tensor, nn

from robvib.nets.stochastic import compute_log_mean_probability


class Ensemble(nn.ModuleList):
    def forward(self, x: Tensor) -> Tensor:
        return compute_log_mean_probability(torch.stack([member(x) for member in self]))


class Tempered(nn.Module):
    temperature: Tensor

    def __init__(self, net: nn.Module, temperature: float = 1.0) -> None:
        super().__init__()
        self.net = net
        self.register_buffer("temperature", torch.tensor(temperature))

    def forward(self, x: Tensor) -> Tensor:
        return self.net(x) / self.temperature
