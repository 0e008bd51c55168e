"""Converts a Foolbox model to an `nn.Module` with the same outputs."""

import math
from collections.abc import Iterator
from inspect import getclosurevars
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
lazy from foolbox.models.base import Model, TransformBoundsWrapper
lazy from foolbox.models.pytorch import PyTorchModel

from robvib.loaders.input_format import InputFormat
from robvib.loaders.tensor_function import TensorFunction
from robvib.models.deployed.function import DeployedFunction, Deployment
from robvib.nets.layers import get_device
from robvib.utils.errors import RobvibError

# The methods that compute a Foolbox model's outputs.
PREDICTION_METHODS = ("__call__", "_preprocess")


def is_foolbox_model(model: object) -> bool:
    """Whether `model` is a `foolbox.Model`, without importing Foolbox."""
    return any(cls.__module__ == "foolbox.models.base" for cls in type(model).__mro__)


class _Preprocessed(nn.Module):
    """Foolbox's preprocessing. No buffer is persistent, so --weights only has to match `model`."""

    mean: Tensor
    std: Tensor

    def __init__(self, model: nn.Module, mean: Any, std: Any, flip_axis: int | None = None) -> None:
        super().__init__()
        self.model, self.flip_axis, self.draws = model, flip_axis, getattr(model, "draws", 1)
        for name, value in {"mean": mean, "std": std}.items():
            buffer = torch.as_tensor(value).to(get_device(model), torch.float32, copy=True)
            self.register_buffer(name, buffer, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        x = x if self.flip_axis is None else x.flip(self.flip_axis)
        return self.model((x - self.mean) / self.std)


def convert_foolbox_model(model: Any) -> nn.Module:
    """Return a module that computes `model` for N x C x H x W images in [0, 1]."""
    return get_input_format(model).wrap_module(build_module(model))


def get_input_format(model: Any) -> InputFormat:
    low, high = model.bounds
    if not -math.inf < low < high < math.inf:
        raise RobvibError(f"this Foolbox model's bounds must be a finite range, got {low, high}")
    is_channels_last = getattr(model, "data_format", None) == "channels_last"
    return InputFormat(low, high, is_channels_last)


def build_module(model: Any) -> nn.Module:
    """Return a module that computes `model`, for inputs within `model.bounds`."""
    if _has_methods_of(model, TransformBoundsWrapper):
        (low, high), (inner_low, inner_high) = model.bounds, model._model.bounds
        std = (high - low) / (inner_high - inner_low)
        return _Preprocessed(build_module(model._model), low - inner_low * std, std)
    if _has_methods_of(model, PyTorchModel) and model._model.__module__ == PyTorchModel.__module__:
        module = getclosurevars(model._model).nonlocals["model"]
        mean, std, flip_axis = model._preprocess_args
        if mean is None and std is None and flip_axis is None:
            return module
        mean, std = (d if v is None else v.raw for v, d in [(mean, 0), (std, 1)])
        return _Preprocessed(module, mean, std, flip_axis)
    if not (layers := list(_iter_modules(model, set()))):
        # Such as a `NumPyModel`.
        return DeployedFunction(Deployment(model))
    return TensorFunction(model, layers, get_device(nn.ModuleList(layers)))


def _has_methods_of(model: Any, base_class: type) -> bool:
    return isinstance(model, base_class) and all(
        getattr(type(model), name) is getattr(base_class, name) and name not in vars(model)
        for name in PREDICTION_METHODS
    )


def _iter_modules(value: Any, visited: set[int]) -> Iterator[nn.Module]:
    """Yield the modules in `value`. `PyTorchModel` keeps its module in a closure."""
    if id(value) in visited:
        return
    visited.add(id(value))
    children: list[Any] = []
    if isinstance(value, nn.Module):
        yield value
    elif isinstance(value, Model):
        children = [*vars(value).values()]
    elif isinstance(value, FunctionType):
        children = [*getclosurevars(value).nonlocals.values()]
    elif isinstance(value, list | tuple):
        children = [*value]
    for child in children:
        yield from _iter_modules(child, visited)
