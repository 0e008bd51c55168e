"""Wraps a third-party or user-supplied attack function in robvib's `Attack` interface."""

import inspect
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar

import torch
from pydantic import BeforeValidator, create_model
from torch import Tensor, nn

from robvib.attacks.adapters.batches import search_in_batches
from robvib.attacks.adapters.projection import shrink_perturbation
from robvib.attacks.adapters.requirements import Requirements, crop_padding
from robvib.attacks.base import Attack, MinimizationAttack, Proposal, select_gradient_model
from robvib.models.evaluated import EvaluatedModel
from robvib.models.margins import compute_margin
from robvib.settings import Settings
from robvib.threat import LpThreatModel, Norm
from robvib.utils.errors import RobvibError, build_unknown_name_error
from robvib.utils.notation import parse_number
from robvib.utils.runtime import use_device

# Above a margin of about 87, the other classes' probabilities and the gradient underflow float32.
MAX_MARGIN = 50.0
UNSUPPORTED_NORM_REASON = "uses none of robvib's norms, which are Linf, L2 and L1"


class ToolkitModel(nn.Module):
    """The module that a toolkit attacks. Toolkits read the device from its first parameter."""

    def __init__(
        self, forward: Callable[[Tensor], Tensor], device: torch.device, class_count: int = 0
    ) -> None:
        super().__init__()
        self.dummy_parameter = nn.Parameter(torch.zeros((), device=device), requires_grad=False)
        self.forward_fn, self.class_count, self.training = forward, class_count, False

    def forward(self, x: Tensor) -> Tensor:
        return self.forward_fn(x)


def cap_margin(logits: Tensor, y: Tensor) -> Tensor:
    """Lower the logit of class `y` (N) so that the margin of `logits` (N x K) is at most 50.

    A constant offset rescales the cross-entropy's gradient and preserves its direction.
    """
    excess = (compute_margin(logits.detach(), y) - MAX_MARGIN).clamp(min=0)
    return logits.scatter_add(1, y[:, None], -excess[:, None])


@dataclass(frozen=True)
class AttackCapabilities:
    """The norms that an attack supports, its type, and what it requires of model and images."""

    norms: tuple[str, ...]
    is_minimization: bool = False
    needs_gradients: bool = True
    requirements: Requirements = field(default_factory=Requirements)


# (model, x, y, threat, settings) -> x_adv. For a minimization attack, `threat.eps` is infinite.
AttackFunction = Callable[[ToolkitModel, Tensor, Tensor, LpThreatModel, dict[str, Any]], Tensor]


class _AdaptedAttack(Attack):
    version = 2
    capabilities: ClassVar[AttackCapabilities]
    attack_fn: ClassVar[AttackFunction]
    step_size_setting: ClassVar[str]

    def describe_parameters(self, parameters: dict[str, Any]) -> list[str]:
        if parameters.get(self.step_size_setting, 0) is None:
            parameters = parameters | {self.step_size_setting: "scaled to eps"}
        return super().describe_parameters({k: v for k, v in parameters.items() if v is not None})

    def _run_attack(
        self, model: EvaluatedModel, x: Tensor, y: Tensor, threat: LpThreatModel
    ) -> Tensor:
        batched_model, is_minimization = model.reference_model, self.capabilities.is_minimization
        if self.capabilities.needs_gradients:
            # A minimal perturbation may be arbitrarily small, so the precision is chosen for eps 0.
            precision_threat = LpThreatModel(threat.norm, 0) if is_minimization else threat
            # At a fixed eps, an attack that compares outputs would mistake rounding for progress.
            selected = select_gradient_model(
                model, precision_threat, not is_minimization, allow_surrogate=not is_minimization
            )
            batched_model = model.build_eot_model(selected)
        requirements, shape = self.capabilities.requirements, x.shape[1:]

        def compute_logits(x: Tensor) -> Tensor:
            # Some attacks pass float64.
            logits = requirements.pad_logits(batched_model(crop_padding(x, shape).float()))
            return logits if is_minimization else cap_margin(logits, logits.argmax(1))

        toolkit_model = ToolkitModel(compute_logits, x.device, model.class_count)

        @torch.enable_grad()
        def attack_batch(x: Tensor, y: Tensor) -> Tensor:
            padded, settings = requirements.pad_images(x).clone(), self.settings.model_dump()
            with use_device(x.device):
                x_adv = type(self).attack_fn(toolkit_model, padded, y.clone(), threat, settings)
            if not isinstance(x_adv, Tensor) or x_adv.shape != padded.shape:
                raise RobvibError(f"{self.name} must return a tensor of the images' shape")
            x_adv = crop_padding(x_adv.detach(), shape).to(x)
            return x_adv.where(x_adv.isfinite(), x).clamp(0, 1) if is_minimization else x_adv

        return search_in_batches(batched_model, attack_batch, x, y, threat.eps, self.name)


class _AdaptedFixedEpsilonAttack(_AdaptedAttack):
    def search(
        self, model: EvaluatedModel, x: Tensor, y: Tensor, threat: LpThreatModel
    ) -> Proposal:
        return Proposal(self._run_attack(model, x, y, threat))


class _AdaptedMinimizationAttack(_AdaptedAttack, MinimizationAttack):
    def minimize_distance(
        self, model: EvaluatedModel, x: Tensor, y: Tensor, norm: Norm
    ) -> Proposal:
        candidates = self._run_attack(model, x, y, LpThreatModel(norm, torch.inf))
        return Proposal(shrink_perturbation(model, x, y, candidates, norm))


def create_attack_class(
    name: str,
    toolkit: str,
    capabilities: AttackCapabilities,
    attack_fn: AttackFunction,
    implementation: Any,
    reserved: Collection[str],
    step_size_setting: str = "",
) -> type[Attack]:
    """Return an `Attack` subclass called `name` that runs `attack_fn`.

    `toolkit` is the distribution whose version enters the cache key. The settings are the
    arguments of `implementation` that have a default and are not `reserved`. The one called
    `step_size_setting` defaults to None, which means scaled to eps.
    """
    has_fixed_norm = capabilities.is_minimization and len(capabilities.norms) == 1
    members = {
        "name": name,
        "label": name.rpartition(":")[2],
        "toolkit": toolkit,
        "capabilities": capabilities,
        "step_size_setting": step_size_setting,
        "attack_fn": staticmethod(attack_fn),
        "norms": capabilities.norms,
        # Like CW, it then contributes to its own norm's curve, whatever --norm is.
        "norm": capabilities.norms[0] if has_fixed_norm else None,
        "Settings": _build_settings_class(implementation, reserved, step_size_setting),
        "__doc__": inspect.getdoc(implementation),
    }
    if capabilities.is_minimization:
        return type(name, (_AdaptedMinimizationAttack,), members)
    return type(name, (_AdaptedFixedEpsilonAttack,), members)


def _build_settings_class(
    implementation: Any, reserved: Collection[str], step_size_setting: str
) -> type[Settings]:
    number = Annotated[float, BeforeValidator(parse_number)]
    int_or_float = Annotated[int | float, BeforeValidator(_parse_int_or_float)]
    types = {bool: bool, str: str, float: number, int: int_or_float, type(None): number | None}
    fields: dict[str, Any] = {
        name: (types[type(parameter.default)], parameter.default)
        for name, parameter in inspect.signature(implementation).parameters.items()
        if name not in reserved and type(parameter.default) in types
    }
    fields |= {step_size_setting: (number | None, None)} if step_size_setting in fields else {}
    return create_model("Settings", __base__=Settings, **fields)


def _parse_int_or_float(text: Any) -> int | float:
    value = parse_number(text)
    return int(value) if value.is_integer() else value


def get_capabilities(
    toolkit: str, name: str, supported: dict[str, AttackCapabilities], unsupported: dict[str, str]
) -> AttackCapabilities:
    """Return `supported[name]`, or raise `RobvibError` with the reason in `unsupported`, if any."""
    if name in unsupported:
        raise RobvibError(f"{toolkit}:{name} {unsupported[name]}")
    if name not in supported:
        raise build_unknown_name_error(f"{toolkit} attack", name, supported)
    return supported[name]


def filter_arguments(implementation: Any, arguments: dict[str, Any]) -> dict[str, Any]:
    """Return the `arguments` that are in the signature of `implementation`."""
    names = inspect.signature(implementation).parameters
    return {name: value for name, value in arguments.items() if name in names}
