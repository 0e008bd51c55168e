"""The base class for a defense that is defined by its training loss."""

import inspect
from typing import Any, ClassVar

from torch import Tensor, nn

from robvib.defenses.base import Defense
from robvib.nets.backbones import apply_default_init
from robvib.training.objective import (
    Batch,
    LossFunction,
    Objective,
    build_cross_entropy_fn,
    run_pgd,
)
from robvib.training.recipe import AdversarialRecipe, Recipe, Task
from robvib.training.trainer import Trainer
from robvib.utils.errors import RobvibError


class LossDefense[R: Recipe](Defense[R]):
    """Subclasses define `loss`. The backbone and the defaults are those of `pgd_at`."""

    Settings: ClassVar[type[Recipe]] = AdversarialRecipe
    # See `Objective.static`.
    static: ClassVar[bool] = False

    def loss(self, net: Any, batch: Batch) -> Tensor:
        """Return the scalar loss of `net` on the images `batch.x` and the labels `batch.y`."""
        raise NotImplementedError(f"{type(self).__name__} needs a method loss(self, net, batch)")

    def attack(self, net: nn.Module, batch: Batch, loss_fn: LossFunction | None = None) -> Tensor:
        """Return `batch.x` perturbed by PGD to maximize `loss_fn(x_adv)`, or the cross-entropy."""
        if not isinstance(self.settings, AdversarialRecipe):
            raise TypeError("attack() needs Settings that are a subclass of AdversarialRecipe")
        loss_fn = loss_fn or build_cross_entropy_fn(net, batch.y)
        return run_pgd(net, loss_fn, batch.x, self.settings, batch.elapsed)

    def defaults(self, task: Task) -> dict[str, Any]:
        values = task.get_training_defaults()
        if task.family == "cifar":
            values |= {"arch": "resnet18", "epochs": 30, "lr": 0.1}
        redeclared = self._get_redeclared_defaults()
        if issubclass(self.Settings, AdversarialRecipe):
            values |= task.get_attack_defaults(redeclared | self.overrides)
            if task.family != "cifar":
                # At MNIST's large eps, training may not converge unless eps is ramped up.
                values |= {"ramp": 0.25, "steps": 15 if task.family == "mnist" else 10}
        return values | redeclared

    def _get_redeclared_defaults(self) -> dict[str, Any]:
        """Return the defaults of inherited settings that `Settings` redeclares."""
        subclasses = [cls for cls in self.Settings.__mro__ if cls not in AdversarialRecipe.__mro__]
        declared = {name for cls in subclasses for name in cls.__annotations__}
        fields = self.Settings.model_fields
        return {name: fields[name].default for name in declared & {*AdversarialRecipe.model_fields}}

    def build(self) -> nn.Module:
        return apply_default_init(super().build())

    def train(self, module: Any, trainer: Trainer, task: Task, prerequisites: list[Any]) -> None:
        loss, is_static = self.loss, self.static
        try:
            inspect.signature(loss).bind("net", "batch")
        except TypeError as error:
            raise RobvibError(
                "loss must take (self, net, batch); the images are batch.x and the labels batch.y"
            ) from error

        class Loss(Objective):
            static = is_static

            def forward(self, batch: Batch) -> Tensor:
                return loss(self.net, batch)

        trainer.run(Loss(module), self.settings)
