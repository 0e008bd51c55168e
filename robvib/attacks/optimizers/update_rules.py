"""Rules that convert a descent direction into a step.

Their state changes in place, so that a step can be captured in a CUDA graph. `direction` and
`point` have shape (N, C, H, W), `radius` (N, 1, 1, 1), and `step_size` is a multiple of `radius`.
"""

import torch
from torch import Tensor

from robvib.threat import Norm


class MomentumUpdate:
    """Steepest descent under `norm`, along the accumulated gradient (Dong et al., 2018)."""

    def __init__(self, momentum: float, norm: Norm, x: Tensor) -> None:
        self.momentum, self.norm, self.velocity = momentum, norm, torch.zeros_like(x)

    def __call__(
        self, direction: Tensor, point: Tensor, step_size: Tensor, radius: Tensor
    ) -> Tensor:
        self.velocity.mul_(self.momentum).add_(direction)
        return step_size * self.norm.compute_step(self.velocity, point, radius)


class AdaptiveUpdate:
    """For Linf: divides each pixel's gradient by its recent mean magnitude, as RMSProp does.

    Unlike a sign step, this moves a pixel less once its gradient approaches zero.
    """

    def __init__(self, decay: float, x: Tensor) -> None:
        self.decay, self.magnitudes, self.weight = decay, torch.zeros_like(x), x.new_zeros(())

    def __call__(
        self, direction: Tensor, point: Tensor, step_size: Tensor, radius: Tensor
    ) -> Tensor:
        torch.add(direction.abs(), self.magnitudes, alpha=self.decay, out=self.magnitudes)
        self.weight.mul_(self.decay).add_(1)
        return (direction / self.magnitudes.clamp_min(1e-20)).mul_(step_size * radius * self.weight)
