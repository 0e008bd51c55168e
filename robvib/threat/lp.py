"""The Lp threat model: the ball of radius `eps` around an image, intersected with [0, 1]."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from robvib.threat.base import ThreatModel
from robvib.threat.l1 import L1Norm
from robvib.threat.l2 import L2Norm
from robvib.threat.linf import LinfNorm
from robvib.threat.norm import Norm, Radius
from robvib.utils.notation import format_epsilon, parse_epsilon, parse_norm

LINF, L2, L1 = LinfNorm("Linf"), L2Norm("L2"), L1Norm("L1")
_NORMS: dict[str, Norm] = {norm: norm for norm in (LINF, L2, L1)}


def get_norm(name: str) -> Norm:
    """Return the norm for any spelling of `name` that `parse_norm` accepts."""
    return _NORMS[parse_norm(name)]


def random_point(norm: str, eps: Radius, x: Tensor) -> Tensor:
    """Sample one point in [0, 1] within distance `eps` of each image of `x` (N x C x H x W)."""
    return get_norm(norm).sample_point(eps, x)


def compute_step_size(eps: float, step_count: int) -> float:
    """Return the PGD step size 2.5 * `eps` / `step_count`, capped at 1.25 * `eps`.

    The steps together can cross the ball, and a single step overshoots it only slightly.
    """
    return eps * min(1.25, 2.5 / step_count)


@dataclass(frozen=True, order=True, init=False)
class LpThreatModel(ThreatModel):
    """Perturbations whose `norm` is at most `eps`, for pixel values in [0, 1]."""

    norm: Norm
    eps: float

    def __init__(self, norm: str, eps: float) -> None:
        vars(self).update(norm=get_norm(norm), eps=eps)

    @classmethod
    def parse(cls, norm: str, eps: str | float) -> LpThreatModel:
        """Validate user input, where `eps` is a number or a fraction such as "8/255"."""
        return cls(norm, parse_epsilon(norm, eps))

    @property
    def key(self) -> str:
        return f"Threat(norm={self.norm!r}, eps={self.eps!r})"

    def verify(self, x: Tensor, x_adv: Tensor) -> Tensor:
        """The distance may exceed `eps` by float32 rounding error. NaN is rejected."""
        is_in_range = ((x_adv >= 0) & (x_adv <= 1)).flatten(1).all(1)
        return is_in_range & (
            self.norm.compute_norm(x_adv - x).flatten() <= self.eps * (1 + 1e-4) + 1e-6
        )

    def is_subset_of(self, other: ThreatModel, image_shape: Sequence[int]) -> bool:
        """Ignores the rounding tolerance of `verify`. The bound is tight for `eps` <= 1."""
        if not isinstance(other, LpThreatModel):
            return False
        # Hölder's inequality in d dimensions: |v|_q <= d^max(0, 1/q - 1/p) * |v|_p.
        dimension, p, q = math.prod(image_shape), self.norm.order, other.norm.order
        max_distance = self.eps * dimension ** max(0, 1 / q - 1 / p)
        # No two images in [0, 1] are further apart than d^(1/q).
        return min(max_distance, dimension ** (1 / q)) <= other.eps

    def build_projector(self, x: Tensor) -> Callable[[Tensor], Tensor]:
        """Return a function that projects a batch onto the valid set of `x` (N x C x H x W)."""
        return self.norm.build_projector(self.eps, x)

    def compute_step_size(self, step_count: int) -> float:
        """Return the step size, in this norm, of a PGD attack with `step_count` steps."""
        return compute_step_size(self.eps, step_count)

    def __str__(self) -> str:
        return f"{self.norm} {format_epsilon(self.eps)}"
