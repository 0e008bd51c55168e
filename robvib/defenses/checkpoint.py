"""Reads and writes a fitted defense's checkpoint: a safetensors file with a JSON header."""

from dataclasses import dataclass, field, fields
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from torch import Tensor

from robvib.training.tracking import EpochAccuracy
from robvib.utils.errors import RobvibError
from robvib.utils.registry import BACKBONE_DEFENSES, DEFENSES
from robvib.utils.seeding import fork_seeded_rng
from robvib.utils.tensorfile import compute_checksum, read_tensors, serialize_tensors

if TYPE_CHECKING:
    from robvib.defenses.base import Defense


@dataclass(frozen=True)
class TrainingInfo:
    """The provenance and resource usage of one training. The field names are stored.

    `trained_on` is the hash of the training images, or None for a converted user module. `seconds`
    excludes the prerequisites. `history` is empty unless epochs were tracked.
    """

    trained_on: str | None
    images: int
    hardware: str
    seconds: float
    prerequisite_seconds: float
    peak_bytes: int
    trained_parameters: int
    history: list[EpochAccuracy] = field(default_factory=list)


@dataclass(frozen=True)
class CustomTrainingInfo(TrainingInfo):
    """Adds the external inputs of user code, by which reports detect outdated records."""

    # Hashes of each input's name and of its state; None if the inputs cannot be tracked.
    inputs: dict[str, str] | None = None
    started: float = 0.0


def build_header(defense: Defense) -> dict[str, Any]:
    training = defense.training
    return {
        "defense": defense.name,
        "seed": defense.seed,
        "settings": defense.get_used_settings(),
        "shape": defense.shape,
        "classes": defense.classes_,
        "training": {item.name: getattr(training, item.name) for item in fields(TrainingInfo)},
    }


def serialize_defense(defense: Defense) -> bytes:
    """Return the content of the fitted `defense`'s checkpoint, with a checksum."""
    weights, extra_fields = defense.get_checkpoint_content()
    header = build_header(defense) | extra_fields
    return serialize_tensors(weights, header | {"checksum": compute_checksum(weights, header)})


def read_defense(base_class: type[Defense], path: Path, arguments: dict[str, Any]) -> Defense:
    """Return the fitted defense at `path`, whose class is `base_class` or a registered subclass."""
    weights, header = read_tensors(path)
    name = header["defense"]
    if getattr(base_class, "name", None) == name:
        saved_class = base_class
    elif name in DEFENSES.locations:
        saved_class = DEFENSES.load(name)
    elif name in BACKBONE_DEFENSES:
        saved_class = resolve_name(BACKBONE_DEFENSES[name])
    else:
        raise RobvibError(
            f"{path} holds {name}, which is not an installed defense; load it with its own "
            "class, as --defense file.py:Class --weights FILE or Class.load(path)"
        )
    if not issubclass(saved_class, base_class):
        raise RobvibError(f"{path} holds {name}, not a {base_class.__name__}; use Defense.load")
    defense = saved_class(**{"seed": header["seed"], **header["settings"], **arguments})
    defense.settings = defense.Settings.parse(name, defense.overrides)
    defense.shape, defense.classes_ = tuple(header["shape"]), header["classes"]
    restore_weights(defense, weights, header)
    return defense


def restore_weights(defense: Defense, weights: dict[str, Tensor], header: dict[str, Any]) -> None:
    """Make the configured `defense` a fitted one, from a checkpoint's `weights` and `header`."""
    try:
        with fork_seeded_rng("overwritten at once"):
            module = defense.restore_module(weights, header)
    except RuntimeError as error:
        raise RobvibError(
            f"the saved weights do not fit {defense.name} with these settings; "
            "if it was converted from your own module, pass that as base="
        ) from error
    defense.set_fitted_module(module.to(defense.device), TrainingInfo(**header["training"]))
