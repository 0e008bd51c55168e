"""The keys of trained models, and the rule for reusing one instead of training again."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from robvib.cache.code_hash import hash_object, inspect_component
from robvib.cache.external_inputs import has_unchanged_inputs
from robvib.utils.errors import RobvibError
from robvib.utils.files import hash_values, sanitize_file_name
from robvib.utils.runtime import Runtime
from robvib.utils.tensorfile import read_tensors, write_tensors

log = logging.getLogger("robvib")


class CodeHashes(NamedTuple):
    """A custom defense's hashes, taken once per task because training may change its globals."""

    task_token: str
    class_hash: str
    instance_hash: str

    @classmethod
    def compute(cls, defense: Any, task_token: str) -> CodeHashes:
        return cls(task_token, hash_object(type(defense)), inspect_component(defense).content_hash)


@dataclass(frozen=True)
class TrainingKey:
    """Everything that determines a defense's weights and is known before training.

    robvib's own training code is covered only by `version`.

    Attributes:
        identity: The defense's code, and any constructor arguments that are not settings.
        settings: All but those that affect only prediction.
        holdout_hash: None if training does not use the holdout set.
        threat: None unless the per-epoch evaluation or a user's `train` can read the threat model.
    """

    name: str
    version: int
    identity: Any
    settings: dict[str, Any]
    seed: int
    train_hash: str
    classes: list[Any]
    holdout_hash: str | None
    threat: str | None
    prerequisites: list[TrainingKey]

    def compute_training_hash(self) -> str:
        """Return `ModelInfo.recipe`: a hash of the version, identity, prerequisites and holdout."""
        prerequisite_hashes = [key.compute_training_hash() for key in self.prerequisites]
        holdout_hashes = [self.holdout_hash] if self.holdout_hash else []
        return hash_values(self.version, self.identity, *prerequisite_hashes, *holdout_hashes)

    def build_path(self, runtime: Runtime) -> Path:
        """Return the path of the cache entry for training on `runtime`."""
        assert runtime.cache_directory is not None
        key = hash_values(
            [self.name, self.version, self.identity, self.settings, self.seed],
            [self.train_hash, self.classes],
            self.holdout_hash,
            [runtime.precision, torch.__version__],
            [prerequisite.build_path(runtime).name for prerequisite in self.prerequisites],
            *([self.threat] if self.threat else []),
        )
        return (
            runtime.cache_directory
            / "models"
            / f"{sanitize_file_name(self.name)}-{key}.safetensors"
        )


def write_entry(
    path: Path, weights: dict[str, Tensor], header: dict[str, Any], task_token: str
) -> None:
    """Store a trained model. `header["inputs"]` holds the input states, or None if untrackable."""
    write_tensors(path, weights, header | {"task": task_token})


def restore_if_valid(path: Path, task_token: str, restore: Callable[[dict, dict], None]) -> bool:
    """Call `restore(weights, header)` if the entry at `path` is valid; return whether it succeeded.

    `task_token` identifies the running command. The caller holds the lock of `path`.
    """
    try:
        weights, header = read_tensors(path)
        states = header.setdefault("inputs", {})
        # With untrackable inputs, all steps of one command must still see the same weights.
        is_valid = header["task"] == task_token if states is None else has_unchanged_inputs(states)
        if is_valid:
            restore(weights, header)
    except RobvibError as error:  # The file is missing or damaged, or the weights do not fit.
        log.debug("cache miss: %s", error)
        return False
    return is_valid
