"""Loads a function from a NumPy batch to scores or labels, with its surrogate and its options."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from numbers import Integral
from typing import Any, NamedTuple

from robvib.defenses.base import Defense
from robvib.loaders.entry import ModelEntry
from robvib.models.deployed.function import DeployedFunction, Deployment
from robvib.utils.errors import RobvibError


class FunctionOptions(NamedTuple):
    """Each sequence is empty, or has one item for all functions, or one for each."""

    surrogates: Sequence[Any] = ()
    versions: Sequence[Any] = ()
    max_queries: int | None = None


def is_batch_function(value: Any) -> bool:
    """Return whether `value` is a callable that needs one argument, and so is not a factory."""
    if inspect.isclass(value) or not callable(value):
        return False
    try:
        signature = inspect.signature(value)
    except ValueError:  # A compiled function need not have a signature.
        return True
    return _can_bind(signature, None) and not _can_bind(signature)


def is_factory(value: Any) -> bool:
    """Return whether `value`, given as an object, builds a model instead of classifying images."""
    if inspect.isclass(value):
        return True
    # A decorator often replaces the signature by (*args, **kwargs).
    is_variadic = inspect.isfunction(value) and value.__code__.co_flags & inspect.CO_VARARGS
    return inspect.isfunction(value) and not (is_variadic or is_batch_function(value))


def _can_bind(signature: inspect.Signature, *arguments: Any) -> bool:
    try:
        signature.bind(*arguments)
    except TypeError:
        return False
    return True


def build_function_entry(spec: Any, function: Callable) -> ModelEntry:
    """`spec` is the `file.py:name` that gave `function`, or else `function` itself."""
    module = DeployedFunction(Deployment(function))
    if isinstance(spec, str):
        return ModelEntry(spec, spec.rpartition(":")[2], module)
    while isinstance(function, partial):
        function = function.func
    name = getattr(function, "__name__", type(function).__name__).strip("<>")
    return ModelEntry(name, name, module)


def configure_functions(
    entries: Sequence[ModelEntry],
    options: FunctionOptions,
    load_surrogate: Callable[[Any, int], ModelEntry],
) -> None:
    """Apply `options` to the functions in `entries`. `load_surrogate` takes a spec and an index."""
    functions = {i: e.model for i, e in enumerate(entries) if isinstance(e.model, DeployedFunction)}
    if not functions and (options.surrogates or options.versions or options.max_queries):
        raise RobvibError(
            "--surrogate, --model-version and --max-queries apply only to a function from a NumPy "
            "batch to scores or labels"
        )
    limit = options.max_queries
    if limit is not None and not (isinstance(limit, Integral) and limit > 0):
        raise RobvibError(f"--max-queries must be positive and whole, not {limit!r}")
    surrogates = _broadcast_values(options.surrogates, len(functions), "--surrogate")
    versions = _broadcast_values(options.versions, len(functions), "--model-version")
    for (index, function), spec, version in zip(
        functions.items(), surrogates, versions, strict=True
    ):
        changes: dict[str, Any] = {} if limit is None else {"max_queries": int(limit)}
        if version is not None:
            # An unset shell variable would otherwise give all weights the same version.
            if not str(version).strip():
                raise RobvibError("--model-version is empty; name the version, or omit the option")
            changes["version"] = str(version)
        if spec is not None:
            changes["surrogate"] = _get_surrogate_module(load_surrogate(spec, index))
        function.deployment = replace(function.deployment, **changes)


def _broadcast_values(values: Sequence[Any], count: int, option: str) -> list[Any]:
    if len(values) not in (0, 1, count):
        raise RobvibError(
            f"{len(values)} {option} for {count} functions; give one, or one for each"
        )
    return list(values) if len(values) == count else [values[0] if values else None] * count


def _get_surrogate_module(entry: ModelEntry) -> Any:
    if entry.is_trainable or isinstance(entry.model, DeployedFunction):
        raise RobvibError(f"--surrogate must be a trained PyTorch model, and {entry.name} is not")
    return entry.model.module if isinstance(entry.model, Defense) else entry.model
