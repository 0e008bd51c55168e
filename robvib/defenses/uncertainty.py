"""Standard calibration methods, as baselines for STF-BNN. Each class cites its paper."""

import math
import time
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
lazy from scipy.optimize import minimize_scalar

from robvib.defenses.base import Defense
from robvib.defenses.ref_vib.models import Baseline
from robvib.nets.stochastic import AlwaysDropout, Averaged
from robvib.nets.wrappers import Ensemble, Tempered
from robvib.settings import Count, Share
from robvib.training.recipe import Recipe, Task
from robvib.training.trainer import Trainer
from robvib.utils.errors import RobvibError

# Keeps the ensembles of different seeds from sharing members.
MEMBER_SEED_STRIDE = 1000


class DropoutSettings(Recipe):
    dropout: Share = 0.3
    """Dropout rate before each linear layer."""
    draws: Count = 10
    """Monte Carlo samples that a prediction averages."""


class MCDropout(Defense[DropoutSettings]):
    """Dropout left on at inference (Gal and Ghahramani, 2016)."""

    name, label = "mc_dropout", "MC dropout"
    Settings, after_training = DropoutSettings, ("draws",)

    def build(self) -> nn.Module:
        net = super().build()
        for name, layer in list(net.named_modules()):
            if isinstance(layer, nn.Linear):
                net.set_submodule(name, nn.Sequential(AlwaysDropout(self.settings.dropout), layer))
        return Averaged(net, self.settings.draws)

    def train(self, module: Any, trainer: Trainer, task: Task, prerequisites: list[Any]) -> None:
        super().train(module.net, trainer, task, prerequisites)


class EnsembleSettings(Recipe):
    members: Count = 5
    """Independently trained baselines."""


class DeepEnsemble(Defense[EnsembleSettings]):
    """The mean probability of several baselines (Lakshminarayanan et al., 2017)."""

    name, label = "deep_ensemble", "Deep ensemble"
    Settings = EnsembleSettings

    def prerequisites(self) -> list[Defense]:
        seeds = [self.seed + MEMBER_SEED_STRIDE * index for index in range(self.settings.members)]
        return [self.inherited(Baseline, seed=seed) for seed in seeds]

    def build(self) -> nn.Module:
        return Ensemble([Defense.build(self) for _ in range(self.settings.members)])

    def train(self, module: Any, trainer: Trainer, task: Task, prerequisites: list[Any]) -> None:
        module.load_state_dict(Ensemble(prerequisites).state_dict())


class TemperatureScaling(Defense[Recipe]):
    """The baseline's logits over a temperature fitted on held-out images (Guo et al., 2017)."""

    name, label = "temperature_scaling", "Temperature scaling"
    needs_holdout = True

    def prerequisites(self) -> list[Defense]:
        return [self.inherited(Baseline)]

    def build(self) -> nn.Module:
        return Tempered(super().build())

    def train(self, module: Any, trainer: Trainer, task: Task, prerequisites: list[Any]) -> None:
        if not task.holdout:
            raise RobvibError("temperature scaling needs at least 10 images, to hold one out")
        start_time, labels, baseline = time.perf_counter(), task.holdout.y, prerequisites[0]
        with torch.no_grad():
            outputs = [baseline(chunk.x.to(self.device)) for chunk in task.holdout.chunks(128)]
        logits = torch.cat(outputs).cpu().double()

        def compute_nll(log_temperature: float) -> float:
            # Platt's soft targets: with no error on these images, T would go to zero.
            scaled, smoothing = logits / math.exp(log_temperature), 1 / (len(labels) + 2)
            return F.cross_entropy(scaled, labels, label_smoothing=smoothing).item()

        optimum = minimize_scalar(compute_nll, bounds=(-3, 3))
        module.load_state_dict(Tempered(baseline, math.exp(optimum.x)).state_dict())
        trainer.seconds, trainer.trained_parameters = time.perf_counter() - start_time, 1
