"""Selects the fastest precision whose rounding error is small compared with an attack's effect."""

from functools import cached_property, partial

import torch
from torch import Tensor

from robvib.models.acceleration.conversion import ModelConverter
from robvib.models.batched import BatchedModel
from robvib.models.margins import compute_margin
from robvib.threat import LpThreatModel
from robvib.utils.runtime import has_native_bfloat16
from robvib.utils.seeding import fork_seeded_rng

# The largest logit error in bfloat16, as a fraction of the logits' range.
MAX_LOGIT_ERROR = 0.05
# The largest margin error, as a fraction of the change that one step of size eps makes.
MAX_MARGIN_ERROR = 0.05
# The spacing of representable values just below 1.
BFLOAT16_SPACING, TF32_SPACING = 2**-8, 2**-11


class PrecisionSelector:
    """Converts each precision on first use. Falls back to `converter.reference_model`."""

    def __init__(self, converter: ModelConverter, allow_bfloat16: bool = True) -> None:
        self.converter, self.reference_model = converter, converter.reference_model
        self._x = self.reference_model.example_inputs
        self._allow_bfloat16 = allow_bfloat16 and has_native_bfloat16(self._x.device)
        self._selected: dict[tuple[LpThreatModel, bool], BatchedModel] = {}

    def select_precision(self, threat: LpThreatModel, float32: bool = False) -> BatchedModel:
        """Return the fastest copy that resolves `threat.eps`; `float32` excludes bfloat16."""
        if (threat, float32) not in self._selected:
            self._selected[threat, float32] = self._find_fastest_model(threat, float32)
        return self._selected[threat, float32]

    def select_minimum_norm_precision(self, threat: LpThreatModel) -> BatchedModel:
        """Like `select_precision`, but allow mixed precision: the search ends in float32."""
        model = self.select_precision(threat)
        if model.dtype == torch.bfloat16 or not self._allow_bfloat16:
            return model
        mixed = self._mixed_model
        return mixed if mixed and self._can_resolve(mixed, threat) else model

    def _find_fastest_model(self, threat: LpThreatModel, float32: bool) -> BatchedModel:
        eps_per_pixel = threat.eps / threat.norm.get_max_distance(self._x)
        if self._allow_bfloat16 and not float32 and eps_per_pixel >= BFLOAT16_SPACING:
            model = self._bfloat16_model
            if model is not None and self._can_resolve(model, threat):
                return model
        # On a GPU this copy runs in TF32.
        model = self._float32_model or self.reference_model
        if model.is_strict_float32 or (
            eps_per_pixel >= TF32_SPACING and self._can_resolve(model, threat)
        ):
            return model
        return model.replace_module(model.module, allow_tf32=False)

    @torch.no_grad()
    def _can_resolve(self, model: BatchedModel, threat: LpThreatModel) -> bool:
        """Return whether `model` gives the reference margins after one step of size eps."""
        reference, y, clean_margins, gradient = self._clean_results
        with fork_seeded_rng("probe"):
            x_adv = self._x - threat.eps * threat.norm.get_steepest_direction(gradient)
            x_adv = threat.build_projector(self._x)(x_adv)
            expected = compute_margin(reference.compute_logits(x_adv), y)
            model = self.converter.disable_noise(model)
            actual = compute_margin(
                model.map_batches(partial(_run_search_kernels, model), x_adv), y
            )
        margin_change = (clean_margins - expected).abs().mean()
        return bool((expected - actual).abs().mean() <= MAX_MARGIN_ERROR * margin_change)

    @cached_property
    def _clean_results(self) -> tuple[BatchedModel, Tensor, Tensor, Tensor]:
        """The noise-free reference model, with its predictions, margins and margin gradients."""
        model = self.converter.disable_noise(self.reference_model)
        if isinstance(model.example_results, Exception):
            raise model.example_results
        logits, gradient = model.example_results
        y, gradient = logits.argmax(1), gradient.nan_to_num(0.0, 0.0, 0.0).view(self._x.shape)
        return model, y, compute_margin(logits, y), gradient

    @cached_property
    def _bfloat16_model(self) -> BatchedModel | None:
        return self.converter.convert_model(torch.bfloat16, MAX_LOGIT_ERROR)

    @cached_property
    def _mixed_model(self) -> BatchedModel | None:
        return self.converter.convert_model(torch.float32, MAX_LOGIT_ERROR, is_mixed=True)

    @cached_property
    def _float32_model(self) -> BatchedModel | None:
        return self.converter.convert_model(torch.float32, 0.01 if self._x.is_cuda else 1e-3)


@torch.enable_grad()
def _run_search_kernels(model: BatchedModel, x: Tensor) -> Tensor:
    """Return the logits of a pass that requires gradients, whose kernels round differently."""
    return model(x.detach().requires_grad_()).detach()
