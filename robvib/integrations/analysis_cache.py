"""Keeps the analysis of a model between calls, for as long as the model is unchanged.

The analysis is an `EvaluationContext`: the model checks, the gradient sources and the faster
copies. It only guides the search, since each call verifies with the module that it was given.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from robvib.cache.model_hash import hash_model
from robvib.data import Dataset
from robvib.evaluators.context import EvaluationContext
from robvib.models.classes import check_outputs, count_class_outputs
from robvib.models.deployed.function import find_deployed_function
from robvib.models.diagnostics import CHECK_IMAGE_COUNT
from robvib.models.eval_mode import convert_to_float32, use_frozen_eval_mode
from robvib.models.evaluated import EvaluatedModel
from robvib.models.state import list_state_names
from robvib.pipeline.context import open_context
from robvib.pipeline.in_memory import plan_single_model
from robvib.utils.seeding import fork_seeded_rng

# These model checks describe the analyzed batch, and not later ones.
BATCH_FLAGS = ("chance_level", "label_order", "normalisation", "channel_order")
# On fewer images, a low accuracy says nothing about the model.
MIN_CHANCE_LEVEL_IMAGE_COUNT = 20
FINGERPRINT_IMAGE_COUNT = 4


class _ModelSlot(nn.Module):
    """The module that a context refers to. Each call puts its own module into it."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model, self.draws = model, getattr(model, "draws", 1)

    def forward(self, x: Tensor) -> Tensor:
        return self.model(x)


@dataclass
class _Analysis:
    context: EvaluationContext
    slot: _ModelSlot
    # The faster copies share memory with these, so an equal model with other ones is not the same.
    parameters: list[nn.Parameter]
    fingerprint: tuple[str, Tensor]

    def covers_call(self, module: nn.Module, dataset: Dataset, device: torch.device) -> bool:
        """An analysis of a few images is repeated once a batch has twice as many."""
        analyzed, test = self.context.test, dataset.test
        return (
            (device, test.shape) == (self.context.model.device, analyzed.shape)
            and (len(test) < 2 * len(analyzed) or len(analyzed) >= CHECK_IMAGE_COUNT)
            and [*map(id, module.parameters())] == [*map(id, self.parameters)]
        )

    def is_model_unchanged(self) -> bool:
        model_hash, outputs = _compute_fingerprint(self.context.model)
        return model_hash == self.fingerprint[0] and torch.allclose(
            outputs, self.fingerprint[1], rtol=1e-5, atol=1e-5
        )


class AnalysisCache:
    """Holds the latest analysis. A copy or a pickle of it is empty."""

    def __init__(self) -> None:
        self._analysis: _Analysis | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return AnalysisCache, ()

    @contextmanager
    def open_context(
        self, module: nn.Module, dataset: Dataset, device: torch.device, seed: int
    ) -> Iterator[EvaluationContext]:
        """Yield the context of `module` on `dataset.test`, and restore `module` on exit."""
        converted = convert_to_float32(module)
        # An error in the body leaves the cache empty.
        analysis, self._analysis = self._analysis, None
        if analysis and analysis.covers_call(module, dataset, device):
            analysis.slot.model = converted
            with use_frozen_eval_mode(analysis.context.model.adapted_module, device):
                if analysis.is_model_unchanged():
                    yield _replace_batch(analysis.context, dataset, seed)
                    self._analysis = analysis
                    return
        del analysis

        slot = _ModelSlot(converted)
        plan = plan_single_model(slot, dataset, attacks="none", device=device)
        with open_context(plan, plan.entries[0], seed) as context:
            # The caller checks the mode in each call.
            context.diagnostics.pop("training_mode", None)
            if len(dataset.test) < MIN_CHANCE_LEVEL_IMAGE_COUNT:
                context.diagnostics.pop("chance_level", None)
            # A stateful model would be reset to an old state, and a function's weights are hidden.
            if list_state_names(context.model.adapted_module) or find_deployed_function(slot):
                yield context
                return
            fingerprint = _compute_fingerprint(context.model)
            yield context
            self._analysis = _Analysis(context, slot, [*module.parameters()], fingerprint)


def _replace_batch(context: EvaluationContext, dataset: Dataset, seed: int) -> EvaluationContext:
    model = context.model
    check_outputs(dataset, count_class_outputs(model.adapted_module, model.class_count))
    return replace(
        context,
        dataset=dataset,
        test=dataset.test,
        model_info=replace(context.model_info, seed=seed),
        diagnostics={k: v for k, v in context.diagnostics.items() if k not in BATCH_FLAGS},
    )


def _compute_fingerprint(model: EvaluatedModel) -> tuple[str, Tensor]:
    """Return `hash_model`, and outputs on real images, which its random ones may not resemble."""
    x = model.example_inputs[:FINGERPRINT_IMAGE_COUNT]
    with fork_seeded_rng("fingerprint"):
        noisy = (x + 0.1 * torch.randn_like(x)).clamp(0, 1)
        outputs = model.compute_logits(torch.cat([x[::2], noisy[1::2]]))
    return hash_model(model.adapted_module, model.input_shape), outputs
