"""The audit and the curve as Foolbox attacks."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar, Self

import eagerpy
import torch
from foolbox import distances
from foolbox.attacks.base import FixedEpsilonAttack, MinimizationAttack, get_criterion
from foolbox.criteria import Misclassification

from robvib.integrations import options
from robvib.integrations.base import AttackBase
from robvib.integrations.batch import NativeBatch
from robvib.loaders.foolbox import build_module, get_input_format, is_foolbox_model
from robvib.nets.layers import get_device
from robvib.threat import get_norm
from robvib.utils.errors import RobvibError
from robvib.utils.notation import NORMS, parse_norm


def _get_norm_name(distance: Any) -> str:
    names = {get_norm(name).order: name for name in NORMS}
    if type(distance) is not distances.LpDistance or distance.p not in names:
        raise RobvibError(f"distance must be foolbox.distances.linf, l2 or l1, got {distance!r}")
    return names[distance.p]


class _FoolboxAttack(AttackBase):
    _validators: ClassVar = {**AttackBase._validators, "norm": parse_norm}

    def __init__(
        self,
        norm: str | None = None,
        *,
        distance: Any = None,
        seed: int | None = 0,
        effort: int = 1,
        verbose: bool = False,
    ) -> None:
        """`norm` is robvib's name of Foolbox's `distance`; the default is Linf."""
        if norm is not None and distance is not None:
            raise RobvibError("norm and distance both set the norm; give one of them")
        self.norm = (norm or "Linf") if distance is None else _get_norm_name(distance)
        self._initialize_search(seed, effort, verbose)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(norm={self.norm}, seed={self.seed}, effort={self.effort})"

    @property
    def distance(self) -> Any:
        return distances.LpDistance(get_norm(self.norm).order)

    def repeat(self, times: int) -> Self:
        """Return a copy with `times` the effort: a seeded search would only repeat its result."""
        options.check_effort(times)
        repeated = copy.deepcopy(self)
        repeated.effort *= times
        return repeated

    @torch.inference_mode(False)
    def _attack_inputs(
        self,
        model: Any,
        inputs: Any,
        criterion: Any,
        epsilons: Sequence[float] | None,
        unknown_options: Mapping[str, Any],
    ) -> list[Any]:
        """Return `_run_search`'s batches, as tensors of the same type as `inputs`."""
        if unknown_options:
            raise RobvibError(f"{type(self).__name__} cannot honor {', '.join(unknown_options)}")
        if not is_foolbox_model(model):
            raise RobvibError(f"expected a Foolbox model, got {type(model).__name__}")
        if type(criterion := get_criterion(criterion)) is not Misclassification:
            raise RobvibError(
                f"the criterion must be Misclassification or labels, got {type(criterion).__name__}"
            )
        x, restore_type = eagerpy.astensor_(inputs)
        module = build_module(model)
        is_torch = isinstance(x.raw, torch.Tensor)
        tensor = x.raw if is_torch else torch.tensor(x.numpy())
        batch = NativeBatch(tensor, criterion.labels.numpy(), get_input_format(model))
        result = self._run_search(module, batch, self.norm, epsilons, get_device(module))
        return [
            restore_type(eagerpy.astensor(x_adv) if is_torch else x.from_numpy(x_adv.numpy()))
            for x_adv in result.adversarial
        ]


class AuditAttack(_FoolboxAttack, FixedEpsilonAttack):
    """robvib's audit: `AuditAttack()(model, images, labels, epsilons=[0.01, 0.03])`.

    The epsilons are on the scale of the model's bounds. `effort` multiplies the search's compute.
    """

    def __call__(
        self, model: Any, inputs: Any, criterion: Any, *, epsilons: Any, **kwargs: Any
    ) -> Any:
        """Search all `epsilons` in one sweep, where each starts from the smaller ones' examples."""
        values = list(epsilons) if isinstance(epsilons, Iterable) else [epsilons]
        if not values or any(eps is None for eps in values):
            raise RobvibError("AuditAttack needs numbers as epsilons; CurveAttack takes None")
        x = eagerpy.astensor(inputs)
        adversarial = self._attack_inputs(model, x, criterion, values, kwargs)
        # Foolbox clips and classifies the results, and arranges them as its callers expect.
        return _PrecomputedAttack(self.distance, adversarial)(
            model,
            inputs,
            criterion,
            epsilons=values if isinstance(epsilons, Iterable) else epsilons,
        )

    def run(self, model: Any, inputs: Any, criterion: Any, *, epsilon: float, **kwargs: Any) -> Any:
        """Return each image's adversarial example, or the image itself if it has none."""
        return self._attack_inputs(model, inputs, criterion, [epsilon], kwargs)[0]


class _PrecomputedAttack(FixedEpsilonAttack):
    """Returns one of `results` for each epsilon, in order."""

    distance: Any = None

    def __init__(self, distance: Any, results: list[Any]) -> None:
        self.distance, self._results = distance, iter(results)

    def run(self, *_arguments: Any, **_options: Any) -> Any:
        return next(self._results)


class CurveAttack(_FoolboxAttack, MinimizationAttack):
    """robvib's minimum-norm search: `CurveAttack()(model, images, labels, epsilons=None)`."""

    def run(
        self,
        model: Any,
        inputs: Any,
        criterion: Any,
        *,
        early_stop: float | None = None,
        **kwargs: Any,
    ) -> Any:
        """Return each image's closest adversarial example, or the image itself if it has none.

        Foolbox passes the smallest epsilon as `early_stop`, which permits a stop but requires none.
        """
        return self._attack_inputs(model, inputs, criterion, None, kwargs)[0]
