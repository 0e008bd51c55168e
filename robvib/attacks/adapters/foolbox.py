"""Adapts `foolbox:Class`. Foolbox's step sizes are already relative to eps."""

from torch import Tensor
lazy import foolbox

from robvib.attacks.adapters.adapter import (
    UNSUPPORTED_NORM_REASON,
    AttackCapabilities,
    ToolkitModel,
    create_attack_class,
    get_capabilities,
)
from robvib.attacks.base import Attack
from robvib.threat import L1, L2, LINF, LpThreatModel
from robvib.utils.extras import require_extra

_GRADIENT_ATTACK_FAMILIES = (
    *("PGD", "AdamPGD", "ProjectedGradientDescentAttack", "BasicIterativeAttack"),
    *("FastGradientAttack", "MomentumIterativeFastGradientMethod"),
)
_MINIMIZATION_ATTACKS = {
    LINF: "LinfDeepFoolAttack LInfFMNAttack",
    L2: "L2DeepFoolAttack L2FMNAttack DDNAttack L2CarliniWagnerAttack NewtonFoolAttack",
    L1: "L1FMNAttack EADAttack",
}
SUPPORTED_ATTACKS = {
    f"{norm}{family}": AttackCapabilities((norm,))
    for norm in (LINF, L2, L1)
    for family in _GRADIENT_ATTACK_FAMILIES
} | {
    **dict.fromkeys(("FGSM", "PGD", "MIFGSM"), AttackCapabilities((LINF,))),
    "FGM": AttackCapabilities((L2,)),
    "SparseL1DescentAttack": AttackCapabilities((L1,)),
    "LinfRepeatedAdditiveUniformNoiseAttack": AttackCapabilities((LINF,), needs_gradients=False),
    "L2ClippingAwareRepeatedAdditiveGaussianNoiseAttack": AttackCapabilities(
        (L2,), needs_gradients=False
    ),
    **{
        name: AttackCapabilities((norm,), is_minimization=True)
        for norm, names in _MINIMIZATION_ATTACKS.items()
        for name in names.split()
    },
    **dict.fromkeys(
        ("HopSkipJumpAttack", "BoundaryAttack"),
        AttackCapabilities((L2,), is_minimization=True, needs_gradients=False),
    ),
}
_NON_LP_ATTACKS = ("L0FMNAttack", "L0BrendelBethgeAttack", "PointwiseAttack", "SpatialAttack")
UNSUPPORTED_ATTACKS = dict.fromkeys(_NON_LP_ATTACKS, UNSUPPORTED_NORM_REASON)
RESERVED_ARGUMENTS = ("init_attack", "tensorboard", "constraint")


def load_attack_class(name: str) -> type[Attack]:
    """Return the adapter of the Foolbox class `name`."""
    capabilities = get_capabilities("foolbox", name, SUPPORTED_ATTACKS, UNSUPPORTED_ATTACKS)
    require_extra("foolbox", "foolbox", "Foolbox's attacks")
    implementation = getattr(foolbox.attacks, name)

    def attack_fn(
        model: ToolkitModel, x: Tensor, y: Tensor, threat: LpThreatModel, settings: dict
    ) -> Tensor:
        wrapped = foolbox.PyTorchModel(model, bounds=(0, 1), device=x.device)
        eps = None if capabilities.is_minimization else threat.eps
        _, clipped, _ = implementation(**settings)(wrapped, x, y, epsilons=eps)
        return clipped

    return create_attack_class(
        f"foolbox:{name}", "foolbox", capabilities, attack_fn, implementation, RESERVED_ARGUMENTS
    )
