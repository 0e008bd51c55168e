"""FGSM, PGD and EOT-PGD, run by torchattacks on a model wrapped against vanishing gradients."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor
lazy import torchattacks

from robvib.attacks.adapters.adapter import ToolkitModel, cap_margin
from robvib.attacks.adapters.batches import search_in_batches
from robvib.attacks.base import Attack, Proposal, select_gradient_model
from robvib.models.batched import BatchedModel
from robvib.models.evaluated import EvaluatedModel
from robvib.models.margins import compute_margin
from robvib.nets.stochastic import MeanLogits
from robvib.settings import Count, Number, Settings
from robvib.threat import L2, LINF, LpThreatModel

SPARSE_CHECK_STEPS = (4, 10, 25)


class _NormalizeGradient(torch.autograd.Function):
    """The identity, whose backward pass zeroes NaN and scales each gradient to unit Linf norm.

    PGDL2 adds 1e-10 to the gradient's norm, which would stall it on a confident model.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        gradient = gradient.nan_to_num(0.0, 0.0, 0.0)
        return gradient / gradient.abs().amax((1, 2, 3), keepdim=True).clamp_min(1e-38)


class _EarlyStoppingModel:
    """Skips an image, and stores its iterate, once the reference model misclassifies it."""

    def __init__(
        self, model: EvaluatedModel, batched_model: BatchedModel, y: Tensor, calls_per_step: int
    ) -> None:
        self.model, self.batched_model, self.y = model, batched_model, y
        self.calls_per_step = calls_per_step
        self.active_indices = torch.arange(len(y), device=y.device)
        self.call_count = 0
        # Pairs of image indices and their adversarial examples.
        self.successes: list[tuple[Tensor, Tensor]] = []

    def __call__(self, x: Tensor) -> Tensor:
        indices, y = self.active_indices, self.y[self.active_indices]
        if not len(indices):
            # An output without a gradient would make torchattacks raise.
            return (0 * x[:, :1, 0, 0]).repeat(1, self.model.class_count)
        # Its backward pass is much faster than that of x[indices].
        logits = self.batched_model(x.index_select(0, indices))
        outputs = logits.new_zeros(len(x), self.model.class_count).index_copy(0, indices, logits)
        self.call_count += 1
        # On a GPU or for a stochastic model, a check at every step costs more than it saves.
        checks_sparsely = x.is_cuda or self.model.is_stochastic
        if checks_sparsely and self.call_count / self.calls_per_step not in SPARSE_CHECK_STEPS:
            return outputs
        is_candidate = compute_margin(logits.detach(), y) < 0
        if is_candidate.any():
            candidate_indices = indices[is_candidate]
            x_adv = x.detach()[candidate_indices]
            _, is_adversarial = self.model.compute_selection_score(x_adv, y[is_candidate])
            self.successes.append((candidate_indices[is_adversarial], x_adv[is_adversarial]))
            is_finished = is_candidate.masked_scatter(is_candidate, is_adversarial)
            self.active_indices = indices[~is_finished]
        return outputs


def _build_toolkit_model(
    model: Callable[[Tensor], Tensor], y: Tensor, threat: LpThreatModel
) -> ToolkitModel:
    preprocess = _NormalizeGradient.apply if threat.norm == L2 else lambda x: x
    return ToolkitModel(lambda x: cap_margin(model(preprocess(x)), y), y.device)


class _BatchedAttack(Attack):
    toolkit, norms = "torchattacks", (LINF, L2)

    def search(
        self, model: EvaluatedModel, x: Tensor, y: Tensor, threat: LpThreatModel
    ) -> Proposal:
        batched_model = select_gradient_model(model, threat)
        attack_batch = torch.enable_grad()(partial(self.attack_batch, model, threat))
        label = f"{self.name}, {threat}"
        if self.is_joint_sweep:
            # FGSM is cheaper to repeat than to store at every eps of its sweep.
            return Proposal(batched_model.map_batches(attack_batch, x, y, label=label))
        return Proposal(search_in_batches(batched_model, attack_batch, x, y, threat.eps, label))

    def attack_batch(
        self, model: EvaluatedModel, threat: LpThreatModel, x: Tensor, y: Tensor
    ) -> Tensor:
        """Return candidates for one batch `x` (N x C x H x W), with labels `y` (N)."""
        raise NotImplementedError


class FGSM(_BatchedAttack):
    """One step along the gradient (Goodfellow et al., 2015)."""

    name = "fgsm"
    # Label leaking shows only if misclassified images are attacked too.
    sweeps_by_default = attacks_misclassified = True

    def get_parameters(self, model: EvaluatedModel, threat: LpThreatModel) -> dict[str, Any]:
        return {"steps": 1}

    def describe_parameters(self, parameters: dict[str, Any]) -> list[str]:
        return []

    def sweep(
        self, model: EvaluatedModel, x: Tensor, y: Tensor, threats: list[LpThreatModel]
    ) -> Iterator[Proposal]:
        # Under Linf a smaller step is a projection of the largest, so one gradient suffices.
        for _, group in groupby(
            threats, lambda t: select_gradient_model(model, t).dtype if t.norm == LINF else t
        ):
            *smaller_threats, largest_threat = group
            proposal = self.search(model, x, y, largest_threat)
            yield from (Proposal(t.build_projector(x)(proposal.images)) for t in smaller_threats)
            yield proposal

    def attack_batch(
        self, model: EvaluatedModel, threat: LpThreatModel, x: Tensor, y: Tensor
    ) -> Tensor:
        batched_model, eps = select_gradient_model(model, threat), threat.eps
        toolkit_model = _build_toolkit_model(batched_model, y, threat)
        if threat.norm == LINF:
            return torchattacks.FGSM(toolkit_model, eps)(x, y)
        return torchattacks.PGDL2(toolkit_model, eps, eps, steps=1, random_start=False)(x, y)


class PGDSettings(Settings):
    steps: Count = 40
    """Gradient steps."""
    step_size: Number = 0.0
    """0 means the data set's default within its eps sweep, and otherwise 2.5 eps / steps."""


class PGD(_BatchedAttack):
    """Projected gradient steps from a random start (Madry et al., 2018)."""

    name, sweeps_by_default = "pgd", True
    Settings = PGDSettings

    def get_parameters(self, model: EvaluatedModel, threat: LpThreatModel) -> dict[str, Any]:
        steps, defaults = self.settings.steps, self.threat_defaults
        step_size = 2.5 * threat.eps / steps
        in_sweep = defaults and threat.norm == LINF and threat.eps <= max(defaults.sweep["Linf"])
        # With fewer steps than the paper's, its step size could not cross the ball.
        if defaults and in_sweep and steps >= PGDSettings().steps:
            step_size = defaults.pgd_step
        return {"steps": steps, "step_size": self.settings.step_size or step_size}

    def describe_parameters(self, parameters: dict[str, Any]) -> list[str]:
        return [f"{parameters['steps']} steps of {parameters['step_size']:.3g}, random start"]

    def attack_batch(
        self, model: EvaluatedModel, threat: LpThreatModel, x: Tensor, y: Tensor
    ) -> Tensor:
        parameters = self.get_parameters(model, threat)
        batched_model, eot_samples = select_gradient_model(model, threat), parameters.get("calls")
        early_stopping_model = _EarlyStoppingModel(model, batched_model, y, eot_samples or 1)
        forward: Any = early_stopping_model
        attack = torchattacks.PGDL2 if threat.norm == L2 else torchattacks.PGD
        if eot_samples and threat.norm == L2:
            forward = MeanLogits(forward, eot_samples)
        elif eot_samples and threat.norm == LINF:
            attack = partial(torchattacks.EOTPGD, eot_iter=eot_samples)
        arguments = threat.eps, parameters["step_size"], parameters["steps"]
        iterates = attack(_build_toolkit_model(forward, y, threat), *arguments)(x, y)
        for indices, x_adv in early_stopping_model.successes:
            iterates[indices] = x_adv
        return iterates


class EOTPGD(PGD):
    """PGD with gradients averaged over a stochastic model's noise (Athalye et al., 2018)."""

    name, label, sweeps_by_default = "eotpgd", "EOT-PGD", False

    def get_parameters(self, model: EvaluatedModel, threat: LpThreatModel) -> dict[str, Any]:
        return super().get_parameters(model, threat) | {"calls": model.eot_samples}
