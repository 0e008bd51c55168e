"""Finds the logits in a trace: the earliest tensor that predicts the same classes as the output.

A head such as a softmax, a sigmoid or a one-hot encoding keeps the predictions but masks gradients.
Candidates are compared with the output near decision boundaries, where a wrong one would disagree.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

from robvib.models.batched import BatchedModel
from robvib.models.gradients.bpda import BPDAConfig, BPDAModel
from robvib.models.gradients.heads import has_saturating_head, list_head_depths
from robvib.models.margins import compute_margin, is_normalized
from robvib.models.optimizations import skip_on_error
from robvib.models.tracing.recorder import record_trace
from robvib.models.tracing.trace import OUTPUT, OperatorTrace
from robvib.utils.seeding import fork_seeded_rng

BISECTION_STEPS = 10
# The fraction of boundary inputs on which logits must predict the model's class.
MIN_AGREEMENT = 0.95
# Outside this range of margins, the squares in norms and variances leave float32's range.
MIN_MARGIN, MAX_MARGIN = 1e-8, 1e8
UNUSED_LOGIT = -1e30


@dataclass
class LogitsSearch:
    """`trace` is of `module` on `x`, and `reference_model` gives the same predictions."""

    module: nn.Module
    reference_model: BatchedModel
    x: Tensor
    trace: OperatorTrace

    def find_logits(self) -> BPDAConfig:
        """Return the configuration that reads the logits; the default if they are the output."""
        config = self._find_earliest_candidate()
        key = config.keys[0]
        for depth in list_head_depths(self.trace, key):
            if headless := self._remove_head(replace(config, head_depth=depth)):
                return headless
        values, tags = self.trace.candidates[key].values, self.trace.candidates[key].tags
        is_exponential = has_saturating_head(self.trace, key) and bool((values >= 0).all())
        if is_exponential and not (tags.is_probability or is_normalized(values)):
            return replace(config, apply_log=True)
        logits = config.convert_to_logits([values]).double()
        median_margin = float(compute_margin(logits, logits.argmax(1)).nanmedian())
        if 0 < median_margin < MIN_MARGIN or MAX_MARGIN < median_margin < math.inf:
            return replace(config, scale=config.scale * 2.0 ** -round(math.log2(median_margin)))
        return config

    def _find_earliest_candidate(self) -> BPDAConfig:
        candidates, default = self.trace.candidates, BPDAConfig(self.reference_model.class_count)
        *intermediates, output = candidates.values()
        # The output is as good as any candidate from which no saturating operator separates it.
        is_saturated = output.tags.is_saturated or output.tags.is_probability
        equivalent_nodes = frozenset() if is_saturated else output.tags.candidate_nodes
        if all(candidate.node_index in equivalent_nodes for candidate in intermediates):
            return default

        def read_logits(config: BPDAConfig, trace: OperatorTrace) -> Tensor:
            if candidate := trace.candidates.get(config.keys[0]):
                return config.convert_to_logits([candidate.values])
            # A candidate that this trace lacks must count as a disagreement.
            return -self._read_outputs(trace)

        configs = (replace(default, keys=(k,), scale=sign) for k in candidates for sign in (1, -1))
        earliest = next(
            config
            for config in configs
            if self._is_consistent([read_logits(config, t) for _, t in self._boundary_traces])
        )
        return default if candidates[earliest.keys[0]].node_index in equivalent_nodes else earliest

    def _remove_head(self, config: BPDAConfig) -> BPDAConfig | None:
        """Return `config` with a sign and constants that give the model's predictions, or None."""
        with skip_on_error(f"a trace that skips {config.head_depth} operations"), torch.no_grad():
            headless, batches = BPDAModel(self.module, config, reuse_traces=False), []
            for x, trace in self._boundary_traces:
                with fork_seeded_rng("boundary"):
                    batches.append(headless.read_logits(trace, x, replay=True).float())
            for sign in (1, -1):
                logits = sign * torch.cat(batches)
                converted = _convert_constants(logits, self._boundary_outputs)
                unused = tuple((column, value, UNUSED_LOGIT) for column, value, _ in converted)
                for constants in (converted, unused):
                    variant = replace(config, scale=sign * config.scale, constants=constants)
                    if self._is_consistent([variant.replace_constants(logits.clone())]):
                        return variant
        return None

    def _is_consistent(self, logits: list[Tensor]) -> bool:
        """Return whether `logits` for the boundary inputs predict the model's classes."""
        outputs, predicted = self._boundary_outputs, torch.cat(logits).argmax(1, keepdim=True)
        # A saturating head creates ties, and either side of a tie agrees.
        is_top_class = outputs.gather(1, predicted)[:, 0] == outputs.amax(1)
        return float(is_top_class.float().mean()) >= MIN_AGREEMENT

    @cached_property
    def _boundary_traces(self) -> list[tuple[Tensor, OperatorTrace]]:
        """Inputs and traces from bisecting the line between each image and another one."""
        near, traces, class_count = self.x, [], self.reference_model.class_count
        # Shifted, in case all images are copies of one.
        far = torch.stack([x.roll(shift, -1) for shift, x in enumerate(near.roll(1, 0))])
        y = self.reference_model.compute_logits(near).argmax(1)
        for _ in range(BISECTION_STEPS):
            middle = (near + far) / 2
            with fork_seeded_rng("boundary"):
                traces.append((middle, record_trace(self.module, middle, class_count)))
            is_same = (self._read_outputs(traces[-1][1]).argmax(1) == y).view(-1, 1, 1, 1)
            near, far = middle.where(is_same, near), far.where(is_same, middle)
        return traces

    @cached_property
    def _boundary_outputs(self) -> Tensor:
        return torch.cat([self._read_outputs(trace) for _, trace in self._boundary_traces])

    def _read_outputs(self, trace: OperatorTrace) -> Tensor:
        return trace.candidates[OUTPUT].values.reshape(len(self.x), -1)


def _convert_constants(logits: Tensor, outputs: Tensor) -> tuple[tuple[int, float, float], ...]:
    """Return `BPDAConfig.constants`: for each constant column, the logit that gives its output."""
    is_constant = (logits == logits[0]).all(0) & (outputs == outputs[0]).all(0)
    if is_constant.all():
        return ()
    # A head is monotonic, so sorting pairs each output with its logit.
    logit_grid, output_grid = (
        values[:, ~is_constant].flatten().sort().values.cpu() for values in (logits, outputs)
    )
    converted = np.array(np.interp(outputs[0].cpu(), output_grid, logit_grid, UNUSED_LOGIT))
    # A threshold that the top logit cannot fall to would cap the margin, and hide its gradient.
    lowest, highest = map(float, logits[:, ~is_constant].amax(1).aminmax())
    converted[converted < lowest - 3 * (highest - lowest)] = UNUSED_LOGIT
    columns = is_constant.nonzero()[:, 0].tolist()
    return tuple((column, float(logits[0, column]), float(converted[column])) for column in columns)
