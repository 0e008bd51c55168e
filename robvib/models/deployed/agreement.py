"""Measures how closely a surrogate's decision boundary matches a deployed function's.

From each image, a path follows the surrogate's gradients across its boundary. Bisection finds the
point of that path at which the function's decision changes, where a perfect surrogate has margin 0.
This needs only the function's labels, and so does not depend on the scale of its scores.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from robvib.models.batched import BatchedModel
from robvib.models.margins import compute_margin, compute_margin_gradient, is_correct
from robvib.threat import broadcast_per_image, mask_box_constraints

IMAGE_COUNT, BISECTION_STEPS = 24, 10
MAX_PATH_STEPS, MAX_STEP_SIZE = 16, 0.1
# A path aims at minus this fraction of the median clean margin, and may end at half of it.
PATH_DEPTH = 0.6
ERROR_QUANTILE = 0.9
# The largest `relative_error` of a surrogate that gives a rank.
MAX_RELATIVE_ERROR = 0.15
# The same for a function that returns only labels, whose gradient cannot be estimated. A sensitive
# term that costs several points of accuracy errs by only 2% on the paths, as int8 rounding does.
MAX_LABEL_ERROR = 0.01
PIXEL_LEVELS = 255


class Agreement(NamedTuple):
    """Both margins are the surrogate's."""

    # The `ERROR_QUANTILE` of the absolute margins on the function's boundary.
    margin_error: float
    median_clean_margin: float
    image_count: int

    @property
    def relative_error(self) -> float:
        return self.margin_error / max(self.median_clean_margin, 1e-30)

    @property
    def is_sufficient(self) -> bool:
        return self.relative_error <= MAX_RELATIVE_ERROR

    def describe(self, max_error: float) -> str:
        return (
            f"on the function's decision boundary, the surrogate's margin errs by up to "
            f"{self.relative_error:.1%} of its clean margin for {ERROR_QUANTILE:.0%} of "
            f"{self.image_count} images; a rank allows {max_error:.0%}"
        )


@torch.no_grad()
def measure_agreement(function: BatchedModel, surrogate: BatchedModel, x: Tensor) -> Agreement:
    """Compare the models near the images `x`, with `BISECTION_STEPS + 1` queries for each."""
    y, logits = function.compute_logits(x).argmax(1), surrogate.compute_logits(x)
    clean_margin = float(compute_margin(logits, logits.argmax(1)).median())
    delta = _cross_boundary(surrogate, x, y, compute_margin(logits, y), clean_margin) - x
    dither = torch.rand_like(x)

    def get_points(fractions: Tensor) -> Tensor:
        # Randomly rounded to 8 bits, so that a runtime's own 8-bit input is no disagreement.
        levels = (broadcast_per_image(fractions) * delta * PIXEL_LEVELS + dither).floor()
        return (x + levels / PIXEL_LEVELS).clamp(0, 1)

    fractions = x.new_zeros(len(x))
    for step in range(1, BISECTION_STEPS + 1):
        larger = fractions + 0.5**step
        is_unchanged = is_correct(function.compute_logits(get_points(larger)), y)
        fractions = larger.where(is_unchanged, fractions)
    errors = compute_margin(surrogate.compute_logits(get_points(fractions)), y)
    # A path that crosses neither boundary shows nothing, but most paths must show something.
    is_measured = (fractions < 1 - 0.5**BISECTION_STEPS) | (errors < 0)
    errors = errors[is_measured] if is_measured.float().mean() >= 0.5 else errors
    error = errors.abs().nan_to_num(math.inf).quantile(ERROR_QUANTILE, interpolation="higher")
    return Agreement(float(error), clean_margin, len(errors))


def _cross_boundary(
    model: BatchedModel, x: Tensor, y: Tensor, margins: Tensor, clean_margin: float
) -> Tensor:
    """Return points beyond the boundary, from the Linf steps of DeepFool with an overshoot."""
    points, indices = x.clone(), torch.arange(len(x), device=x.device)
    target = -PATH_DEPTH * clean_margin

    def take_step(points: Tensor, y: Tensor, margins: Tensor) -> Tensor:
        direction = -compute_margin_gradient(model, points, y)
        slopes = mask_box_constraints(direction, points).abs().sum((1, 2, 3))
        sizes = ((margins - target) / slopes.clamp_min(1e-30)).clamp(max=MAX_STEP_SIZE)
        # The function may depend on pixels that the surrogate ignores.
        signs = direction.where(direction != 0, torch.randn_like(points)).sign()
        return (points + broadcast_per_image(sizes) * signs).clamp(0, 1)

    for _ in range(MAX_PATH_STEPS):
        indices, margins = indices[margins > target / 2], margins[margins > target / 2]
        if not len(indices):
            break
        points[indices] = model.map_batches(take_step, points[indices], y[indices], margins)
        margins = compute_margin(model.compute_logits(points[indices]), y[indices])
    return points
