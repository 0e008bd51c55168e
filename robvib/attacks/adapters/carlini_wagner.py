"""The L2 attack of Carlini and Wagner (2017), run by torchattacks.

It minimizes the squared distance plus c times a margin loss. torchattacks takes one fixed c, so
this module adds a search over c for each image.
"""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor
lazy import torchattacks

from robvib.attacks.adapters.adapter import ToolkitModel
from robvib.attacks.adapters.batches import search_in_batches
from robvib.attacks.base import MinimizationAttack, Proposal, select_gradient_model
from robvib.attacks.scheduling.minimum_norm_objective import refine_to_boundary
from robvib.models.batched import BatchedModel
from robvib.models.evaluated import EvaluatedModel
from robvib.models.margins import compute_margin, compute_margin_gradient
from robvib.settings import Count, Number, Settings
from robvib.threat import L2, LpThreatModel, Norm
from robvib.utils.progress import track_progress


class CWSettings(Settings):
    steps: Count = 60
    """Adam steps for each value of c."""
    searches: Count = 5
    """Values of c tried for each image."""
    lr: Number = 0.0
    """Adam's learning rate; 0 scales it to the images' distance from the decision boundary."""


def _estimate_distance_scale(model: EvaluatedModel, x: Tensor, y: Tensor) -> float:
    """Return twice the median linearized L2 distance to the decision boundary, clamped."""
    x, y = x[:32], y[:32]
    batched_model = select_gradient_model(model, LpThreatModel("L2", 0), float32=True)
    gradient = batched_model.map_batches(partial(compute_margin_gradient, batched_model), x, y)
    gradient_norm = L2.compute_norm(gradient).flatten()
    distance = compute_margin(model.compute_logits(x), y).abs() / gradient_norm.clamp_min(1e-30)
    return float((2 * distance.median()).clamp(1e-3, math.sqrt(x[0].numel()) / 14))


class CW(MinimizationAttack):
    """The smallest L2 perturbation that a search over c finds (Carlini and Wagner, 2017)."""

    name, toolkit, norm = "cw", "torchattacks", "L2"
    version = 3
    Settings = CWSettings
    # Under tanh, a pixel at exactly 0 or 1 has no gradient, so CW works in [INSET, 1 - INSET].
    INSET = 0.05

    def describe_parameters(self, parameters: dict[str, Any]) -> list[str]:
        phrase = f"{parameters['searches']} values of c, {parameters['steps']} steps each"
        return [phrase, f"lr {parameters['lr']}"] if parameters["lr"] else [phrase]

    def estimate_pass_count(self) -> int:
        return 2 * self.settings.steps * self.settings.searches

    def minimize_distance(
        self, model: EvaluatedModel, x: Tensor, y: Tensor, norm: Norm
    ) -> Proposal:
        scale = _estimate_distance_scale(model, x, y)
        # Without averaging, a stochastic model's smallest perturbation would be a chance error.
        gradient_model = select_gradient_model(model, LpThreatModel(norm, scale))
        batched_model = model.build_eot_model(gradient_model)
        attack_batch = partial(self._search_constant, batched_model, scale)
        x_adv = search_in_batches(batched_model, attack_batch, x, y, math.inf, self.name)
        return Proposal(refine_to_boundary(model, x, y, x_adv, norm))

    def _search_constant(self, model: BatchedModel, scale: float, x: Tensor, y: Tensor) -> Tensor:
        with torch.no_grad():
            margin = compute_margin(model(x), y)
        # With margins in units of their median, this c balances the two terms at `scale`.
        c = torch.full_like(margin, 4 * scale**2) / margin.abs().median().clamp_min(1e-30)
        low, high = torch.zeros_like(c), torch.full_like(c, math.inf)
        best, best_distance = x.clone(), torch.full_like(c, math.inf)
        lr = self.settings.lr or min(0.3, 3 * scale / math.sqrt(x[0].numel()))
        for _ in track_progress(range(self.settings.searches), "values of c"):
            x_adv = self._run_at_constant(model, x, y, c, lr)
            distance = L2.compute_norm(x_adv - x).flatten()
            # torchattacks returns its input where it found no adversarial example.
            is_adversarial = distance > 1e-4
            is_smaller = is_adversarial & (distance < best_distance)
            best[is_smaller], best_distance[is_smaller] = x_adv[is_smaller], distance[is_smaller]
            high, low = c.where(is_adversarial, high), low.where(is_adversarial, c)
            c = torch.where(high.isinf(), 10 * c, torch.where(low > 0, (low * high).sqrt(), c / 4))
        return best

    def _run_at_constant(
        self, model: BatchedModel, x: Tensor, y: Tensor, c: Tensor, lr: float
    ) -> Tensor:
        def undo_rescaling(rescaled: Tensor) -> Tensor:
            # Without the tolerance, rounding would clamp a black pixel and zero its gradient.
            return ((rescaled - self.INSET) / (1 - 2 * self.INSET)).clamp(-1e-5, 1 + 1e-5)

        def compute_positive_logits(rescaled: Tensor) -> Tensor:
            # CW masks classes by multiplying with 0, which exceeds negative logits.
            logits = model(undo_rescaling(rescaled))
            detached = logits.detach()
            floor = detached.topk(2).values[:, 1:].minimum(detached.gather(1, y[:, None]))
            return logits - floor + floor.abs() * 1e-3 + 1e-3

        class PerImageCW(torchattacks.CW):
            def f(self, outputs: Tensor, labels: Tensor) -> Tensor:
                # A loss of minus infinity has the same gradient, and never triggers the early
                # stop that one image's rising loss would force on the whole batch.
                return c * super().f(outputs, labels) - math.inf

        toolkit_model = ToolkitModel(compute_positive_logits, x.device)
        attack = PerImageCW(toolkit_model, steps=self.settings.steps, lr=lr)
        with torch.enable_grad():
            rescaled = attack(self.INSET + (1 - 2 * self.INSET) * x, y)
        return undo_rescaling(rescaled).clamp(0, 1).nan_to_num(0.0)
