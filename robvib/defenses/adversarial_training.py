"""The standard adversarial training methods, as baselines for a new defense.

Each minimizes a loss on adversarial examples of the batch, and cites its paper. The defaults
follow the authors' reference code.
"""

from itertools import chain, repeat
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from robvib.defenses.loss_defense import LossDefense
from robvib.settings import Number
from robvib.threat import get_norm
from robvib.training.objective import (
    Batch,
    build_cross_entropy_fn,
    compute_gradient,
    compute_kl_divergence,
    compute_ramp,
    run_pgd,
)
from robvib.training.recipe import AdversarialRecipe, Task

# steps * step_size / eps in the reference code.
MNIST_STEP_RATIO = 40 * 0.01 / 0.3
CIFAR_STEP_RATIO = 10 * 0.007 / (8 / 255)
L2_STEP_RATIO = 2.0


def _sample_start(_norm: str, _eps: float | Tensor, x: Tensor) -> Tensor:
    """The initial point of TRADES and MART, which does not depend on eps."""
    return x + 0.001 * torch.randn_like(x)


class AdversarialTrainingSettings(AdversarialRecipe):
    consistency: Number = 6.0
    """Weight of the KL divergence between clean and adversarial predictions."""


class AdversarialTrainingDefense(LossDefense[AdversarialTrainingSettings]):
    """The base class of these methods. A subclass hides the settings that it does not read."""

    Settings, static = AdversarialTrainingSettings, True
    unused_settings: frozenset[str] = frozenset()

    @classmethod
    def list_setting_names(cls) -> list[str]:
        return [name for name in super().list_setting_names() if name not in cls.unused_settings]

    def _add_step_size(self, defaults: dict[str, Any], ratio: float) -> dict[str, Any]:
        """Scale the step size to the user's eps and steps: steps * step_size = `ratio` * eps."""
        settings = self.Settings.parse(self.name, defaults | self.overrides).model_dump()
        step = settings["eps"] * min(1.25, ratio / settings["steps"])
        return defaults | {"step_size": round(step, 9)}

    def _is_l2(self, defaults: dict[str, Any]) -> bool:
        return (defaults | self.overrides).get("norm") == "L2"


class PGDAT(AdversarialTrainingDefense):
    """PGD adversarial training (Madry et al., 2018)."""

    name, label, unused_settings = "pgd_at", "PGD-AT", frozenset({"consistency"})

    def loss(self, net: nn.Module, batch: Batch) -> Tensor:
        return F.cross_entropy(net(self.attack(net, batch)), batch.y)


class TRADES(AdversarialTrainingDefense):
    """Clean cross-entropy plus the divergence under attack (Zhang et al., 2019)."""

    # The divergence has no gradient at the clean image, so the start is always random.
    name, label, unused_settings = "trades", "TRADES", frozenset({"random_start"})
    version = 2

    def defaults(self, task: Task) -> dict[str, Any]:
        values = super().defaults(task)
        if task.family == "mnist":
            values |= {"consistency": 1.0, "steps": 40, "ramp": 0.0}
        if self._is_l2(values):
            return self._add_step_size(values, L2_STEP_RATIO)
        ratio = {"mnist": MNIST_STEP_RATIO, "cifar": CIFAR_STEP_RATIO}.get(task.family or "")
        return self._add_step_size(values, ratio) if ratio else values

    def _maximize_divergence(self, net: nn.Module, batch: Batch) -> Tensor:
        def compute_float32_loss(x: Tensor) -> Tensor:
            with torch.autocast(x.device.type, enabled=False):
                return compute_kl_divergence(net(batch.x).detach(), net(x)).sum()

        # The attack runs in eval mode, so it is measured against eval mode's clean outputs.
        clean_logits = net.eval()(batch.x).detach()
        net.train()
        # In bfloat16 the start can round back to the clean image, and the attack would never move.
        later_loss_fns = repeat(lambda x: compute_kl_divergence(clean_logits, net(x)).sum())
        loss_fns = chain([compute_float32_loss], later_loss_fns)
        x, settings = batch.x, self.settings
        return run_pgd(net, lambda x: next(loss_fns)(x), x, settings, batch.elapsed, _sample_start)

    def loss(self, net: nn.Module, batch: Batch) -> Tensor:
        x_adv = self._maximize_divergence(net, batch)
        clean_logits = net(batch.x)
        divergence = compute_kl_divergence(clean_logits, net(x_adv)).mean()
        return F.cross_entropy(clean_logits, batch.y) + self.settings.consistency * divergence


class MART(AdversarialTrainingDefense):
    """Adversarial training that upweights misclassified images (Wang et al., 2020)."""

    name, label = "mart", "MART"
    version = 2

    def defaults(self, task: Task) -> dict[str, Any]:
        values = super().defaults(task) | {"consistency": 5.0}
        has_reference_ratio = task.family == "cifar" and not self._is_l2(values)
        return self._add_step_size(values, CIFAR_STEP_RATIO) if has_reference_ratio else values

    def loss(self, net: nn.Module, batch: Batch) -> Tensor:
        loss_fn = build_cross_entropy_fn(net, batch.y)
        x_adv = run_pgd(net, loss_fn, batch.x, self.settings, batch.elapsed, _sample_start)
        clean_logits, logits, y = net(batch.x).float(), net(x_adv).float(), batch.y[:, None]
        runner_up = logits.softmax(1).scatter(1, y, 0.0).amax(1)
        boosted_loss = F.cross_entropy(logits, batch.y) - (1.0001 - runner_up).log().mean()
        error_probability = 1 - clean_logits.softmax(1).gather(1, y)[:, 0]
        divergence = (compute_kl_divergence(clean_logits, logits) * error_probability).mean()
        return boosted_loss + self.settings.consistency * divergence


class NFGSM(AdversarialTrainingDefense):
    """One step from strong noise, without projection (de Jorge et al., 2022)."""

    name, label = "nfgsm", "N-FGSM"
    unused_settings = frozenset({"consistency", "steps", "step_size", "random_start"})
    version = 2

    def loss(self, net: nn.Module, batch: Batch) -> Tensor:
        norm = get_norm(self.settings.norm)
        eps = self.settings.eps * compute_ramp(self.settings, batch.elapsed)
        x_noisy = norm.sample_point(2 * eps, batch.x)
        # The net stays in training mode, as in the authors' code.
        gradient = compute_gradient(build_cross_entropy_fn(net, batch.y), x_noisy)
        step = eps * norm.get_steepest_direction(gradient)
        return F.cross_entropy(net(torch.clamp(x_noisy + step, 0, 1)), batch.y)
