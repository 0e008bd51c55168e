"""A hash of a model's weights, attributes, executed code and outputs on random images.

`snapshots` detects the changes that this hash misses. The hashed strings are part of stored model
keys: do not reword them.
"""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor, nn

from robvib.cache.code_hash import SCALAR_TYPES, hash_code, hash_object
from robvib.models.constants import iter_scalar_constants
from robvib.models.deployed.function import DeployedFunction
from robvib.models.margins import compute_margin, compute_margin_gradient
from robvib.nets.layers import get_device
from robvib.utils.custom_code import is_custom_file
from robvib.utils.files import hash_values
from robvib.utils.precision import use_strict_float32
from robvib.utils.seeding import fork_seeded_rng

log = logging.getLogger("robvib")
# Layer attributes that hold transient state and not configuration.
_TRANSIENT_ATTRIBUTES = {"training", "stacked"}


def hash_model(module: nn.Module, shape: tuple[int, ...]) -> str:
    """Return the hash of `module`, which is in eval mode and takes images of `shape` (C, H, W)."""
    # The intersection drops what varies between calls: counters, lazy imports and unseeded RNGs.
    stable_features = _collect_features(module, shape) & _collect_features(module, shape)
    weights = [*module.named_parameters(), *module.named_buffers()]
    return hash_values(shape, hash_object(weights), sorted(stable_features))


def hash_function(
    module: nn.Module, function: DeployedFunction, name: str, shape: tuple[int, ...]
) -> str:
    """Return the hash of a deployed `function` called `name`, and of `module`'s other layers."""
    deployment, weights = function.deployment, hash_object([*module.named_buffers()])
    version = deployment.version or [deployment.instance_id]
    layers = [*_describe_layers(module, excluded=function)]
    return hash_values("function", name, version, function.class_names, shape, weights, layers)


def _collect_features(module: nn.Module, shape: tuple[int, ...]) -> set[str]:
    """Run `module` on two random images, and return one string for each observed property."""
    with fork_seeded_rng("fingerprint"), use_strict_float32(), torch.no_grad():
        x = torch.rand(2, *shape).to(get_device(module))
        with _record_executed_code() as executed, fork_seeded_rng("noise"):
            outputs = module(x.clone())
        features = {hash_code(code) for code in executed if is_custom_file(code.co_filename)}
        with fork_seeded_rng("noise"):
            is_reproducible = torch.allclose(outputs, module(x.clone()), rtol=1e-5, atol=1e-5)
        if is_reproducible:
            features.update(_describe_outputs(module, x, outputs))
        features.update(_describe_layers(module))
        return features.union(iter_scalar_constants(module, x, outputs.shape[1]))


def _describe_layers(module: nn.Module, excluded: nn.Module | None = None) -> Iterator[str]:
    """Yield each layer's class name and its public scalar attributes."""
    for layer_name, layer in module.named_modules():
        if layer is excluded:
            continue
        yield f"{layer_name}: {type(layer).__qualname__}"
        for name, value in vars(layer).items():
            elements = value if isinstance(value, list | tuple) else [value]
            is_scalar = all(isinstance(element, SCALAR_TYPES) for element in elements)
            if is_scalar and name not in _TRANSIENT_ATTRIBUTES and not name.startswith("_"):
                yield f"{layer_name}.{name}={value!r}"


def _describe_outputs(module: nn.Module, x: Tensor, outputs: Tensor) -> Iterator[str]:
    """Yield margins and directional derivatives, rounded because the last digits vary by CPU."""
    y = outputs.argmax(1)
    margins = [f"{margin:.3g}" for margin in compute_margin(outputs, y).tolist()]
    yield f"classes {y.tolist()}, margins {margins}"
    try:
        gradient = compute_margin_gradient(lambda images: module(images.clone()), x, y)
    except Exception as error:  # The diagnostics report a missing gradient.
        log.debug("the model hash includes no gradients: %s", error)
    else:
        yield f"slopes {[f'{value:.2g}' for value in (gradient * x).sum((1, 2, 3)).tolist()]}"


@contextmanager
def _record_executed_code() -> Iterator[set[CodeType]]:
    executed: set[CodeType] = set()

    def record_call(frame: FrameType, event: str, _: Any) -> None:
        if event == "call":
            executed.add(frame.f_code)

    profiler = sys.getprofile()
    sys.setprofile(record_call)
    try:
        yield executed
    finally:
        # cProfile is restored through its own `enable`. Python cannot restore a native hook, such
        # as torch.profiler's, which is not callable.
        callback = profiler if callable(profiler) else None
        getattr(profiler, "enable", partial(sys.setprofile, callback))()
