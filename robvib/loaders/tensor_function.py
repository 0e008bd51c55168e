"""Presents a callable on tensors as an `nn.Module` that owns the modules that it calls."""

import copy
from collections.abc import Callable, Iterable
from types import CellType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook

from robvib.models.outputs import call_model
from robvib.utils.seeding import fork_seeded_rng


class TensorFunction(nn.Module):
    """Calls `function`. Its `layers` are registered, so they are frozen, hashed and converted."""

    def __init__(
        self, function: Callable[[Tensor], Any], layers: Iterable[nn.Module], device: torch.device
    ) -> None:
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)
        # `get_device` needs a tensor, and `layers` may have none.
        self.register_buffer("device_marker", torch.zeros(1, device=device), persistent=False)

    def forward(self, x: Tensor) -> Any:
        return self.function(x)

    def __deepcopy__(self, memo: dict[int, Any]) -> TensorFunction:
        layers = copy.deepcopy(list(self.layers), memo)
        for layer in layers:
            if not isinstance(layer, torch.jit.ScriptModule):
                layer.register_forward_pre_hook(_cast_input)
        is_function = isinstance(self.function, FunctionType)
        function = (_rebind_function if is_function else copy.deepcopy)(self.function, memo)
        return TensorFunction(function, layers, self.get_buffer("device_marker").device)


def wrap_tensor_function(function: Callable[[Tensor], Any], x: Tensor) -> TensorFunction:
    """Wrap `function` with the modules that run when it is called on the images `x`."""
    modes: dict[nn.Module, bool | None] = {}

    def record_layer(layer: nn.Module, _inputs: Any) -> None:
        # In training mode, this call would update the statistics of a batch norm.
        if modes.setdefault(layer, getattr(layer, "training", None)):
            layer.training = False

    try:
        with register_module_forward_pre_hook(record_layer), fork_seeded_rng("probe"):
            call_model(function, x)  # type: ignore[arg-type]
    finally:
        for layer in filter(modes.get, modes):
            layer.training = True
    descendants = {child for layer in modes for child in layer.modules() if child is not layer}
    return TensorFunction(function, (m for m in modes if m not in descendants), x.device)


def _rebind_function(function: Any, memo: dict[int, Any]) -> FunctionType:
    """Copy `function` so that its closure, globals and defaults refer to the copies in `memo`.

    `deepcopy` returns a function itself. A module that it reaches indirectly stays the original.
    """

    def rebind_value(value: Any) -> Any:
        return memo.get(id(value), value) if isinstance(value, nn.Module) else value

    namespace = {name: rebind_value(value) for name, value in function.__globals__.items()}
    cells = tuple(CellType(rebind_value(c.cell_contents)) for c in function.__closure__ or ())
    defaults = tuple(map(rebind_value, function.__defaults__ or ()))
    return FunctionType(
        function.__code__, namespace, function.__name__, defaults, cells, function.__kwdefaults__
    )


def _cast_input(layer: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    """The function's own tensors, such as a mean, keep their dtype when a copy is converted."""
    weight = next(layer.parameters(), None)
    if weight is None or not weight.is_floating_point():
        return inputs
    return tuple(
        value.to(weight.dtype) if torch.is_tensor(value) and value.is_floating_point() else value
        for value in inputs
    )
