"""What an optimizer solves for one batch: a loss to minimize inside a ball around each image.

`MinimumNormProblem` adapts the radius at each step, as the FMN attack does (Pintor et al., 2021).
No method synchronizes with the host, so all can be captured in a CUDA graph.
"""

import math
from typing import NamedTuple

from torch import Tensor

from robvib.threat import Norm, broadcast_per_image, mask_box_constraints

# An adaptive radius aims this fraction beyond the estimated decision boundary.
OVERSHOOT = 2e-4
# It changes by at most MIN_RATE + INITIAL_RATE * decay of itself in one step.
INITIAL_RATE, MIN_RATE = 0.3, 0.01


class SearchResult(NamedTuple):
    """The outcome of one optimization for each of N images."""

    points: Tensor
    """(N, C, H, W): the best point visited."""
    losses: Tensor
    """(N,): the lowest loss."""
    class_losses: Tensor
    """(N, classes): each class's lowest loss at any point visited."""
    has_gradient: Tensor
    """(N,): whether any gradient was nonzero."""


class Linearization(NamedTuple):
    """The margins and the gradient at one point for each of N images."""

    point: Tensor
    distances: Tensor
    """(N, 1, 1, 1): from `compute_distances`."""
    gradient: Tensor
    target_margins: Tensor
    """(N, 1): the margin over the target class, or over the nearest class if untargeted."""
    min_margins: Tensor
    """(N, 1): the margin over the nearest class."""


class NormBallProblem:
    """Minimize the logit margin of images `x` with labels `y`, within (N,) distances `radius`."""

    # The multiple of `radius` that a black-box search uses.
    black_box_scale = 1.0

    def __init__(self, x: Tensor, y: Tensor, norm: Norm, radius: Tensor) -> None:
        self.x, self.y, self.norm, self.radius = x, y, norm, broadcast_per_image(radius)
        self.project = norm.build_projector(self.radius, x)

    def compute_distances(self, points: Tensor) -> Tensor:
        """Return the (N, 1, 1, 1) perturbation distances that the loss assigns to `points`."""
        return self.radius

    def compute_losses(self, margins: Tensor, distances: Tensor) -> Tensor:
        """Return (N, classes) losses for points with these class margins and distances."""
        return margins

    def update_radius(self, linearization: Linearization, decay: Tensor) -> None:
        """Adapt `radius` in place, if it is not fixed. `decay` falls from 1 to 0 in a descent."""


class MinimumNormProblem(NormBallProblem):
    """Minimize the estimated distance to the decision boundary.

    `max_radius` (N,) bounds the radius, and `clean_margins` (N, classes) are the margins at `x`.
    """

    # A black-box search cannot follow the boundary, so it searches just inside the best distance.
    black_box_scale = 0.97

    def __init__(
        self,
        x: Tensor,
        y: Tensor,
        norm: Norm,
        radius: Tensor,
        max_radius: Tensor,
        clean_margins: Tensor,
    ) -> None:
        super().__init__(x, y, norm, radius)
        self.max_radius, self.clean_margins = broadcast_per_image(max_radius), clean_margins
        # A projector may precompute its bounds, and this radius changes in place.
        radius = self.radius
        self.project = lambda points: norm.build_projector(radius, x)(points)

    def compute_distances(self, points: Tensor) -> Tensor:
        return self.norm.compute_norm(points - self.x)

    def compute_losses(self, margins: Tensor, distances: Tensor) -> Tensor:
        # Linear extrapolation from the image through the point; the extrapolated part counts twice.
        remaining = margins.clamp_min(0)
        factor = 1 + 2 * remaining / (self.clean_margins - remaining).clamp_min(0)
        return (distances.view(-1, 1) * factor).nan_to_num(math.inf, math.inf)

    def update_radius(self, linearization: Linearization, decay: Tensor) -> None:
        # The radius follows the linearized distance, up to the closest adversarial point so far.
        point, distances, gradient, target_margins, min_margins = linearization
        is_adversarial = broadcast_per_image(min_margins < 0)
        self.max_radius.copy_(self.max_radius.fmin(distances.where(is_adversarial, math.inf)))
        gradient_norm = self.norm.compute_dual_norm(mask_box_constraints(-gradient, point))
        remaining = (broadcast_per_image(target_margins) / gradient_norm).nan_to_num(math.inf)
        estimate, rate = distances * (1 + OVERSHOOT) + remaining, MIN_RATE + INITIAL_RATE * decay
        estimate = estimate.clamp(self.radius * (1 - rate), self.radius * (1 + rate))
        self.radius.copy_(estimate.fmin(self.max_radius))
