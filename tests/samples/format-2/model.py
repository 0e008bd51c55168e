"""The factory of the sample records' model. Its source code is part of the stored model key."""

import torch
from torch import nn


class Linear(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.tensor([[1.0, 1.0, -1.0, -1.0], [-1.0, -1.0, 1.0, 1.0]]))

    def forward(self, x):
        return x.flatten(1) @ self.weight.T


def build():
    return Linear().eval()
