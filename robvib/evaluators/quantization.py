"""Moves adversarial examples onto the 8-bit grid of image files. Plain rounding undoes many."""

import math

import torch
from torch import Tensor

from robvib.data.dataset import to_float
from robvib.evaluators.predictions import find_wrong_classes
from robvib.models.margins import compute_correct_rate
from robvib.models.protocols import Model
from robvib.threat import LINF, LpThreatModel, broadcast_per_image

# The multiples of a perturbation that are rounded in turn, until one is adversarial.
SCALES = (1, 1.02, 1.05, 1.1, 1.2, 1.35, 1.5, 1.75, 2, 2.5, 3, 4, 6, 8)
# In grey levels. A smaller perturbation would round to nothing.
MIN_PEAK = 0.501
# In grey levels: covers the float32 error of a pixel, and is within that of `threat.verify`.
LEVEL_TOLERANCE = 1e-4
BISECTION_STEPS = 12


def quantize_examples(
    model: Model, x: Tensor, x_adv: Tensor, y: Tensor, threat: LpThreatModel
) -> tuple[Tensor, Tensor]:
    """Return N uint8 images near `x_adv`, and which of them `verify_examples` accepts."""
    delta = 255 * (x_adv - x)
    delta *= (MIN_PEAK / LINF.compute_norm(delta).clamp_min(1e-12)).clamp_min(1)
    pixels = torch.zeros_like(x, dtype=torch.uint8)
    is_adversarial = torch.zeros(len(x), dtype=torch.bool, device=x.device)
    for scale in SCALES:
        if not len(indices := (~is_adversarial).nonzero()[:, 0]):
            break
        candidates = _round_within(x[indices], scale * delta[indices], threat)
        # At the edge of the budget, a larger scale may give the same image again.
        is_new = (candidates != pixels[indices]).flatten(1).any(1) | (scale == SCALES[0])
        pixels[indices] = candidates
        if len(indices := indices[is_new]):
            arguments = x[indices], to_float(pixels[indices]), y[indices]
            is_adversarial[indices] = verify_examples(model, *arguments, threat)[0]
    return pixels, is_adversarial


def verify_examples(
    model: Model, x: Tensor, x_adv: Tensor, y: Tensor, threat: LpThreatModel
) -> tuple[Tensor, Tensor]:
    """Return which of `x_adv` are in `threat` and wrong in every pass, and their classes."""
    logits = model.sample_scoring_logits(x_adv)
    is_adversarial = threat.verify(x, x_adv) & (compute_correct_rate(logits, y) == 0)
    return is_adversarial, find_wrong_classes(logits, y)


def _round_within(x: Tensor, delta: Tensor, threat: LpThreatModel) -> Tensor:
    """Round `255 * x + delta` to uint8, with `delta` reduced where `threat` requires it."""
    levels = 255 * x

    def round_scaled(scale: Tensor | float) -> Tensor:
        return (levels + scale * delta).round().clamp(0, 255).to(torch.uint8)

    if math.isinf(threat.eps):
        return round_scaled(1)
    if threat.norm == LINF:
        radius = 255 * threat.eps + LEVEL_TOLERANCE
        low, high = (levels - radius).ceil().clamp(min=0), (levels + radius).floor()
        return round_scaled(1).float().clamp(low, high).clamp(0, 255).to(torch.uint8)
    # The norm after rounding rises with the scale, so bisection finds the largest valid one.
    low = broadcast_per_image(threat.verify(x, to_float(round_scaled(1)))).float()
    for step in range(1, BISECTION_STEPS + 1):
        middle = (low + 0.5**step).clamp(max=1)
        is_valid = threat.verify(x, to_float(round_scaled(middle)))
        low = middle.where(broadcast_per_image(is_valid), low)
    return round_scaled(low)
