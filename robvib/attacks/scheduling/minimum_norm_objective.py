"""The objective of the curve: the closest adversarial example of each image."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from robvib.attacks.optimizers.problems import MinimumNormProblem
from robvib.attacks.scheduling.config import SchedulerConfig
from robvib.attacks.scheduling.line_search import (
    RESOLUTION,
    estimate_linear_distances,
    find_boundary_scales,
    scale_perturbations,
)
from robvib.attacks.scheduling.objective import AttackObjective
from robvib.attacks.scheduling.state import SearchModels, SearchState
from robvib.attacks.session import SearchProgress, SearchSession
from robvib.models.batched import BatchedModel
from robvib.models.gradients.sources import GradientSource
from robvib.models.margins import compute_margin, is_correct
from robvib.models.protocols import DifferentiableModel
from robvib.threat import Norm, broadcast_per_image

SCALE_SAMPLE_SIZE, BISECTION_STEPS = 8, 12
# If only the gradient source misclassifies a point, its perturbation is scaled by these in turn.
RETRY_SCALES = (1.003, 1.03, 1.3)


class MinimumNormObjective(AttackObjective):
    """The loss is an estimated distance, and the gap the fraction by which it exceeds the best.

    Every image stays active. `gradient_model` estimates the scale of the distances; it defaults
    to the best gradient source of `model`.
    """

    TYPICAL_PASSES_PER_IMAGE = 120
    distances: Tensor
    """(N,): the perturbation distances of `x_adv`; infinite without an adversarial example."""
    slack = 0.0
    """The estimated fraction by which further search would lower the distances."""

    def __init__(
        self,
        model: DifferentiableModel,
        x: Tensor,
        y: Tensor,
        norm: Norm,
        gradient_model: BatchedModel | None = None,
        session: SearchSession | None = None,
    ) -> None:
        super().__init__(model, x, y, norm, session)
        self.active_mask = self.robust_mask = torch.ones_like(y, dtype=torch.bool)
        # The number of images whose sampling error sets the precision of the search.
        self.test_size = self.session.test_size or len(x)
        self.distances = x.new_full((len(x),), math.inf)
        gradient_model = gradient_model or model.best_gradient_source.reference_model
        estimates = self._estimate_distances(self.indices[:SCALE_SAMPLE_SIZE], gradient_model)
        self.eps = float(estimates.median())
        self.radius = x.new_full((len(x),), self.eps)

    def _estimate_distances(
        self, indices: Tensor, model: BatchedModel, margins: Tensor | None = None
    ) -> Tensor:
        x, y = self.x[indices], self.y[indices]
        return self.run_operation(
            lambda: [estimate_linear_distances(model, x, y, self.norm, margins)]
        )[0]

    def set_radius(self, radius: Tensor) -> None:
        """Start each robust image's next descent at `radius` (N,), up to the largest distance."""
        radius = radius.clamp(max=self.norm.get_max_distance(self.x))
        self.radius = radius.where(self.robust_mask, self.radius)

    def double_radius(self, indices: Tensor | slice = slice(None)) -> None:
        """Double the radius of the robust images among `indices`."""
        radius = self.radius.clone()
        radius[indices] *= 2
        self.set_radius(radius)

    def estimate_radius(
        self, indices: Tensor, gradient_model: BatchedModel, clean_margins: Tensor
    ) -> None:
        """Start these images at their linearized distances. `clean_margins` is (N, classes)."""
        if len(indices):
            margins = clean_margins[indices].amin(1)
            self.radius[indices] = self._estimate_distances(indices, gradient_model, margins)

    def update_best(self, indices: Tensor, points: Tensor) -> None:
        """Keep the `points` that are misclassified and closer than `x_adv`."""
        self._keep_closer(indices, lambda: (points, self._is_adversarial(indices, points)))

    def bisect_points(self, indices: Tensor | None = None, points: Tensor | None = None) -> None:
        """Move adversarial `points` (default: all of `x_adv`) to the boundary, by labels alone."""
        indices = (~self.robust_mask).nonzero()[:, 0] if indices is None else indices
        points = self.x_adv[indices] if points is None else points
        self.update_best(indices, points)
        x = self.x[indices]

        def bisect() -> tuple[Tensor, Tensor]:
            delta, scales = points - x, x.new_ones(len(x))
            for step in range(1, BISECTION_STEPS + 1):
                smaller = scales - 0.5**step
                is_adversarial = self._is_adversarial(
                    indices, scale_perturbations(x, delta, smaller)
                )
                scales = smaller.where(is_adversarial, scales)
            closer = scale_perturbations(x, delta, scales * (1 + RESOLUTION))
            return closer, self._is_adversarial(indices, closer)

        self._keep_closer(indices, bisect)

    def _is_adversarial(self, indices: Tensor, points: Tensor) -> Tensor:
        if not len(indices):
            return indices.bool()
        return ~is_correct(self.model.compute_logits(points), self.y[indices])

    def _keep_closer(
        self, indices: Tensor, find_points: Callable[[], tuple[Tensor, Tensor]]
    ) -> None:
        """Run `find_points`, which returns points and a mask of the misclassified ones."""

        def measure_points() -> tuple[Tensor, Tensor]:
            points, is_adversarial = find_points()
            distances = self.norm.compute_norm(points - self.x[indices]).flatten()
            return points, distances.where(is_adversarial, math.inf)

        points, distances = self.run_operation(measure_points)
        is_closer = distances < self.distances[indices]
        indices, distances = indices[is_closer], distances[is_closer]
        self._write_examples(indices, points[is_closer])
        self.distances[indices] = distances
        self.radius[indices] = distances * (1 - RESOLUTION)
        self.robust_mask = self.distances.isinf()

    def add_slack_estimate(self, slack: float, supersedes: bool) -> None:
        """Keep the largest estimate among the gradient sources, until a longer search has one."""
        self.slack = slack if supersedes else max(self.slack, slack)

    def get_progress(self, expected_pass_count: int) -> SearchProgress:
        return SearchProgress(
            self.x_adv, self.distances, self.searched_count, math.inf, expected_pass_count
        )

    def create_problem(self, indices: Tensor, clean_margins: Tensor) -> MinimumNormProblem:
        x, radius = self.x[indices], self.radius[indices]
        max_radius = radius.masked_fill(self.robust_mask[indices], self.norm.get_max_distance(x))
        return MinimumNormProblem(x, self.y[indices], self.norm, radius, max_radius, clean_margins)

    def compute_gaps(self, losses: Tensor, indices: Tensor) -> Tensor:
        return (losses / self.distances[indices] - 1).masked_fill(self.robust_mask[indices], 0)

    def verify_points(
        self, indices: Tensor, points: Tensor, precise: BatchedModel, clean_margins: Tensor
    ) -> Tensor:
        # Measured once for each model, so its passes must not count for this operation.
        rounding_error = precise.rounding_error

        def find_boundary_points() -> tuple[Tensor, Tensor]:
            x, y = self.x[indices], self.y[indices]
            limits = self.distances[indices] / self.norm.compute_norm(points - x).flatten()
            scales, crosses = find_boundary_scales(
                precise, x, y, points - x, clean_margins, limits, rounding_error
            )
            scaled = scale_perturbations(x, points - x, scales)
            if precise is self.model.reference_model:
                return scaled, crosses
            is_adversarial = self._is_adversarial(indices, scaled)
            for factor in RETRY_SCALES:
                retry = crosses & ~is_adversarial & (scales * factor < limits)
                scaled[retry] = scale_perturbations(x, points - x, scales * factor)[retry]
                is_adversarial[retry] = self._is_adversarial(indices[retry], scaled[retry])
            return scaled, is_adversarial

        self._keep_closer(indices, find_boundary_points)
        return self.distances[indices]

    def copy_progress(self) -> Tensor:
        return self.distances.clone()

    def compute_log_spread(self) -> float:
        """Return the change in all log distances that corresponds to a gain of 1 per image.

        Half of the images lie between the quartiles.
        """
        logs = self.distances.clamp(max=self.norm.get_max_distance(self.x)).log()
        log_iqr = float(logs.quantile(0.75) - logs.quantile(0.25)) if len(logs) >= 8 else 0.5
        return max(0.1, 2 * log_iqr)

    def compute_image_gains(self, baseline: Tensor) -> Tensor:
        """Return each image's part of `compute_gain`, between 0 and 1."""
        decreases = (baseline / self.distances).log().nan_to_num(0.0)
        return (decreases / self.compute_log_spread()).clamp(max=1)

    def compute_gain(self, baseline: Tensor) -> float:
        return float(self.compute_image_gains(baseline).sum())

    def select_models(self, source: GradientSource) -> SearchModels:
        fast = source.select_minimum_norm_precision(self.threat)
        # Only this objective takes enough steps in float32 to justify an optimized copy.
        float32 = source.select_precision(self.threat, float32=True)
        strict_copy = float32 if float32.is_strict_float32 else None
        return SearchModels(fast, source.reference_model, source.get_smoothed_model, strict_copy)

    def select_margin_models(self, models: SearchModels) -> tuple[BatchedModel, BatchedModel]:
        # The loss extrapolates from the clean margin, which may be below the rounding error.
        return models.precise, models.fast

    def compute_tolerances(
        self, margin_errors: Tensor, median_margin: float, config: SchedulerConfig
    ) -> tuple[float, float, float]:
        gap_error = min(float(margin_errors.mean()) / median_margin, config.max_distance_error)
        # Verification rescales each point, so a loss that is lower only by rounding is no better.
        return gap_error, gap_error, max(gap_error, config.negligible_gap_fraction)

    def needs_float32(
        self, state: SearchState, indices: Tensor, is_restart: bool, config: SchedulerConfig
    ) -> Tensor:
        max_errors = state.clean_margins[indices].amin(1) * config.max_distance_error
        return max_errors < state.mean_margin_error

    def needs_verification(self, state: SearchState, indices: Tensor) -> Tensor:
        gaps = self.compute_gaps(state.best_losses[indices], indices)
        return (gaps <= -RESOLUTION) | self.robust_mask[indices]

    def compute_total_decrease(self, state: SearchState, indices: Tensor) -> float:
        # Gaps are fractions of a distance, so each image counts as 1.
        return len(indices)

    def is_black_box_productive(
        self, gain: float, gaps: Tensor, decreases: Tensor, config: SchedulerConfig
    ) -> bool:
        return gain > len(self.x) / config.black_box_gain_divisor


def refine_to_boundary(
    model: DifferentiableModel, x: Tensor, y: Tensor, x_adv: Tensor, norm: Norm
) -> Tensor:
    """Rescale another attack's perturbations until they just exceed float32 rounding errors.

    `x` and `x_adv` are (N, C, H, W). A point for which this fails is returned unchanged.
    """
    indices = (x_adv != x).flatten(1).any(1).nonzero()[:, 0]
    if model.is_stochastic or not len(indices):
        return x_adv
    objective = MinimumNormObjective(model, x, y, norm, model.reference_model)
    clean_margins = compute_margin(model.compute_logits(x[indices]), y[indices])
    objective.verify_points(indices, x_adv[indices], model.reference_model, clean_margins)
    return x_adv.where(broadcast_per_image(objective.robust_mask), objective.x_adv)
