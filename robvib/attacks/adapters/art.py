"""Adapts `art:Class`: the evasion attacks of the Adversarial Robustness Toolbox."""

import numpy as np
import torch
from torch import Tensor
lazy from art.attacks import evasion

from robvib.attacks.adapters.adapter import (
    UNSUPPORTED_NORM_REASON,
    AttackCapabilities,
    ToolkitModel,
    create_attack_class,
    filter_arguments,
    get_capabilities,
)
from robvib.attacks.adapters.requirements import Requirements
from robvib.attacks.base import Attack
from robvib.models.art import to_art
from robvib.models.margins import compute_margin
from robvib.threat import L1, L2, LINF, LpThreatModel
from robvib.utils.art_config import create_art_config
from robvib.utils.notation import NORMS

SUPPORTED_ATTACKS = {
    "FastGradientMethod": AttackCapabilities(NORMS),
    "BasicIterativeMethod": AttackCapabilities((LINF,)),
    "ProjectedGradientDescent": AttackCapabilities(NORMS),
    "MomentumIterativeMethod": AttackCapabilities(NORMS),
    "AutoProjectedGradientDescent": AttackCapabilities((LINF, L2)),
    "AutoConjugateGradient": AttackCapabilities((LINF, L2)),
    "SquareAttack": AttackCapabilities(
        (LINF,), needs_gradients=False, requirements=Requirements(square_images=True)
    ),
    "HopSkipJump": AttackCapabilities((LINF, L2), is_minimization=True, needs_gradients=False),
    "BoundaryAttack": AttackCapabilities((L2,), is_minimization=True, needs_gradients=False),
    "DeepFool": AttackCapabilities((L2,), is_minimization=True),
    "NewtonFool": AttackCapabilities((L2,), is_minimization=True),
    "CarliniL2Method": AttackCapabilities((L2,), is_minimization=True),
    "CarliniLInfMethod": AttackCapabilities((LINF,), is_minimization=True),
    "ElasticNet": AttackCapabilities((L1,), is_minimization=True),
}
_L0_ATTACKS = ("CarliniL0Method", "PixelAttack", "SaliencyMapMethod")
_NON_LP_ATTACKS = ("AdversarialPatch", "SpatialTransformation", "Wasserstein")
UNSUPPORTED_ATTACKS = dict.fromkeys(_L0_ATTACKS + _NON_LP_ATTACKS, UNSUPPORTED_NORM_REASON) | {
    "AutoAttack": "is not the reference version; use --attacks autoattack"
}
RESERVED_ARGUMENTS = (
    *("eps", "norm", "targeted", "minimal", "random_eps", "loss", "adv_criterion", "loss_type"),
    *("batch_size", "verbose", "summary_writer"),
)


def _wrap_with_softmax(model: ToolkitModel, x: Tensor, y: Tensor) -> ToolkitModel:
    """The temperature prevents saturation, in which Newton steps stall or diverge."""
    with torch.no_grad():
        temperature = float(compute_margin(model(x), y).abs().max()) or 1.0
    return ToolkitModel(lambda x: (model(x) / temperature).softmax(1), x.device, model.class_count)


def load_attack_class(name: str) -> type[Attack]:
    """Return the adapter of the ART class `name`."""
    capabilities = get_capabilities("art", name, SUPPORTED_ATTACKS, UNSUPPORTED_ATTACKS)
    create_art_config()
    implementation = getattr(evasion, name)

    def attack_fn(
        model: ToolkitModel, x: Tensor, y: Tensor, threat: LpThreatModel, settings: dict
    ) -> Tensor:
        if name == "NewtonFool":
            # It compares the output with 1 / classes, so it needs probabilities.
            model = _wrap_with_softmax(model, x, y)
        classifier = to_art(model, tuple(x.shape[1:]), model.class_count, x.device)
        step_size = threat.compute_step_size(settings.get("max_iter", 1))
        if name.startswith("Auto"):
            # These adapt their step size, starting from 2 * eps.
            step_size = 2 * threat.eps
        arguments = settings | {"eps": threat.eps, "norm": threat.norm.order, "targeted": False}
        arguments["eps_step"] = settings.get("eps_step") or step_size
        arguments |= {"batch_size": len(x), "verbose": False}
        attack = implementation(classifier, **filter_arguments(implementation, arguments))
        labels = np.eye(model.class_count, dtype=np.float32)[y.cpu().numpy()]
        return torch.from_numpy(attack.generate(x.cpu().numpy(), labels))

    spec, toolkit = f"art:{name}", "adversarial-robustness-toolbox"
    return create_attack_class(
        spec, toolkit, capabilities, attack_fn, implementation, RESERVED_ARGUMENTS, "eps_step"
    )
