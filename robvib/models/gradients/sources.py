"""A gradient source: one way to get logits and input gradients from a model, and its quality."""

from functools import cached_property, partial

import torch
from torch import Tensor, nn

from robvib.models.acceleration.precision import PrecisionSelector
from robvib.models.batched import BatchedModel
from robvib.models.gradients.bpda import RECTIFIERS, BPDAConfig, BPDAModel, can_reuse_trace
from robvib.models.margins import compute_margin, compute_margin_gradient
from robvib.models.optimizations import skip_on_error
from robvib.models.tracing.recorder import record_trace
from robvib.models.tracing.tags import DataflowTags
from robvib.utils.seeding import fork_seeded_rng

# Linf sizes of the steps that test a gradient.
TEST_STEP_SIZES = (0.03, 0.004, 0.2)
# Of a gradient step over a random step: 1 at best, and 0 +/- 0.17 for an uninformative gradient.
MIN_ADVANTAGE = 0.5
# The fraction of a gradient's L1 norm whose sign may differ between two equivalent sources.
MAX_SIGN_MISMATCH = 0.002


class GradientSource:
    """Either the model with autograd, or a `BPDAModel` of it. Its gradients are tested on `x`.

    `tags` describe the tensor that it uses as logits. `has_model_logits` says that this tensor
    predicts the model's classes, which an average over ensemble members may not.
    """

    def __init__(
        self, selector: PrecisionSelector, x: Tensor, tags: DataflowTags, has_model_logits: bool
    ) -> None:
        self.precision_selector, self.reference_model = selector, selector.reference_model
        self.select_precision = selector.select_precision
        self.select_minimum_norm_precision = selector.select_minimum_norm_precision
        self._x, self._tags, self.has_model_logits = x, tags, has_model_logits
        self._smoothed_models: dict[BatchedModel, BatchedModel | None] = {}

    @property
    def has_only_standard_operators(self) -> bool:
        """Whether it uses only standard operators and has nonzero gradients."""
        return not self._tags.may_mask_gradients and self.reference_model.has_nonzero_gradients

    @property
    def has_approximate_gradients(self) -> bool:
        module = self.reference_model.module
        return isinstance(module, BPDAModel) and module.config.backward != "autograd"

    @property
    def is_trusted(self) -> bool:
        """Whether a failed search on this source is evidence that the model is robust.

        This is decided before a search. The scheduler's `is_source_reliable` checks it afterwards.
        """
        if not self.has_model_logits or self._tags.is_saturated or self._tags.is_untraced:
            return False
        return self.has_only_standard_operators or self.has_informative_gradients

    @cached_property
    def gradient(self) -> Tensor:
        """The margin gradient at the test inputs; zero if there is none."""
        model = self.reference_model
        if not model.is_differentiable:
            return torch.zeros_like(self._x)
        with fork_seeded_rng("view"):
            return model.map_batches(partial(compute_margin_gradient, model), self._x, self._y)

    @cached_property
    def has_informative_gradients(self) -> bool:
        """Whether a step along the gradient changes margins much more than a random step does."""
        with fork_seeded_rng("view"):
            direction = self.gradient.sign()
            random_direction = torch.randn_like(direction).sign()

        def compute_change(step: Tensor) -> Tensor:
            upper, lower = (self._compute_logits((self._x + s).clamp(0, 1)) for s in (step, -step))
            return compute_margin(upper, self._y) - compute_margin(lower, self._y)

        def compute_advantage(step_size: float) -> float:
            change, baseline = (
                compute_change(step_size * d) for d in (direction, random_direction)
            )
            return float((change / (change.abs() + baseline.abs())).nan_to_num(0.0).mean())

        advantages = map(compute_advantage, TEST_STEP_SIZES)
        return bool(direction.any()) and any(value > MIN_ADVANTAGE for value in advantages)

    def get_smoothed_model(self, model: BatchedModel) -> BatchedModel | None:
        """Return `model`, a copy of this source, with a `relu_smoothing_width`.

        Returns None if it has no rectifiers or its trace cannot be replayed.
        """
        if model not in self._smoothed_models:
            self._smoothed_models[model] = None
            with skip_on_error("smoothed ReLU gradients"), torch.no_grad(), fork_seeded_rng("view"):
                self._smoothed_models[model] = self._build_smoothed_model(model)
        return self._smoothed_models[model]

    def _build_smoothed_model(self, model: BatchedModel) -> BatchedModel | None:
        module: nn.Module = model.module
        config = BPDAConfig(model.class_count)
        if isinstance(module, BPDAModel):
            config, module = module.config, module.module
        x = self._x[:3].to(model.dtype, memory_format=model.config.layout)
        if not any(n.name in RECTIFIERS for n in record_trace(module, x, model.class_count).nodes):
            return None
        reuse_traces, width = can_reuse_trace(module, config, x), model.example_inputs.new_ones(())
        smoothed = model.replace_module(BPDAModel(module, config, reuse_traces, width))
        smoothed.batch_size = model.batch_size
        # Raises if the replay has no backward pass.
        smoothed.compute_logits_and_gradients(model.check_inputs)
        return smoothed

    def has_same_direction(self, other: GradientSource) -> bool:
        """Return whether the two sources' gradients have almost the same signs."""
        is_opposed = self.gradient.sign() != other.gradient.sign()
        magnitudes = [source.gradient.abs().double() for source in (self, other)]
        return all(
            ((m * is_opposed).sum((1, 2, 3)) <= MAX_SIGN_MISMATCH * m.sum((1, 2, 3))).all()
            for m in magnitudes
        )

    @cached_property
    def _y(self) -> Tensor:
        return self._compute_logits(self._x).argmax(1)

    def _compute_logits(self, x: Tensor) -> Tensor:
        with fork_seeded_rng("view"):
            return self.reference_model.compute_logits(x)
