"""Every use of a private PyTorch name.

Each name is looked up on first use. If a release removes one, that is logged once, and only the
optimization that needs it is disabled.
"""

import logging
import pkgutil
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cache
from typing import Any

import torch

log = logging.getLogger("robvib")
# cuDNN's legacy TF32 switch raises when it disagrees with `fp32_precision`, and writing it destroys
# the initial `fp32_precision`, which no call can set again. These stubs replace it.
_LEGACY_CUDNN_TF32_STUBS = [
    (torch._C, "_get_cudnn_allow_tf32", lambda: False),
    (torch._C, "_set_cudnn_allow_tf32", lambda _: None),
    (type(torch.backends.cudnn), "allow_tf32", property(lambda _: False, lambda *_: None)),
]


@cache
def _resolve(name: str) -> Any:
    """Return the object at "module:attribute", or None if this PyTorch does not have it."""
    try:
        return pkgutil.resolve_name(name)
    except ImportError, AttributeError:
        log.info("continuing without %s: PyTorch %s does not have it", name, torch.__version__)
        return None


@cache
def _define_operator_mode(base: Any) -> Any:
    class OperatorMode(base):
        def __torch_dispatch__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            result = func(*args, **(kwargs or {}))
            self.hook(func, args, kwargs or {}, result)
            return result

    return OperatorMode


def hook_operators(hook: Callable[[Any, tuple, dict, Any], None]) -> AbstractContextManager:
    """Return a context that calls `hook(operator, args, kwargs, result)` after each ATen operator.

    Raises `NotImplementedError` if this PyTorch cannot do that.
    """
    if (base := _resolve("torch.utils._python_dispatch:TorchDispatchMode")) is None:
        raise NotImplementedError("this PyTorch version has no TorchDispatchMode")
    mode = _define_operator_mode(base)()
    mode.hook = hook
    return mode


def has_operator_hook() -> bool:
    """Return whether a dispatch mode such as `hook_operators` is active; True if unknown."""
    is_active = _resolve("torch.utils._python_dispatch:is_in_torch_dispatch_mode")
    return is_active is None or is_active()


def is_mutating(operator: Any) -> bool:
    """Return whether an ATen operator writes to an argument. May raise as `hook_operators` does."""
    if not hasattr(operator, "_schema"):
        raise NotImplementedError("this PyTorch version has no operator schemas")
    return operator._schema.is_mutable


def get_onednn_linear() -> Callable[..., torch.Tensor] | None:
    """Return oneDNN's `linear(x, weight, bias, "none", [], "")`, or None if it is missing."""
    return _resolve("torch:ops.mkldnn._linear_pointwise")


def set_onednn_precision(precision: str) -> None:
    """Set `torch.backends.mkldnn.fp32_precision`, whose own setter writes another switch."""
    if setter := _resolve("torch._C:_set_fp32_precision_setter"):
        setter("mkldnn", "all", precision)


@contextmanager
def stub_legacy_cudnn_tf32() -> Iterator[None]:
    """Make `torch.backends.cudnn.allow_tf32` read as False and ignore writes."""
    with ExitStack() as stack:
        for owner, name, stub in _LEGACY_CUDNN_TF32_STUBS:
            if name in vars(owner):
                stack.callback(setattr, owner, name, vars(owner)[name])
                setattr(owner, name, stub)
        yield


def disable_compilation() -> AbstractContextManager:
    """Run `torch.compile` models eagerly, without importing the compiler if nothing uses it."""
    is_loaded = "torch._dynamo" in sys.modules
    return torch.compiler.set_stance("force_eager") if is_loaded else nullcontext()


def export_with_real_tensors() -> AbstractContextManager:
    """Let `torch.export` use real values to decide a branch on a tensor."""
    config, option = _resolve("torch._functorch.config:"), "fake_tensor_propagate_real_tensors"
    return config.patch({option: True}) if hasattr(config, option) else nullcontext()


def get_script_buffers(module: torch.jit.ScriptModule) -> Any:
    """Return a writable mapping of the buffers that TorchScript stores outside Python's dicts."""
    return getattr(module, "_buffers", {})


def map_tree(function: Callable[..., Any], *trees: Any) -> Any:
    """Apply `function` to the leaves of equally nested outputs, or else to the whole outputs."""
    tree_map = _resolve("torch.utils._pytree:tree_map")
    return tree_map(function, *trees) if tree_map else function(*trees)
