"""The L1 norm: the sum of a perturbation's absolute values."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from robvib.threat.norm import Norm, Radius, mask_box_constraints

# One step for each bit of a float32 significand.
BISECTION_STEPS = 24


class L1Norm(Norm):
    order, dual_order = 1, math.inf

    def get_steepest_direction(self, gradient: Tensor) -> Tensor:
        direction = gradient.sign() * (gradient.abs() == self.compute_dual_norm(gradient))
        return direction / self.compute_norm(direction).clamp_min(1)

    def compute_step(self, velocity: Tensor, position: Tensor, eps: Radius) -> Tensor:
        # The steepest direction changes one pixel. This step is dense; the projection sparsifies.
        max_velocity = self.compute_dual_norm(mask_box_constraints(velocity, position)).clamp_min(
            1e-3
        )
        return (velocity / max_velocity).clamp(-1.5, 1.5) * 2 * eps / (1 + eps)

    def build_projector(self, eps: Radius, x: Tensor) -> Callable[[Tensor], Tensor]:
        """Euclidean projection onto the ball's intersection with [0, 1] (Croce and Hein, 2021).

        It soft-thresholds the perturbation and clips it to [0, 1]. Bisection finds the threshold.
        """

        def project(candidate: Tensor) -> Tensor:
            delta = candidate - x
            magnitude, limit, zero = delta.abs(), (1 - x).where(delta > 0, x), x.new_zeros(())
            threshold = self.compute_dual_norm(magnitude)
            step = threshold.clone()
            for _ in range(BISECTION_STEPS):
                lower = threshold - step
                distance = (magnitude - lower).clamp_(zero, limit).sum((1, 2, 3), keepdim=True)
                threshold = lower.where(distance <= eps, threshold).clamp_min_(0)
                step /= 2
            return (x + delta.sign() * (magnitude - threshold).clamp_(zero, limit)).clamp_(0, 1)

        return project

    def scale_square_update(self, signs: Tensor, strength: Tensor) -> Tensor:
        return signs / self.compute_norm(signs).clamp_min(1) * torch.exp(-2 * strength)
