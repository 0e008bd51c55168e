"""STF-BNN and the Bayesian networks that it is compared with.

STF-BNN trains a deterministic network, freezes it, and fits a mean-field Gaussian posterior over
one layer by maximizing the ELBO. Source: "Spatial-Temporal-Fusion BNN: Variational Bayesian Feature
Layer".
"""

import copy
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Self

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from robvib.cache.code_hash import hash_object
from robvib.cache.model_hash import hash_model
from robvib.defenses.adversarial_training import PGDAT
from robvib.defenses.base import Defense
from robvib.defenses.ref_vib.models import Baseline
from robvib.nets.layers import list_weight_layers
from robvib.nets.stochastic import Averaged, BayesianLayer
from robvib.settings import SINGLE_VALUE, Count, Number, Positive
from robvib.training.objective import Batch, Objective, build_cross_entropy_fn, run_pgd
from robvib.training.recipe import ATTACK_SETTINGS, AdversarialRecipe, Recipe, Task
from robvib.training.trainer import Trainer
from robvib.utils.custom_code import is_custom_class
from robvib.utils.errors import RobvibError, build_unknown_name_error
from robvib.utils.runtime import Runtime

# Tuned on the held-out images.
FASHION_MNIST_DEFAULTS = {"kl_weight": 25.0}


class BayesSettings(AdversarialRecipe):
    layer: Annotated[int | str, Field(union_mode="left_to_right"), SINGLE_VALUE] = 0
    """The Bayesian layer: its name, or its index among the convolutions and linear layers."""
    posterior_epochs: Count = 2
    """Length of the second phase."""
    posterior_lr: Positive = 0.001
    """Learning rate of the posterior's mean."""
    std_lr: Positive = 0.05
    """Learning rate of the posterior's log standard deviation."""
    initial_std: Positive = 0.01
    """The posterior's standard deviation at the start."""
    prior_std: Positive = 1.0
    """Standard deviation of the zero-mean Gaussian prior."""
    kl_weight: Number = 5.0
    """Weight of the KL term; 1 gives the ELBO."""
    draws: Count = 20
    """Monte Carlo samples that a prediction averages."""
    posterior_mean: bool = False
    """Predict deterministically, with the posterior's mean."""


class NegativeElbo(Objective):
    """Per training image: cross-entropy under one weight sample, plus KL / `count` images."""

    def __init__(self, net: nn.Module, settings: BayesSettings, count: int, static: bool) -> None:
        super().__init__(net)
        self.settings, self.image_count, self.static = settings, count, static
        self.layers = [layer for layer in net.modules() if isinstance(layer, BayesianLayer)]

    def get_parameter_groups(self, lr: float) -> list[dict[str, Any]]:
        log_stds = [std for layer in self.layers for std in layer.log_std.values()]
        (group,) = super().get_parameter_groups(lr)
        group["params"] = [p for p in group["params"] if all(p is not std for std in log_stds)]
        return [group, {"params": log_stds, "lr": self.settings.std_lr}]

    def forward(self, batch: Batch) -> Tensor:
        x, settings = batch.x, self.settings
        if settings.eps:
            loss_fn = build_cross_entropy_fn(self.net, batch.y)
            x = run_pgd(self.net, loss_fn, x, settings, batch.elapsed)
        divergences = [layer.compute_kl_divergence(settings.prior_std) for layer in self.layers]
        kl = torch.stack(divergences).sum()
        return F.cross_entropy(self.net(x), batch.y) + settings.kl_weight * kl / self.image_count


def convert_to_bayesian(net: nn.Module, names: list[str], settings: BayesSettings) -> Averaged:
    """Replace the layers `names` of `net` in place, and wrap it to average over weight samples."""
    for name in names:
        layer: Any = net.get_submodule(name)
        net.set_submodule(name, BayesianLayer(layer, settings.initial_std))
    return Averaged(net, settings.draws, not settings.posterior_mean)


class STFBNN(Defense[BayesSettings]):
    """A trained net whose first layer alone gets a Gaussian posterior; stochastic at inference."""

    name, label = "stf_bnn", "STF-BNN"
    Settings, after_training = BayesSettings, ("draws", "posterior_mean")
    first_phase: ClassVar[type[Defense]] = Baseline
    # The KL term grows with the layer's weight count. Above this, the default kl_weight shrinks.
    kl_scaling_threshold: ClassVar[float] = 2000
    derived_attributes: ClassVar[set[str]] = {*Defense.derived_attributes, "base"}

    def __init__(self, base: nn.Module | None = None, **arguments: Any) -> None:
        """`base` is a trained module that replaces the first phase."""
        super().__init__(**arguments)
        self.base = base

    @classmethod
    def list_setting_names(cls) -> list[str]:
        unused_names = ATTACK_SETTINGS - set(cls.first_phase.list_setting_names())
        return [name for name in super().list_setting_names() if name not in unused_names]

    def defaults(self, task: Task) -> dict[str, Any]:
        names = self.first_phase.list_setting_names()
        shared = {name: value for name, value in self.overrides.items() if name in names}
        values = self.first_phase(device=self.device, **shared).configure(task).get_used_settings()
        values |= {"arch": "vgg19"} if task.family == "cifar" else {}
        epochs = self.overrides.get("epochs", values["epochs"])
        values["posterior_epochs"] = max(1, epochs // 10)
        return values | (FASHION_MNIST_DEFAULTS if task.family == "fashion_mnist" else {})

    def configure(self, task: Task) -> Self:
        super().configure(task)
        with torch.random.fork_rng([]):
            net = self._build_base_net()
            layer = net.get_submodule(self._get_layer_name(net))
        weight_count = sum(p.numel() for p in layer.parameters())
        if "kl_weight" not in self.overrides and weight_count > self.kl_scaling_threshold:
            weight = self.settings.kl_weight * self.kl_scaling_threshold / weight_count
            self.settings = self.settings.model_copy(update={"kl_weight": float(f"{weight:.2g}")})
        return self

    def compute_identity(self) -> Any:
        base = None if self.base is None else hash_model(self._build_base_net(), self.shape)
        is_custom = is_custom_class(type(self))
        return [super().compute_identity() if is_custom else hash_object(type(self)), base]

    def prerequisites(self) -> list[Defense]:
        return [] if self.base is not None else [self.inherited(self.first_phase)]

    def _build_base_net(self) -> nn.Module:
        return (super().build() if self.base is None else copy.deepcopy(self.base)).cpu().eval()

    def _get_layer_name(self, net: nn.Module) -> str:
        names, layer = list_weight_layers(net, self.shape), self.settings.layer
        if isinstance(layer, str):
            if layer not in names:
                raise build_unknown_name_error("layer", layer, names)
            return layer
        if not -len(names) <= layer < len(names):
            raise RobvibError(f"no layer {layer}: the net has {len(names)} with weights")
        return names[layer]

    def build(self) -> nn.Module:
        net = self._build_base_net()
        return convert_to_bayesian(net, [self._get_layer_name(net)], self.settings)

    def train(self, module: Any, trainer: Trainer, task: Task, prerequisites: list[Any]) -> None:
        settings = self.settings
        if prerequisites:
            net = copy.deepcopy(prerequisites[0])
            trained = convert_to_bayesian(net, [self._get_layer_name(net)], settings)
            module.load_state_dict(trained.state_dict())
        # In eval mode the batch-norm statistics stay frozen along with the weights.
        with Averaged.use_single_sample(module.eval().requires_grad_(False)) as net:
            schedule = {"ramp": 0.0, "epochs": settings.posterior_epochs, "decay_from": 0.5}
            optimizer = {"optimizer": "adam", "lr": settings.posterior_lr, "weight_decay": 0.0}
            recipe = settings.model_copy(update=schedule | optimizer | {"averaging": 0.0})
            elbo = NegativeElbo(net, recipe, len(task.train), static=self.base is None)
            elbo.layers[0].requires_grad_(True)
            trainer.run(elbo, recipe)

    def fit_task(self, task: Task, runtime: Runtime) -> Self:
        super().fit_task(task, runtime)
        if self.base is not None:
            self.training = replace(self.training, trained_on=None)
        return self


class STFBNNPGD(STFBNN):
    """STF-BNN on a pgd_at net; the posterior is fitted on adversarial examples."""

    name, label, first_phase = "stf_bnn_pgd", "STF-BNN(PGD)", PGDAT


class LastLayerBNN(STFBNN):
    """The same two phases, with the last layer Bayesian."""

    name, label = "bnn_last_layer", "Last-layer BNN"
    kl_scaling_threshold = float("inf")

    def defaults(self, task: Task) -> dict[str, Any]:
        return super().defaults(task) | {"layer": -1, "kl_weight": 1.0}


class FullBNN(Defense[BayesSettings]):
    """Every layer Bayesian, trained from scratch by Bayes by Backprop."""

    name, label = "bnn", "BNN"
    Settings, after_training = BayesSettings, ("draws", "posterior_mean")

    @classmethod
    def list_setting_names(cls) -> list[str]:
        posterior_names = ["std_lr", "initial_std", "prior_std", "kl_weight"]
        return [*Recipe.model_fields, *posterior_names, "draws", "posterior_mean"]

    def defaults(self, task: Task) -> dict[str, Any]:
        # The prior replaces weight decay. With millions of weights the unweighted ELBO underfits.
        optimizer = {"optimizer": "adam", "lr": 0.001, "weight_decay": 0.0, "std_lr": 0.001}
        posterior = {"initial_std": 0.003, "prior_std": 0.1, "kl_weight": 0.05}
        return task.get_training_defaults() | optimizer | posterior

    def build(self) -> nn.Module:
        net = super().build()
        return convert_to_bayesian(net, list_weight_layers(net, self.shape), self.settings)

    def train(self, module: Any, trainer: Trainer, task: Task, prerequisites: list[Any]) -> None:
        with Averaged.use_single_sample(module) as net:
            trainer.run(NegativeElbo(net, self.settings, len(task.train), True), self.settings)
