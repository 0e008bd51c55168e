"""REF-VIB with a modern adversarial training recipe, and its two ablations.

The loss is the cross-entropy on clean and adversarial images, plus the TRADES divergence (Zhang et
al., 2019), the relative squared distance from the reference's features, and the MINE term.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from robvib.defenses.base import Defense
from robvib.defenses.ref_vib.loss import RefVibLoss, RefVibSettings
from robvib.defenses.ref_vib.models import PaperModel
from robvib.nets.backbones import apply_default_init
from robvib.settings import Count, Number
from robvib.training.objective import Batch, build_cross_entropy_fn, compute_kl_divergence, run_pgd
from robvib.training.recipe import Task

FAMILY_DEFAULTS: dict[str | None, dict[str, Any]] = {
    "mnist": {"arch": "cnn4", "epochs": 24, "batch_size": 256, "steps": 15},
    "cifar": {"arch": "resnet18", "epochs": 40, "batch_size": 256, "lr": 0.2, "steps": 5},
}
FALLBACK_DEFAULTS = {"arch": "cnn4", "steps": 10}


class PlusSettings(RefVibSettings):
    consistency: Number = 3.0
    """Weight of the KL divergence between clean and adversarial predictions, as in TRADES."""
    reference_weight: Number = 1.0
    """Weight of the distance from the reference's features, relative to their norm."""
    reference_epochs: Count = 10
    """Training length of the reference network."""


class PlusLoss(RefVibLoss):
    """Uses each image both clean and perturbed, and both the labels and the reference."""

    settings: PlusSettings

    def forward(self, batch: Batch) -> Tensor:
        settings, net = self.settings, self.net
        x_adv = run_pgd(net, build_cross_entropy_fn(net, batch.y), batch.x, settings, batch.elapsed)
        z = net.bottleneck(net.encoder(torch.cat([batch.x, x_adv])))
        features = net.decoder(z)
        logits = net.head(features)
        loss = F.cross_entropy(logits, batch.y.repeat(2))
        loss = loss + settings.consistency * compute_kl_divergence(*logits.chunk(2)).mean()
        if self.training_target == "reference":
            targets = self.get_targets(batch).float().repeat(2, 1)
            distance = self.compute_losses(features, targets).sum() / targets.square().sum()
            loss = loss + settings.reference_weight * distance
        if self.mine is not None:
            loss = loss + self.mine.compute_minimax_loss(batch.x, z[len(batch.x) :], settings.beta)
        return loss


class _PlusModel(PaperModel):
    attack = "pgd"
    Settings, Loss = PlusSettings, PlusLoss
    settings: PlusSettings

    @classmethod
    def list_setting_names(cls) -> list[str]:
        excluded = {"noise", "soft_label", "attack_loss", "adversarial_share", "adversarial_weight"}
        names = [name for name in super().list_setting_names() if name not in excluded]
        reference_names = ["reference_weight", "reference_epochs"]
        return [*names, "consistency", *reference_names * (cls.training_target != "labels")]

    def defaults(self, task: Task) -> dict[str, Any]:
        values = task.get_training_defaults() | task.get_attack_defaults(self.overrides)
        values |= {"ramp": 0.25, "averaging": 0.03}
        values |= FAMILY_DEFAULTS.get(task.family, FALLBACK_DEFAULTS)
        if task.family == "mnist":
            values["eps"] = round(1.1 * values["eps"], 6)
        return values

    def build(self) -> nn.Module:
        return apply_default_init(super().build())

    def build_reference(self, defense: type[Defense]) -> Defense:
        arch, epochs = self.settings.arch, min(self.settings.reference_epochs, self.settings.epochs)
        return defense(seed=self.seed, device=self.device, arch=arch, epochs=epochs)


class RefVIBPlus(_PlusModel):
    """REF-VIB with a stronger training recipe than the paper's."""

    name, label, bottleneck, training_target = "ref_vib_plus", "REF-VIB+", "mine", "reference"


class RefVIBPlusNoRef(_PlusModel):
    """ref_vib_plus without the reference network."""

    name, label, bottleneck = "ref_vib_plus_no_ref", "REF-VIB+(no REF)", "mine"


class RefVIBPlusNoMine(_PlusModel):
    """ref_vib_plus without the bottleneck and its MINE term."""

    name, label, training_target = "ref_vib_plus_no_mine", "REF-VIB+(no bottleneck)", "reference"
