"""The objective of the audit: any adversarial example within eps of each image."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from robvib.attacks.optimizers.problems import NormBallProblem
from robvib.attacks.scheduling.config import SchedulerConfig
from robvib.attacks.scheduling.objective import AttackObjective
from robvib.attacks.scheduling.state import SearchModels, SearchState
from robvib.attacks.session import SearchProgress, SearchSession
from robvib.models.batched import BatchedModel
from robvib.models.gradients.sources import GradientSource
from robvib.models.margins import compute_margin
from robvib.models.protocols import DifferentiableModel
from robvib.threat import LpThreatModel


class FixedEpsilonObjective(AttackObjective):
    """The loss and the gap are both the margin. An image is active until it is misclassified."""

    TYPICAL_PASSES_PER_IMAGE = 60
    margins: Tensor
    """(N,): the selection margins at `x_adv`, which also rank a stochastic model's points."""

    def __init__(
        self,
        model: DifferentiableModel,
        x: Tensor,
        y: Tensor,
        threat: LpThreatModel,
        session: SearchSession | None = None,
    ) -> None:
        super().__init__(model, x, y, threat.norm, session)
        self.set_threat(threat)
        self.margins = torch.full_like(self.radius, math.inf)
        is_adversarial = torch.zeros_like(y, dtype=torch.bool)
        if model.is_stochastic:
            self.margins, is_adversarial = self._compute_scores(self.indices, x)
        self.active_mask = self.robust_mask = ~is_adversarial

    def set_threat(self, threat: LpThreatModel) -> None:
        """Continue at a larger eps of the same norm, where the examples so far remain valid."""
        self.eps, self.radius = threat.eps, self.x.new_full((len(self.x),), threat.eps)
        self.searched_count = 0

    def set_start(self, radius: Tensor, points: Tensor) -> None:
        """Before a search, give each image its own `radius` (N,) and initial point."""
        self.radius, self.x_adv = radius, self.session.track_images(points)

    def merge_examples(self, other: FixedEpsilonObjective) -> None:
        """Copy the better points of `other`, an objective for the same images."""
        is_better = self.active_mask & (~other.active_mask | (other.margins < self.margins))
        self._write_examples(is_better, other.x_adv[is_better])
        self.margins[is_better] = other.margins[is_better]
        self.active_mask = self.robust_mask = self.active_mask & other.active_mask

    def update_best(self, indices: Tensor, points: Tensor) -> None:
        """Evaluate `points` for the images `indices`, and keep those that improve `x_adv`."""
        margins, is_adversarial = self._compute_scores(indices, points)
        # Vote counts often tie, and the later point comes from a longer search.
        is_better = is_adversarial | (margins <= self.margins[indices])
        self._write_examples(indices[is_better], points[is_better])
        self.margins[indices] = margins.where(is_better, self.margins[indices])
        self.active_mask = self.active_mask.index_put((indices,), ~is_adversarial)
        self.robust_mask = self.active_mask

    def _compute_scores(self, indices: Tensor, points: Tensor) -> Sequence[Tensor]:
        y = self.y[indices]
        return self.run_operation(lambda: self.model.compute_selection_score(points, y))

    def get_progress(self, expected_pass_count: int) -> SearchProgress:
        distances = self.radius.masked_fill(self.robust_mask, math.inf)
        return SearchProgress(
            self.x_adv, distances, self.searched_count, self.eps, expected_pass_count
        )

    def create_problem(
        self, indices: Tensor, clean_margins: Tensor | None = None
    ) -> NormBallProblem:
        return NormBallProblem(self.x[indices], self.y[indices], self.norm, self.radius[indices])

    def compute_gaps(self, losses: Tensor, indices: Tensor) -> Tensor:
        return losses

    def verify_points(
        self, indices: Tensor, points: Tensor, precise: BatchedModel, clean_margins: Tensor
    ) -> Tensor:
        self.update_best(indices, points)
        if precise is self.model.reference_model:
            return self.margins[indices]
        y = self.y[indices]
        return self.run_operation(lambda: [compute_margin(precise.compute_logits(points), y)])[0]

    def copy_progress(self) -> Tensor:
        return self.active_mask.sum()

    def compute_gain(self, baseline: Tensor) -> float:
        return float(baseline - self.active_mask.sum())

    def select_models(self, source: GradientSource) -> SearchModels:
        fast = source.select_precision(self.threat)
        return SearchModels(
            fast,
            fast if fast.is_strict_float32 else source.reference_model,
            source.get_smoothed_model,
        )

    def select_margin_models(self, models: SearchModels) -> tuple[BatchedModel, BatchedModel]:
        return models.fast, models.precise

    def compute_tolerances(
        self, margin_errors: Tensor, median_margin: float, config: SchedulerConfig
    ) -> tuple[float, float, float]:
        gap_error = 2 * float(margin_errors.max())
        return gap_error, 0.0, max(gap_error, config.negligible_gap_fraction * median_margin)

    def needs_float32(
        self, state: SearchState, indices: Tensor, is_restart: bool, config: SchedulerConfig
    ) -> Tensor:
        # A restart only locates a basin, so it can run in low precision.
        return (state.pair_losses[indices, 0].abs() < state.gap_error) & (not is_restart)

    def needs_verification(self, state: SearchState, indices: Tensor) -> Tensor:
        return state.best_losses[indices] <= state.gap_error

    def compute_total_decrease(self, state: SearchState, indices: Tensor) -> Tensor:
        return (state.clean_margins[indices].amin(1) - state.best_losses[indices]).sum()

    def is_black_box_productive(
        self, gain: float, gaps: Tensor, decreases: Tensor, config: SchedulerConfig
    ) -> bool:
        return bool((gaps < config.black_box_horizon * decreases).any())
