"""Replays a model's trace without its head, and with gradients where the model gives none.

This is backward pass differentiable approximation (BPDA; Athalye et al., 2018). It only guides a
search; the unmodified model verifies the results.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from robvib.models.deterministic import build_deterministic_model
from robvib.models.gradients.heads import find_substitutes
from robvib.models.tracing.recorder import record_trace
from robvib.models.tracing.trace import OUTPUT, LogitsKey, Node, OperatorTrace
from robvib.utils.seeding import fork_seeded_rng

STEP_FUNCTIONS = {"round", "floor", "ceil", "trunc", "sign", "sgn"}
RECTIFIERS = {"relu", "leaky_relu", "elu", "gelu", "silu"}
# A perturbation changes the first rectifier's inputs directly, and later ones far less.
LATER_RECTIFIER_WIDTH_RATIO = 0.2


@dataclass(frozen=True)
class BPDAConfig:
    """Which traced tensors are the logits, and how gradients reach them.

    A replay computes gradients even through the model's own `torch.no_grad()` blocks.
    """

    class_count: int
    # Several candidates, an ensemble's members, are averaged.
    keys: tuple[LogitsKey, ...] = (OUTPUT,)
    # Negative for distances, where the smallest wins. Its magnitude brings extreme margins near 1.
    scale: float = 1
    # "straight_through": step functions and `detach` have the identity's gradient.
    # "bypass": so does everything between the image and the first layer.
    backward: Literal["autograd", "straight_through", "bypass"] = "autograd"
    # The number of nonlinear operators to skip before the candidate; see `heads`.
    head_depth: int = 0
    # Output columns that are constant, such as a reject threshold, as (column, value, logit).
    constants: tuple[tuple[int, float, float], ...] = ()
    apply_log: bool = False

    def convert_to_logits(self, values: list[Tensor]) -> Tensor:
        """Return (N, class_count) logits from the values of the candidates `keys`."""
        values = [*map(compute_finite_log, values)] if self.apply_log else values
        mean = torch.stack([member.reshape(len(member), -1) for member in values]).mean(0)
        padded = F.pad(mean, (self.class_count - mean.shape[1], 0))
        return self.replace_constants(self.scale * padded)

    def replace_constants(self, logits: Tensor) -> Tensor:
        """Apply `constants` in place where the value matches; a sample cannot prove it constant."""
        for column, value, logit in self.constants:
            logits[:, column].masked_fill_(logits[:, column] == value, logit)
        return logits


class BPDAModel(nn.Module):
    """Maps images to the logits of `module` that `config` selects.

    `reuse_traces` keeps one trace per batch size; see `can_reuse_trace`. A scalar
    `relu_smoothing_width`, which a search may set in place, smooths the rectifiers' gradients.
    """

    def __init__(
        self,
        module: nn.Module,
        config: BPDAConfig,
        reuse_traces: bool,
        relu_smoothing_width: Tensor | None = None,
    ) -> None:
        super().__init__()
        self.module, self.config, self.reuse_traces = module, config, reuse_traces
        self.relu_smoothing_width = relu_smoothing_width
        self.traces: dict[int, OperatorTrace] = {}

    def build_mean_network(self) -> nn.Module:
        module = build_deterministic_model(self.module)
        return BPDAModel(module, self.config, self.reuse_traces, self.relu_smoothing_width)

    def forward(self, x: Tensor) -> Tensor:
        if not self.reuse_traces:
            trace = record_trace(self.module, x, self.config.class_count)
            return self.read_logits(trace, x, replay=x.requires_grad)
        if len(x) not in self.traces:
            # A resumed search records at other moments, so this must not advance the RNG.
            with fork_seeded_rng("trace"):
                self.traces[len(x)] = record_trace(self.module, x, self.config.class_count)
        return self.read_logits(self.traces[len(x)], x, replay=True)

    def read_logits(self, trace: OperatorTrace, x: Tensor, replay: bool) -> Tensor:
        """Return the logits for `x`. Without `replay`, `trace` must have been recorded on `x`.

        If `trace` has none of `config.keys`, as at another batch size, return the model's output.
        """
        keys = [key for key in self.config.keys if key in trace.candidates]
        config = self.config if keys else BPDAConfig(self.config.class_count)
        keys, depth = keys or [OUTPUT], config.head_depth
        if replay or depth:
            first_rectifier = next((node for node in trace.nodes if node.name in RECTIFIERS), None)
            substitutes = find_substitutes(trace, keys[0], depth) if depth else {}
            values = trace.replay(x, keys, partial(self._run_node, x, first_rectifier), substitutes)
        else:
            values = [trace.candidates[key].values for key in keys]
        if not depth and all(trace.candidates[key].tags.is_probability for key in keys):
            config = replace(config, apply_log=True)
        return config.convert_to_logits(values)

    def _run_node(
        self, x: Tensor, first_rectifier: Node | None, node: Node, args: list, kwargs: dict
    ) -> Any:
        width = self.relu_smoothing_width
        if width is not None and node.name in RECTIFIERS and args[0].requires_grad:
            rectify = getattr(torch.ops.aten, node.name)
            width = width if node is first_rectifier else LATER_RECTIFIER_WIDTH_RATIO * width
            return _SoftplusGradient.apply(
                args[0], lambda h: rectify(h, *args[1:], **kwargs), width
            )
        if self.config.backward != "autograd":
            if node.name == "detach":
                return args[0].view_as(args[0])
            if node.name in STEP_FUNCTIONS and args[0].requires_grad:
                quantized = node.operation(args[0].detach().clone(), *args[1:], **kwargs)
                return _attach_gradient(args[0], quantized)
        if self.config.backward == "bypass" and (index := node.image_argument) is not None:
            if args[index].numel() != x.numel():
                x = F.interpolate(x, args[index].shape[2:], mode="bilinear")
            args[index] = _attach_gradient(x.reshape(args[index].shape), args[index])
        return node.operation(*args, **kwargs)


class GradientReplay(BPDAModel):
    """For a module whose backward pass raises: replays its trace only if gradients are needed."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x) if x.requires_grad else self.module(x)

    def __deepcopy__(self, memo: dict) -> GradientReplay:
        # The recorded traces refer to this module's weights.
        return GradientReplay(copy.deepcopy(self.module, memo), self.config, self.reuse_traces)


class _SoftplusGradient(torch.autograd.Function):
    """A rectifier with a softplus's gradient, `relative_width` standard deviations of `x` wide.

    Robust networks keep units inactive near each image, which hides the effect of activating them.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, rectify: Callable[[Tensor], Tensor], relative_width: Tensor
    ) -> Tensor:
        # On a CPU, `std` takes ten times as long in bfloat16.
        width = (relative_width * x[:4].float().std()).clamp_min(1e-12)
        ctx.save_for_backward((x * width.reciprocal().to(x.dtype)).sigmoid_())
        return rectify(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.saved_tensors[0] * gradient, None, None


def compute_finite_log(probabilities: Tensor) -> Tensor:
    """Return the elementwise logarithm, finite at 0."""
    return (probabilities + torch.finfo(torch.float32).tiny).log()


def _attach_gradient(source: Tensor, values: Tensor) -> Tensor:
    """Return `values`, with the identity's gradient with respect to `source`."""
    return values.detach() + (source - source.detach()).to(values.dtype)


def can_reuse_trace(module: nn.Module, config: BPDAConfig, x: Tensor) -> bool:
    """Return whether a trace of `module` recorded on `x` gives the right logits of other images."""
    models = [BPDAModel(module, config, reuse_traces=True) for _ in range(2)]
    other_x, outputs = x.flip(0, 3), []
    for model, recorded_x in zip(models, (x, other_x), strict=True):
        # Unlike in `forward`, the seeds differ, which reveals noise that a trace holds constant.
        model.traces[len(x)] = record_trace(module, recorded_x, config.class_count)
    for model in models:
        with fork_seeded_rng("the same noise"):
            outputs.append(model(other_x))
    return torch.equal(*outputs) and not models[0].traces[len(x)].has_branches
