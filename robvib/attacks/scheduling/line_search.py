"""Locates the decision boundary along one direction from each image."""

import math

import torch
from torch import Tensor

from robvib.models.batched import BatchedModel
from robvib.models.margins import (
    compute_class_margins,
    compute_margin,
    compute_margin_gradient,
    compute_margin_with_tolerance,
)
from robvib.threat import Norm, broadcast_per_image, mask_box_constraints

# The relative precision of a perturbation distance.
RESOLUTION = 3e-4
SECANT_STEPS = 4


def scale_perturbations(x: Tensor, delta: Tensor, scales: Tensor) -> Tensor:
    """Return `x + scales * delta` clipped to [0, 1]. `scales` is a scalar or (N,)."""
    return (x + broadcast_per_image(scales) * delta).clamp(0, 1)


def estimate_linear_distances(
    model: BatchedModel, x: Tensor, y: Tensor, norm: Norm, margins: Tensor | None = None
) -> Tensor:
    """Return (N,) margins over dual gradient norms, as in DeepFool (Moosavi-Dezfooli et al., 2016).

    They are at most an eighth of the largest distance, the one value returned without gradients.
    """
    max_estimate = x.new_tensor([norm.get_max_distance(x) / 8])
    if not model.is_differentiable:
        return max_estimate

    def compute_gradient_norms(x: Tensor, y: Tensor) -> Tensor:
        direction = mask_box_constraints(-compute_margin_gradient(model, x, y), x)
        return norm.compute_dual_norm(direction).flatten()

    margins = compute_margin(model.compute_logits(x), y) if margins is None else margins
    estimates = margins.abs() / model.map_batches(compute_gradient_norms, x, y)
    return estimates.fmin(max_estimate).clamp_min(1e-7)


@torch.enable_grad()
def estimate_class_distances(
    model: BatchedModel, x: Tensor, y: Tensor, norm: Norm, points: Tensor, classes: Tensor
) -> Tensor:
    """Return the distances from `x` to the (N, K) `classes`, with `model` linearized at `points`.

    The class that is nearest at a point gets infinity: a descent has already optimized it.
    """
    delta, points = points - x, points.clone().requires_grad_()
    all_margins = compute_class_margins(model(points), y)
    distances = []
    # The classes share the forward pass.
    for margins in all_margins.gather(1, classes).T:
        gradient = torch.autograd.grad(margins.sum(), points, retain_graph=True)[0]
        clean_margins = margins.detach() - (gradient * delta).sum((1, 2, 3))
        slopes = norm.compute_dual_norm(mask_box_constraints(-gradient, x)).flatten()
        distances.append(clean_margins / slopes)
    is_nearest = classes == all_margins.argmin(1, keepdim=True)
    return torch.stack(distances, 1).nan_to_num(math.inf).masked_fill(is_nearest, math.inf)


def find_boundary_scales(
    model: BatchedModel,
    x: Tensor,
    y: Tensor,
    delta: Tensor,
    clean_margins: Tensor,
    limits: Tensor,
    rounding_error: float,
) -> tuple[Tensor, Tensor]:
    """Search each perturbation `delta` for the boundary by the secant method, up to (N,) `limits`.

    Return the (N,) smallest multiples that were misclassified by more than `rounding_error`,
    or 1 where none was, and a mask of the images that have one.
    """
    best, indices = torch.full_like(limits, math.inf), torch.arange(len(x), device=x.device)
    last_scales, last_margins = torch.zeros_like(limits), clean_margins
    scales = torch.ones_like(limits)
    for _ in range(SECANT_STEPS):
        logits = model.compute_logits(scale_perturbations(x[indices], delta[indices], scales))
        margins = compute_margin_with_tolerance(logits, y[indices], rounding_error)
        best[indices] = best[indices].fmin(scales.where(margins < 0, math.inf))
        slopes = ((last_margins - margins) / (scales - last_scales)).clamp_min(1e-30)
        roots = (scales + margins / slopes).clamp(scales / 8, scales * 2) + RESOLUTION / 2 * scales
        can_improve = roots < best[indices].fmin(limits[indices]) * (1 - RESOLUTION / 2)
        indices, last_scales = indices[can_improve], scales[can_improve]
        last_margins, scales = margins[can_improve], roots[can_improve]
        if not len(indices):
            break
    return best.nan_to_num(posinf=1.0), best.isfinite()
