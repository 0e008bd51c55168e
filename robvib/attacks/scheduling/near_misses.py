"""The last stage for a deployed function: queries where its surrogate leaves the result in doubt.

The scheduler has searched the surrogate, and the function has verified the best points. The two
differ by about `Agreement.margin_error`, so the function may fail near any margin of that size.
"""

import math

import torch
from torch import Tensor

from robvib.attacks.black_box.gradient_mismatch import estimate_gradient_mismatch
from robvib.attacks.black_box.near_miss import search_near_misses
from robvib.attacks.optimizers.problems import NormBallProblem
from robvib.attacks.scheduling.fixed_epsilon_objective import FixedEpsilonObjective
from robvib.attacks.scheduling.minimum_norm_objective import MinimumNormObjective
from robvib.attacks.scheduling.objective import AttackObjective
from robvib.attacks.scheduling.scheduler import RestartScheduler
from robvib.models.batched import BatchedModel
from robvib.models.deployed.agreement import MAX_RELATIVE_ERROR, Agreement
from robvib.models.deployed.model import DeployedModel
from robvib.models.margins import compute_margin

# The queries for each image in each round.
ROUND_QUERIES = (16, 32, 64, 128, 256, 512)
# A near miss has a margin below this multiple of the margin error.
MARGIN_ERROR_FACTOR = 3
# Each round after the first may take this fraction of the scheduler's passes, or two images.
PASS_FRACTION = 0.08
# Minimum norm: the queries try this fraction of each verified distance.
DISTANCE_FRACTION = 0.99
# Minimum norm: every result is on the boundary, so one image in this many may be an outlier.
BOUNDARY_OUTLIER_DIVISOR = 10
# The gradients differ if, twice in a row, the mean estimate on this many images exceeds this
# fraction of the median clean margin by this many standard errors.
MISMATCH_IMAGE_COUNT, MAX_GRADIENT_MISMATCH, MISMATCH_Z_SCORE = 6, 0.04, 4


def run_near_miss_stage(scheduler: RestartScheduler, model: DeployedModel, pass_count: int) -> bool:
    """Improve the objective of `scheduler`, which has finished after `pass_count` passes.

    Return whether the surrogate agrees with the function, on these results too.
    """
    agreement = model.agreement
    if model.is_stochastic:
        return agreement.is_sufficient
    _query_near_misses(scheduler, agreement, pass_count)
    if not agreement.is_sufficient or _has_outliers(scheduler, agreement):
        return False
    return model.returns_decisions or not all(
        _has_gradient_mismatch(scheduler, agreement) for _ in range(2)
    )


def _query_near_misses(scheduler: RestartScheduler, agreement: Agreement, pass_count: int) -> None:
    objective, surrogate = scheduler.objective, scheduler.executor.models.precise
    if isinstance(objective, MinimumNormObjective):
        # The function's boundary may be nearer than the surrogate's.
        objective.bisect_points()
        indices, radius = (
            (~objective.robust_mask).nonzero()[:, 0],
            DISTANCE_FRACTION * objective.distances,
        )
        start = objective.x.lerp(objective.x_adv, DISTANCE_FRACTION)
        _query(objective, surrogate, indices, radius, start, ROUND_QUERIES[0])
        return
    points = objective.session.track_images(scheduler.state.best_points)
    for index, query_count in enumerate(ROUND_QUERIES):
        order = scheduler.executor.sort_active_images()
        losses = scheduler.state.best_losses[order]
        # Longer rounds go to nearer misses.
        limit = MARGIN_ERROR_FACTOR * agreement.margin_error / (1 + index / 2)
        count = int((losses < limit).sum())
        if index:
            count = min(count, max(2, int(PASS_FRACTION * pass_count / query_count)))
        # The top images test whether the function has a weakness that the surrogate lacks.
        indices = order[: max(count, scheduler.max_top_count * (index < 2))]
        best_points = _query(objective, surrogate, indices, objective.radius, points, query_count)
        objective.session.write_images(points, indices, best_points)


def _query(
    objective: FixedEpsilonObjective | MinimumNormObjective,
    surrogate: BatchedModel,
    indices: Tensor,
    radius: Tensor,
    start: Tensor,
    query_count: int,
) -> Tensor:
    """Search and verify the images `indices`. `radius` and `start` cover all images."""
    function, remaining_count = objective.model.reference_model, objective.session.remaining_queries
    # Each image's verification takes one more query.
    query_count = int(min(query_count, remaining_count / max(1, len(indices)) - 1))
    if not len(indices) or query_count < 1:
        return start[indices]

    def search_batch(batch: Tensor) -> Tensor:
        x, y = objective.x[batch], objective.y[batch]
        problem = NormBallProblem(x, y, objective.norm, radius[batch])
        return search_near_misses(function, surrogate, problem, start[batch], query_count)

    (points,) = objective.run_operation(lambda: [function.map_batches(search_batch, indices)])
    objective.update_best(indices, points)
    return points


def _has_outliers(scheduler: RestartScheduler, agreement: Agreement) -> bool:
    """Return whether the surrogate is far from the function's decision on too many results."""
    objective: AttackObjective = scheduler.objective
    is_robust, surrogate = objective.robust_mask, scheduler.executor.models.precise
    (margins,) = objective.run_operation(
        lambda: [compute_margin(surrogate.compute_logits(objective.x_adv), objective.y)]
    )
    limit = max(
        MARGIN_ERROR_FACTOR * agreement.margin_error,
        MAX_RELATIVE_ERROR * agreement.median_clean_margin,
    )
    if isinstance(objective, MinimumNormObjective):
        is_outlier, divisor = is_robust | (margins.abs() > limit), BOUNDARY_OUTLIER_DIVISOR
    else:
        is_outlier = torch.where(is_robust, scheduler.state.best_losses < -limit, margins > limit)
        divisor = scheduler.config.unreliable_divisor
    return int(is_outlier.sum()) > max(1, len(is_outlier) // divisor)


def _has_gradient_mismatch(scheduler: RestartScheduler, agreement: Agreement) -> bool:
    """Return whether the function's scores have a gradient that the surrogate's lack."""
    objective, order = scheduler.objective, scheduler.executor.sort_active_images()
    if not len(order):
        return False
    indices = order[torch.arange(MISMATCH_IMAGE_COUNT) % len(order)]
    x, y, radius = objective.x[indices], objective.y[indices], objective.radius[indices]
    models = objective.model.reference_model, scheduler.executor.models.precise
    problem = NormBallProblem(x, y, objective.norm, radius)
    (values,) = objective.run_operation(lambda: [estimate_gradient_mismatch(*models, problem)])
    lower_bound = values.mean() - MISMATCH_Z_SCORE * values.std() / math.sqrt(len(values))
    return bool(lower_bound > MAX_GRADIENT_MISMATCH * agreement.median_clean_margin)
