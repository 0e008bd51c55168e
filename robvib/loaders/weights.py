"""Finds a model's state dict in a training checkpoint, and loads it."""

import logging
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from torch import Size, Tensor, nn

from robvib.loaders.transformers_weights import convert_saved_weights, get_saved_state
from robvib.loaders.weights_file import PICKLED_MODEL_MESSAGE, is_pickled_model, read_weights_file
from robvib.utils.errors import RobvibError, format_error

log = logging.getLogger("robvib")
MAX_DEPTH = 8
# A value in a checkpoint: the dotted prefix of its container, its dotted name, and the value.
Leaf = tuple[str, str, Any]


def load_weights(module: nn.Module, path: Path) -> None:
    """Load the weights at `path` into `module`. A suffix `#name` selects one of several sets."""
    file, selector = _parse_weights_path(path)
    leaves = list(_flatten_checkpoint(read_weights_file(file)))
    values = {name: value for _, name, value in leaves}
    states = [module.state_dict(keep_vars=True), get_saved_state(module)]
    module_names = {
        stripped: name
        for state in states
        for stripped, name in zip(_strip_wrapper_prefixes([*state]), state, strict=True)
    }
    prefix = _select_prefix(_find_weight_sets(leaves, module, states), file, selector)
    if is_pickled_model(values.get(prefix[:-1])):
        raise RobvibError(f"{file}#{prefix[:-1]} {PICKLED_MODEL_MESSAGE}")
    saved = {n.removeprefix(prefix): value for n, value in values.items() if n.startswith(prefix)}
    names = saved if saved.keys() & module_names.keys() else _strip_wrapper_prefixes(list(saved))
    weights = {module_names.get(n, n): v for n, v in zip(names, saved.values(), strict=True)}
    try:
        module.load_state_dict(convert_saved_weights(module, weights))
    except RuntimeError as error:
        raise RobvibError(f"{path} does not fit the model: {format_error(error)}") from error
    containers = {container for container, name, _ in leaves if name.startswith(prefix)}
    sibling_names = [n for c, n, _ in leaves if c in containers and not n.startswith(prefix)]
    if not selector and (unused := [n for n in sibling_names if not n.endswith("n_averaged")]):
        # They may belong to a loss, or to a normalization or head that the factory omits.
        summary = ", ".join(unused[:5]) + ", ..." * (len(unused) > 5)
        log.warning("%s: the model has no parameter or buffer for %s", path, summary)


def read_weight_shapes(path: Path) -> dict[str, Size]:
    """Return the shape of each tensor at `path` by dotted name, to infer the architecture."""
    file, selector = _parse_weights_path(path)
    prefix = f"{selector}." if selector else ""
    return {
        name: value.shape
        for _, name, value in _flatten_checkpoint(read_weights_file(file))
        if isinstance(value, Tensor) and name.startswith(prefix)
    }


def _parse_weights_path(path: Path) -> tuple[Path, str]:
    if path.is_file():
        return path, ""
    file, _, selector = str(path).rpartition("#")
    if not Path(file).is_file():
        raise RobvibError(f"no weights file {path}")
    return Path(file), selector


def _flatten_checkpoint(content: Any, container: str = "", depth: int = 0) -> Iterator[Leaf]:
    if isinstance(content, list | tuple):
        content = dict(enumerate(content))
    if not isinstance(content, Mapping) or depth > MAX_DEPTH:
        return
    # An unpickling stub keeps the object's attributes, where EMA helpers store their weights.
    for key, value in {**getattr(content, "__dict__", {}), **content}.items():
        name = f"{container}{key}".replace("_orig_mod.", "")
        if isinstance(value, Tensor) or is_pickled_model(value) or name.endswith("_extra_state"):
            yield container, name, value
        else:
            yield from _flatten_checkpoint(value, f"{name}.", depth + 1)


def _strip_wrapper_prefixes(names: list[str]) -> list[str]:
    """Remove the prefixes that DataParallel, torch.compile and Lightning add to every name."""
    names = [name.replace("_orig_mod.", "") for name in names]
    for prefix in ("module.", "model."):
        if names and all(name.startswith(prefix) for name in names):
            return _strip_wrapper_prefixes([name.removeprefix(prefix) for name in names])
    return names


def _find_prefixes(names: Collection[str], state: dict[str, Any]) -> list[str]:
    """Return the prefixes under which `names` contains every parameter of `state`."""
    stored = dict(zip(_strip_wrapper_prefixes(list(state)), state.values(), strict=True))
    # Old files lack batch norm's counter, and some averages keep the parameters alone.
    required = [name for name in stored if isinstance(stored[name], nn.Parameter)] or list(stored)
    starts = [n.removesuffix(end) for end in required[:1] for n in names if n.endswith(end)]
    return [s for s in starts if s[-1:] in ("", ".") and all(s + end in names for end in required)]


def _find_weight_sets(
    leaves: list[Leaf], module: nn.Module, states: list[dict[str, Any]]
) -> list[str]:
    """Return the prefix of each set of weights that may be `module`'s.

    A set matches by the names in one of `states`, by its shapes, or by being a pickled model.
    """
    names = dict.fromkeys(name for _, name, _ in leaves)
    by_name = list(dict.fromkeys(p for state in states for p in _find_prefixes(names, state)))

    shapes: dict[str, Counter] = {}
    for container, name, value in leaves:
        if isinstance(value, Tensor) and not name.startswith(tuple(by_name)):
            shapes.setdefault(container, Counter())[value.shape] += 1
    expected_shapes = Counter(p.shape for p in module.parameters() if not nn.parameter.is_lazy(p))
    by_shape = [c for c, counts in shapes.items() if expected_shapes and counts >= expected_shapes]
    pickled = [f"{name}." for _, name, value in leaves if is_pickled_model(value)]
    # Without a match, the largest container is tried, so that the error names the mismatches.
    max_count = max((counts.total() for counts in shapes.values()), default=0)
    largest = [container for container, counts in shapes.items() if counts.total() == max_count]
    return by_name + by_shape + pickled or largest


def _select_prefix(prefixes: list[str], file: Path, selector: str) -> str:
    if not prefixes:
        raise RobvibError(f"{file} holds no weights; save the model's state_dict()")
    start = f"{selector}." if selector else ""
    if selector and start in prefixes:
        return start
    matches = [prefix for prefix in prefixes if prefix.startswith(start)]
    if len(matches) == 1:
        return matches[0]
    names = [prefix[:-1] or "one without a name" for prefix in matches or prefixes]
    if not matches:
        raise RobvibError(f"{file} has no weights called {selector}; it has {', '.join(names)}")
    raise RobvibError(
        f"{file} holds several sets of weights ({', '.join(names)}); pick one, as in "
        f"--weights '{file}#{names[-1]}'"
    )
