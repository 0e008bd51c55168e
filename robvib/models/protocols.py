"""The interfaces through which attacks and evaluators use a model.

In every signature, `x` is a float32 batch of shape (N, C, H, W) with values in [0, 1], and `y`
holds its N class indices.
"""

from typing import Protocol

import torch
from torch import Tensor, nn

from robvib.data import Split
from robvib.models.batched import BatchedModel
from robvib.models.gradients.sources import GradientSource
from robvib.threat import LpThreatModel


class Model(Protocol):
    """A classifier that can be queried: enough for verification and black-box search."""

    device: torch.device
    # (C, H, W).
    input_shape: tuple[int, ...]
    class_count: int
    # Whether two forward passes on the same input can differ.
    is_stochastic: bool
    # Whether it is stochastic and returns only its decision, as a one-hot vector.
    returns_votes: bool
    # The unmodified model in float32, for searches that run their own batches.
    reference_model: BatchedModel

    def compute_logits(self, x: Tensor) -> Tensor:
        """Return (N, class_count) logits from one forward pass, without gradients."""

    def compute_log_probabilities(self, x: Tensor, pass_count: int = 1) -> Tensor:
        """Return the log of the mean probabilities of `pass_count` forward passes.

        The shape is (N, class_count), on the CPU, in float64 to resolve probabilities near 1.
        """

    def sample_scoring_logits(self, x: Tensor) -> Tensor:
        """Return (passes, N, class_count) logits of new passes, as for `compute_correct_rate`."""

    def compute_correct_rate(self, x: Tensor, y: Tensor) -> Tensor:
        """Return (N,) fractions of new forward passes that predict `y`; 0 or 1 if deterministic."""

    def compute_selection_score(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """Return (N,) scores that rank candidates, lowest strongest, and the adversarial mask.

        A deterministic model's score is its margin. For a stochastic model the mask is set only
        where a correct prediction is very unlikely, so that noise does not stop a search early.
        """

    def compute_margin_z_score(self, x: Tensor, y: Tensor) -> Tensor:
        """Return (N,) mean margins over their standard deviations; for stochastic models only."""

    def select_stronger_candidate(self, first: Tensor, second: Tensor, y: Tensor) -> Tensor:
        """Return, for each image, the candidate with the lower selection score."""

    def has_drifted(self) -> bool:
        """Return whether internal state has changed the outputs since the model was opened."""


class DifferentiableModel(Model, Protocol):
    """A `Model` that white-box attacks can ask for gradients, which may be missing or masked.

    Each `BatchedModel` returned here only guides a search. `Model`'s methods verify the result.
    """

    # Forward passes averaged for each gradient; 1 for a deterministic model.
    eot_samples: int

    @property
    def gradient_error(self) -> Exception | None:
        """Why autograd gives no input gradient of `reference_model`, or None if it gives one."""

    @property
    def autograd_source(self) -> GradientSource:
        """The model's own outputs and backward pass."""

    @property
    def gradient_sources(self) -> list[GradientSource]:
        """The sources with informative and distinct gradients, best first; may be empty."""

    @property
    def best_gradient_source(self) -> GradientSource:
        """The first of `gradient_sources`, or `autograd_source` if there is none."""

    def has_masked_gradients(self, x: Tensor, y: Tensor) -> bool:
        """Return whether an attack on `autograd_source` may miss adversarial examples of `x`."""

    def select_precision(self, threat: LpThreatModel, float32: bool = False) -> BatchedModel:
        """Return the fastest copy that resolves `threat.eps`; `float32` excludes bfloat16."""

    def build_eot_model(self, batched_model: BatchedModel) -> BatchedModel:
        """Return `batched_model` with its logits averaged over `eot_samples` forward passes."""

    def build_deterministic_model(self, data: Split) -> DifferentiableModel:
        """Return this model with its noise disabled where possible, inspected on `data`."""

    def wrap_surrogate(self, surrogate: nn.Module) -> BatchedModel:
        """Return another module that takes this model's inputs, batched in float32."""

    def disable_optimizations(self, *, keep_tracing: bool) -> DifferentiableModel:
        """Return a copy without acceleration; `keep_bpda=False` also leaves only autograd."""
