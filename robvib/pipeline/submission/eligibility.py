"""RobustBench's leaderboards, and its rules for the data and the model of an entry."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from robvib.attacks.adapters.autoattack import is_dynamic
from robvib.data import Dataset
from robvib.data.preprocessing import parse_preprocessing
from robvib.evaluators.context import EvaluationContext
from robvib.leaderboards.external_results import ROBUSTBENCH_EPS
from robvib.models.batched import BatchedModel
from robvib.pipeline.plan import Plan
from robvib.records.flags import EXPLANATIONS
from robvib.utils.errors import RobvibError
from robvib.utils.notation import parse_norm

CORRUPTIONS = "corruptions"
TEST_IMAGES, IMAGENET_IMAGES = 10_000, 5_000
PREPROCESSINGS = ("Res256Crop224", "BicubicRes256Crop224", "Res224", "Crop288")
GRADIENT_IMAGES = 128
DETERMINISM_RULE = "RobustBench admits only deterministic models"
GRADIENT_RULE = "RobustBench admits only models with non-zero gradients"
INELIGIBILITY_REASONS = {
    "random": DETERMINISM_RULE,
    "batch_dependent": DETERMINISM_RULE,
    "stateful": DETERMINISM_RULE,
    "no_gradient": GRADIENT_RULE,
    "dynamic": "RobustBench admits no optimization at inference",
}


@dataclass(frozen=True)
class Benchmark:
    """One of RobustBench's leaderboards. `threat` is Linf, L2 or corruptions."""

    dataset: str
    threat: str

    @classmethod
    def select(cls, dataset: Any, threat: str) -> Benchmark:
        """Raises `RobvibError` if RobustBench has no such leaderboard."""
        threat = CORRUPTIONS if threat.lower() == CORRUPTIONS else parse_norm(threat)
        name = getattr(dataset, "name", str(dataset))
        threats = {key: [*norms, CORRUPTIONS] for key, norms in ROBUSTBENCH_EPS.items()}
        if threat not in threats.get(name, ()):
            choices = "; ".join(f"{key}: {', '.join(value)}" for key, value in threats.items())
            raise RobvibError(f"not eligible: no {threat} leaderboard for {name} ({choices})")
        return cls(name, threat)

    @property
    def is_corruptions(self) -> bool:
        return self.threat == CORRUPTIONS

    @property
    def is_imagenet(self) -> bool:
        return self.dataset == "imagenet"

    @property
    def eps(self) -> str | None:
        return ROBUSTBENCH_EPS[self.dataset].get(self.threat)

    @property
    def image_count(self) -> int:
        return IMAGENET_IMAGES if self.is_imagenet else TEST_IMAGES

    def check_image_count(self, count: int) -> None:
        if count != self.image_count:
            raise RobvibError(
                f"not eligible: an entry needs all {self.image_count:,} test images, not {count:,}"
            )


def check_plan(plan: Plan) -> None:
    """Raise `RobvibError` if an option of `plan` makes its results unfit for an entry."""
    if len(plan.entries) != 1 or plan.request.seeds != 1:
        raise RobvibError("an entry describes one model with one seed")
    if plan.request.restrict_classes:
        raise RobvibError("not eligible: RobustBench counts every output as a possible mistake")
    if any(each.record_kind == "corruption_generated" for each in plan.metric_evaluators):
        raise RobvibError("not eligible: RobustBench ranks the official corruptions only")


def get_preprocessing_name(dataset: Dataset) -> str:
    """RobustBench supports four by name, and reads a timm model's from its configuration."""
    actual = dataset.preprocessing
    if name := next((name for name in PREPROCESSINGS if parse_preprocessing(name) == actual), None):
        return name
    if actual and actual.key.startswith("timm"):
        return actual.key
    raise RobvibError(
        "not eligible: RobustBench takes timm's preprocessing, or --preprocess with one of "
        + ", ".join(PREPROCESSINGS)
    )


def check_flags(flags: Collection[str]) -> None:
    for flag in sorted(INELIGIBILITY_REASONS.keys() & flags):
        raise RobvibError(f"not eligible: {INELIGIBILITY_REASONS[flag]}, and {EXPLANATIONS[flag]}")


def check_model(context: EvaluationContext) -> bool:
    """Raise `RobvibError` if the model is ineligible; return whether any image lacks a gradient."""
    check_flags(context.diagnostics)
    model = context.model.reference_model
    check_flags(["dynamic"] * is_dynamic(model))
    x = context.dataset.test[:GRADIENT_IMAGES].x.to(context.model.device)
    lacks_gradient = _find_zero_gradients(model, x)
    if lacks_gradient.all():
        raise RobvibError(
            f"not eligible: {GRADIENT_RULE}, and AutoAttack's DLR loss has none for any of "
            f"{len(x)} images"
        )
    return bool(lacks_gradient.any())


def _find_zero_gradients(model: BatchedModel, x: Tensor) -> Tensor:
    """For each image of `x`, whether the targeted DLR loss has a zero gradient.

    This is AutoAttack's test. Unlike the cross-entropy, DLR does not saturate at large logits.
    """

    def has_zero_gradient(x: Tensor) -> Tensor:
        with torch.enable_grad():
            x = x.clone().requires_grad_()
            first, second, third, fourth = model(x).topk(4).values.T
            loss = (second - first) / (first - (third + fourth) / 2 + 1e-12)
            (gradient,) = torch.autograd.grad(loss.sum(), x)
        return (gradient.nan_to_num(0.0) == 0).flatten(1).all(1)

    return model.map_batches(has_zero_gradient, x)
