"""The round loop, and the choice of optimizer that both schedulers share."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from torch import Tensor

from robvib.attacks.optimizers.presets import PRESETS, OptimizerConfig
from robvib.attacks.scheduling.black_box_scheduler import BlackBoxScheduler
from robvib.attacks.scheduling.config import Schedule, SchedulerConfig
from robvib.attacks.scheduling.executor import SearchExecutor
from robvib.attacks.scheduling.objective import AttackObjective
from robvib.attacks.scheduling.state import SearchModels
from robvib.utils.progress import track_progress


class RestartScheduler[Objective: AttackObjective](ABC):
    """Runs a `Schedule` for `objective` on one gradient source.

    `use_black_box` adds queries to each round, and `is_extended` forces some long rounds.
    """

    def __init__(
        self,
        objective: Objective,
        models: SearchModels,
        config: SchedulerConfig,
        use_black_box: bool = False,
        is_extended: bool = False,
    ) -> None:
        self.objective, self.config, self.is_extended = objective, config, is_extended
        self.presets = PRESETS[objective.norm]
        self.executor = SearchExecutor(objective, models, config)
        # The scheduler only reads this; the executor writes it.
        self.state = self.executor.state
        self.black_box = BlackBoxScheduler(self.executor) if use_black_box else None
        low, high = config.top_count_range
        self.max_top_count = min(max(low, len(objective.x) // config.top_divisor), high)
        self.top_count = self.max_top_count
        self.round_index, self.has_converged = 0, False
        # The index in `presets.restarts` of the best optimizer so far.
        self.optimizer_index = 0
        # The gain of each round after round 0, in images.
        self.gains: list[float] = []

    @property
    def is_long_round(self) -> bool:
        return self.round_index >= len(self.config.short_round_steps)

    @property
    def step_count(self) -> int:
        """The length of a restart in the current round."""
        return self.config.round_steps[self.round_index]

    def run(self) -> None:
        for index, _ in enumerate(track_progress(self.config.round_steps, "search", "round")):
            self.round_index = index
            if index == 0:
                self._run_stages(self.schedule.initial)
            elif self._run_repeated_round():
                self.has_converged = True
                break
        self._run_stages(self.schedule.final)

    def _run_stages(self, stages: Sequence[str]) -> None:
        if self.executor.models.fast.is_differentiable:
            for stage in stages:
                getattr(self, stage)()

    def _run_repeated_round(self) -> bool:
        """Run the gradient stages and the queries; return whether the search has converged."""
        baseline = self.objective.copy_progress()
        is_promising = self.executor.models.fast.is_differentiable and self._run_repeated_stages()
        needs_queries = self.black_box is not None and self.black_box.run_round(
            self.step_count, self.top_count, double_queries=is_promising and not self.is_long_round
        )
        self.gains.append(self.objective.compute_gain(baseline))
        self.objective.mark_searched(len(self.objective.x))
        is_forced = self.is_extended and self.round_index <= len(self.config.short_round_steps)
        should_continue = is_forced or needs_queries or (is_promising and not self._has_stalled())
        return not (should_continue and self.objective.active_mask.any())

    @property
    @abstractmethod
    def schedule(self) -> Schedule: ...

    @abstractmethod
    def _run_repeated_stages(self) -> bool:
        """Run `schedule.repeated`, and return whether another round is likely to gain."""

    @abstractmethod
    def _has_stalled(self) -> bool:
        """Return whether the recent `gains` are too small to justify another round."""

    def _average_losses(self, losses: Tensor) -> float:
        return float(losses.mean())

    @abstractmethod
    def _search_block(self, indices: Tensor) -> None:
        """Run the first short search on the images `indices`."""

    def run_initial_descent(self) -> None:
        """Stage: a few steps on each block of images in turn, which gives an early estimate."""
        objective, block_size = self.objective, self.config.get_block_size(self.objective.x)
        for indices in objective.indices.split(block_size):
            self._search_block(indices[objective.robust_mask[indices]])
            objective.mark_searched(int(indices[-1]) + 1)

    @property
    def _best_optimizer(self) -> OptimizerConfig:
        return self.presets.restarts[self.optimizer_index]

    def _select_alternatives(self) -> list[int]:
        """Return the optimizers to compare in this round: the best one depends on the length."""
        if self.round_index > len(self.config.short_round_steps):
            return []
        others = [i for i in range(len(self.presets.restarts)) if i != self.optimizer_index]
        return [others[(self.round_index - 1) % len(others)]]

    def _compare_optimizers(
        self, indices: Tensor, columns: Tensor, best_losses: Tensor, alternatives: Sequence[int]
    ) -> Tensor:
        """Select the best of the current optimizer and `alternatives`, and return its losses."""
        losses = {self.optimizer_index: best_losses}
        for index in alternatives:
            if index not in losses:
                losses[index] = self.executor.restart(
                    indices,
                    self.presets.restarts[index],
                    self.step_count,
                    columns,
                    include_inactive=True,
                )
        self.optimizer_index = min(losses, key=lambda index: self._average_losses(losses[index]))
        return losses[self.optimizer_index]

    def _refine(
        self, indices: Tensor, optimizer: OptimizerConfig, step_count: int, float32: bool = False
    ) -> None:
        """Descend from the best points, with step size and noise capped by the best optimizer's."""
        if optimizer.is_capped:
            optimizer = optimizer._replace(
                step_size=min(optimizer.step_size, self._best_optimizer.step_size),
                noise_scale=min(optimizer.noise_scale, self._best_optimizer.noise_scale),
            )
        self.executor.refine(indices, optimizer, step_count, float32)

    def _list_patch_reset_lengths(self) -> list[int]:
        """Split the round's length: several short patch resets gain more than a long one."""
        limit = self.config.refinement_steps
        return [min(self.step_count, limit)] * max(1, self.step_count // limit)
