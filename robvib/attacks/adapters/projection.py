"""Shrinking a minimum-norm attack's perturbation by projection onto smaller balls."""

import torch
from torch import Tensor

from robvib.attacks.scheduling.minimum_norm_objective import refine_to_boundary
from robvib.models.evaluated import EvaluatedModel
from robvib.threat import Norm, broadcast_per_image

RADIUS_COUNT = 32
BISECTION_COUNT = 10


def shrink_perturbation(
    model: EvaluatedModel, x: Tensor, y: Tensor, candidates: Tensor, norm: Norm
) -> Tensor:
    """Return the closest adversarial example among each perturbation's multiples and projections.

    `x`, `candidates` and the result are N x C x H x W, and `y` has N labels. At a fixed eps,
    Foolbox clips a larger perturbation to the ball and checks it again. Under Linf that keeps far
    more of it than scaling does.
    """
    scaled = refine_to_boundary(model, x, y, candidates, norm)
    if model.is_stochastic:
        return scaled

    def is_adversarial(images: Tensor) -> Tensor:
        return broadcast_per_image(model.compute_selection_score(images, y)[1])

    def project(radii: Tensor) -> Tensor:
        return norm.build_projector(radii, x)(candidates)

    scaled_norms = norm.compute_norm(scaled - x).where(is_adversarial(scaled), torch.inf)
    radii = scaled_norms.minimum(norm.compute_norm(candidates - x))
    # Success is not monotonic in the radius, so a scan precedes the bisection.
    step = radii / RADIUS_COUNT
    for index in range(RADIUS_COUNT - 1, 0, -1):
        radii = (index * step).where(is_adversarial(project(index * step)), radii)
    for _ in range(BISECTION_COUNT):
        step = step / 2
        radii = (radii - step).where(is_adversarial(project(radii - step)), radii)
    projected = refine_to_boundary(model, x, y, project(radii), norm)
    is_smaller = is_adversarial(projected) & (norm.compute_norm(projected - x) < scaled_norms)
    return projected.where(is_smaller, scaled)
