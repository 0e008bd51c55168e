"""Lists a model's gradient sources, and detects gradient masking."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, partial

import torch
from torch import Tensor, nn

from robvib.models.acceleration.conversion import ModelConverter
from robvib.models.acceleration.precision import PrecisionSelector
from robvib.models.gradients.bpda import BPDAConfig, BPDAModel, can_reuse_trace
from robvib.models.gradients.heads import list_head_depths
from robvib.models.gradients.logits import LogitsSearch
from robvib.models.gradients.sources import GradientSource
from robvib.models.margins import compute_margin_gradient
from robvib.models.optimizations import skip_on_error
from robvib.models.tracing.recorder import record_trace
from robvib.models.tracing.tags import DataflowTags
from robvib.models.tracing.trace import OUTPUT, OperatorTrace
from robvib.utils.precision import use_strict_float32
from robvib.utils.seeding import fork_seeded_rng

TEST_INPUT_COUNT = 12
UNTRACED = DataflowTags(may_mask_gradients=True, is_untraced=True)


class GradientAnalysis:
    """Traces `module`, the raw model. `selector` has the copies of it that autograd runs on."""

    def __init__(self, module: nn.Module, selector: PrecisionSelector, can_trace: bool) -> None:
        self._module, self._is_stochastic = module, selector.converter.is_stochastic
        self._reference_model = reference = selector.reference_model
        self._output_config = self._logits_config = BPDAConfig(reference.class_count)
        self._trace: OperatorTrace | None = None
        x = reference.example_inputs
        with fork_seeded_rng("views"), use_strict_float32():
            x = x[torch.arange(TEST_INPUT_COUNT, device=x.device) % len(x)]
            self._x = x = (x + 0.01 * torch.randn_like(x)).clamp(0, 1)
            if can_trace:
                with skip_on_error("tracing"):
                    trace = record_trace(module, x, reference.class_count)
                    self._logits_config = LogitsSearch(module, reference, x, trace).find_logits()
                    self._trace = trace
        tags = self._trace.candidates[OUTPUT].tags if self._trace else UNTRACED
        if not tags.depends_on_input:
            tags |= UNTRACED
        # A head with layers of its own resets the output's `is_saturated`, so set it here.
        self._has_head = self._logits_config != self._output_config
        tags |= DataflowTags(is_saturated=self._has_head and not tags.is_probability)
        self.autograd_source = GradientSource(selector, x, tags, has_model_logits=True)

    @cached_property
    def sources(self) -> list[GradientSource]:
        """The sources with informative gradients that differ from all earlier ones; best first."""
        sources: list[GradientSource] = []
        with fork_seeded_rng("views"), use_strict_float32():
            for source in self._iter_all_sources():
                is_useful = (
                    source.has_only_standard_operators and not sources
                ) or source.has_informative_gradients
                if is_useful and not any(map(source.has_same_direction, sources)):
                    sources.append(source)
        return sources

    def has_masked_gradients(self, x: Tensor, y: Tensor) -> bool:
        """Return whether an attack on `autograd_source` may miss adversarial examples of `x`."""
        autograd, model = self.autograd_source, self._reference_model
        others = [s for s in self.sources if s.has_model_logits and s is not autograd]
        if not (autograd.is_trusted and all(map(autograd.has_same_direction, others))):
            return True
        with fork_seeded_rng("views"):
            has_zero_gradient = model.map_batches(
                lambda *batch: ~compute_margin_gradient(model, *batch).flatten(1).any(1), x, y
            )
        return int(has_zero_gradient.sum()) > len(x) // 100

    def _iter_all_sources(self) -> Iterator[GradientSource]:
        """Yield the sources in order of preference."""
        if not self._has_head:
            yield self.autograd_source
        if (trace := self._trace) is None:
            return
        yield from self._iter_bpda_sources(trace, self._logits_config)
        # An ensemble's members are the candidates before the logits that depend on no other.
        ancestors = trace.candidates[self._logits_config.keys[0]].tags.candidate_nodes
        members = tuple(
            key
            for key, candidate in trace.candidates.items()
            if candidate.tags.candidate_nodes == {candidate.node_index}
            and candidate.node_index in ancestors
            and key != OUTPUT
        )
        if len(members) > 1:
            yield from self._iter_bpda_sources(trace, replace(self._output_config, keys=members))
        if self._has_head:
            yield self.autograd_source
        elif not self._reference_model.has_nonzero_gradients:
            # Without its head, a vote is a mean of logits, which decides differently but is close.
            for depth in list_head_depths(trace, OUTPUT)[:1]:
                headless = replace(self._output_config, head_depth=depth)
                yield from self._iter_bpda_sources(trace, headless)

    def _iter_bpda_sources(
        self, trace: OperatorTrace, base: BPDAConfig
    ) -> Iterator[GradientSource]:
        """Yield a source for each backward pass of the logits `base` that may be useful."""
        tags, module, reference = DataflowTags(), self._module, self._reference_model
        for key in base.keys:
            tags |= trace.candidates[key].tags
        if base.head_depth or base.apply_log:
            tags = replace(tags, is_saturated=False)
        may_be_masked = tags.may_mask_gradients or not reference.has_nonzero_gradients
        configs = [base] * (may_be_masked or base != self._output_config)
        configs += [replace(base, backward="straight_through")] * tags.may_mask_gradients
        configs += [replace(base, backward="bypass")] * trace.has_preprocessing
        # bfloat16 would move a quantized value to another level.
        allow_bfloat16 = not (tags.may_mask_gradients or trace.has_preprocessing)
        for config in configs:
            with skip_on_error("gradients from a trace"):
                with torch.no_grad():
                    reuse_traces = can_reuse_trace(module, config, self._x)
                wrap = partial(BPDAModel, config=config, reuse_traces=reuse_traces)
                model = reference.replace_module(wrap(module), layout=torch.contiguous_format)
                converter = ModelConverter(module, model, self._is_stochastic, wrap)
                selector = PrecisionSelector(converter, allow_bfloat16)
                yield GradientSource(selector, self._x, tags, base == self._logits_config)
