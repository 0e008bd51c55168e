"""Detects a model whose outputs depend on earlier calls, and runs it from its initial state.

A call counter or a cache also changes attributes, so only a change in the outputs counts.
"""

import random
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from types import CellType, FunctionType, MethodType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from robvib.models.outputs import call_model, iter_tensors
from robvib.utils.custom_code import is_custom_class, is_custom_file
from robvib.utils.seeding import fork_seeded_rng
from robvib.utils.torch_compat import get_script_buffers

MAX_DEPTH = 8
MAX_SAVED_BYTES = 2**26
_MISSING = object()


class _Variable(NamedTuple):
    """One mutable object, with the value that it had when it was found."""

    name: str
    list_changes: Callable[[], list[str]]
    restore: Callable[[], Any]
    is_generator: bool = False


def _save_mapping(name: str, mapping: Any) -> _Variable:
    saved = dict(mapping.items())

    def list_changed_keys() -> list[Any]:
        current = dict(mapping.items())
        return [
            k for k in saved | current if saved.get(k, _MISSING) is not current.get(k, _MISSING)
        ]

    def restore() -> None:
        for key in list_changed_keys():
            if key in saved:
                mapping[key] = saved[key]
            else:
                del mapping[key]

    return _Variable(name, lambda: [_join_name(name, key) for key in list_changed_keys()], restore)


def _save_value(name: str, read: Callable[[], Any], write: Callable, equal: Callable) -> _Variable:
    saved = read()
    return _Variable(name, lambda: [] if equal(saved, read()) else [name], partial(write, saved))


def _replace_items(container: Any, items: list) -> None:
    container.clear()
    (container.update if isinstance(container, set) else container.extend)(items)


def _are_identical(first: list, second: list) -> bool:
    return [*map(id, first)] == [*map(id, second)]


def _save_variable(name: str, value: Any) -> _Variable | None:
    match value:
        case dict():
            return _save_mapping(name, value)
        case list() | set() | deque():
            write: Callable = partial(_replace_items, value)
            return _save_value(name, partial(list, value), write, _are_identical)
        case CellType() if value != CellType():
            write = lambda saved: setattr(value, "cell_contents", saved[0])  # noqa: E731
            return _save_value(name, lambda: [value.cell_contents], write, _are_identical)
        case Tensor() if value.layout == torch.strided and 0 < value.nbytes <= MAX_SAVED_BYTES:
            read = partial(value.data.to, "cpu", copy=True)
            return _save_value(name, read, value.data.copy_, torch.equal)
        case np.ndarray() if value.flags.writeable and value.nbytes <= MAX_SAVED_BYTES:
            return _save_value(name, value.copy, partial(np.copyto, value), np.array_equal)
        case torch.Generator():
            return _Variable(name, list, partial(value.set_state, value.get_state()), True)
        case np.random.RandomState():
            return _Variable(name, list, partial(value.set_state, value.get_state()), True)
        case np.random.Generator(bit_generator=bits):
            return _Variable(name, list, partial(setattr, bits, "state", bits.state), True)
        case random.Random() if not isinstance(value, random.SystemRandom):
            return _Variable(name, list, partial(value.setstate, value.getstate()), True)
    return None


def _join_name(name: str, key: Any) -> str:
    is_internal = key in ("_modules", "_buffers", "_parameters") or not isinstance(key, str)
    return name if is_internal else f"{name}.{key}".lstrip(".")


def _list_children(name: str, value: Any) -> list[tuple[str, Any]]:
    match value:
        case dict():
            return [(_join_name(name, key), child) for key, child in value.items()]
        case list() | tuple() | deque():
            return [(name, child) for child in value]
        case CellType() if value != CellType():
            return [(name, value.cell_contents)]
        case MethodType():
            return [(name, value.__func__), (name, value.__self__)]
        case partial():
            return [(name, (value.func, value.args, value.keywords))]
        case FunctionType(__code__=code) if is_custom_file(code.co_filename):
            cells = zip(code.co_freevars, value.__closure__ or (), strict=True)
            return [*cells, *((key, value.__globals__.get(key)) for key in code.co_names)]
        case type() if is_custom_class(value):
            return [*vars(value).items(), (name, value.__bases__)]
        case nn.Module() | SimpleNamespace():
            return [(name, vars(value)), (name, type(value))]
        case _ if hasattr(value, "__dict__") and is_custom_class(type(value)):
            return [(name, vars(value))]
    return []


def _iter_variables(model: nn.Module) -> Iterator[_Variable]:
    """Attributes, and the closures and globals of the user's functions."""
    queue = deque[tuple[str, Any, int]]((key, layer, 0) for key, layer in model.named_modules())
    visited: dict[int, Any] = {}
    while queue:
        name, value, depth = queue.popleft()
        if id(value) in visited or depth > MAX_DEPTH:
            continue
        visited[id(value)] = value
        queue.extend((*child, depth + 1) for child in _list_children(name, value))
        if variable := _save_variable(name, value):
            yield variable
        elif isinstance(value, FunctionType) and is_custom_file(value.__code__.co_filename):
            if visited.setdefault(id(value.__globals__), value) is value:
                yield _save_mapping("", value.__globals__)
        elif isinstance(value, torch.jit.ScriptModule):
            buffers = get_script_buffers(value)
            yield _save_mapping(name, buffers)
            queue.extend((_join_name(name, key), buffer, depth) for key, buffer in buffers.items())


class StateReset(nn.Module):
    """A stateful model that starts every call from its initial state."""

    def __init__(self, model: nn.Module, variables: list[_Variable], names: list[str]) -> None:
        super().__init__()
        self.model, self.training = model, False
        self._variables, self._names = variables, names

    def __deepcopy__(self, memo: dict) -> StateReset:
        raise TypeError("a copy of a stateful model would not be reset between calls")

    def restore_state(self) -> None:
        _restore_variables(self._variables)

    def forward(self, x: Tensor) -> Any:
        self.restore_state()
        return self.model(x)


def list_state_names(model: nn.Module) -> list[str]:
    """Return the attributes that `isolate_state` found to affect later calls of `model`."""
    return [
        name for layer in model.modules() if isinstance(layer, StateReset) for name in layer._names
    ]


def _restore_variables(variables: list[_Variable]) -> None:
    for variable in variables:
        variable.restore()


def _compute_outputs(model: nn.Module, x: Tensor) -> Tensor:
    with fork_seeded_rng("state"), torch.no_grad():
        tensors = [tensor for _, tensor in iter_tensors(call_model(model, x))]
    return torch.cat([x.new_zeros(0), *(tensor.flatten().float() for tensor in tensors)])


def _are_close(first: Tensor, second: Tensor) -> bool:
    tolerance = 1e-5 * float(first.diff().abs().nan_to_num(0.0, 0.0).nanmedian().nan_to_num())
    return first.shape == second.shape and torch.allclose(first, second, 1e-6, tolerance, True)


def isolate_state(model: nn.Module, x: Tensor) -> tuple[nn.Module, Callable[[], bool]]:
    """Return `model`, in a `StateReset` if its outputs on `x` depend on earlier calls.

    State may also take effect only after many calls. The returned function detects that drift,
    if the first call changed a variable and the model has no random generator of its own.
    """
    variables = list(_iter_variables(model))
    generators = [variable for variable in variables if variable.is_generator]
    expected = _compute_outputs(model, x)
    if not any(variable.list_changes() for variable in variables):
        _restore_variables(generators)
        return model, lambda: False

    def is_reproduced() -> bool:
        _restore_variables(generators)
        return _are_close(expected, _compute_outputs(model, x))

    _restore_variables([variable for variable in variables if variable.list_changes()])
    # Noise from a generator that cannot be reset would be mistaken for state.
    if not is_reproduced():
        return model, lambda: False
    _restore_variables([variable for variable in variables if variable.list_changes()])
    with fork_seeded_rng("history"):
        similar = (x + 0.05 * torch.randn_like(x).sign()).clamp(0, 1)
    _compute_outputs(model, similar)
    is_stateless = is_reproduced() and is_reproduced()
    changed = [variable for variable in variables if variable.list_changes()]
    if is_stateless:
        return model, lambda: not generators and not is_reproduced()
    names = list(dict.fromkeys(name for variable in changed for name in variable.list_changes()))
    _restore_variables(changed)
    return StateReset(model, changed, names), lambda: False
