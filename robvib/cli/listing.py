"""The text of `robvib list`."""

import inspect
import textwrap
from pkgutil import resolve_name
from typing import Any

from robvib.data import load_dataset
from robvib.defenses.base import Defense
from robvib.loaders.factory import load_object
from robvib.nets.backbones import BACKBONES
from robvib.pipeline.attacks import TOOLKITS, import_toolkit_adapter, load_attack
from robvib.training.recipe import Task
from robvib.utils.errors import RobvibError, build_unknown_name_error
from robvib.utils.registry import (
    ATTACKS,
    BACKBONE_DEFENSES,
    DATASETS,
    DEFENSES,
    EVALUATORS,
    Registry,
)

SECTIONS = {"Defenses": DEFENSES, "Attacks": ATTACKS, "Metrics": EVALUATORS, "Data sets": DATASETS}


def _get_summary(component: Any) -> str:
    return inspect.cleandoc(component.__doc__ or "").partition("\n")[0]


def _load_summary(registry: Registry, name: str) -> str:
    try:
        return _get_summary(registry.load(name))
    except RobvibError as error:
        return str(error)


def _format_toolkit(toolkit: str) -> str:
    groups: dict[str, list[str]] = {}
    for name, capabilities in import_toolkit_adapter(toolkit).SUPPORTED_ATTACKS.items():
        title = " or ".join(capabilities.norms) + ", minimum-norm" * capabilities.is_minimization
        groups.setdefault(title, []).append(name)
    indents: dict[str, Any] = {"initial_indent": "  ", "subsequent_indent": "      "}
    lines = [textwrap.fill(f"{k}: {', '.join(v)}", 100, **indents) for k, v in groups.items()]
    return "\n".join([f"Attacks as {toolkit}:NAME:", *lines])


def format_catalog() -> str:
    """List every registered component and backbone, with its one-line summary."""
    sections = []
    for title, registry in SECTIONS.items():
        lines = [f"  {name:<22}{_load_summary(registry, name)}" for name in registry.locations]
        sections.append("\n".join([f"{title}:", *lines]))
    sections[2:2] = map(_format_toolkit, TOOLKITS)
    return "\n\n".join([*sections, f"Backbones:\n  {', '.join(BACKBONES)}"])


def _load_component(name: str) -> Any:
    if location := BACKBONE_DEFENSES.get(name.partition(":")[0]):
        return resolve_name(location)
    registries = {key: r for r in (DEFENSES, ATTACKS, EVALUATORS) for key in r.locations}
    if name in registries:
        return registries[name].load(name)
    if ":" not in name:
        raise build_unknown_name_error("defense, attack or metric", name, registries)
    definition = None if name.partition(":")[0] in TOOLKITS else load_object(name)
    is_defense = inspect.isclass(definition) and issubclass(definition, Defense)
    return definition if is_defense else load_attack(name)


def format_settings(name: str) -> str:
    """List the settings of the defense, attack or metric `name`, with their defaults."""
    component = _load_component(name)
    if issubclass(component, Defense):
        task = Task.from_dataset(load_dataset("mnist5k"))
        settings = component(device="cpu").configure(task).settings
        names = component.list_setting_names()
        title = "Settings, as --set NAME=VALUE, with their defaults on mnist5k:"
    else:
        settings, names = component.Settings(), list(component.Settings.model_fields)
        syntax = f"{name.rpartition(':')[2]}.NAME=VALUE:" if names else "would take them: none."
        title = f"Settings, as --set {syntax}"
    fields = component.Settings.model_fields
    lines = [
        f"  {f'{key}={getattr(settings, key)}':<28}{fields[key].description or ''}".rstrip()
        for key in names
    ]
    return "\n".join([f"{name}: {_get_summary(component)}".rstrip(": "), title, *lines])
