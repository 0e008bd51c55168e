"""Builds faster copies of a model, and accepts one only if its outputs and gradients agree."""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from robvib.models.acceleration.transforms import convert_to_mixed_precision, fold_batch_norm
from robvib.models.batched import BatchedModel
from robvib.models.deterministic import build_deterministic_model
from robvib.models.margins import center_logits, select_competing_classes
from robvib.models.optimizations import log_skipped, skip_on_error
from robvib.utils.errors import RobvibError
from robvib.utils.seeding import fork_seeded_rng

# On smaller batches, the Python overhead of the custom kernels exceeds their gain.
MIN_VALUES_FOR_KERNELS = 24_000
MIN_GRADIENT_COSINE = 0.9
# At the small eps that needs mixed precision, noisier gradients than this weaken an attack.
MIN_MIXED_GRADIENT_COSINE = 0.98
KERNELS, CHANNELS_LAST, FOLDING = "custom CPU kernels", "channels-last layout", "batch-norm folding"

# Perturbed inputs, as attacks use, and their reference logits and gradients.
type TestCase = tuple[Tensor, tuple[Tensor, Tensor]]


def build_reference_model(module: nn.Module, x: Tensor) -> BatchedModel:
    """Return `module` itself in float32, with `x` as example inputs.

    On a CPU the input is channels-last if that keeps the outputs, which can halve the time.
    """
    model = BatchedModel(module, x)
    model.config = replace(model.config, min_batch_size=2)
    with skip_on_error("batches of one image"), torch.no_grad(), fork_seeded_rng("probe"):
        # `squeeze()` also removes a batch axis of size 1.
        if (shape := tuple(module(x[:1].clone()).shape)) != (1, model.class_count):
            raise RobvibError(f"the model returns shape {shape} for them")
        model.config = replace(model.config, min_batch_size=1)
    if x.is_cuda:
        return model
    with skip_on_error("channels-last input"), torch.no_grad():
        converted = model.replace_module(module, layout=torch.channels_last)
        with fork_seeded_rng("probe"):
            expected = model(x[:4])
        with fork_seeded_rng("probe"):
            if not _are_logits_close(expected, converted(x[:4]), 1e-3):
                raise RobvibError("it changes the model's outputs")
        return converted
    return model


@dataclass
class ModelConverter:
    """Converts copies of `module`. `reference_model` runs `wrap(module)` unconverted."""

    module: nn.Module
    reference_model: BatchedModel
    is_stochastic: bool
    wrap: Callable[[nn.Module], nn.Module] = lambda module: module
    # By image count.
    _test_cases: dict[int, TestCase] = field(default_factory=dict, init=False)

    def convert_model(
        self, dtype: torch.dtype, tolerance: float, is_mixed: bool = False
    ) -> BatchedModel | None:
        """Return a copy in `dtype` with the optimizations that work, or None if no copy does.

        `tolerance` is the largest logit error, as a fraction of the logits' range.
        """
        reference = self.reference_model
        if not (reference.config.accelerate and reference.is_differentiable):
            return None
        optimizations = {CHANNELS_LAST, FOLDING}
        optimizations |= set() if reference.example_inputs.is_cuda else {KERNELS}
        try_conversion = partial(self._try_conversion, dtype, tolerance, is_mixed)
        if isinstance(optimized := try_conversion(optimizations), BatchedModel):
            return optimized
        if not isinstance(unoptimized := try_conversion(set()), BatchedModel):
            precision = "mixed-precision" if is_mixed else str(dtype).removeprefix("torch.")
            log_skipped(f"a {precision} copy of the model", unoptimized)
            return None
        for skipped in sorted(optimizations):
            if isinstance(model := try_conversion(optimizations - {skipped}), BatchedModel):
                log_skipped(skipped, optimized)
                return model
        log_skipped(", ".join(sorted(optimizations)), optimized)
        return unoptimized

    def disable_noise(self, model: BatchedModel) -> BatchedModel:
        """Return a deterministic version of `model`, so that two precisions can be compared."""
        if not self.is_stochastic:
            return model
        return model.replace_module(build_deterministic_model(model.module))

    def _get_test_case(self, is_exact: bool) -> TestCase:
        """Rounding errors vary by image, so only a float32 CPU copy, `is_exact`, needs few."""
        reference = self.reference_model
        x = reference.check_inputs if is_exact else reference.example_inputs
        if len(x) not in self._test_cases:
            with fork_seeded_rng("probe"):
                x = (x + 0.03 * torch.randn_like(x)).clamp(0, 1)
                expected = self.disable_noise(reference).compute_logits_and_gradients(x)
            self._test_cases[len(x)] = x, expected
        return self._test_cases[len(x)]

    def _try_conversion(
        self, dtype: torch.dtype, tolerance: float, is_mixed: bool, optimizations: set[str]
    ) -> BatchedModel | Exception:
        layout = torch.channels_last if CHANNELS_LAST in optimizations else torch.contiguous_format
        is_exact = (
            dtype == torch.float32 and not is_mixed and self.reference_model.check_inputs.is_cpu
        )
        try:
            with fork_seeded_rng("probe"):
                x, expected = self._get_test_case(is_exact)
                module = _copy_with_shared_weights(self.module)
                if FOLDING in optimizations:
                    fold_batch_norm(module, self.reference_model.example_inputs)
                for weight in module.to(dtype=dtype).parameters():
                    # `Module.to` would refuse this layout for a Conv3d's weights.
                    if weight.ndim == 4:
                        weight.data = weight.data.to(memory_format=layout)
                if is_mixed:
                    convert_to_mixed_precision(module, self.reference_model.example_inputs)
                model = self.reference_model.replace_module(
                    self.wrap(module),
                    dtype=dtype,
                    layout=layout,
                    allow_tf32=True,
                    is_mixed=is_mixed,
                    # 0 tests the kernels even if `x` is too small to need them.
                    min_kernel_values=0 if KERNELS in optimizations else math.inf,
                )
                actual = self.disable_noise(model).compute_logits_and_gradients(x)
        except Exception as error:  # A user's model can refuse a conversion with any type.
            return error
        min_cosine = MIN_MIXED_GRADIENT_COSINE if is_mixed else MIN_GRADIENT_COSINE
        is_close = _are_logits_close(expected[0], actual[0], tolerance)
        if not (is_close and _are_gradients_aligned(expected[1], actual[1], min_cosine)):
            return RobvibError("its outputs or gradients differ from the model's")
        # The test above ran its backward pass.
        model.is_differentiable = True
        if KERNELS in optimizations:
            model.config = replace(model.config, min_kernel_values=MIN_VALUES_FOR_KERNELS)
        return model


def _copy_with_shared_weights(module: nn.Module) -> nn.Module:
    """Conversions replace a weight's data and never write to it, so the others need no memory."""
    aliases = {
        id(weight): nn.Parameter(weight.detach())
        for weight in module.parameters()
        if type(weight) is nn.Parameter and weight.is_floating_point()
    }
    return copy.deepcopy(module, aliases).requires_grad_(False)


def _are_logits_close(expected: Tensor, actual: Tensor, tolerance: float) -> bool:
    """`tolerance` is a fraction of the range of the competing classes' logits."""
    classes = select_competing_classes(expected)
    logit_range = -center_logits(expected, classes).amin(1).mean()
    errors = (expected - actual).where(expected != actual, 0)[:, classes]
    return bool(errors.abs().max() <= tolerance * logit_range)


def _are_gradients_aligned(expected: Tensor, actual: Tensor, min_cosine: float) -> bool:
    is_nonzero = expected.abs().amax(1) > 0
    first, second = (F.normalize(g[is_nonzero].double(), eps=1e-300) for g in (expected, actual))
    return bool(not is_nonzero.any() or (first * second).sum(1).median() >= min_cosine)
