"""Runs a module in batches: batch sizes, padding, out-of-memory retries and pass counts."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from robvib.models.acceleration.execution import ExecutionConfig, can_replay_model
from robvib.models.batch_size import get_batch_size_limit, pad_batch
from robvib.models.margins import compute_margin, select_competing_classes
from robvib.nets.layers import hook_layers
from robvib.nets.stochastic import BayesianLayer, RepeatedForward
from robvib.utils.errors import RobvibError
from robvib.utils.passes import BACKWARD_PRECISION_PREFIX, PASS_COUNTS
from robvib.utils.progress import create_progress_bar
from robvib.utils.seeding import fork_seeded_rng
from robvib.utils.stopping import check_stop

# On a CPU the largest activation should stay in cache; a GPU needs far more for full utilization.
ACTIVATION_BYTES = {"cpu": 2**24, "cuda": 2**28}
# A deep network's backward pass reads all activations again. On a CPU, their total limits the
# batch size, though not below the second value.
TOTAL_ACTIVATION_BYTES, MIN_LIMITED_BATCH_SIZE = 2**29, 8
MAX_BATCH_SIZE = {"cpu": 512, "cuda": 4096}
# A padded batch size is a multiple of the first, and has at most the second's significant bits.
BATCH_MULTIPLE = {"cpu": 1, "cuda": 64}
BATCH_SIGNIFICANT_BITS = {"cpu": 4, "cuda": 3}
# `check_inputs` has at most this many values, or else this many images.
MAX_CHECK_VALUES, MIN_CHECK_IMAGE_COUNT = 2**19, 4
# A pixel step that changes all rounding errors, and over which a model is linear.
ROUNDING_STEP = 2e-6
ROUNDING_IMAGE_COUNT = 8
# The median second difference is about 1.6 standard deviations of the rounding error.
ROUNDING_SAFETY_FACTOR = 8


class NoGradientError(RobvibError):
    """Autograd ran without an error, but the output does not depend on the input."""


class BatchedModel(nn.Module):
    """Maps float32 images (N, C, H, W) to float32 logits, running `module` as `config` says.

    Calling it runs one differentiable batch. `map_batches` splits work into `batch_size` images.
    `example_inputs`, at least two images on the module's device, serve for all measurements.
    `check_inputs` are fewer of them if they are large, for properties that hardly vary by image.
    """

    def __init__(
        self, module: nn.Module, example_inputs: Tensor, config: ExecutionConfig | None = None
    ) -> None:
        super().__init__()
        self.module, self.example_inputs, self.training = module, example_inputs, False
        check_count = max(MIN_CHECK_IMAGE_COUNT, MAX_CHECK_VALUES // example_inputs[0].numel())
        self.check_inputs = example_inputs[:check_count]
        self.config = config = config or ExecutionConfig()
        self.dtype, device_type = config.dtype, example_inputs.device.type
        self.precision_name = config.get_precision_name(example_inputs.device)
        self.is_strict_float32 = self.precision_name == "float32"
        outputs, byte_counts = self._measure_activations()
        self.class_count = outputs.shape[1]
        self.competing_classes = select_competing_classes(outputs)

        # Sampling and reading weights cost the same for any batch, so large weights need larger
        # batches. `stacked` counts the Monte Carlo samples that a layer runs at once.
        layers = [layer for layer in module.modules() if isinstance(layer, BayesianLayer)]
        sampled_bytes = sum(
            p.nbytes * layer.stacked for layer in layers for p in layer.parameters()
        )
        default_bytes = ACTIVATION_BYTES[device_type]
        weight_bytes = min(2 * default_bytes, sum(p.nbytes for p in module.parameters()))
        image_count = max(1, max(default_bytes, sampled_bytes, weight_bytes) // max(byte_counts))
        if example_inputs.is_cpu and not layers:
            limit = max(MIN_LIMITED_BATCH_SIZE, TOTAL_ACTIVATION_BYTES // sum(byte_counts))
            image_count = min(image_count, limit)
        self.batch_size = min(MAX_BATCH_SIZE[device_type], 2 ** (image_count.bit_length() - 1))
        # Without a gradient, a CPU need not keep the activations of all samples.
        sample_count = max((layer.stacked for layer in layers if example_inputs.is_cpu), default=1)
        self._inference_multiplier = 2 ** (sample_count.bit_length() - 1)

    @property
    def batch_size(self) -> int:
        return min(self._batch_size, get_batch_size_limit())

    @batch_size.setter
    def batch_size(self, size: int) -> None:
        self._batch_size = size

    def _measure_activations(self) -> tuple[Tensor, list[int]]:
        """Return the outputs for two images, and each activation's bytes per image."""
        x = self.example_inputs[:2]
        byte_counts = [x.nbytes]

        def record_size(_layer: nn.Module, _inputs: Any, output: Any) -> None:
            byte_counts.append(output.nbytes if isinstance(output, Tensor) else 0)

        with hook_layers(self.module, record_size), torch.no_grad(), fork_seeded_rng("probe"):
            x = x.to(self.dtype, memory_format=self.config.layout, copy=True)
            with self.config.select_kernels(x):
                return self.module(x), [count // 2 for count in byte_counts]

    def forward(self, x: Tensor) -> Tensor:
        check_stop()
        image_count, device_type = len(x), x.device.type
        repeats = self.module.eot_samples if isinstance(self.module, RepeatedForward) else 1
        PASS_COUNTS["forward"] += image_count * repeats
        # cuDNN and oneDNN build and cache a plan for each batch size, which costs more time and
        # memory than some padding does.
        low_bits = max(0, (image_count - 1).bit_length() - BATCH_SIGNIFICANT_BITS[device_type])
        multiple = max(BATCH_MULTIPLE[device_type], 1 << low_bits)
        padded_size = min(self.batch_size, -(-image_count // multiple) * multiple)
        x = pad_batch(x, max(padded_size * self.config.accelerate, self.config.min_batch_size))
        with self.config.select_kernels(x):
            outputs = self.module(_ConvertInput.apply(x, self, image_count * repeats))
        return outputs[:image_count].float()

    def train(self, mode: bool = True) -> BatchedModel:
        """Do nothing: toolkits switch modes, but `module` must stay in eval mode."""
        return self

    def replace_module(self, module: nn.Module, **config_changes: Any) -> BatchedModel:
        """Return a new `BatchedModel` of `module`, with this `config` plus `config_changes`."""
        return BatchedModel(module, self.example_inputs, replace(self.config, **config_changes))

    def map_batches(
        self, function: Callable[..., Any], *tensors: Tensor, label: str = "", multiplier: int = 1
    ) -> Any:
        """Apply `function` to slices of `multiplier * batch_size` items of each of `tensors`.

        Concatenates its results, a tensor or a tuple of tensors. Halves `batch_size` and retries
        when memory runs out. A `label` shows a progress bar.
        """
        item_count, start, results = len(tensors[0]), 0, []
        with create_progress_bar(item_count, label, "image") as bar:
            while start < item_count:
                stop = min(item_count, start + multiplier * self.batch_size)
                try:
                    results.append(function(*(tensor[start:stop] for tensor in tensors)))
                except torch.OutOfMemoryError:
                    if self.batch_size == 1:
                        raise
                    self.batch_size //= 2
                else:
                    bar.update(stop - start)
                    start = stop
        if isinstance(results[0], Tensor):
            return torch.cat(results)
        return tuple(torch.cat(column) for column in zip(*results, strict=True))

    @torch.no_grad()
    def compute_logits(self, x: Tensor) -> Tensor:
        """Return (N, class_count) logits for any number of images, without gradients."""
        return self.map_batches(self, x, multiplier=self._inference_multiplier)

    def compute_logits_and_gradients(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the logits and the predicted class's margin gradient, of shape (N, C * H * W)."""

        @torch.enable_grad()
        def run_batch(x: Tensor) -> tuple[Tensor, Tensor]:
            x = x.clone().requires_grad_()
            logits = self(x.clone())
            loss = compute_margin(logits, logits.argmax(1)).sum()
            gradient = torch.autograd.grad(loss, x, allow_unused=True)[0] if loss.grad_fn else None
            if gradient is None:
                raise NoGradientError("autograd cannot reach its input")
            return logits.detach(), gradient.flatten(1)

        return self.map_batches(run_batch, x)

    @cached_property
    def example_results(self) -> tuple[Tensor, Tensor] | Exception:
        """`compute_logits_and_gradients` for `example_inputs`, or the error that it raised."""
        try:
            with fork_seeded_rng("probe"):
                return self.compute_logits_and_gradients(self.example_inputs)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # A user's hook or backward pass can raise any type.
            return error

    @property
    def gradient_error(self) -> Exception | None:
        """Why autograd gives no input gradient, or None if it gives one."""
        return self.example_results if isinstance(self.example_results, Exception) else None

    @cached_property
    def is_differentiable(self) -> bool:
        return self.gradient_error is None

    @property
    def has_nonzero_gradients(self) -> bool:
        results = self.example_results
        return isinstance(results, tuple) and bool((results[1].nan_to_num(0.0) != 0).any(1).all())

    @cached_property
    def rounding_error(self) -> float:
        """How much another summation order may change the margin of the top two classes."""
        x = self.example_inputs[:ROUNDING_IMAGE_COUNT]
        with fork_seeded_rng("rounding"):
            step = ROUNDING_STEP * torch.rand_like(x) * (0.5 - x).sign()
            logits = [self.compute_logits(x + multiple * step).double() for multiple in range(3)]
        top_two = logits[0].topk(2).indices
        first, middle, last = (values.gather(1, top_two).diff() for values in logits)
        errors = (first - 2 * middle + last).abs().nan_to_num(0.0, 0.0)
        return ROUNDING_SAFETY_FACTOR * float(errors.median())

    @cached_property
    def can_use_cuda_graph(self) -> bool:
        x, forward_backward = self.example_inputs, self.compute_logits_and_gradients
        return self.config.accelerate and x.is_cuda and can_replay_model(self, forward_backward, x)

    @property
    def relu_smoothing_width(self) -> Tensor | None:
        """The scalar that a search sets in place on a `GradientSource.get_smoothed_model`."""
        return getattr(self.module, "relu_smoothing_width", None)


class _ConvertInput(torch.autograd.Function):
    """Converts the input and counts backward passes. Copies, as models may write to their input."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, model: BatchedModel, pass_count: int) -> Tensor:
        keys = ("backward", f"{BACKWARD_PRECISION_PREFIX}{model.precision_name}")
        ctx.pass_counts = dict.fromkeys(keys, pass_count)
        return x.to(model.dtype, memory_format=model.config.layout, copy=True)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        PASS_COUNTS.update(ctx.pass_counts)
        # Toolkits need a contiguous gradient.
        gradient = gradient.to(torch.float32, memory_format=torch.contiguous_format)
        return gradient.contiguous(), None, None
