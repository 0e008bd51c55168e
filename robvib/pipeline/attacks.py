"""Resolves a value of `--attacks` to an `Attack` subclass."""

import inspect
from collections.abc import Callable
from importlib import import_module
from types import ModuleType
from typing import Any

from torch import Tensor

from robvib.attacks.adapters import any_torchattacks
from robvib.attacks.adapters.adapter import (
    AttackCapabilities,
    ToolkitModel,
    create_attack_class,
    filter_arguments,
)
from robvib.attacks.base import Attack
from robvib.loaders.factory import load_object
from robvib.threat import LpThreatModel
from robvib.utils.errors import RobvibError
from robvib.utils.notation import NORMS
from robvib.utils.registry import ATTACKS

TOOLKITS = {"torchattacks": "any_torchattacks", "art": "art", "foolbox": "foolbox"}


def import_toolkit_adapter(toolkit: str) -> ModuleType:
    """Import the adapter module of `toolkit`, a key of `TOOLKITS`."""
    return import_module(f"robvib.attacks.adapters.{TOOLKITS[toolkit]}")


def load_attack(spec: Any) -> type[Attack]:
    """Return the class for `spec`: a name, `toolkit:Class`, `file.py:name`, a class or a function.

    For a string, the class's `name` is `spec`. Only a registered attack counts for ranking.
    """
    if not isinstance(spec, str):
        name = getattr(spec, "name", None) or getattr(spec, "__name__", repr(spec))
        return _wrap_custom_attack(name, spec)
    if ":" not in spec:
        return ATTACKS.load(spec)
    toolkit, _, name = spec.partition(":")
    if toolkit in TOOLKITS:
        return import_toolkit_adapter(toolkit).load_attack_class(name)
    return _wrap_custom_attack(spec, load_object(spec))


def _wrap_custom_attack(name: str, source: Any) -> type[Attack]:
    if name in ("clean", "worst", "none", "transfer", *ATTACKS.locations):
        raise RobvibError(f"the attack's name {name!r} is taken; rename the attack")
    # The cache hashes the members of a class from the user's module, and so the code of `source`.
    members: dict[str, Any] = {"name": name, "source": staticmethod(source)}
    if inspect.isclass(source) and issubclass(source, Attack):
        base = source
        members["label"] = source.label or name.rpartition(":")[2]
    elif any_torchattacks.is_torchattacks_class(source):
        base = any_torchattacks.adapt_torchattacks_class(name, source)
    elif inspect.isfunction(source):
        base = _wrap_function(name, source)
    else:
        raise RobvibError(
            f"{name} is no attack: give a function (model, x, y, eps) that returns images, or a "
            "subclass of robvib's Attack or of torchattacks' Attack"
        )
    attack_class: type[Attack] = type(name, (base,), members | {"__module__": source.__module__})
    attack_class.is_ranking_attack = attack_class.handles_gradient_masking = False
    return attack_class


def _wrap_function(name: str, function: Callable[..., Tensor]) -> type[Attack]:
    """A function with no `eps` parameter is a minimum-norm attack."""

    def run_attack(
        model: ToolkitModel, x: Tensor, y: Tensor, threat: LpThreatModel, settings: dict
    ) -> Tensor:
        arguments = settings | {"eps": threat.eps, "norm": str(threat.norm)}
        return function(model, x, y, **filter_arguments(function, arguments))

    capabilities = AttackCapabilities(
        NORMS, is_minimization=not filter_arguments(function, {"eps": 0}), needs_gradients=False
    )
    return create_attack_class(name, "torch", capabilities, run_attack, function, ("eps", "norm"))
