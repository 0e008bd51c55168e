"""The hyperparameters of a descent, and the table of presets for each norm."""

from typing import NamedTuple

from robvib.threat import L1, L2, LINF


class OptimizerConfig(NamedTuple):
    """The hyperparameters of one descent.

    `step_size`, `noise_scale`, `temperature` and `relu_smoothing_width` are initial values, which
    decay to zero on a cosine schedule. The last three smooth the loss of a non-smooth model.
    """

    step_size: float
    """A multiple of the search radius."""
    momentum: float = 0.0
    magnitude_decay: float = 0.0
    """If nonzero, selects `AdaptiveUpdate` (Linf only) with this decay, instead of momentum."""
    noise_scale: float = 0.0
    """Noise on the point at which the gradient is computed, as a multiple of the radius."""
    temperature: float = 0.0
    """Of the soft minimum over the class margins, in standard deviations of the logits."""
    relu_smoothing_width: float = 0.0
    """The width of the smooth surrogate gradient of each ReLU; 0 for the true gradient."""
    resets_square: bool = False
    """Whether a refinement first resets a random square of its start to the clean image."""
    is_capped: bool = True
    """Whether a refinement's step size and noise are limited to the best restart optimizer's."""


class OptimizerPresets(NamedTuple):
    """One norm's optimizer for each stage of a schedule.

    The first four start from random points, and the others from each image's best point.
    """

    initial_descent: OptimizerConfig
    restarts: tuple[OptimizerConfig, ...]
    """The scheduler compares these and selects one. It starts with the first."""
    small_step_restart: OptimizerConfig
    """Finds adversarial examples that the loss after a short descent does not predict."""
    smoothed_restart: OptimizerConfig
    """Finds those that need a ReLU which is inactive around the image."""
    patch_reset: OptimizerConfig
    """Moves to a neighboring basin."""
    uncapped_refinement: OptimizerConfig
    """Leaves a shallow local minimum of a non-smooth model."""
    refinement: OptimizerConfig
    fine_refinement: OptimizerConfig
    """For margins that are already close to zero."""
    norm_reduction: OptimizerConfig
    """Reduces a perturbation distance."""


MOMENTUM = OptimizerConfig(0.8, momentum=0.6)
SMOOTHED = OptimizerConfig(
    0.6, momentum=0.3, noise_scale=1.0, temperature=0.5, relu_smoothing_width=0.5
)
# L1 and L2 allow large changes to a few pixels, which activate ReLUs that are far below zero.
_WIDE = OptimizerConfig(
    1.5, momentum=0.4, noise_scale=0.4, temperature=0.5, relu_smoothing_width=1.1
)
# A smooth model's optimum is at a vertex of the L1 ball, which small steps approach slowly.
L1_VERTEX = OptimizerConfig(300.0)
# In L1, only large steps move the perturbation from one pixel to another.
_LARGE_STEP = MOMENTUM._replace(step_size=4.0)
# Small steps follow the narrow basins of transformers, which larger steps skip.
_SMALL_STEP = OptimizerConfig(0.4, temperature=0.6)
# No temperature: a soft minimum can divert every restart from the nearest class's best basin.
_ADAPTIVE = OptimizerConfig(1.4, magnitude_decay=0.5)
_ADAPTIVE_SMALL_STEP = _SMALL_STEP._replace(step_size=0.55, magnitude_decay=0.7)
_ADAPTIVE_SMOOTHED = _ADAPTIVE._replace(
    step_size=0.9, noise_scale=1.0, temperature=0.5, relu_smoothing_width=0.7
)

_MOMENTUM_PRESETS = OptimizerPresets(
    initial_descent=MOMENTUM._replace(step_size=1.0),
    restarts=(MOMENTUM, SMOOTHED, _WIDE),
    small_step_restart=_SMALL_STEP,
    smoothed_restart=_WIDE,
    patch_reset=OptimizerConfig(0.22, momentum=0.3, relu_smoothing_width=0.4, resets_square=True),
    uncapped_refinement=OptimizerConfig(0.3, momentum=0.5, is_capped=False),
    refinement=OptimizerConfig(0.3, momentum=0.5),
    fine_refinement=OptimizerConfig(0.1, momentum=0.5),
    norm_reduction=OptimizerConfig(0.25, momentum=0.6),
)
PRESETS = {
    LINF: OptimizerPresets(
        initial_descent=OptimizerConfig(1.6, magnitude_decay=0.6),
        restarts=(_ADAPTIVE, _ADAPTIVE_SMALL_STEP, _ADAPTIVE_SMOOTHED),
        small_step_restart=_ADAPTIVE_SMALL_STEP,
        smoothed_restart=_ADAPTIVE_SMOOTHED,
        patch_reset=_ADAPTIVE_SMOOTHED._replace(
            step_size=0.7, noise_scale=0.7, relu_smoothing_width=0.45, resets_square=True
        ),
        uncapped_refinement=_ADAPTIVE._replace(step_size=0.5, noise_scale=0.2, is_capped=False),
        refinement=_ADAPTIVE._replace(step_size=0.35),
        fine_refinement=_ADAPTIVE._replace(step_size=0.12),
        norm_reduction=_ADAPTIVE._replace(step_size=0.65),
    ),
    L2: _MOMENTUM_PRESETS,
    L1: _MOMENTUM_PRESETS._replace(
        restarts=(MOMENTUM, L1_VERTEX, _WIDE, _LARGE_STEP), small_step_restart=_LARGE_STEP
    ),
}
