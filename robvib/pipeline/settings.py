"""Routes each `--set` value to its component, and expands lists of values into a sweep."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import product
from math import prod
from typing import Any

from robvib.defenses.base import Defense
from robvib.loaders.entry import ModelEntry
from robvib.pipeline.request import Request
from robvib.utils.errors import RobvibError, build_unknown_name_error
from robvib.utils.notation import as_list

MAX_VARIANTS = 100
Values = dict[str, Any]


def group_settings(
    settings: Mapping[str, Any], components: list[str]
) -> tuple[Values, dict[str, Values]]:
    """Return the unqualified settings, which all defenses share, and each component's settings.

    `components` names the run's models, attacks and metrics. In a key `component.name`, the last
    part of a name such as `torchattacks:MIFGSM` is enough, and `probe` for `probe:NAME`.
    """
    shared, by_component = {}, {component: Values() for component in components}
    for key, value in settings.items():
        prefix, _, name = key.rpartition(".")
        matches = [
            component for component in by_component if prefix in _list_short_names(component)
        ]
        if not prefix:
            shared[name] = value
        elif prefix in by_component or len(matches) == 1:
            by_component[prefix if prefix in by_component else matches[0]][name] = value
        elif matches:
            raise RobvibError(f"--set {key} could mean {' or '.join(matches)}; give the full name")
        else:
            names = ", ".join(components)
            raise RobvibError(f"--set {key}: this run has no {prefix}; it has {names}")
    return shared, by_component


def _list_short_names(component: str) -> list[str]:
    return [component.split(":")[-1], *["probe"] * component.startswith("probe:")]


def apply_settings(
    entries: list[ModelEntry], request: Request, shared: Values, by_component: dict[str, Values]
) -> list[ModelEntry]:
    """Return `entries` with the settings from `group_settings`, one for each point of a sweep."""
    defenses = [e.model for e in entries if e.is_trainable and isinstance(e.model, Defense)]
    known_names = {name for defense in defenses for name in defense.list_setting_names()}
    for name in shared.keys() - known_names:
        if not known_names:
            raise RobvibError(f"--set {name}: no model in this run is trained by robvib")
        raise build_unknown_name_error("setting", name, sorted(known_names))
    shorthand = {"epochs": request.epochs, "arch": request.arch}
    shorthand = {name: value for name, value in shorthand.items() if value is not None}
    for name, value in shorthand.items():
        if str(shared.get(name, value)) != str(value):
            raise RobvibError(f"--{name} {value} and --set {name}={shared[name]} disagree")

    expanded = []
    for entry in entries:
        if entry.is_trainable and isinstance(entry.model, Defense):
            names = entry.model.list_setting_names()
            values = {name: v for name, v in (shorthand | shared).items() if name in names}
            expanded += _expand_sweep(entry, entry.model, values | by_component[entry.name])
        elif by_component[entry.name]:
            raise RobvibError(f"{entry.name} is already trained, and has no settings")
        else:
            expanded.append(entry)
    return expanded


def _expand_sweep(entry: ModelEntry, defense: Defense, values: Values) -> list[ModelEntry]:
    grid = {name: _list_sweep_values(defense, name, value) for name, value in values.items()}
    if (count := prod(map(len, grid.values()))) > MAX_VARIANTS:
        raise RobvibError(
            f"these --set values give {count:,} rows of {entry.name}; the limit is {MAX_VARIANTS}"
        )
    swept_names, variants = [name for name, axis in grid.items() if len(axis) > 1], {}
    for combination in product(*grid.values()):
        configured = defense.copy_with_settings(dict(zip(grid, combination, strict=True)))
        variant = ", ".join(f"{name}={configured.overrides[name]}" for name in swept_names)
        variants[variant] = replace(entry, model=configured, variant=variant)
    return list(variants.values())


def _list_sweep_values(defense: Defense, name: str, value: Any) -> list[Any]:
    """A list stays one value if the setting's type accepts it, as a tuple of widths does."""
    items = as_list(value)
    if items and items != [value] and name in defense.list_setting_names():
        try:
            defense.copy_with_settings({name: value})
        except RobvibError:
            return items
    return [value]
