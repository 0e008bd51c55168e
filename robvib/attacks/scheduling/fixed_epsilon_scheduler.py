"""The stages of the audit. Only images whose margin is close to zero get further rounds.

Rounds restart pairs in order of increasing gap. They stop at the *gap threshold*, a multiple of the
change that restarts have made to the gaps before. On a smooth model that change is small, so few
pairs run and the search is short.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from robvib.attacks.optimizers.presets import OptimizerConfig
from robvib.attacks.scheduling.config import Schedule
from robvib.attacks.scheduling.fixed_epsilon_objective import FixedEpsilonObjective
from robvib.attacks.scheduling.scheduler import RestartScheduler


class FixedEpsilonScheduler(RestartScheduler[FixedEpsilonObjective]):
    """Here a gap is a loss. A repeated stage returns False to end the gradient search's round."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.gap_threshold = 0.0
        # The last round in which a gap decreased by `min_gap_decrease`.
        self._last_advancing_round = 0

    @property
    def schedule(self) -> Schedule:
        return self.config.fixed_epsilon_schedule

    def _search_block(self, indices: Tensor) -> None:
        self.executor.restart(indices, self.presets.initial_descent, self.config.initial_steps)

    def select_optimizer(self) -> None:
        """Stage: compare the restart optimizers on the top images, and run the best on the rest."""
        order, alternatives = self.executor.sort_active_images(), range(len(self.presets.restarts))
        top, rest = order[: self.top_count], order[self.top_count :]
        losses = self.executor.restart(top, self._best_optimizer, self.step_count)
        self._compare_optimizers(top, torch.zeros_like(top), losses, alternatives)
        self.executor.restart(rest, self._best_optimizer, self.step_count)

    def search_targets(self) -> None:
        """Stage: take a few steps toward each class that may be nearer than the untargeted result.

        The top images try every target class, which shows how far the others' margins can fall.
        """
        state, config, order = self.state, self.config, self.executor.sort_active_images()
        if not len(order) or state.target_classes.shape[1] == 1:
            return
        size = max(config.target_sample_factor * self.top_count, config.min_target_sample_size)
        sample = order[:size]
        is_sampled = torch.zeros_like(state.has_gradient).index_fill(0, sample, True)
        self._try_targets(is_sampled[:, None])
        # A targeted margin is expected to fall as far as the untargeted one, or as the median did.
        expected = self._compute_decreases()[:, None]
        expected = expected.clamp_min(expected[self.objective.active_mask | is_sampled].median())
        margins = state.clean_margins.gather(1, state.target_classes[:, 1:])
        ratios = (margins - state.pair_losses[:, 1:]) / expected
        factor = config.target_margin_factor * ratios[is_sampled].nan_to_num(
            0.0, 0.0
        ).max().clamp_min(1)
        self._try_targets(~is_sampled[:, None] & (margins < factor * expected))
        # On some models a targeted margin falls much further in a longer descent.
        self._restart_in_batches(*self._rank_pairs(self._get_capacity() // 2, only_targeted=True))

    def _try_targets(self, mask: Tensor) -> None:
        # The untargeted descents have already optimized the class that attains their loss.
        losses = self.state.pair_losses
        indices, columns = (mask & (losses[:, 1:] > losses[:, :1])).nonzero().T
        self.executor.restart(indices, self._best_optimizer, self.config.initial_steps, columns + 1)

    def run_small_step_restarts(self) -> None:
        """Stage: one longer restart for the images whose margin has fallen most of the way."""
        thresholds = self.config.small_step_gap_fraction * self._compute_decreases()
        optimizer, steps = self.presets.small_step_restart, self.config.small_step_restart_steps
        self._run_top_first(optimizer, steps, thresholds, is_restart=True)

    def run_smoothed_restarts(self) -> None:
        """Stage: one restart with gradients that pass inactive ReLUs.

        It succeeds on a few images whose gaps no other optimizer changes, so all near ones run.
        """
        config, models = self.config, self.executor.models
        is_near = self.state.best_losses < config.smoothed_gap_fraction * self._compute_decreases()
        indices = (is_near & self.objective.active_mask).nonzero()[:, 0]
        if len(indices) and models.get_smoothed(models.fast):
            self.executor.restart(
                indices, self.presets.smoothed_restart, config.smoothed_restart_steps
            )

    def run_restarts(self) -> bool:
        """Stage: restart the pairs with the smallest gaps; return whether that changed anything."""
        config, capacity = self.config, max(1, self._get_capacity())
        indices, columns = self._rank_pairs(capacity)
        if not len(indices):
            return False
        gaps = self.state.pair_losses[indices, columns]
        if self.round_index > 1 and not self.is_extended:
            near_count = int((gaps <= config.gap_threshold_factor * self.gap_threshold).sum())
            self.top_count = max(1, min(near_count, self.max_top_count, capacity // 2))
        if self.step_count >= config.medium_round_steps:
            is_near = gaps <= config.repeated_gap_fraction * self.gap_threshold
            repeated = is_near[: config.repeated_pair_count].nonzero()[:, 0].repeat(2)
            order = torch.cat([repeated, torch.arange(len(indices)).to(indices)])[:capacity]
            indices, columns = indices[order], columns[order]
        is_limited = (
            self.is_long_round and not self.is_extended and self._is_small(sum(self.gains[-1:]))
        )
        fraction = config.long_round_threshold_fraction if is_limited else 1.0
        baseline, decayed = (
            self.objective.copy_progress(),
            config.gap_threshold_decay * self.gap_threshold,
        )
        # Pairs within `gap_error` always restart.
        threshold = max(fraction * decayed, self.state.gap_error)
        change = self._restart_in_batches(
            indices, columns, self._select_alternatives(), threshold, fraction
        )
        self.gap_threshold = max(decayed, config.gap_threshold_factor * change)
        return change > self.state.negligible_gap or self.objective.compute_gain(baseline) != 0

    def run_patch_resets(self) -> bool:
        """Stage: reset a random square of each best point within the threshold, and descend."""
        for step_count in self._list_patch_reset_lengths():
            self._run_top_first(self.presets.patch_reset, step_count, self.gap_threshold)
        return True

    def run_refinement(self) -> bool:
        """Stage: continue from the best points within the threshold."""
        limit, presets = self.config.medium_round_steps, self.presets
        optimizer = presets.uncapped_refinement if self.step_count >= limit else presets.refinement
        self._run_top_first(optimizer, min(self.step_count, limit), self.gap_threshold)
        return True

    def run_fine_refinement(self) -> None:
        """Stage: very small steps for the gaps that are too small to justify another round."""
        if self.objective.model.is_stochastic:
            return
        threshold = max(self.gap_threshold, self.state.negligible_gap)
        for attempt, step_count in enumerate(self.config.fine_refinement_steps):
            for optimizer in (self.presets.refinement, self.presets.fine_refinement):
                order = self.executor.sort_active_images()
                gaps = self.state.best_losses[order] * self.config.fine_gap_factor**attempt
                count = min(self.max_top_count, int((gaps < threshold).sum()))
                count = max(count, int((gaps < self.state.gap_error / 2).sum()))
                self._refine(order[:count], optimizer, step_count)

    def _run_repeated_stages(self) -> bool:
        losses, was_active = self.state.best_losses, self.objective.active_mask
        limits = (1 - self.config.min_gap_decrease) * losses
        is_complete = all(getattr(self, stage)() for stage in self.schedule.repeated)
        if (losses < limits)[was_active].any():
            self._last_advancing_round = self.round_index
        return is_complete and bool(
            (losses[self.objective.active_mask] <= self.gap_threshold).any()
        )

    def _has_stalled(self) -> bool:
        if not any(self.gains) and self.round_index - self._last_advancing_round >= 2:
            return True
        has_two_long_rounds = self.round_index > len(self.config.short_round_steps)
        return has_two_long_rounds and self._is_small(sum(self.gains[-2:]))

    def _is_small(self, gain: float) -> bool:
        return gain <= len(self.objective.x) // self.config.small_gain_divisor

    def _compute_decreases(self) -> Tensor:
        """Return how far each image's margin has fallen so far."""
        return self.state.clean_margins.amin(1) - self.state.best_losses

    def _get_capacity(self) -> int:
        """Return the maximum number of restarts in the current round."""
        image_count = max(len(self.objective.x), self.config.min_capacity_images)
        return self.config.restart_steps_per_image * image_count // self.step_count

    def _rank_pairs(self, max_count: int, only_targeted: bool = False) -> tuple[Tensor, Tensor]:
        """Return the image indices and columns of up to `max_count` active pairs, best first."""
        gaps = self.state.pair_losses.clamp(max=1e30)
        # A class rarely overtakes an image's best one, so its excess gap counts twice.
        priorities = gaps + (gaps - gaps[:, :1])
        # If exactly one class attains the untargeted gap, the untargeted pair covers it.
        is_best = gaps[:, 1:] <= gaps[:, :1]
        priorities[:, 1:].masked_fill_(is_best & (is_best.sum(1, keepdim=True) == 1), math.inf)
        if only_targeted:
            priorities[:, 0] = math.inf
        priorities = priorities.masked_fill(
            ~self.objective.active_mask[:, None], math.inf
        ).flatten()
        order = priorities.argsort(stable=True)[: min(max_count, int(priorities.isfinite().sum()))]
        return order // gaps.shape[1], order % gaps.shape[1]

    def _restart_in_batches(
        self,
        indices: Tensor,
        columns: Tensor,
        alternatives: Sequence[int] = (),
        threshold: float = 0.0,
        fraction: float = 1.0,
    ) -> float:
        """Restart the top pairs and those within `threshold`, then those that the results justify.

        Return a high quantile of the gap changes: the largest that is frequent enough to be useful.
        `fraction` scales the threshold that follows from it.
        """
        config, top, gaps = (
            self.config,
            slice(self.top_count),
            self.state.pair_losses[indices, columns],
        )
        is_pending, is_scheduled = torch.ones_like(gaps, dtype=torch.bool), gaps <= threshold
        changes, change = gaps[:0], 0.0
        is_scheduled[top] = True
        while is_scheduled.any():
            batch = is_scheduled.nonzero()[:, 0]
            losses = self.executor.restart(
                indices[batch], self._best_optimizer, self.step_count, columns[batch]
            )
            if alternatives and is_pending.all():
                losses[top] = self._compare_optimizers(
                    indices[top], columns[top], losses[top], alternatives
                )
            # A worse result measures the variation between restarts as well as a better one does.
            changes = torch.cat([changes, (gaps[batch] - losses).abs()])
            quantile = 1 - self.step_count / config.steps_per_success
            change = float(changes.nan_to_num(0.0, 0.0).quantile(quantile))
            is_pending[batch] = False
            limit = max(threshold, fraction * config.gap_threshold_factor * change)
            is_scheduled = is_pending & (gaps <= limit) & self.objective.active_mask[indices]
        return change

    def _run_top_first(
        self,
        optimizer: OptimizerConfig,
        step_count: int,
        threshold: float | Tensor,
        is_restart: bool = False,
    ) -> None:
        """Run the top images within `threshold`, then the others that their decrease justifies."""
        losses, order = self.state.best_losses, self.executor.sort_active_images()
        is_top = (losses <= threshold)[order]
        is_top[self.top_count :] = False
        if not is_top.any():
            return
        descend = self.executor.restart if is_restart else self._refine
        top, rest = order[is_top], order[~is_top]
        previous_losses = losses[top]
        descend(top, optimizer, step_count)
        limit = self.config.gap_threshold_factor * (previous_losses - losses[top]).max()
        descend(rest[losses[rest] <= limit], optimizer, step_count)
