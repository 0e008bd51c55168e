"""Checks a fixed-epsilon search with a minimum-norm search, and the reverse.

They fail on different models. A fixed-epsilon search stalls where the scores are flat around the
image, as a nearest-neighbor head's are, whereas a minimum-norm search starts beyond the boundary.
A minimum-norm search stalls where gradients misjudge the distance to the boundary, which a
fixed-epsilon search does not use. So a sample gets a short search of the other type. If that
improves the result, the other images get that type of search too.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from robvib.attacks.scheduling.executor import SearchExecutor
from robvib.attacks.scheduling.fixed_epsilon_objective import FixedEpsilonObjective
from robvib.attacks.scheduling.minimum_norm_objective import MinimumNormObjective
from robvib.attacks.scheduling.minimum_norm_scheduler import MinimumNormScheduler
from robvib.attacks.scheduling.objective import AttackObjective
from robvib.attacks.scheduling.scheduler import RestartScheduler
from robvib.models.batched import BatchedModel
from robvib.models.gradients.sources import GradientSource
from robvib.threat import LpThreatModel

type Search = Callable[[AttackObjective], object]
# Single images decide an audit, so its minimum-norm search is as long as that of a large test set.
PRECISE_TEST_SIZE = 10_000


def run_cross_check(
    scheduler: RestartScheduler, source: GradientSource, run_full_search: Search
) -> None:
    """Improve the objective of a finished `scheduler` by the other type of search on `source`."""
    if isinstance(scheduler, MinimumNormScheduler):
        _check_minimum_norm(scheduler, source)
    else:
        _check_fixed_epsilon(scheduler, source, run_full_search)


def _check_fixed_epsilon(
    scheduler: RestartScheduler, source: GradientSource, run_full_search: Search
) -> None:
    indices, config = scheduler.executor.sort_active_images(), scheduler.config
    is_suspect = not source.has_only_standard_operators
    size = config.suspect_cross_check_size if is_suspect else scheduler.max_top_count
    # Half of the sample is random, since a misleading loss also misorders the images.
    rest = indices[size // 2 :]
    sample = torch.cat([indices[: size // 2], rest[torch.randperm(len(rest))]])[:size]
    short_search = partial(_run_short_search, scheduler)
    try_search = partial(_try_minimum_norm, scheduler.objective, scheduler.executor.models.fast)
    if success_count := try_search(sample, short_search):
        # One success may be chance, so the full search needs a rate of them.
        success_count += try_search(indices, short_search)
        if success_count >= config.cross_check_min_miss_rate * len(indices):
            try_search(indices, run_full_search)


def _check_minimum_norm(scheduler: MinimumNormScheduler, source: GradientSource) -> None:
    objective, config = scheduler.objective, scheduler.config
    indices = (~objective.robust_mask).nonzero()[:, 0]
    indices, is_suspect = indices[torch.randperm(len(indices))], source.has_approximate_gradients
    if not len(indices):
        return
    gradient_fraction, query_fraction = config.cross_check_radius_fractions
    short_search = partial(_run_short_search, scheduler)

    def reduce_distances(indices: Tensor, search: Search, fraction: float) -> None:
        for _ in range(config.cross_check_max_repeats):
            if not len(improved := _try_fixed_epsilon(objective, indices, search, fraction)):
                break
            if len(improved) < config.cross_check_min_success_rate * len(objective.x):
                indices = improved

    # On any model, a restart finds a closer class for an occasional image. So the sample grows
    # only while its mean gain would matter. On a suspect model, any gain does.
    min_gain = 0.0 if is_suspect else scheduler.compute_tolerance(config.max_interval_fraction)
    start, stop = 0, config.suspect_cross_check_size if is_suspect else scheduler.max_top_count
    baseline = objective.copy_progress()
    while True:
        _try_fixed_epsilon(objective, indices[start:stop], short_search, gradient_fraction)
        gain = objective.compute_gain(baseline) / len(indices[:stop])
        if gain <= min_gain:
            scheduler.add_skipped_gain(gain * len(indices[stop:]) / len(objective.x))
            break
        if is_suspect or stop >= len(indices):
            reduce_distances(indices, short_search, gradient_fraction)
            break
        start, stop = stop, 2 * stop
    # The audit queries every image that is near its epsilon, but the curve only its top images.
    if is_suspect and scheduler.black_box is not None:
        reduce_distances(indices, partial(_run_queries, scheduler), query_fraction)


def _run_short_search(scheduler: RestartScheduler, other: AttackObjective) -> None:
    presets, config = scheduler.presets, scheduler.config
    executor = SearchExecutor(other, scheduler.executor.models, config)
    executor.restart(other.indices, presets.restarts[0], config.cross_check_steps)
    executor.refine(other.indices, presets.norm_reduction, config.cross_check_steps)


def _run_queries(scheduler: RestartScheduler, other: AttackObjective) -> None:
    models, config = scheduler.executor.models, scheduler.config
    executor = SearchExecutor(other, models, config)
    executor.query(other.indices, models.fast, config.cross_check_queries)


def _try_minimum_norm(
    objective: FixedEpsilonObjective, gradient_model: BatchedModel, indices: Tensor, search: Search
) -> float:
    """Run `search` from twice the radius, and return how many images it attacked within it."""
    if not len(indices := indices[objective.active_mask[indices]]):
        return 0
    x, y, baseline = objective.x[indices], objective.y[indices], objective.copy_progress()
    other = MinimumNormObjective(
        objective.model, x, y, objective.norm, gradient_model, objective.session
    )
    other.test_size = PRECISE_TEST_SIZE
    other.set_radius(2 * objective.radius[indices])
    search(other)
    objective.update_best(indices, objective.threat.build_projector(x)(other.x_adv))
    return objective.compute_gain(baseline)


def _try_fixed_epsilon(
    objective: MinimumNormObjective, indices: Tensor, search: Search, fraction: float
) -> Tensor:
    """Run `search` at `fraction` of each distance, and return the indices that it improved."""
    x, radius = objective.x[indices], fraction * objective.distances[indices]
    threat = LpThreatModel(objective.norm, float(radius.median()))
    other = FixedEpsilonObjective(
        objective.model, x, objective.y[indices], threat, objective.session
    )
    other.set_start(radius, x.lerp(objective.x_adv[indices], fraction))
    search(other)
    if len(improved := indices[~other.active_mask]):
        objective.bisect_points(improved, other.x_adv[~other.active_mask])
    return improved
