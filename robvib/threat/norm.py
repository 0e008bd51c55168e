"""The operations that attacks need from an Lp norm.

Images, perturbations and gradients are N x C x H x W. Norms and per-image radii are N x 1 x 1 x 1.
"""

from collections.abc import Callable
from typing import ClassVar

import torch
from torch import Tensor

Radius = float | Tensor


def broadcast_per_image(values: Tensor) -> Tensor:
    """Reshape N values to N x 1 x 1 x 1."""
    return values.view(-1, 1, 1, 1)


def mask_box_constraints(direction: Tensor, position: Tensor) -> Tensor:
    """Zero the elements of `direction` that point out of [0, 1] where `position` is at a bound."""
    return direction * torch.where(direction > 0, position < 1, position > 0)


class Norm(str):
    """An Lp norm. It subclasses `str`, so it is compared, sorted and stored as its name."""

    order: ClassVar[float]
    dual_order: ClassVar[float]

    def compute_norm(self, delta: Tensor) -> Tensor:
        """Return the norm of each perturbation in `delta`."""
        return torch.linalg.vector_norm(delta, self.order, (1, 2, 3), keepdim=True)

    def compute_dual_norm(self, gradient: Tensor) -> Tensor:
        """Return the dual norm of each gradient: the largest linear gain of a unit step."""
        return torch.linalg.vector_norm(gradient, self.dual_order, (1, 2, 3), keepdim=True)

    def get_max_distance(self, x: Tensor) -> float:
        """Return the distance between an all-zero and an all-one image shaped like those of `x`."""
        return x[0].numel() ** (1 / self.order)

    def get_steepest_direction(self, gradient: Tensor) -> Tensor:
        """Return the unit-norm direction that maximizes the inner product with `gradient`."""
        raise NotImplementedError

    def compute_step(self, velocity: Tensor, position: Tensor, eps: Radius) -> Tensor:
        """Return a step from `position` along `velocity`, on the scale of the radius `eps`."""
        return eps * self.get_steepest_direction(mask_box_constraints(velocity, position))

    def build_projector(self, eps: Radius, x: Tensor) -> Callable[[Tensor], Tensor]:
        """Return a function that maps candidates into the `eps`-ball around `x` and [0, 1]."""
        raise NotImplementedError

    def sample_noise(self, x: Tensor) -> Tensor:
        """Sample Gaussian noise shaped like `x`, whose norm is of the order of 1."""
        return torch.randn_like(x) / self.get_max_distance(x)

    def sample_point(self, eps: Radius, x: Tensor) -> Tensor:
        """Sample one point in [0, 1] within distance `eps` of each image of `x`."""
        radius, noise = eps * torch.rand_like(x[:, :1, :1, :1]), torch.randn_like(x)
        return (x + radius * noise / self.compute_norm(noise)).clamp(0, 1)

    def scale_square_update(self, signs: Tensor, strength: Tensor) -> Tensor:
        """Scale a Square Attack update, in units of eps.

        `signs` is -1 or 1 inside the square and 0 elsewhere. Under L1 and L2, the update's norm
        decays exponentially with the per-image `strength`.
        """
        return signs / self.compute_norm(signs).clamp_min(1) * 0.6 * (-2 * strength).exp()
