"""The evaluated model: it verifies every result in float32, and gives searches faster copies."""

import copy
import math
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

from robvib import statistics
from robvib.data import Split
from robvib.models.acceleration.conversion import ModelConverter, build_reference_model
from robvib.models.acceleration.precision import PrecisionSelector
from robvib.models.batch_size import adapt_batch_size
from robvib.models.batched import BatchedModel, NoGradientError
from robvib.models.deterministic import build_deterministic_model
from robvib.models.eval_mode import convert_to_float32, use_frozen_eval_mode
from robvib.models.gradients.analysis import GradientAnalysis
from robvib.models.gradients.bpda import (
    BPDAConfig,
    GradientReplay,
    can_reuse_trace,
    compute_finite_log,
)
from robvib.models.gradients.sources import GradientSource
from robvib.models.margins import (
    center_logits,
    compute_correct_rate,
    compute_margin,
    is_correct,
    is_normalized,
    select_competing_classes,
)
from robvib.models.optimizations import log_skipped, skip_on_error
from robvib.models.outputs import call_model, wrap_outputs
from robvib.models.protocols import DifferentiableModel
from robvib.models.state import StateReset, isolate_state
from robvib.nets.stochastic import MeanLogits, RepeatedForward, compute_log_mean_probability
from robvib.threat import LpThreatModel, broadcast_per_image
from robvib.utils.errors import RobvibError
from robvib.utils.precision import use_strict_float32
from robvib.utils.runtime import configure_allocator
from robvib.utils.seeding import fork_seeded_rng

# The checks of each optimization and gradient source run on this many images.
EXAMPLE_INPUT_COUNT = 16
# Forward passes of a stochastic model that select a candidate, and new ones that score it.
DEFAULT_PASS_COUNTS = (8, 8)
# A model that averages this many Monte Carlo samples has a low variance and an expensive pass.
LOW_VARIANCE_MC_SAMPLES = 16
LOW_VARIANCE_PASS_COUNTS = (4, 2)
# Monte Carlo samples for each gradient, including those that the model averages itself.
MC_SAMPLES_PER_GRADIENT = 20
# A stochastic model's input counts as adversarial below this probability of a correct prediction.
MAX_CORRECT_PROBABILITY = 0.003


class AsLogits(nn.Module):
    """Takes the log of probabilities, which a loss would otherwise pass through softmax twice."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> Tensor:
        return compute_finite_log(self.model(x))


class EvaluatedModel(DifferentiableModel):
    """A PyTorch module behind the interface that `protocols` documents. See `open_model`."""

    def __init__(
        self,
        module: nn.Module,
        data: Split,
        device: torch.device,
        detect_drift: Callable[[], bool] = lambda: False,
    ) -> None:
        """Inspect `module`, which must be in eval mode on `device`, on the start of `data`."""
        configure_allocator()
        self.device, self._detect_drift, self._can_trace = device, detect_drift, True
        self.example_inputs = x = select_example_inputs(data, device)
        self.input_shape = tuple(x.shape[1:])
        y = data.chunks(EXAMPLE_INPUT_COUNT)[0].y.to(device).expand(len(x))
        with fork_seeded_rng("probe"), use_strict_float32(), torch.no_grad():
            rng_states = _get_rng_states(device)
            outputs = call_model(module, x)
            # The user's model, with any head of its own, but with one output column per class.
            self.adapted_module = wrap_outputs(
                module, outputs, x, y, int(data.source_labels.max()) + 1
            )
            if self.adapted_module is not module:
                outputs = call_model(self.adapted_module, x)
            outputs = _require_finite(outputs.float())
            # A majority vote over random samples can repeat its output, so check the RNGs too.
            used_rng = rng_states != _get_rng_states(device)
            self.is_stochastic = used_rng or _has_varying_outputs(self.adapted_module, x, outputs)
        self.class_count = outputs.shape[1]
        self.returns_probabilities = bool((outputs >= 0).all()) and is_normalized(outputs)
        # Random one-hot outputs carry no margin.
        self.returns_votes = self.is_stochastic and bool(((outputs == 0) | (outputs == 1)).all())
        self.reference_model = build_reference_model(
            AsLogits(self.adapted_module) if self.returns_probabilities else self.adapted_module, x
        )
        self._configure_sampling()

    def _configure_sampling(self) -> None:
        self._repeated_models: dict[int, BatchedModel] = {}
        mc_samples = getattr(self.adapted_module, "draws", 1)
        self.mc_samples = mc_samples if self.is_stochastic and isinstance(mc_samples, int) else 1
        self.selection_passes = self.scoring_passes = self.eot_samples = 1
        if self.is_stochastic:
            has_low_variance = self.mc_samples >= LOW_VARIANCE_MC_SAMPLES
            self.selection_passes, self.scoring_passes = (
                LOW_VARIANCE_PASS_COUNTS if has_low_variance else DEFAULT_PASS_COUNTS
            )
            self.eot_samples = math.ceil(MC_SAMPLES_PER_GRADIENT / self.mc_samples)

    @property
    def has_probabilities(self) -> bool:
        """Whether the softmax of its logits is the model's confidence."""
        return True

    @property
    def sampling_config(self) -> dict[str, int]:
        """Monte Carlo samples per forward pass, and passes per candidate, as records store them."""
        return {
            "per_call": self.mc_samples,
            "selection": self.selection_passes,
            "scoring": self.scoring_passes,
        }

    # `Model`: these run `reference_model` only.

    def compute_logits(self, x: Tensor) -> Tensor:
        return _require_finite(self.reference_model.compute_logits(x.to(self.device)))

    def compute_log_probabilities(self, x: Tensor, pass_count: int = 1) -> Tensor:
        return compute_log_mean_probability(self._sample_logits(x, pass_count).cpu().double())

    def sample_scoring_logits(self, x: Tensor) -> Tensor:
        return self._sample_logits(x, self.scoring_passes)

    def compute_correct_rate(self, x: Tensor, y: Tensor) -> Tensor:
        return compute_correct_rate(self.sample_scoring_logits(x), y)

    def compute_selection_score(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        if self.returns_votes:
            # Votes have no margin, so the score is the correct rate, and no image is ever finished.
            correct = is_correct(self._sample_logits(x, self.selection_passes), y)
            return correct.float().mean(0), torch.zeros_like(correct[0])
        if self.is_stochastic:
            std, mean = self._compute_margin_moments(x, y)
            factor = statistics.compute_prediction_factor(
                self.selection_passes, MAX_CORRECT_PROBABILITY
            )
            return mean + 2 * std, mean + factor * std < 0
        logits = self.compute_logits(x)
        margin, is_adversarial = compute_margin(logits, y), ~is_correct(logits, y)
        return margin.clamp(max=-1e-30).where(is_adversarial, margin), is_adversarial

    def compute_margin_z_score(self, x: Tensor, y: Tensor) -> Tensor:
        std, mean = self._compute_margin_moments(x, y)
        return mean / std.clamp_min(1e-12)

    def select_stronger_candidate(self, first: Tensor, second: Tensor, y: Tensor) -> Tensor:
        margins = [self.compute_selection_score(x, y)[0] for x in (first, second)]
        return first.where(broadcast_per_image(margins[0] < margins[1]), second)

    def has_drifted(self) -> bool:
        with use_strict_float32():
            return self._detect_drift()

    def _sample_logits(self, x: Tensor, pass_count: int) -> Tensor:
        """Return logits of shape (pass_count, N, class_count)."""
        if pass_count == 1:
            return self.compute_logits(x)[None]
        if pass_count not in self._repeated_models:
            repeated = RepeatedForward(self.reference_model.module, pass_count)
            self._repeated_models[pass_count] = self.reference_model.replace_module(repeated)
        logits = _require_finite(
            self._repeated_models[pass_count].compute_logits(x.to(self.device))
        )
        return logits.unflatten(1, (pass_count, -1)).transpose(0, 1)

    def _compute_margin_moments(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        samples = self._sample_logits(x, self.selection_passes)
        return torch.std_mean(torch.stack([compute_margin(logits, y) for logits in samples]), 0)

    # `DifferentiableModel`: acceleration and tracing run on first use.

    @cached_property
    def precision_selector(self) -> PrecisionSelector:
        reference = self.reference_model
        return PrecisionSelector(ModelConverter(reference.module, reference, self.is_stochastic))

    @cached_property
    def gradient_analysis(self) -> GradientAnalysis:
        return GradientAnalysis(self.adapted_module, self.precision_selector, self._can_trace)

    @property
    def gradient_error(self) -> Exception | None:
        return self.reference_model.gradient_error

    @property
    def autograd_source(self) -> GradientSource:
        return self.gradient_analysis.autograd_source

    @property
    def gradient_sources(self) -> list[GradientSource]:
        return self.gradient_analysis.sources

    @property
    def best_gradient_source(self) -> GradientSource:
        return (self.gradient_sources or [self.autograd_source])[0]

    def has_masked_gradients(self, x: Tensor, y: Tensor) -> bool:
        return self.gradient_analysis.has_masked_gradients(x, y)

    def select_precision(self, threat: LpThreatModel, float32: bool = False) -> BatchedModel:
        return self.precision_selector.select_precision(threat, float32)

    def build_eot_model(self, batched_model: BatchedModel) -> BatchedModel:
        if not self.is_stochastic:
            return batched_model
        return batched_model.replace_module(MeanLogits(batched_model.module, self.eot_samples))

    def build_deterministic_model(self, data: Split) -> EvaluatedModel:
        return EvaluatedModel(build_deterministic_model(self.adapted_module), data, self.device)

    def wrap_surrogate(self, surrogate: nn.Module) -> BatchedModel:
        return BatchedModel(surrogate, self.example_inputs)

    def disable_optimizations(self, *, keep_tracing: bool) -> EvaluatedModel:
        fallback, reference = copy.copy(self), self.reference_model
        for cached_name in ("precision_selector", "gradient_analysis"):
            vars(fallback).pop(cached_name, None)
        fallback.reference_model = reference.replace_module(
            reference.module, layout=torch.contiguous_format, accelerate=False
        )
        fallback._repeated_models, fallback._can_trace = {}, keep_tracing
        return fallback

    def enable_gradients(self) -> None:
        """If the backward pass of `reference_model` raises, replace it by one that does not."""
        module, error = self.reference_model.module, self.gradient_error
        if error is None or isinstance(error, NoGradientError):
            return
        # cuDNN has no backward pass for an RNN in eval mode.
        fallback = self.reference_model.replace_module(
            module, layout=torch.contiguous_format, use_cudnn=False
        )
        if fallback.is_differentiable:
            log_skipped("cuDNN" if self.device.type == "cuda" else "channels-last input", error)
            self.reference_model = fallback
            return
        with skip_on_error("gradients from a trace"), torch.no_grad(), fork_seeded_rng("probe"):
            config = BPDAConfig(self.class_count)
            reuse_traces = can_reuse_trace(module, config, self.example_inputs)
            traced = fallback.replace_module(GradientReplay(module, config, reuse_traces))
            if traced.has_nonzero_gradients:
                log_skipped("the model's own backward pass", error)
                self.reference_model = traced


@contextmanager
def open_model(module: nn.Module, data: Split, device: torch.device) -> Iterator[EvaluatedModel]:
    """Prepare `module` for evaluation on `device`; restore its mode, device and state on exit."""
    module = adapt_batch_size(convert_to_float32(module))
    with use_frozen_eval_mode(module, device):
        with use_strict_float32():
            module, detect_drift = isolate_state(module, select_example_inputs(data, device)[:2])
        try:
            model = EvaluatedModel(module, data, device, detect_drift)
            model.enable_gradients()
            yield model
        finally:
            for layer in module.modules():
                if isinstance(layer, StateReset):
                    layer.restore_state()


def select_example_inputs(data: Split, device: torch.device) -> Tensor:
    """Return at least two images, so that the batch axis can be identified."""
    x = data.chunks(EXAMPLE_INPUT_COUNT)[0].x.to(device)
    return x.repeat(2 if len(x) == 1 else 1, 1, 1, 1)


def _get_rng_states(device: torch.device) -> list[object]:
    cuda_state = torch.cuda.get_rng_state(device).tolist() if device.type == "cuda" else None
    numpy_position = np.random.get_state(legacy=False)["state"]["pos"]
    return [torch.get_rng_state().tolist(), cuda_state, random.getstate(), numpy_position]


def _has_varying_outputs(module: nn.Module, x: Tensor, outputs: Tensor) -> bool:
    repeats = [_require_finite(call_model(module, x).float()) for _ in range(2)]
    # Some GPU kernels sum in a varying order, so only a difference above rounding error counts.
    logit_range = -center_logits(outputs, select_competing_classes(outputs)).min()
    tolerance = 1e-5 * logit_range + 3e-7 * outputs.abs() if x.is_cuda else 0
    return any(((outputs - repeat).abs() > tolerance).any() for repeat in repeats)


def _require_finite(outputs: Tensor) -> Tensor:
    # Minus infinity is a valid log-probability; `argmax` would always select NaN.
    if outputs.isnan().any() or outputs.isposinf().any():
        raise RobvibError("the model returns NaN or infinite outputs")
    return outputs.clamp_min(-1e30)
