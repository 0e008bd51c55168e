"""The schedules and the tuned numbers of the search. The package's docstring defines the terms.

`benchmarks/ablation.py` measures what each stage and group of numbers contributes.
"""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Schedule:
    """The stages of a search in order, each as the name of a scheduler method."""

    initial: tuple[str, ...]
    """Run once, as round 0."""
    repeated: tuple[str, ...]
    """Run in each later round, with that round's step count."""
    final: tuple[str, ...]
    """Run once, after the last round."""


@dataclass(frozen=True, kw_only=True)
class SchedulerConfig:
    """Every number that decides where the search spends its model passes.

    A `_steps` field counts gradient steps for one image. A `_divisor` field divides the number of
    attacked images in the current chunk (at most 1,000), rounding down, unless it says otherwise.
    Optimizer hyperparameters are in `optimizers.presets`.
    """

    fixed_epsilon_schedule: Schedule = Schedule(
        (
            *("run_initial_descent", "select_optimizer", "search_targets"),
            *("run_small_step_restarts", "run_smoothed_restarts"),
        ),
        ("run_restarts", "run_patch_resets", "run_refinement"),
        ("run_fine_refinement",),
    )
    minimum_norm_schedule: Schedule = Schedule(
        ("run_initial_descent", "run_first_pass"),
        ("run_restarts", "search_targets", "run_patch_resets", "reduce_norms"),
        ("run_final_refinement",),
    )

    # Rounds and samples.
    block_values: int = 2**21
    """The number of pixel values in a block of the initial descent, before rounding up."""
    short_round_steps: tuple[int, ...] = (10, 20, 40, 80)
    """The length of a restart in each of the first rounds, from round 0."""
    long_round_steps: int = 160
    max_long_rounds: int = 16
    refinement_steps: int = 53
    """The maximum length of a patch reset or a norm reduction."""
    patch_side_fractions: tuple[float, float] = (0.12, 0.5)
    """The range of the side of the square that a patch reset resets."""
    top_divisor: int = 40
    top_count_range: tuple[int, int] = (4, 16)
    """The number of top images or pairs is the image count over `top_divisor`, in this range."""
    target_count: int = 9
    """The number of target classes for each image."""
    sample_size: int = 32
    """The number of inputs that measure each logit's sensitivity, and the rounding error."""
    negligible_gap_fraction: float = 0.01
    """A gap change below this fraction of the median clean margin, or of a distance, is ignored."""

    # Fixed epsilon.
    initial_steps: int = 3
    """The length of the initial descent, and of the first descent toward a target class."""
    target_sample_factor: int = 2
    min_target_sample_size: int = 16
    """This multiple of the top images, and at least this many, try every target class."""
    target_margin_factor: float = 1.3
    """The safety factor on the margin decrease that those images predict for the others."""
    small_step_restart_steps: int = 40
    small_step_gap_fraction: float = 0.4
    """A small-step restart needs a gap below this fraction of the margin's decrease so far."""
    smoothed_restart_steps: int = 20
    smoothed_gap_fraction: float = 0.25
    """The same for a restart with smoothed ReLU gradients."""
    gap_threshold_factor: float = 1.75
    """A gap is within reach up to this multiple of the change that a stage has made to others."""
    gap_threshold_decay: float = 0.5
    """The least fraction of a gap threshold that remains after a round; large changes are rare."""
    steps_per_success: int = 1500
    """A restart is justified if it has a chance of one success in this many steps."""
    restart_steps_per_image: int = 20
    min_capacity_images: int = 50
    """A round's restarts take `restart_steps_per_image` for each image, or for this many."""
    medium_round_steps: int = 80
    """From this round length, pairs are repeated, and the refinement is uncapped and this long."""
    repeated_pair_count: int = 3
    repeated_gap_fraction: float = 0.5
    """Up to `repeated_pair_count` pairs within this fraction of the threshold run three times."""
    long_round_threshold_fraction: float = 0.5
    """The fraction of the gap threshold that applies in a long round after a small gain."""
    small_gain_divisor: int = 600
    """A gain of up to one image in this many is small. Two long rounds with one end the search."""
    min_gap_decrease: float = 0.1
    """Before any gain, two rounds end the search if no gap decreases by this fraction in them."""
    fine_refinement_steps: tuple[int, ...] = (15, 30, 30)
    fine_gap_factor: int = 8
    """Each entry of `fine_refinement_steps` needs a gap this many times smaller than the last."""

    # Minimum norm.
    initial_descent_count: int = 3
    """The number of initial descents; the radius doubles for an image on which one fails."""
    initial_norm_steps: int = 4
    """The length of an initial descent, and of the final refinement."""
    first_pass_steps: int = 8
    targets_per_image: int = 2
    target_distance_factor: float = 1.1
    """Up to `targets_per_image` classes within this multiple of the best distance are tried."""
    max_slack: float = 0.02
    max_interval_fraction: float = 0.1
    """The quartiles may still fall by `max_slack`, and by this fraction of their intervals."""
    first_batch_divisor: int = 10
    """The first batch of a stage is the image count over this, and at least the top count."""
    batch_growth: int = 4
    """Each further batch multiplies the number of images that the stage has covered by this."""
    stage_interval_fraction: float = 0.05
    """A stage continues while it gains `max_slack`, or this fraction of a quartile's interval."""
    remaining_gain_factor: float = 0.5
    """Further rounds are expected to gain this multiple of the last round's gain."""
    remaining_gain_decay: float = 0.33
    """The least fraction of that expectation that remains after a round."""
    slack_safety_factor: int = 2
    """The stated slack is this multiple of the expectation, which is too low on rugged models."""
    max_distance_error: float = 0.02
    """The relative rounding error in a distance above which an image needs float32."""

    # Black-box search.
    queries_per_search: int = 160
    """The number of queries between two verifications."""
    productive_gap_factor: int = 2
    """Queries are productive if they change gaps by this multiple of a negligible gap."""
    productive_query_factor: int = 4
    """Then this multiple of the top images gets this many queries for each step of the round."""
    gradient_free_queries_per_step: int = 10
    """Queries for each step of the round's length, for images without a usable gradient."""
    misleading_fraction: float = 0.25
    """Gradients are misleading if queries cause more than this fraction of the total decrease."""
    black_box_horizon: int = 5
    """Fixed epsilon: queries continue while a gap would close within this many rounds."""
    black_box_gain_divisor: int = 100
    """Minimum norm: queries continue while a round gains more than one image in this many."""

    # Stochastic models.
    eot_round_steps: tuple[int, ...] = (10, 20, *[40] * 10)
    """The lengths of the refinements with gradients averaged over the model's noise (EOT)."""
    strict_eot_rounds: int = 4
    """This many EOT rounds converge only without any gain; then `small_gain_divisor` holds."""

    # Cross-check. Its sample has the top count for an ordinary model.
    suspect_cross_check_size: int = 48
    """The sample size for a model that may mask gradients."""
    cross_check_steps: int = 15
    cross_check_queries: int = 480
    cross_check_radius_fractions: tuple[float, float] = (0.95, 0.97)
    """The fixed radius as a fraction of an image's distance, for gradients and for queries."""
    cross_check_min_miss_rate: float = 0.02
    """The fraction of the robust images that a short search must attack to start a full one."""
    cross_check_max_repeats: int = 6
    cross_check_min_success_rate: float = 0.2
    """While a repetition improves this fraction of the images, the unimproved ones run again."""

    # Warning flags, and models without a usable gradient source.
    flag_gain_divisor: int = 50
    min_flag_gain: int = 2
    """`black_box_stronger` needs a gain by queries above this and one per `flag_gain_divisor`."""
    unreliable_divisor: int = 100
    """A gradient source is unreliable if it fails on more than one image in this many, and one."""
    unbounded_image_count: int = 8
    unbounded_steps: tuple[int, ...] = (5, 20, 200)
    """The descents without a bound on the perturbation, for `survives_unlimited_budget`."""
    other_image_count: int = 3
    """Minimum norm: the number of other images tried as each image's first adversarial example."""

    def get_block_size(self, x: Tensor) -> int:
        """Return the number of images like those of `x` in a block: a power of two."""
        return 1 << (max(1, self.block_values // x[0].numel()) - 1).bit_length()

    @property
    def round_steps(self) -> tuple[int, ...]:
        """The length of a restart in each round."""
        return self.short_round_steps + (self.long_round_steps,) * self.max_long_rounds
