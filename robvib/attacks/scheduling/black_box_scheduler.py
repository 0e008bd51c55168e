"""Allocates black-box queries: to the top images as a check, and to all whose gradients fail."""

import torch
from torch import Tensor

from robvib.attacks.scheduling.executor import SearchExecutor
from robvib.models.batched import BatchedModel
from robvib.models.deployed.model import QueriedModel


class BlackBoxScheduler:
    """Runs after the gradient stages of each round, and detects misleading gradients."""

    def __init__(self, executor: SearchExecutor) -> None:
        self.executor, self.gap_threshold, self.gradients_mislead = executor, 0.0, False
        # The totals due to queries alone: each image's gap decrease, and the gain in images.
        self.decreases, self.gain = torch.zeros_like(executor.state.best_losses), 0.0
        self.has_tried_stripes = torch.zeros_like(executor.state.has_gradient)

    @property
    def lacks_gradient(self) -> Tensor:
        """An (N,) mask of the active images whose gradients are zero or misleading."""
        is_unusable = ~self.executor.state.has_gradient | self.gradients_mislead
        return self.executor.objective.active_mask & is_unusable

    def run_round(self, step_count: int, top_count: int, double_queries: bool) -> bool:
        """Run the queries of a round of length `step_count`; return whether it needs another.

        The `top_count` images with the smallest gaps get one query for each step, or two with
        `double_queries`, unless earlier queries have been productive.
        """
        executor, order = self.executor, self.executor.sort_active_images()
        objective, state, config = executor.objective, executor.state, executor.config
        if not len(order):
            return False
        previous_losses, baseline = state.best_losses[order], objective.copy_progress()
        indices, query_count = order[:top_count], step_count * (1 + double_queries)
        if self.gap_threshold > config.productive_gap_factor * state.negligible_gap:
            near_count = int((executor.compute_gaps(order) <= self.gap_threshold).sum())
            count = min(max(top_count, near_count), config.productive_query_factor * top_count)
            indices, query_count = order[:count], step_count * config.productive_query_factor

        is_masked, precise = self.lacks_gradient, executor.models.precise
        self._query(indices[~is_masked[indices]], executor.models.fast, query_count)
        new_indices = (is_masked & ~self.has_tried_stripes).nonzero()[:, 0]
        executor.query(new_indices, precise, 1, from_stripes=True)
        self.has_tried_stripes |= is_masked
        masked_query_count = step_count * config.gradient_free_queries_per_step
        self._query(is_masked.nonzero()[:, 0], precise, masked_query_count)

        gaps, gain = executor.compute_gaps(order), objective.compute_gain(baseline)
        previous_gaps = objective.compute_gaps(previous_losses, order)
        decreases = (previous_gaps - gaps).nan_to_num(0.0, 0.0, 0.0)
        self.decreases[order] += decreases
        self.gain += gain
        threshold = config.gap_threshold_factor * float(decreases.max())
        self.gap_threshold = max(threshold, config.gap_threshold_decay * self.gap_threshold)
        limit = config.misleading_fraction * objective.compute_total_decrease(state, indices)
        self.gradients_mislead |= bool(self.decreases[indices].sum() > limit > 0)

        masked = self.lacks_gradient[order]
        return bool(masked.any()) and (
            step_count < config.long_round_steps
            or objective.is_black_box_productive(gain, gaps[masked], decreases[masked], config)
        )

    def _query(self, indices: Tensor, model: BatchedModel, query_count: int) -> None:
        if isinstance(model, QueriedModel) and len(indices):
            # A search that reaches the query limit is lost, so it takes at most half of the rest.
            allowed_count = self.executor.objective.session.remaining_queries / (2 * len(indices))
            query_count = int(min(query_count, allowed_count))
        self.executor.query(indices, model, query_count)
