"""The twelve models of the REF-VIB paper's Table 1, and a hard-label control.

REF-VIB trains an information bottleneck to reproduce the features of a trained reference network.
Source: "Learning Robust Variational Information Bottleneck with Reference".
"""

import copy
from typing import Any, ClassVar, Literal, Self

from torch import nn

from robvib.defenses.base import Defense
from robvib.defenses.ref_vib.loss import RefVibLoss, RefVibSettings
from robvib.defenses.ref_vib.reference import adapt_reference
from robvib.nets.classifier import build_classifier
from robvib.nets.stochastic import Averaged
from robvib.training.recipe import ATTACK_SETTINGS, Recipe, Task
from robvib.training.trainer import Trainer
from robvib.utils.errors import RobvibError
from robvib.utils.registry import DEFENSES

TABLE_2_ATTACKS = {
    "mnist": {"norm": "Linf", "eps": 0.3, "step_size": 0.01, "steps": 20},
    "cifar": {"norm": "Linf", "eps": 0.03, "step_size": 0.007, "steps": 10},
}
FGSM_SETTINGS = {"steps": 1, "step_size": 0.0, "random_start": False}


class PaperModel(Defense[RefVibSettings]):
    """A subclass chooses the bottleneck, the training target and the training attack."""

    Settings, after_training = RefVibSettings, ("draws", "posterior_mean")
    Loss: ClassVar[type[RefVibLoss]] = RefVibLoss
    bottleneck: ClassVar[Literal["reparameterized", "mine"] | None] = None
    training_target: ClassVar[Literal["labels", "distillation", "reference"]] = "labels"
    attack: ClassVar[Literal["fgsm", "pgd"] | None] = None

    def __init__(self, *, reference: Defense | nn.Module | str = "", **arguments: Any) -> None:
        """`reference` is the name of a defense to train first, or a trained model."""
        if not isinstance(reference, str):
            self.use_reference(reference)
            reference = getattr(reference, "label", None) or type(reference).__name__
        arguments |= {"reference": reference} if reference else {}
        super().__init__(**arguments)

    @property
    def external_reference(self) -> str | None:
        """The `reference` setting, if it names a file or a pretrained model and not a defense."""
        name = self.overrides.get("reference", "")
        return name if ":" in name or "." in name else None

    def use_reference(self, model: Defense | nn.Module) -> None:
        """Use the trained `model` as the reference network."""
        # These attribute names are hashed into the stored recipe, so they cannot be renamed.
        self.trained_reference = model.module if isinstance(model, Defense) else model
        self.reference_classes = model.classes_ if isinstance(model, Defense) else None

    @classmethod
    def list_setting_names(cls) -> list[str]:
        mixing_names = ["adversarial_share", "adversarial_weight"]
        groups = [
            (True, list(Recipe.model_fields)),
            (cls.bottleneck, ["beta", "latent"]),
            (cls.bottleneck == "mine", ["noise"]),
            (cls.bottleneck == "reparameterized", ["draws", "posterior_mean"]),
            (cls.training_target == "distillation", ["temperature"]),
            (cls.training_target != "labels", ["reference"]),
            (cls.training_target == "reference", ["soft_label"]),
            (cls.attack, [*sorted(ATTACK_SETTINGS), *mixing_names]),
            (cls.attack and cls.training_target == "reference", ["attack_loss"]),
        ]
        return [name for applies, names in groups if applies for name in names]

    def defaults(self, task: Task) -> dict[str, Any]:
        values = task.get_training_defaults()
        if task.family == "cifar":
            values["noise"] = 0.03
        if self.attack:
            paper_attack = TABLE_2_ATTACKS.get(task.family or "")
            values |= paper_attack or task.get_attack_defaults(self.overrides)
            values["epochs"] = max(20, values["epochs"])
            values |= FGSM_SETTINGS if self.attack == "fgsm" else {}
        return values

    def prerequisites(self) -> list[Defense]:
        if self.training_target == "labels" or hasattr(self, "trained_reference"):
            return []
        name = self.settings.reference or "baseline"
        if self.external_reference:
            raise RobvibError(f"{self.name}: pass the model that {name} gives as reference=")
        reference = self.build_reference(DEFENSES.load(name))
        excluded = ("reference", "track", "keep_best")
        reference.overrides = {k: v for k, v in reference.overrides.items() if k not in excluded}
        return [reference]

    def build_reference(self, defense: type[Defense]) -> Defense:
        """Return the unfitted instance of `defense` to train as the reference network."""
        return self.inherited(defense)

    def configure(self, task: Task) -> Self:
        if getattr(self, "reference_classes", None) not in (None, task.classes):
            raise RobvibError(f"{self.name}: the reference was trained on other classes")
        super().configure(task)
        self.prerequisites()  # Raises an error for an invalid `reference`.
        return self

    def build(self) -> nn.Module:
        settings, is_gaussian = self.settings, self.bottleneck == "reparameterized"
        latent = settings.latent if self.bottleneck else None
        net = build_classifier(settings.arch, self.shape, len(self.classes_), latent, is_gaussian)
        return Averaged(net, settings.draws, not settings.posterior_mean) if is_gaussian else net

    def train(self, module: Any, trainer: Trainer, task: Task, prerequisites: list[Any]) -> None:
        reference = copy.deepcopy(getattr(self, "trained_reference", None))
        reference = prerequisites[0] if prerequisites else reference
        with Averaged.use_single_sample(module) as net:
            if reference is not None:
                reference = adapt_reference(reference, net, task.train)
            loss = self.Loss(
                net,
                self.settings,
                task.train,
                uses_mine=self.bottleneck == "mine",
                training_target=self.training_target,
                is_adversarial=self.attack is not None,
                reference=reference,
            )
            trainer.run(loss, self.settings)


class Baseline(PaperModel):
    """Standard training. Also the reference network, and STF-BNN's first phase."""

    name, label = "baseline", "Baseline"


class BaselineKD(PaperModel):
    """The baseline, distilled from a trained one."""

    name, label, training_target = "baseline_kd", "Baseline(KD)", "distillation"


class BaselinePGD(PaperModel):
    """The baseline with the paper's PGD training."""

    name, label, attack = "baseline_pgd", "Baseline(PGD)", "pgd"


class BaselineRef(PaperModel):
    """The baseline, regressed onto a reference network."""

    name, label, training_target = "baseline_ref", "Baseline(REF)", "reference"


class BaselineRefPGD(BaselineRef):
    """The baseline with a reference network and PGD training."""

    name, label, attack = "baseline_ref_pgd", "Baseline(PGD+REF)", "pgd"


class VIBR(PaperModel):
    """A reparameterized Gaussian bottleneck; stochastic at inference."""

    name, label, bottleneck = "vib_r", "VIB-R", "reparameterized"


class VIBM(PaperModel):
    """A bottleneck whose information is estimated by MINE."""

    name, label, bottleneck = "vib_m", "VIB-M", "mine"


class RefVIBR(VIBR):
    """VIB-R with a reference network."""

    name, label, training_target = "ref_vib_r", "VIB-R(REF)", "reference"


class RefVIBM(VIBM):
    """VIB-M with a reference network."""

    name, label, training_target = "ref_vib_m", "VIB-M(REF)", "reference"


class VIBMPGD(VIBM):
    """VIB-M with PGD training."""

    name, label, attack = "vib_m_pgd", "VIB-M(PGD)", "pgd"


class VIBMFGSM(VIBM):
    """VIB-M with FGSM training: the hard-label control for ref_vib_m_fgsm."""

    name, label, attack = "vib_m_fgsm", "VIB-M(FGSM)", "fgsm"


class RefVIBMFGSM(RefVIBM):
    """REF-VIB with FGSM training."""

    name, label, attack = "ref_vib_m_fgsm", "VIB-M(REF+FGSM)", "fgsm"


class RefVIBMPGD(RefVIBM):
    """REF-VIB with PGD training."""

    name, label, attack = "ref_vib_m_pgd", "VIB-M(REF+PGD)", "pgd"
