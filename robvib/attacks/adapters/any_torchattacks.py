"""Adapts `torchattacks:Class` and users' subclasses of `torchattacks.Attack`."""

from typing import Any

import torch
from torch import Tensor
lazy import torchattacks

from robvib.attacks.adapters.adapter import (
    AttackCapabilities,
    ToolkitModel,
    create_attack_class,
    filter_arguments,
    get_capabilities,
)
from robvib.attacks.adapters.carlini_wagner import CW
from robvib.attacks.adapters.requirements import Requirements
from robvib.attacks.base import Attack
from robvib.threat import L1, L2, LINF, LpThreatModel
from robvib.utils.notation import NORMS

_SIGN_GRADIENT_ATTACKS = (
    *("FGSM", "BIM", "RFGSM", "PGD", "EOTPGD", "FFGSM", "TPGD", "MIFGSM", "UPGD"),
    *("Jitter", "NIFGSM", "SINIFGSM", "VMIFGSM", "VNIFGSM"),
)
SUPPORTED_ATTACKS = dict.fromkeys(_SIGN_GRADIENT_ATTACKS, AttackCapabilities((LINF,))) | {
    "PGDL2": AttackCapabilities((L2,)),
    "DIFGSM": AttackCapabilities((LINF,), requirements=Requirements(square_images=True)),
    "TIFGSM": AttackCapabilities(
        (LINF,), requirements=Requirements(square_images=True, channel_count=3)
    ),
    # The DLR loss reads the third largest logit, and its targeted variant the fourth.
    "APGD": AttackCapabilities((LINF, L2), requirements=Requirements(min_logit_count=3)),
    "APGDT": AttackCapabilities((LINF, L2), requirements=Requirements(min_logit_count=4)),
    "FAB": AttackCapabilities((LINF, L2)),
    # At these image sizes, the tiles of its L2 start point extend beyond the image.
    "Square": AttackCapabilities(
        (LINF, L2),
        needs_gradients=False,
        requirements=Requirements(square_images=True, excluded_sides=(12, 14, 18, 19, 24)),
    ),
    "CW": AttackCapabilities((L2,), is_minimization=True),
    "DeepFool": AttackCapabilities((L2,), is_minimization=True),
    "EADL1": AttackCapabilities((L1,), is_minimization=True),
    "EADEN": AttackCapabilities((L1,), is_minimization=True),
}
_L0_REASON = "counts the changed pixels (L0), and robvib has Linf, L2 and L1"
UNSUPPORTED_ATTACKS = dict.fromkeys(("JSMA", "OnePixel", "Pixle", "SparseFool"), _L0_REASON) | {
    "AutoAttack": "takes 10 steps where AutoAttack takes 100; use --attacks autoattack",
    "MultiAttack": "is a list of attacks; give them to --attacks, and read the worst case",
    "LGV": "needs training data",
    "GN": "has no eps",
    "VANILA": "changes nothing",
}
RESERVED_ARGUMENTS = ("eps", "norm", "n_classes", "seed", "verbose")


def load_attack_class(name: str) -> type[Attack]:
    """Return the adapter of the torchattacks class `name`."""
    capabilities = get_capabilities("torchattacks", name, SUPPORTED_ATTACKS, UNSUPPORTED_ATTACKS)
    if name == "CW":
        # With torchattacks' fixed c, it finds no adversarial example on many models.
        return type(name, (CW,), {"name": "torchattacks:CW", "label": "CW"})
    implementation = getattr(torchattacks, name)
    return adapt_torchattacks_class(f"torchattacks:{name}", implementation, capabilities)


def is_torchattacks_class(value: Any) -> bool:
    """Whether `value` is a subclass of `torchattacks.Attack`, without importing torchattacks."""
    bases = getattr(value, "__mro__", ())
    return any(base.__module__ == "torchattacks.attack" for base in bases)


def _get_inherited_requirements(implementation: type) -> Requirements:
    for base in implementation.__mro__:
        if base.__module__.startswith("torchattacks.") and base.__name__ in SUPPORTED_ATTACKS:
            return SUPPORTED_ATTACKS[base.__name__].requirements
    return Requirements()


def adapt_torchattacks_class(
    name: str, implementation: type, capabilities: AttackCapabilities | None = None
) -> type[Attack]:
    """Return an `Attack` called `name` that runs the torchattacks class `implementation`.

    Without `capabilities`, a class that takes no `eps` is treated as a minimization attack.
    """
    capabilities = capabilities or AttackCapabilities(
        NORMS,
        is_minimization=not filter_arguments(implementation, {"eps": 0}),
        requirements=_get_inherited_requirements(implementation),
    )

    def attack_fn(
        model: ToolkitModel, x: Tensor, y: Tensor, threat: LpThreatModel, settings: dict
    ) -> Tensor:
        arguments = {"eps": threat.eps, "norm": str(threat.norm), "n_classes": model.class_count}
        # With their default seed, some would repeat the same noise in every batch.
        arguments |= {"seed": int(torch.randint(2**31, ())), "verbose": False}
        step_size = settings.get("alpha") or threat.compute_step_size(settings.get("steps", 1))
        arguments = filter_arguments(implementation, settings | arguments | {"alpha": step_size})
        return implementation(model, **arguments)(x, y)

    return create_attack_class(
        name, "torchattacks", capabilities, attack_fn, implementation, RESERVED_ARGUMENTS, "alpha"
    )
