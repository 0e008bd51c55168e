"""Accuracy on held-out images after each epoch. Robust accuracy often peaks before the end."""

from typing import TypedDict

import torch
from torch import Tensor, nn

from robvib.data import Split
from robvib.threat import LpThreatModel
from robvib.training.objective import build_cross_entropy_fn, run_pgd
from robvib.training.recipe import AdversarialRecipe, Recipe
from robvib.utils.errors import RobvibError
from robvib.utils.seeding import fork_seeded_rng
from robvib.utils.stopping import check_stop

MAX_IMAGES = 1000
PGD_STEPS = 20


class EpochAccuracy(TypedDict):
    """Accuracies in percent. Without a threat, `robust` repeats `clean`."""

    clean: float
    robust: float
    threat: str
    kept: bool


def count_tracked_images(holdout: Split) -> int:
    """Count the images tracked at the end of `holdout`. `--validation` uses the rest."""
    return min(MAX_IMAGES, len(holdout) // 2)


class EpochTracker:
    def __init__(
        self, net: nn.Module, recipe: Recipe, holdout: Split | None, threat: LpThreatModel | None
    ) -> None:
        """PGD uses the norm and epsilon of `recipe` if it has them, and otherwise `threat`."""
        if not holdout or not count_tracked_images(holdout):
            raise RobvibError("track and keep_best need 20 images or more, to hold some out")
        if isinstance(recipe, AdversarialRecipe) and recipe.eps:
            threat = LpThreatModel(recipe.norm, recipe.eps)
        self.net, self.recipe, self.threat = net, recipe, threat
        self.data = holdout[-count_tracked_images(holdout) :]
        self.attack = threat and AdversarialRecipe.parse(
            "track", {"norm": str(threat.norm), "eps": threat.eps, "steps": PGD_STEPS}
        )
        self.weights = [w for w in net.state_dict().values() if w.is_floating_point()]
        self.best = [weight.clone() for weight in self.weights] if recipe.keep_best else []
        self.history: list[EpochAccuracy] = []

    def evaluate_epoch(self, averaged_weights: list[Tensor]) -> None:
        """Append the accuracies of `averaged_weights`, or else the current ones, to `history`."""
        current = [weight.clone() for weight in self.weights] if averaged_weights else []
        modes = {layer: layer.training for layer in self.net.modules()}
        copy_tensors(averaged_weights, self.weights)
        self.net.eval()
        # The same random numbers in every epoch, so that noise does not select the best one.
        with fork_seeded_rng("tracking"):
            clean, robust = self._compute_accuracies()
        kept = self.recipe.keep_best and all(robust >= epoch["robust"] for epoch in self.history)
        if kept:
            copy_tensors(self.weights, self.best)
            self.history = [epoch | {"kept": False} for epoch in self.history]
        threat = str(self.threat or "")
        self.history.append(EpochAccuracy(clean=clean, robust=robust, threat=threat, kept=kept))
        copy_tensors(current, self.weights)
        for layer, training in modes.items():
            layer.training = training

    def _compute_accuracies(self) -> tuple[float, float]:
        net, device, is_correct = self.net, self.weights[0].device, []
        for chunk in self.data.chunks(self.recipe.batch_size):
            check_stop()
            x = x_adv = chunk.x.to(device)
            y = chunk.y.to(device)
            if self.attack:
                with torch.enable_grad():
                    loss_fn = build_cross_entropy_fn(net, y)
                    x_adv = run_pgd(net, loss_fn, x, self.attack, x.new_ones(()))
            with torch.no_grad():
                is_correct.append(torch.stack([net(each).argmax(1) == y for each in (x, x_adv)]))
        clean, robust = (100 * torch.cat(is_correct, 1).cumprod(0).double().mean(1)).tolist()
        return round(clean, 6), round(robust, 6)


def copy_tensors(sources: list[Tensor], destinations: list[Tensor]) -> None:
    """Copy each of `sources` in place. If either list is empty, nothing is copied."""
    for source, destination in zip(sources, destinations, strict=False):
        destination.copy_(source)
