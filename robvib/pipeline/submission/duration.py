"""Predicts the time of a whole submission from the model's speed."""

import time
from collections.abc import Callable

import numpy as np
from torch import Tensor

from robvib.attacks.adapters.autoattack import ROBUST_IMAGE_FORWARDS, ROBUST_IMAGE_GRADIENTS
from robvib.attacks.base import select_gradient_model
from robvib.data.corruptions import CORRUPTIONS, SEVERITIES
from robvib.evaluators.context import EvaluationContext
from robvib.pipeline.submission.eligibility import Benchmark
from robvib.threat import LpThreatModel

# Enough images to use the device as one of AutoAttack's batches does.
TIMED_IMAGE_COUNT = {"cpu": 16, "cuda": 512}
# AutoAttack's gradients for any image, which its first stage computes.
FIRST_STAGE_GRADIENTS = 100


def _measure_seconds_per_image(run_batch: Callable[[Tensor], Tensor], x: Tensor) -> float:
    """The first call builds the kernels, and the copy to the CPU waits for the device."""
    run_batch(x).cpu()
    start_time = time.perf_counter()
    run_batch(x).cpu()
    return (time.perf_counter() - start_time) / len(x)


def _load_timed_images(context: EvaluationContext) -> Tensor:
    model = context.model
    count = min(model.reference_model.batch_size, TIMED_IMAGE_COUNT[model.device.type])
    return context.dataset.test[:count].x.to(model.device)


def estimate_corruption_seconds(context: EvaluationContext, benchmark: Benchmark) -> float:
    seconds = _measure_seconds_per_image(context.model.compute_logits, _load_timed_images(context))
    return seconds * benchmark.image_count * (1 + len(CORRUPTIONS) * len(SEVERITIES))


def estimate_autoattack_seconds(
    context: EvaluationContext, benchmark: Benchmark, robust_percentages: list[float]
) -> np.ndarray:
    """Return a time for each of `robust_percentages`. The audit's time is negligible beside it."""
    assert benchmark.eps is not None
    threat = LpThreatModel.parse(benchmark.threat, benchmark.eps)
    model = select_gradient_model(context.model, threat, float32=True)
    x = _load_timed_images(context)
    forward = _measure_seconds_per_image(model.compute_logits, x)
    gradient = _measure_seconds_per_image(lambda x: model.compute_logits_and_gradients(x)[1], x)
    robust_image = ROBUST_IMAGE_GRADIENTS * gradient + ROBUST_IMAGE_FORWARDS * forward
    per_image = np.interp(
        robust_percentages, [0, 100], [FIRST_STAGE_GRADIENTS * gradient, robust_image]
    )
    return benchmark.image_count * per_image
