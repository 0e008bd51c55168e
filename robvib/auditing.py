"""`robvib.audit` and `robvib.curve`: one attack on one model, with no cache and no files."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
import torch

from robvib.leaderboards.analysis.images import build_model_frame
from robvib.pipeline.in_memory import explain_flags, run_attack
from robvib.records.accuracies import compute_accuracies
from robvib.records.curves import RobustnessCurve, compute_curves
from robvib.records.schema import CurveDetails
from robvib.utils.errors import RobvibError, build_unknown_name_error
from robvib.utils.notation import parse_epsilon
from robvib.utils.passes import PASS_COUNTS, QUERIES

MODEL_OPTIONS = (
    "weights",
    "mean",
    "std",
    "preprocess",
    "restrict_classes",
    "prompt",
    "max_queries",
    "model_version",
)


@dataclass(frozen=True)
class AuditResult:
    """Accuracies and the confidence interval are in percent. `flags` maps flags to explanations."""

    accuracy: float
    interval: tuple[float, float]
    clean_accuracy: float
    flags: dict[str, str]
    # Shape (N,): 1 or 0, or for a stochastic model the fraction of correct calls.
    survived: np.ndarray = field(repr=False)
    # Shape (N, C, H, W): the adversarial example where there is one, else the clean image.
    adversarial: torch.Tensor = field(repr=False)
    # One row for each image, weakest first, with the columns of `<dataset>_images.csv`.
    images: pd.DataFrame = field(repr=False)
    # The number of images that a deployed function received in all; 0 for any other model.
    queries: int = 0


def audit(
    model: Any,
    x: Any,
    y: Any = None,
    eps: str | float | None = None,
    norm: str = "Linf",
    *,
    device: str | torch.device | None = None,
    seed: int = 0,
    effort: int = 1,
    surrogate: Any = None,
    **model_options: Any,
) -> AuditResult:
    """Measure the robust accuracy of a model that maps images in [0, 1] to logits.

    `model` is any trained model that `bench` takes, and `model_options` are those of its options
    that describe one, such as `weights`, `mean` and `std`. A function from a NumPy batch to scores
    or labels takes its gradients from the module `surrogate`, and has the option `max_queries`.

    `x` has shape (N, C, H, W) and `y` has shape (N,), or `x` alone is a torch `Dataset` or a
    `DataLoader`. `eps` bounds the perturbation's `norm` on the [0, 1] scale, as 0.3 or "8/255".
    `effort` multiplies the attack's compute. No files are left behind.
    """
    if eps is None:
        raise RobvibError('audit requires eps, such as eps="8/255"; curve needs none')
    options: dict[str, Any] = {"eps": [eps], "norm": norm, "device": device}
    options["surrogate"], start_query_count = surrogate, PASS_COUNTS[QUERIES]
    options |= _check_model_options(model_options)
    results, x_adv, observations = run_attack(model, x, y, "audit", seed, effort, **options)
    clean, robust, _ = accuracies = compute_accuracies(results)
    assert robust.correct is not None
    accuracy, low, high = robust.estimate
    flags, survived = explain_flags(robust.flags, observations), robust.correct.astype(np.float32)
    images = build_model_frame(results, accuracies)
    queries = PASS_COUNTS[QUERIES] - start_query_count
    return AuditResult(accuracy, (low, high), clean.value, flags, survived, x_adv, images, queries)


@dataclass(frozen=True)
class CurveResult:
    """The median perturbation distance, its confidence interval, and each image's distance."""

    median: float
    interval: tuple[float, float]
    flags: dict[str, str]
    # Shape (N,): 0 if the clean image is misclassified, and infinite if no attack succeeded.
    distances: np.ndarray = field(repr=False)
    # Shape (N, C, H, W): the closest adversarial example where there is one, else the clean image.
    adversarial: torch.Tensor = field(repr=False)
    # One row for each image, weakest first, with the columns of `<dataset>_images.csv`.
    images: pd.DataFrame = field(repr=False)
    _curve: RobustnessCurve = field(repr=False)
    # The estimated fraction by which further search would still lower the distances.
    search_slack: float = 0.0
    # The number of images that a deployed function received in all; 0 for any other model.
    queries: int = 0

    def accuracy(self, eps: str | float) -> float:
        """Return the robust accuracy at `eps`, in percent."""
        return 100 * float(self._curve.evaluate_at(parse_epsilon(self._curve.norm, eps)).mean())


def curve(
    model: Any,
    x: Any,
    y: Any = None,
    norm: str = "Linf",
    *,
    device: str | torch.device | None = None,
    seed: int = 0,
    effort: int = 1,
    surrogate: Any = None,
    **model_options: Any,
) -> CurveResult:
    """Find each image's minimum-norm adversarial example, and so the accuracy at every eps.

    The parameters are `audit`'s.
    """
    options: dict[str, Any] = {"norm": norm, "device": device}
    options["surrogate"], start_query_count = surrogate, PASS_COUNTS[QUERIES]
    options |= _check_model_options(model_options)
    results, x_adv, observations = run_attack(model, x, y, "curve", seed, effort, **options)
    if not (curves := compute_curves(results)):
        raise RobvibError("the model misclassifies all of these images, so it has no curve")
    result = curves[0]
    assert result.distances is not None
    median, low, high = result.median
    flags = explain_flags(result.flags, observations)
    details = [record.details for record in results.records]
    slack = max((d.search_slack for d in details if isinstance(d, CurveDetails)), default=0.0)
    images = build_model_frame(results, compute_accuracies(results))
    queries = PASS_COUNTS[QUERIES] - start_query_count
    return CurveResult(
        median, (low, high), flags, result.distances, x_adv, images, result, slack, queries
    )


def _check_model_options(options: dict[str, Any]) -> dict[str, Any]:
    for name in options.keys() - set(MODEL_OPTIONS):
        raise build_unknown_name_error("option", name, MODEL_OPTIONS)
    return options
