"""Runs optimizers in batches on one gradient source, and records their results."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from robvib.attacks.black_box import square
from robvib.attacks.optimizers.descent import UNTARGETED, run_descent
from robvib.attacks.optimizers.presets import OptimizerConfig
from robvib.attacks.optimizers.problems import SearchResult
from robvib.attacks.scheduling.config import SchedulerConfig
from robvib.attacks.scheduling.line_search import estimate_class_distances
from robvib.attacks.scheduling.objective import AttackObjective
from robvib.attacks.scheduling.state import SearchModels, SearchState
from robvib.models.batched import BatchedModel
from robvib.models.margins import compute_class_margins, compute_margin
from robvib.threat import broadcast_per_image
from robvib.utils.progress import create_progress_bar
from robvib.utils.stopping import StopRequested


class SearchExecutor:
    """The only writer of its `state`. It passes promising points to `objective` for verification.

    `start_points` (N, C, H, W) are the initial best points, by default the objective's `x_adv`.
    In the methods, `indices` holds M image indices, which may repeat.
    """

    def __init__(
        self,
        objective: AttackObjective,
        models: SearchModels,
        config: SchedulerConfig,
        start_points: Tensor | None = None,
    ) -> None:
        self.objective, self.models, self.config = objective, models, config
        # The results so far of the batch that is running.
        self._unfinished: tuple[Tensor, SearchResult] | None = None
        clean_margins, target_classes, errors = objective.run_operation(self._measure_clean_images)
        x, median_margin = objective.x, float(clean_margins.amin(1).abs().median().clamp_min(1e-30))
        self.state = SearchState(
            clean_margins,
            target_classes,
            x.new_full(target_classes.shape, math.inf),
            objective.session.track_images(
                objective.x_adv if start_points is None else start_points
            ),
            x.new_full((len(x),), math.inf),
            torch.zeros_like(objective.active_mask),
            float(errors.mean()),
            *objective.compute_tolerances(errors, median_margin, config),
        )

    def _measure_clean_images(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return the class margins, the target classes, and a sample of the fast model's errors."""
        x, y, sample = self.objective.x, self.objective.y, slice(self.config.sample_size)
        model, other_model = self.objective.select_margin_models(self.models)
        clean_margins = compute_class_margins(model.compute_logits(x), y)
        margins = other_margins = clean_margins[sample].amin(1)
        if other_model is not model:
            other_margins = compute_margin(other_model.compute_logits(x[sample]), y[sample])
        errors = (margins - other_margins).abs().nan_to_num(0.0)
        return clean_margins, self._select_target_classes(clean_margins), errors

    def _select_target_classes(self, clean_margins: Tensor) -> Tensor:
        other_count = self.models.fast.class_count - 1
        count = min(self.config.target_count, other_count) if other_count > 1 else 0
        sensitivities = self._estimate_sensitivities() if 0 < count < other_count else 1
        easiest = (clean_margins / sensitivities).topk(count, largest=False).indices
        return torch.cat([torch.full_like(self.objective.y[:, None], UNTARGETED), easiest], 1)

    def _estimate_sensitivities(self) -> Tensor:
        """Return (N, classes) relative gradient norms of the margins, estimated from noise."""
        objective, model, count = self.objective, self.models.fast, self.config.sample_size
        x = objective.x[torch.arange(count, device=objective.x.device) % len(objective.x)]
        noise = objective.eps * objective.norm.sample_noise(x)
        changes = (model.compute_logits(x + noise) - model.compute_logits(x - noise)).nan_to_num(
            0.0, 0.0, 0.0
        )
        logs = changes.double().square().mean(0).clamp_min(1e-100).log()
        # Shrinkage keeps only the variation between classes that exceeds the sampling error.
        shrinkage = (1 - 3 / count / logs.var().clamp_min(1e-9)).clamp_min(0)
        variances = (shrinkage * (logs - logs.median())).clamp(-10, 10).exp().float()
        return (variances[objective.y, None] + variances).sqrt()

    def estimate_target_distances(self, indices: Tensor) -> Tensor:
        """Return (M, targets) distances to the target classes, linearized at the best points."""
        objective, state, model = self.objective, self.state, self.models.fast

        def estimate_batch(indices: Tensor) -> Tensor:
            x, y, points = objective.x[indices], objective.y[indices], state.best_points[indices]
            targets = state.target_classes[indices, 1:]
            return estimate_class_distances(model, x, y, objective.norm, points, targets)

        def run_operation(batch: Tensor) -> list[Tensor]:
            return [model.map_batches(estimate_batch, batch)]

        batches = indices.split(self.config.get_block_size(objective.x))
        return torch.cat(
            [objective.run_operation(partial(run_operation, batch))[0] for batch in batches]
        )

    def compute_gaps(self, indices: Tensor) -> Tensor:
        """Return the (M,) gaps of the best points."""
        return self.objective.compute_gaps(self.state.best_losses[indices], indices)

    def sort_active_images(self) -> Tensor:
        """Return the indices of the active images, smallest gap first."""
        indices = self.objective.active_mask.nonzero()[:, 0]
        return indices[self.compute_gaps(indices).argsort(stable=True)]

    def reset_losses(self, indices: Tensor) -> None:
        """Make the next descent's result replace the best points, whatever its loss."""
        self.state.best_losses[indices] = math.inf

    def restart(
        self,
        indices: Tensor,
        optimizer: OptimizerConfig,
        step_count: int,
        columns: Tensor | None = None,
        include_inactive: bool = False,
    ) -> Tensor:
        """Descend from random points toward the target classes in `columns` (default: untargeted).

        Return the (M,) losses for those classes; 0 for an inactive image, unless it is included.
        """
        columns = torch.zeros_like(indices) if columns is None else columns
        is_selected = self.objective.active_mask[indices] | include_inactive
        return self._run_descents(
            indices, columns, is_selected, optimizer, step_count, is_restart=True
        )

    def refine(
        self, indices: Tensor, optimizer: OptimizerConfig, step_count: int, float32: bool = False
    ) -> None:
        """Descend from the best points of the active images; `float32` forces that precision."""
        columns, is_active = torch.zeros_like(indices), self.objective.active_mask[indices]
        self._run_descents(indices, columns, is_active, optimizer, step_count, float32=float32)

    def query(
        self, indices: Tensor, model: BatchedModel, query_count: int, from_stripes: bool = False
    ) -> None:
        """Run the square search on the active images, from the best points or random stripes."""
        objective, state, limit = self.objective, self.state, self.config.queries_per_search

        def search_batch(count: int, indices: Tensor) -> SearchResult:
            problem = objective.create_problem(indices, state.clean_margins[indices])
            start = state.best_points[indices]
            if from_stripes:
                start = square.add_random_stripes(problem.x, problem.radius)
            return square.run_square_search(model, problem, start, count)

        for offset in range(0, query_count, limit):
            if len(active := indices[objective.active_mask[indices]]):
                search = partial(search_batch, min(limit, query_count - offset))
                self._run_batches(model, search, active)

    def verify_best_points(self, indices: Tensor) -> None:
        """Pass the best points to the objective, and correct the state with its losses."""
        if not len(indices):
            return
        objective, state, precise = self.objective, self.state, self.models.precise
        margins = state.clean_margins[indices].amin(1)
        losses = objective.verify_points(indices, state.best_points[indices], precise, margins)
        # A loss that is low only by rounding must neither block later points nor replace earlier.
        if not objective.model.is_stochastic:
            state.best_losses[indices] = losses
        if precise is objective.model.reference_model:
            indices = indices[losses.isfinite()]
            objective.session.write_images(state.best_points, indices, objective.x_adv[indices])

    def _run_descents(
        self,
        indices: Tensor,
        columns: Tensor,
        is_selected: Tensor,
        optimizer: OptimizerConfig,
        step_count: int,
        is_restart: bool = False,
        float32: bool = False,
    ) -> Tensor:
        """Group the selected pairs by the precision that they need, and run each group."""
        state, models, config = self.state, self.models, self.config
        losses = torch.zeros_like(state.best_losses[indices])
        is_float32 = self.objective.needs_float32(state, indices, is_restart, config) | float32
        for model, slack, group in (
            (models.fast, state.loss_slack, is_selected & ~is_float32),
            (models.float32 or models.precise, 0.0, is_selected & is_float32),
        ):
            if group.any():
                smoothed = models.get_smoothed(model) if optimizer.relu_smoothing_width else None
                supported = optimizer if smoothed else optimizer._replace(relu_smoothing_width=0.0)
                model, targets = smoothed or model, state.target_classes[indices, columns][group]
                descend = partial(self._descend, model, supported, step_count, slack, is_restart)
                pair_losses = self._run_batches(model, descend, indices[group], targets)
                losses[group] = pair_losses.gather(1, columns[group, None])[:, 0]
        return losses

    def _descend(
        self,
        model: BatchedModel,
        optimizer: OptimizerConfig,
        step_count: int,
        slack: float,
        is_restart: bool,
        indices: Tensor,
        targets: Tensor,
    ) -> SearchResult:
        """Choose the start points of one batch, and descend from them."""
        objective, start, x = self.objective, self.state.best_points[indices], self.objective.x
        if is_restart:
            radius = broadcast_per_image(objective.radius[indices])
            start = objective.norm.sample_point(radius, x[indices])
        elif optimizer.resets_square:
            masks = square.sample_square_masks(start, *self.config.patch_side_fractions)
            start = x[indices].where(masks, start)
        problem = objective.create_problem(indices, self.state.clean_margins[indices])
        on_start = partial(self._set_unfinished, indices)
        return run_descent(model, problem, start, optimizer, step_count, targets, slack, on_start)

    def _set_unfinished(self, indices: Tensor, result: SearchResult) -> None:
        self._unfinished = indices, result

    def _run_batches(
        self, model: BatchedModel, search: Callable[..., SearchResult], *tensors: Tensor
    ) -> Tensor:
        """Call `search` on batches of `tensors`, indices first. Return the (M, columns) losses."""
        losses, start, count = list[Tensor](), 0, len(tensors[0])
        with create_progress_bar(count, "searching", "image") as bar:
            while start < count:
                losses.append(self._run_batch(model, search, *(each[start:] for each in tensors)))
                bar.update(len(losses[-1]))
                start += len(losses[-1])
        return torch.cat(losses)

    def _run_batch(
        self, model: BatchedModel, search: Callable[..., SearchResult], *tensors: Tensor
    ) -> Tensor:
        """Search the first batch of `tensors`, and verify the points that it improved."""
        objective, previous_losses = self.objective, self.state.best_losses.clone()

        def run_search(indices: Tensor, *others: Tensor) -> SearchResult:
            return self._select_columns(indices, search(indices, *others))

        def run_operation() -> Sequence[Tensor]:
            objective.session.report_progress()
            # A replay takes the batch size from the journal, since low memory can change it.
            return model.map_batches(run_search, *(each[: model.batch_size] for each in tensors))

        try:
            result = SearchResult(*objective.run_operation(run_operation))
            self._unfinished = None
            self._record_result(tensors[0][: len(result.losses)], result)
            self._verify_improved_points(previous_losses)
        except StopRequested:
            # A resumed search repeats this work, but the partial result keeps what it has found.
            objective.session.freeze()
            if self._unfinished:
                self._record_result(self._unfinished[0], self._select_columns(*self._unfinished))
            self._verify_improved_points(previous_losses)
            raise
        return result.class_losses

    def _verify_improved_points(self, previous_losses: Tensor) -> None:
        improved = (self.state.best_losses < previous_losses).nonzero()[:, 0]
        is_promising = self.objective.needs_verification(self.state, improved)
        self.verify_best_points(improved[is_promising & self.objective.active_mask[improved]])

    def _select_columns(self, indices: Tensor, result: SearchResult) -> SearchResult:
        """Reduce `class_losses` to the columns of `target_classes`."""
        targets = self.state.target_classes[indices]
        losses = result.class_losses.gather(1, targets.clamp(min=0))
        return result._replace(
            class_losses=losses.where(targets != UNTARGETED, result.losses[:, None])
        )

    def _record_result(self, indices: Tensor, result: SearchResult) -> None:
        state, losses = self.state, result.class_losses
        state.has_gradient[indices[result.has_gradient]] = True
        # An image can occur several times in `indices`, and keeps the best of those points.
        state.best_losses.scatter_reduce_(0, indices, result.losses, "amin")
        positions = torch.arange(len(indices), device=indices.device)
        positions = positions.where(result.losses == state.best_losses[indices], -1)
        best = torch.full_like(self.objective.y, -1).scatter_reduce_(0, indices, positions, "amax")
        self.objective.session.write_images(
            state.best_points, best >= 0, result.points[best[best >= 0]]
        )
        # Every point bounds the losses of all target classes, not only of the one optimized.
        state.pair_losses.scatter_reduce_(0, indices[:, None].expand_as(losses), losses, "amin")
