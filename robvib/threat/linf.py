"""The Linf norm: the largest absolute value of a perturbation."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from robvib.threat.norm import Norm, Radius


class LinfNorm(Norm):
    order, dual_order = math.inf, 1

    def get_steepest_direction(self, gradient: Tensor) -> Tensor:
        return gradient.sign()

    def compute_step(self, velocity: Tensor, position: Tensor, eps: Radius) -> Tensor:
        # Pixels are constrained independently, so those at a bound need no masking.
        return eps * velocity.sign()

    def build_projector(self, eps: Radius, x: Tensor) -> Callable[[Tensor], Tensor]:
        low, high = (x - eps).clamp(min=0), (x + eps).clamp(max=1)
        return lambda candidate: candidate.clamp(low, high)

    def sample_point(self, eps: Radius, x: Tensor) -> Tensor:
        return (x + eps * (2 * torch.rand_like(x) - 1)).clamp(0, 1)

    def scale_square_update(self, signs: Tensor, strength: Tensor) -> Tensor:
        return 2 * signs
