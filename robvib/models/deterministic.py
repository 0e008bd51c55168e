"""Disables a stochastic model's noise, which makes its gradients cheaper and repeatable."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

_DROPOUTS = {F.dropout, F.dropout2d}


class _NoiseFreeMode(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _DROPOUTS:
            return args[0]
        result = func(*args, **(kwargs or {}))
        if func in (torch.randn, torch.randn_like):
            return result.zero_()
        return result.fill_(0.5) if func in (torch.rand, torch.rand_like) else result


class _NoiseFreeModel(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> Tensor:
        with _NoiseFreeMode():
            return self.model(x)


def build_deterministic_model(model: Any) -> nn.Module:
    """Return `model` with dropout disabled, and `rand` and `randn` replaced by their means.

    A model can define its own version of this. Other sources of noise remain active.
    """
    return (
        model.build_mean_network()
        if hasattr(model, "build_mean_network")
        else _NoiseFreeModel(model)
    )
