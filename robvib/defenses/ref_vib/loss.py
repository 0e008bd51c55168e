"""The loss of the REF-VIB paper's models: a prediction loss plus beta * I(X; Z).

The prediction target is the label, a teacher's distribution, or a reference network's features.
I(X; Z) is a Gaussian KL term (Alemi et al., "Deep Variational Information Bottleneck") or a MINE
estimate. A fraction of each batch may be adversarial.
"""

from typing import Annotated, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from robvib.data import Split
from robvib.defenses.ref_vib.information import Mine, compute_weighted_mean
from robvib.nets.classifier import Classifier
from robvib.nets.stochastic import GaussianLatent, compute_gaussian_kl
from robvib.settings import ONLY_IF_SET, SINGLE_VALUE, Count, Number, Positive, Share
from robvib.training.objective import (
    Batch,
    StaticObjective,
    build_cross_entropy_fn,
    compute_kl_divergence,
    run_pgd,
)
from robvib.training.recipe import AdversarialRecipe


class RefVibSettings(AdversarialRecipe):
    beta: Number = 0.001
    """Weight of I(X; Z)."""
    latent: Count = 256
    """Width of the bottleneck (the paper's eta)."""
    noise: Number = 0.1
    """Standard deviation of the noise on clean training images."""
    temperature: Positive = 1.0
    """Distillation temperature."""
    reference: Annotated[str, SINGLE_VALUE, ONLY_IF_SET] = ""
    """A defense's name, a checkpoint or file.py:factory, instead of the baseline."""
    soft_label: Literal["features", "probabilities"] = "features"
    """The regression target: the reference's last hidden layer, or its probabilities."""
    attack_loss: Literal["label", "target"] = "label"
    """What the training attack maximizes: the label's cross-entropy, or the training loss."""
    adversarial_share: Share = 0.5
    """Fraction of each batch that is attacked (the paper's k / m)."""
    adversarial_weight: Positive = 0.3
    """Weight of the adversarial examples (the paper's lambda)."""
    draws: Count = 12
    """Monte Carlo samples that a prediction averages."""
    posterior_mean: bool = False
    """Predict deterministically, with the noise switched off."""


class RefVibLoss(StaticObjective):
    """`training_target` is "labels", "distillation" or "reference"; see `PaperModel`."""

    def __init__(
        self,
        net: Classifier,
        settings: RefVibSettings,
        data: Split,
        *,
        uses_mine: bool,
        training_target: str,
        is_adversarial: bool,
        reference: Classifier | None,
    ) -> None:
        super().__init__(net)
        self.settings, self.is_adversarial = settings, is_adversarial
        self.training_target = training_target
        self.matches_features = (training_target, settings.soft_label) == ("reference", "features")
        self.mine = Mine(data.shape, settings.latent) if uses_mine else None
        self.cached_features: Tensor | None = None
        if reference is None:
            return
        # Stored as functions, so that the reference is neither trained nor saved with this module.
        self.reference_features = reference.requires_grad_(False).features
        self.reference_head = reference.head.forward
        # Without augmentation the soft labels never change, so they are computed once.
        chunks = data.chunks(128)[: None if settings.augment == "none" else 1]
        device = reference.head.weight.device
        features = torch.cat([self.reference_features(chunk.x.to(device)) for chunk in chunks])
        if settings.augment == "none":
            self.cached_features = features
        if self.matches_features:
            net.head.load_state_dict(reference.head.state_dict())
            net.head.requires_grad_(False)
            # Starting at the targets' mean keeps the first large steps from killing ReLUs.
            for layer in [m for m in net.modules() if isinstance(m, nn.Linear)][-2:-1]:
                layer.bias.detach().copy_(features.mean(0))

    def get_targets(self, batch: Batch) -> Tensor:
        """Return the reference's features of the clean images (N, width), or the labels (N,)."""
        if self.training_target == "labels":
            return batch.y
        if self.cached_features is not None:
            return self.cached_features[batch.rows]
        return self.reference_features(batch.x)

    def compute_losses(self, features: Tensor, targets: Tensor) -> Tensor:
        """Return each image's surrogate for -I(Z; Y), from the student's `features` (N, width)."""
        if self.matches_features:
            return (features.float() - targets.float()).square().sum(1)
        logits = self.net.head(features).float()
        if self.training_target == "labels":
            return F.cross_entropy(logits, targets, reduction="none")
        teacher_logits = self.reference_head(targets).float()
        if self.training_target == "reference":
            return (logits.softmax(1) - teacher_logits.softmax(1)).square().sum(1)
        temperature = self.settings.temperature
        return compute_kl_divergence(teacher_logits / temperature, logits / temperature)

    def forward(self, batch: Batch) -> Tensor:
        settings, net, targets = self.settings, self.net, self.get_targets(batch)
        # The first k images are perturbed.
        k = round(settings.adversarial_share * len(batch.x)) if self.is_adversarial else 0
        x = batch.x[k:]
        if self.mine is not None:
            x = x + settings.noise * torch.randn_like(x)
        if k:
            loss_fn = build_cross_entropy_fn(net, batch.y[:k])
            if settings.attack_loss == "target":
                loss_fn = lambda x: self.compute_losses(net.features(x), targets[:k]).sum()  # noqa: E731
            x = torch.cat([run_pgd(net, loss_fn, batch.x[:k], settings, batch.elapsed), x])

        encoded = net.encoder(x)
        z = net.bottleneck(encoded)
        losses = self.compute_losses(net.decoder(z), targets)
        if isinstance(net.bottleneck, GaussianLatent):
            mean, std = net.bottleneck.compute_posterior(encoded)
            losses = losses + settings.beta * compute_gaussian_kl(mean.float(), std.float()).sum(1)
        clean, adversarial = losses[k:], losses[:k]
        if self.mine is not None and len(clean) > 1:
            clean = clean + self.mine.compute_minimax_loss(batch.x[k:], z[k:], settings.beta)
        if self.mine is not None and k > 1:
            mine_loss = self.mine.compute_minimax_loss(batch.x[:k], z[:k], settings.beta)
            adversarial = adversarial + mine_loss
        return compute_weighted_mean(clean, adversarial, settings.adversarial_weight)
