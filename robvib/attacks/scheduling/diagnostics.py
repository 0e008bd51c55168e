"""Checks whether the result of a finished scheduler can be trusted (after Carlini et al., 2019)."""

from functools import partial

from torch import Tensor

from robvib.attacks.optimizers.descent import run_descent
from robvib.attacks.optimizers.presets import SMOOTHED
from robvib.attacks.optimizers.problems import NormBallProblem
from robvib.attacks.scheduling.minimum_norm_objective import MinimumNormObjective
from robvib.attacks.scheduling.scheduler import RestartScheduler
from robvib.models.deployed.model import DeployedModel
from robvib.models.gradients.sources import GradientSource
from robvib.models.margins import compute_margin
from robvib.threat import LINF

# Minimum-norm points lie on the boundary, where rounding decides, so they are compared beyond it.
BOUNDARY_SCALE = 1.02


def is_black_box_stronger(scheduler: RestartScheduler) -> bool:
    """Return whether queries achieved a substantial part of the scheduler's result."""
    black_box, config = scheduler.black_box, scheduler.config
    limit = max(config.min_flag_gain, len(scheduler.objective.x) // config.flag_gain_divisor)
    return black_box is not None and (black_box.gradients_mislead or black_box.gain > limit)


def is_source_reliable(scheduler: RestartScheduler, source: GradientSource) -> bool:
    """Return whether `source` gave usable gradients, and agrees with the model at the results."""
    objective, state, model = scheduler.objective, scheduler.state, scheduler.objective.model
    if isinstance(model, DeployedModel) and model.surrogate:
        # `near_misses` compares the surrogate with the function.
        model = model.surrogate
    max_failures = max(1, len(objective.x) // scheduler.config.unreliable_divisor)
    if int((objective.active_mask & ~state.has_gradient).sum()) > max_failures:
        return False
    is_misleading = scheduler.black_box is not None and scheduler.black_box.gradients_mislead
    if is_misleading and not (
        source.has_only_standard_operators and source.has_informative_gradients
    ):
        return False
    if source is model.autograd_source or model.is_stochastic:
        return True
    points = state.best_points
    if isinstance(objective, MinimumNormObjective):
        points = objective.x.lerp(points, BOUNDARY_SCALE).clamp(0, 1)
    expected, actual = objective.run_operation(
        lambda: [
            compute_margin(each.compute_logits(points), objective.y)
            for each in (model, source.reference_model)
        ]
    )
    # A saturating head produces ties, and either side of a tie agrees with the model.
    return int((expected.sign() * actual.sign() < 0).sum()) <= max_failures


def is_robust_without_bound(scheduler: RestartScheduler) -> bool:
    """Return whether an image resists perturbations of any size, which indicates masking."""
    objective, model = scheduler.objective, scheduler.executor.models.fast
    indices = objective.robust_mask.nonzero()[: scheduler.config.unbounded_image_count, 0]
    if isinstance(objective, MinimumNormObjective) or not model.is_differentiable:
        return bool(len(indices))
    optimizer = SMOOTHED._replace(relu_smoothing_width=0.0)

    def minimize_margins(step_count: int, indices: Tensor) -> Tensor:
        x, y = objective.x[indices], objective.y[indices]
        problem = NormBallProblem(x, y, LINF, x.new_ones(len(x)))
        return run_descent(model, problem, x, optimizer, step_count).losses

    def find_robust_images() -> list[Tensor]:
        robust = indices
        for step_count in scheduler.config.unbounded_steps:
            if len(robust):
                robust = robust[
                    model.map_batches(partial(minimize_margins, step_count), robust) > 0
                ]
        return [robust]

    return bool(len(objective.run_operation(find_robust_images)[0]))
