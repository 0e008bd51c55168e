"""The complete search: one scheduler for each gradient source, then the fallbacks and checks.

Gradient sources include BPDA approximations, and stochastic models get gradients averaged over
their noise (EOT); both follow Athalye et al. (2018).
"""

from functools import partial

import torch
from torch.nn.utils import vector_to_parameters

from robvib.attacks.black_box.surrogate import build_surrogate, fit_surrogate
from robvib.attacks.scheduling import diagnostics
from robvib.attacks.scheduling.config import SchedulerConfig
from robvib.attacks.scheduling.cross_check import run_cross_check
from robvib.attacks.scheduling.executor import SearchExecutor
from robvib.attacks.scheduling.fixed_epsilon_objective import FixedEpsilonObjective
from robvib.attacks.scheduling.fixed_epsilon_scheduler import FixedEpsilonScheduler
from robvib.attacks.scheduling.minimum_norm_objective import MinimumNormObjective
from robvib.attacks.scheduling.minimum_norm_scheduler import MinimumNormScheduler
from robvib.attacks.scheduling.near_misses import run_near_miss_stage
from robvib.attacks.scheduling.objective import AttackObjective
from robvib.attacks.scheduling.scheduler import RestartScheduler
from robvib.attacks.scheduling.state import SearchModels
from robvib.models.batched import BatchedModel
from robvib.models.deployed.model import DeployedModel
from robvib.models.deterministic import build_deterministic_model
from robvib.models.gradients.sources import GradientSource
from robvib.records.flags import NO_SURROGATE_FLAGS, QUERY_LIMIT, SURROGATE_MISMATCH
from robvib.threat import LpThreatModel
from robvib.utils.errors import QueryLimitReached
from robvib.utils.progress import track_progress
from robvib.utils.seeding import fork_seeded_rng

# The fraction of a deployed function's remaining queries that may label a fitted surrogate's data.
FITTING_QUERY_FRACTION = 0.25


def run_search(
    objective: AttackObjective, config: SchedulerConfig, is_extended: bool = False
) -> set[str]:
    """Improve `objective` in place, and return the warning flags.

    Trusted sources get black-box queries and can raise flags, until one proves reliable. If none
    does, a fitted surrogate and queries on the model itself follow. `is_extended` forces long
    rounds. A deployed function's sources are those of the user's surrogate.
    """
    model, session, flags = objective.model, objective.session, set[str]()
    if not isinstance(model, DeployedModel):
        _search_all_sources(objective, config, is_extended, flags)
        return flags
    if not is_extended:
        session.remaining_queries = model.compute_query_limit(len(objective.x))
    try:
        _search_all_sources(objective, config, is_extended, flags)
    except QueryLimitReached:
        # An extended search repeats one that has finished.
        flags |= set() if is_extended else {QUERY_LIMIT}
        session.remaining_queries = 0
    # The other flags would only describe the missing gradients, or the limit.
    return (flags | set(model.describe_gradients())) & NO_SURROGATE_FLAGS or flags


def _search_all_sources(
    objective: AttackObjective, config: SchedulerConfig, is_extended: bool, flags: set[str]
) -> None:
    """Add to `flags` in place, so that they outlast a `QueryLimitReached`."""
    model, has_reliable_source = objective.model, False
    sources, schedulers = model.gradient_sources, list[RestartScheduler]()
    start_pass_count = objective.session.pass_count
    search = partial(_search_source, config=config, is_extended=is_extended)
    for source in sources:
        if objective.active_mask.any():
            is_primary = source.is_trusted and not has_reliable_source
            scheduler, new_flags = search(source, objective, use_black_box=is_primary)
            schedulers.append(scheduler)
            if is_primary:
                flags |= new_flags
                has_reliable_source = diagnostics.is_source_reliable(scheduler, source)
    autograd = model.autograd_source
    if not (is_extended or model.is_stochastic):
        with fork_seeded_rng("cross-check", torch.initial_seed(), objective.eps):
            for source, scheduler in zip(sources, schedulers, strict=False):
                full_search = partial(search, source, use_black_box=scheduler.black_box is not None)
                run_cross_check(scheduler, source, full_search)
    if isinstance(model, DeployedModel) and schedulers:
        pass_count = objective.session.pass_count - start_pass_count
        if not run_near_miss_stage(schedulers[0], model, pass_count):
            flags.add(SURROGATE_MISMATCH)
            has_reliable_source = False
    if (
        autograd not in sources
        and autograd.gradient.any()
        and not autograd.has_informative_gradients
    ):
        # Autograd's gradient is nonzero, but no better than a random direction.
        flags.add("black_box_stronger")
    if objective.active_mask.any() and not has_reliable_source:
        _search_fitted_surrogate(objective, config)
        scheduler, new_flags = search(autograd, objective, use_black_box=True)
        schedulers.append(scheduler)
        flags |= new_flags | ({"masked"} if objective.active_mask.any() else set())
    if schedulers and all(map(diagnostics.is_robust_without_bound, schedulers)):
        flags.add("survives_unlimited_budget")


def extend_search(
    objective: AttackObjective,
    config: SchedulerConfig,
    flags: set[str],
    effort: int,
    start_pass_count: int,
) -> set[str]:
    """Repeat a search that began at `start_pass_count` until it has used `effort` times its passes.

    Return its `flags`, updated by the repetitions.
    """
    session = objective.session
    end = start_pass_count + effort * (session.pass_count - start_pass_count)
    with fork_seeded_rng("further effort", torch.initial_seed(), objective.eps):
        while (
            session.pass_count < end and objective.active_mask.any() and session.remaining_queries
        ):
            flags = (flags - {"unconverged"}) | run_search(objective, config, is_extended=True)
    return flags


def run_scheduler(
    objective: AttackObjective, models: SearchModels, config: SchedulerConfig, *options: bool
) -> RestartScheduler:
    """Run and return the objective's scheduler. `options` are `use_black_box` and `is_extended`."""
    scheduler: RestartScheduler
    if isinstance(objective, FixedEpsilonObjective):
        scheduler = FixedEpsilonScheduler(objective, models, config, *options)
    else:
        scheduler = MinimumNormScheduler(objective, models, config, *options)
    scheduler.run()
    return scheduler


def _search_source(
    source: GradientSource,
    objective: AttackObjective,
    config: SchedulerConfig,
    use_black_box: bool,
    is_extended: bool,
) -> tuple[RestartScheduler, set[str]]:
    """Run one scheduler on `source`, and return it with its flags."""
    model, models = objective.model, objective.select_models(source)
    if model.is_stochastic:
        # Most of the search runs with the noise disabled, which is cheaper than EOT.
        noiseless = models.fast.replace_module(build_deterministic_model(models.fast.module))
        proxies = SearchModels(noiseless, noiseless, source.get_smoothed_model)
        scheduler = run_scheduler(objective, proxies, config, use_black_box, is_extended)
        eot_model = model.build_eot_model(models.fast)
        has_converged = _refine_with_eot(scheduler, eot_model) and scheduler.has_converged
    else:
        scheduler = run_scheduler(objective, models, config, use_black_box, is_extended)
        # Two unsuccessful points go into `x_adv`, for the cache's snapshot of the model. For any
        # other source verify all, since the model may misclassify one that the source does not.
        count = 2 if source is model.autograd_source else None
        scheduler.executor.verify_best_points(scheduler.executor.sort_active_images()[:count])
        has_converged = scheduler.has_converged
    flags = {"black_box_stronger"} if diagnostics.is_black_box_stronger(scheduler) else set()
    return scheduler, flags if has_converged else flags | {"unconverged"}


def _refine_with_eot(scheduler: RestartScheduler, eot_model: BatchedModel) -> bool:
    """Refine the scheduler's best points on `eot_model`, and return whether that converged."""
    objective, config, threshold = scheduler.objective, scheduler.config, torch.inf
    if not (objective.active_mask.any() and eot_model.is_differentiable):
        return True
    models = SearchModels(eot_model, eot_model)
    executor = SearchExecutor(objective, models, config, scheduler.state.best_points)
    losses = executor.state.best_losses
    for index, step_count in enumerate(track_progress(config.eot_round_steps, "EOT", "round")):
        baseline, order = objective.copy_progress(), executor.sort_active_images()
        indices = order[: max(scheduler.max_top_count, int((losses[order] <= threshold).sum()))]
        previous_losses = losses[indices]
        executor.refine(indices, scheduler.presets.refinement, step_count)
        # Noise can misclassify an image whose mean margin is still positive.
        is_unverified = losses[indices] > executor.state.gap_error
        executor.verify_best_points(indices[objective.active_mask[indices] & is_unverified])
        decreases = (previous_losses - losses[indices]).nan_to_num(torch.inf, torch.inf)
        threshold = config.gap_threshold_factor * float(decreases.max()) if len(indices) else 0
        is_strict = index < config.strict_eot_rounds
        max_gain = 0 if is_strict else len(objective.x) // config.small_gain_divisor
        gain = objective.compute_gain(baseline)
        if objective.model.returns_votes:
            # Votes never finish an image, so count the mean margins that became negative.
            gain = int(((previous_losses > 0) & (losses[indices] < 0)).sum())
        if index and gain <= max_gain:
            return True
    return False


def _search_fitted_surrogate(objective: AttackObjective, config: SchedulerConfig) -> None:
    """Attack a model without a reliable gradient source through a network trained to imitate it."""
    model, x = objective.model, objective.x
    if isinstance(objective, MinimumNormObjective):
        # An image of another class is a distant adversarial example.
        for shift in range(1, config.other_image_count + 1):
            objective.update_best(objective.indices, x.roll(shift, 0))
        objective.bisect_points()
    threat = LpThreatModel(objective.norm, float(objective.radius.median()))
    network = build_surrogate(x, model.class_count)
    max_queries = FITTING_QUERY_FRACTION * objective.session.remaining_queries
    (weights,) = objective.run_operation(
        lambda: [fit_surrogate(network, model, x, objective.y, threat, max_queries)]
    )
    vector_to_parameters(weights, network.parameters())
    surrogate = model.wrap_surrogate(network.eval().requires_grad_(False))
    scheduler = run_scheduler(objective, SearchModels(surrogate, surrogate), config)
    scheduler.executor.verify_best_points(scheduler.executor.sort_active_images())
    if isinstance(objective, MinimumNormObjective):
        objective.bisect_points()
