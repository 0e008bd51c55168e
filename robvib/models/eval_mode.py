"""Puts a user's module in eval mode and float32, and restores it afterwards."""

import copy
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from weakref import WeakSet

import torch
from torch import fx, nn

from robvib.nets.layers import get_device
from robvib.utils.errors import RobvibError, format_error
from robvib.utils.torch_compat import disable_compilation

log = logging.getLogger("robvib")
# A run opens each model several times.
_warned_modules = WeakSet[nn.Module]()


def convert_to_float32(module: nn.Module) -> nn.Module:
    """Return `module`, or a copy if its weights are not float32 tensors that autograd can use."""
    dtypes = {p.dtype for p in module.parameters() if p.is_floating_point()} - {torch.float32}
    names = " and ".join(sorted(str(dtype).removeprefix("torch.") for dtype in dtypes))
    attributes = (value for layer in module.modules() for value in vars(layer).values())
    tensors = [*module.parameters(), *module.buffers(), *filter(torch.is_tensor, attributes)]
    if not (dtypes or any(t.is_inference() for t in tensors if not nn.parameter.is_lazy(t))):
        return module
    try:
        with torch.inference_mode(False), torch.no_grad():
            converted = copy.deepcopy(module)
            converted = converted.float() if dtypes else converted
    except Exception as error:
        advice = "call .float() on it" if dtypes else "create it outside torch.inference_mode()"
        raise RobvibError(
            f"robvib evaluates a float32 copy of {names or 'inference-mode'} weights, and this "
            f"model cannot be copied ({format_error(error)}); {advice}"
        ) from error
    if dtypes and module not in _warned_modules:
        _warned_modules.add(module)
        log.warning("the model has %s weights; its results are those of a float32 copy", names)
    return converted


@contextmanager
def use_frozen_eval_mode(module: nn.Module, device: torch.device) -> Iterator[None]:
    """Move `module` to `device`, in eval mode and frozen, for the duration of the context."""
    for parameter in module.parameters():
        if nn.parameter.is_lazy(parameter):
            raise RobvibError("the model has lazy layers without weights; load its weights first")
    requires_grad = {parameter: parameter.requires_grad for parameter in module.parameters()}
    original_device = get_device(module)
    try:
        for parameter in requires_grad:
            parameter.requires_grad_(False)
        # The caller's modes must not disable gradients, or lower the precision of verification.
        with (
            torch.inference_mode(False),
            torch.autocast(device.type, enabled=False),
            # Hooks and varying batch sizes would make a compiled model fail or recompile.
            disable_compilation(),
            _use_eval_mode(module),
        ):
            module.to(device)
            yield
    finally:
        module.to(original_device)
        for parameter, value in requires_grad.items():
            parameter.requires_grad_(value)


@contextmanager
def _use_eval_mode(module: nn.Module) -> Iterator[None]:
    # Frozen TorchScript has no `training` until `eval()` gives it one.
    modes = {layer: getattr(layer, "training", None) for layer in module.modules()}
    # An exported program's mode is fixed in its graph, and these two of its attributes only raise.
    overrides = {
        layer: {name: vars(layer).pop(name) for name in vars(layer).keys() & {"train", "eval"}}
        for layer in modes
        if isinstance(layer, fx.GraphModule)
    }
    try:
        module.eval()
        yield
    finally:
        for program, methods in overrides.items():
            vars(program).update(methods)
        for layer, mode in modes.items():
            if mode is None:
                vars(layer).pop("training", None)
            else:
                layer.training = mode
