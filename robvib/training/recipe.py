"""Training configurations, and their defaults for each dataset family."""

import math
import uuid
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, model_validator

from robvib.data import Dataset, Split
from robvib.data.wordnet import are_wordnet_ids
from robvib.nets.backbones import BACKBONES
from robvib.settings import ONLY_IF_SET, Count, Number, Positive, Settings, Share
from robvib.threat import L2, LINF, LpThreatModel
from robvib.utils.errors import RobvibError, build_unknown_name_error
from robvib.utils.notation import parse_norm

MIN_STEPS = 600


def _validate_arch(name: str) -> str:
    if name not in BACKBONES:
        raise build_unknown_name_error("architecture", name, BACKBONES)
    return name


class Recipe(Settings):
    arch: Annotated[str, AfterValidator(_validate_arch)] = "mnist_net"
    """The backbone."""
    epochs: Count = 10
    """Passes over the training images."""
    batch_size: Count = 100
    """Images per step (the paper's m)."""
    optimizer: Literal["adam", "sgd"] = "adam"
    """AdamW, or SGD with Nesterov momentum 0.9."""
    lr: Positive = 0.001
    """Peak learning rate."""
    decay_from: Share = 0.5
    """Fraction of training after which the learning rate falls linearly to zero."""
    weight_decay: Number = 0.0
    """Weight decay."""
    clip: Number = 0.0
    """Largest gradient norm; 0 for no limit."""
    augment: Literal["none", "shift", "crop_flip"] = "none"
    """Random shifts by up to 2 pixels, or by up to 4 with mirroring."""
    averaging: Share = 0.0
    """Keep a moving average of the weights over this fraction of the steps; 0 for none."""
    track: Annotated[bool, ONLY_IF_SET] = False
    """Measure clean and PGD accuracy on held-out images after each epoch."""
    keep_best: Annotated[bool, ONLY_IF_SET] = False
    """Track, and keep the weights of the epoch that was most robust."""

    @property
    def is_tracked(self) -> bool:
        return self.track or self.keep_best


class AdversarialRecipe(Recipe):
    norm: Annotated[str, BeforeValidator(parse_norm)] = "Linf"
    """Norm of the training attack."""
    eps: Number = 0.0
    """Epsilon of the training attack."""
    steps: Count = 10
    """Steps of the training attack."""
    step_size: Number = 0.0
    """Step size of the training attack; 0 means 2.5 eps / steps, and 1.25 eps at most."""
    random_start: bool = True
    """Start the training attack at a random point instead of the image."""
    ramp: Share = 0.0
    """Fraction of training over which eps grows from zero."""

    @model_validator(mode="after")
    def _validate_threat(self) -> Self:
        if LpThreatModel.parse(self.norm, self.eps).norm not in (LINF, L2):
            raise RobvibError(
                f"its training attack does not support {self.norm}; choose another norm, as with "
                "--set norm=Linf --set eps=0.1"
            )
        return self


ATTACK_SETTINGS = frozenset(AdversarialRecipe.model_fields) - frozenset(Recipe.model_fields)


@dataclass(frozen=True)
class Task:
    """The data that a defense is fitted on, and the `threat` for adversarial training."""

    train: Split
    holdout: Split | None
    classes: list[Any]
    family: str | None
    threat: LpThreatModel | None
    # Unique to this object, and so to one command.
    token: str = field(default_factory=lambda: uuid.uuid4().hex, init=False, compare=False)

    @classmethod
    def from_dataset(cls, dataset: Dataset, norm: str = "Linf", eps: float | None = None) -> Task:
        """Train at the dataset's standard epsilon in `norm` if it has one, else at `eps`."""
        # Directory names that are WordNet IDs must not override an explicit `eps`.
        if dataset.threat_defaults and not (eps and are_wordnet_ids(dataset.labels)):
            eps = dataset.threat_defaults.standard.get(norm, eps)
        threat = None if eps is None else LpThreatModel(norm, eps)
        return cls(dataset.train, dataset.holdout, dataset.labels, dataset.family, threat)

    def get_training_defaults(self) -> dict[str, Any]:
        """Return the defaults of `Recipe` for this dataset family and size."""
        if self.family == "cifar":
            return {
                "arch": "vgg16",
                "epochs": 50,
                "optimizer": "sgd",
                "lr": 0.05,
                "decay_from": 0.2,
                "weight_decay": 5e-4,
                "clip": 5.0,
                "augment": "crop_flip",
            }
        # A small dataset needs more epochs to reach `MIN_STEPS` at the default batch size.
        min_epochs = min(50, math.ceil(MIN_STEPS * 100 / len(self.train)))
        return {"epochs": max(10 if self.family == "mnist" else 20, min_epochs)}

    def get_attack_defaults(self, overrides: dict[str, Any]) -> dict[str, Any]:
        """Return the default `norm` and `eps`. Without a `threat`, `overrides` must have `eps`."""
        if self.threat is not None:
            return {"norm": self.threat.norm, "eps": self.threat.eps}
        if "eps" not in overrides:
            raise RobvibError("adversarial training on your own data needs an epsilon: give eps")
        return {}
