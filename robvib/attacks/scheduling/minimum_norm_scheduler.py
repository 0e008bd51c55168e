"""The stages of the curve, and the rule that stops them.

Every image's distance can still decrease, so gaps cannot select the images. Instead a stage starts
with a few images, and continues with the others while its gain justifies the steps. The rounds
stop when the error of the search is small beside the error from sampling the test set.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from robvib.attacks.optimizers.presets import L1_VERTEX
from robvib.attacks.scheduling.config import Schedule
from robvib.attacks.scheduling.minimum_norm_objective import MinimumNormObjective
from robvib.attacks.scheduling.scheduler import RestartScheduler
from robvib.threat import L1

# Divided by sqrt(n): the width of a quartile's 95% interval, as a fraction of the n images.
QUARTILE_INTERVAL_WIDTH = 2 * 1.96 * math.sqrt(0.25 * 0.75)


class MinimumNormScheduler(RestartScheduler[MinimumNormObjective]):
    """A repeated stage takes the indices of a batch of images."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        # The gain per image that all further rounds are expected to make.
        self.remaining_gain = 0.0
        # Each image's gain since its initial descent. It is large where the model is rugged.
        self._image_gains = torch.zeros_like(self.objective.distances)
        # The optimizers that the current round has yet to compare.
        self._alternatives: list[int] = []

    @property
    def schedule(self) -> Schedule:
        return self.config.minimum_norm_schedule

    @property
    def step_count(self) -> int:
        return super().step_count if self.round_index else self.config.first_pass_steps

    def compute_tolerance(self, interval_fraction: float) -> float:
        """Return the gain per image of `max_slack`, or of that part of a quartile's interval."""
        return min(
            self.config.max_slack / self.objective.compute_log_spread(),
            interval_fraction * QUARTILE_INTERVAL_WIDTH / math.sqrt(self.objective.test_size),
        )

    def _search_block(self, indices: Tensor) -> None:
        """Find a first adversarial example, doubling the radius after each failure."""
        objective, config, optimizer = self.objective, self.config, self.presets.initial_descent
        objective.estimate_radius(indices, self.executor.models.fast, self.state.clean_margins)
        for _ in range(config.initial_descent_count):
            indices = indices[objective.robust_mask[indices]]
            self.executor.restart(indices, optimizer, config.initial_norm_steps)
            objective.double_radius(indices)

    def run_first_pass(self) -> None:
        """Stage: take large steps from every image's best point, and try its other classes."""
        objective, config = self.objective, self.config
        baseline = objective.copy_progress()
        self.executor.refine(objective.indices, self._best_optimizer, self.step_count)
        self.search_targets(objective.indices)
        self._image_gains += objective.compute_image_gains(baseline)
        # Most of this gain only completes the short initial descent, so it is discounted once more.
        gain = config.remaining_gain_decay * float(self._image_gains.mean())
        self.remaining_gain = config.remaining_gain_factor * gain

    def reduce_norms(self, indices: Tensor) -> None:
        """Stage: continue from the best points."""
        step_count = min(self.step_count, self.config.refinement_steps)
        self._refine(indices, self.presets.norm_reduction, step_count, self.is_long_round)

    def search_targets(self, indices: Tensor) -> None:
        """Stage: descend toward the other classes whose linearized distances are competitive."""
        if self.state.target_classes.shape[1] == 1:
            return
        distances = self.executor.estimate_target_distances(indices)
        distances, columns = distances.topk(self.config.targets_per_image, largest=False)
        # Where all images have similar distances, so do all classes.
        factor = self.config.target_distance_factor ** min(1, self.objective.compute_log_spread())
        is_near = distances < factor * self.objective.distances[indices, None]
        indices = indices[:, None].expand_as(is_near)[is_near]
        self.executor.restart(indices, self._best_optimizer, self.step_count, columns[is_near] + 1)

    def run_restarts(self, indices: Tensor) -> None:
        """Stage: descend from random points. The first batch also compares the optimizers."""
        losses = self.executor.restart(indices, self._best_optimizer, self.step_count)
        top = indices[: self.top_count]
        self._compare_optimizers(top, torch.zeros_like(top), losses[: len(top)], self._alternatives)
        self._alternatives = []

    def run_patch_resets(self, indices: Tensor) -> None:
        """Stage: reset a random square of each best point, and descend."""
        for step_count in self._list_patch_reset_lengths():
            self._refine(indices, self.presets.patch_reset, step_count)

    def run_final_refinement(self) -> None:
        """Stage: correct what bfloat16 has rounded, and move L1 points to a vertex of the ball."""
        executor, indices = self.executor, self.objective.indices
        # L1 perturbations saturate their pixels, so scaling cannot move them to the boundary.
        is_l1 = self.objective.norm == L1
        if is_l1 or executor.models.fast.dtype == torch.bfloat16:
            executor.reset_losses(indices)
            optimizer = L1_VERTEX if is_l1 else self.presets.refinement
            executor.refine(indices, optimizer, self.config.initial_norm_steps, float32=True)

    def run(self) -> None:
        super().run()
        self._estimate_slack()

    def add_skipped_gain(self, gain: float) -> None:
        """Include in the slack a gain per image that a later check expects, but does not pursue."""
        self.remaining_gain += gain
        self._estimate_slack()

    def _estimate_slack(self) -> None:
        gain = self.config.slack_safety_factor * self.remaining_gain
        slack = 1 - math.exp(-gain * self.objective.compute_log_spread())
        self.objective.add_slack_estimate(slack, supersedes=self.is_extended)

    def _run_repeated_stages(self) -> bool:
        objective, config = self.objective, self.config
        objective.double_radius()
        is_first = self.round_index == 1
        self._alternatives = (
            [*range(len(self.presets.restarts))] if is_first else self._select_alternatives()
        )
        stages = [getattr(self, stage) for stage in self.schedule.repeated]
        gains, skipped_gains = zip(*map(self._run_while_beneficial, stages), strict=True)
        # The stages would find the same improvements on the skipped images, so these do not add.
        gain = (sum(gains) + max(skipped_gains)) / len(objective.x)
        # Most of a gain comes from a few images that a batch can miss, so earlier rounds count.
        self.remaining_gain = max(
            config.remaining_gain_factor * gain, config.remaining_gain_decay * self.remaining_gain
        )
        return True

    def _run_while_beneficial(self, run_stage: Callable[[Tensor], None]) -> tuple[float, float]:
        """Call `run_stage` on growing batches, while the next is expected to gain enough.

        Return its gain, and the gain that it would have made on the images that it skipped.
        """
        objective, config, total_gain = self.objective, self.config, 0.0
        # An image is expected to gain in proportion to its weight.
        weights = self._image_gains + self._image_gains.mean() + 1e-9
        # The order is partly random, so that the first batch is not the same in every stage.
        priorities = (weights * torch.rand_like(weights)).masked_fill(
            objective.robust_mask, math.inf
        )
        order = priorities.argsort(descending=True)
        start, stop = 0, max(self.top_count, len(order) // config.first_batch_divisor)
        stop = len(order) if self.is_extended else stop + int(objective.robust_mask.sum())
        while True:
            baseline, batch = objective.copy_progress(), order[start:stop]
            run_stage(batch)
            gains = objective.compute_image_gains(baseline)
            self._image_gains += gains
            total_gain += float(gains.sum())
            expected = weights[order[stop:]] * gains[batch].sum() / weights[batch].sum()
            start, stop = stop, config.batch_growth * stop
            min_gain = self.compute_tolerance(config.stage_interval_fraction)
            if not len(expected) or expected[: stop - start].mean() < min_gain:
                return total_gain, float(expected.sum())

    def _has_stalled(self) -> bool:
        # An image without an adversarial example is searched until the first long round.
        is_incomplete = bool(self.objective.robust_mask.any()) and not self.is_long_round
        tolerance = self.compute_tolerance(self.config.max_interval_fraction)
        return self.remaining_gain < tolerance and not is_incomplete

    def _average_losses(self, losses: Tensor) -> float:
        return float(losses.clamp(1e-30, 1e30).log().mean())
