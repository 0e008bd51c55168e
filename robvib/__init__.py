"""A robustness benchmark for image classifiers.

Names are imported on first use, so that the command line starts without loading PyTorch.
"""

from pkgutil import resolve_name
from typing import Any

from robvib.utils.registry import DEFENSES
lazy from robvib.api import bench, check, train
lazy from robvib.auditing import audit, curve
lazy from robvib.data import load_dataset
lazy from robvib.defenses.base import Defense
lazy from robvib.defenses.loss_defense import LossDefense
lazy from robvib.leaderboards.analysis.images import read_images
lazy from robvib.leaderboards.gates.compare import compare
lazy from robvib.leaderboards.publish import report
lazy from robvib.loaders.probe import LinearProbe
lazy from robvib.pipeline.studies.reproduce import reproduce
lazy from robvib.pipeline.studies.stability import stability
lazy from robvib.pipeline.submission.command import submit
lazy from robvib.training.objective import Batch, Objective
lazy from robvib.training.recipe import AdversarialRecipe, Recipe
lazy from robvib.utils.errors import RobvibError

_DEFENSE_LOCATIONS = {path.rpartition(":")[2]: path for path in DEFENSES.built_in.values()}
__all__ = [
    "AdversarialRecipe", "Batch", "Defense", "LinearProbe", "LossDefense", "Objective", "Recipe",
    "RobvibError", "audit", "bench", "check", "compare", "curve", "load_dataset", "read_images",
    "report", "reproduce", "stability", "submit", "train",
]  # fmt: skip
__all__ += _DEFENSE_LOCATIONS


def __getattr__(name: str) -> Any:
    if name not in _DEFENSE_LOCATIONS:
        raise AttributeError(f"module 'robvib' has no attribute {name!r}")
    return resolve_name(_DEFENSE_LOCATIONS[name])


def __dir__() -> list[str]:
    return __all__
