"""Converts weight names: transformers saves legacy names and renames them in `from_pretrained`."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
lazy import transformers
lazy from transformers.core_model_loading import revert_weight_conversion

# With these, `from_pretrained` returns a report of the mismatched weights and does not raise.
REPORT_ARGUMENTS: dict[str, Any] = {"ignore_mismatched_sizes": True, "output_loading_info": True}


@contextmanager
def silence_load_report() -> Iterator[None]:
    """Hide transformers' load report, since the callers check and report the weights."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(verbosity)


def get_saved_state(module: nn.Module) -> dict[str, Tensor]:
    """Return the state dict of `module`, under the names that `save_pretrained` would use."""
    state = module.state_dict(keep_vars=True)
    for prefix, model in _find_transformers_models(module):
        saved = revert_weight_conversion(model, _pop_prefixed(state, prefix))
        state |= {prefix + name: value for name, value in saved.items()}
    return state


def convert_saved_weights(module: nn.Module, weights: dict[str, Any]) -> dict[str, Any]:
    """Invert the renaming of `get_saved_state`. Mismatches are left for `load_state_dict`."""
    weights = dict(weights)
    for prefix, model in _find_transformers_models(module):
        saved = _pop_prefixed(weights, prefix)
        if saved.keys() != model.state_dict().keys():
            saved = _convert_names(model, saved)
        weights |= {prefix + name: value for name, value in saved.items()}
    return weights


def _convert_names(model: Any, saved: dict[str, Tensor]) -> dict[str, Tensor]:
    with silence_load_report(), torch.random.fork_rng([]):
        loaded, report = type(model).from_pretrained(
            None, config=model.config, state_dict=saved, dtype=model.dtype, **REPORT_ARGUMENTS
        )
    converted = loaded.state_dict()
    for name in report["missing_keys"]:
        del converted[name]
    shapes = {name: shape for name, shape, _ in report["mismatched_keys"]}
    for name in [*shapes, *report["unexpected_keys"]]:
        # A resized head keeps its name. Any other tensor gets a placeholder that fails to load.
        converted[name] = saved.get(name, torch.empty(0))
    return converted


def _find_transformers_models(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, Any]]:
    # By name, since importing transformers takes seconds and it may not be installed.
    if any(base.__module__ == "transformers.modeling_utils" for base in type(module).__mro__):
        yield prefix, module
        return
    for name, child in module.named_children():
        yield from _find_transformers_models(child, f"{prefix}{name}.")


def _pop_prefixed(state: dict[str, Any], prefix: str) -> dict[str, Any]:
    names = [name for name in state if name.startswith(prefix)]
    return {name.removeprefix(prefix): state.pop(name) for name in names}
