"""The input and the result of a model loader."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from robvib.data import Dataset
from robvib.data.image_directory import ImageDirectory
from robvib.data.preprocessing import Preprocessing
from robvib.defenses.base import Defense


class LoadOptions(NamedTuple):
    """The arguments of a loader besides the model's name."""

    dataset: str
    norm: str
    # A file that replaces the pretrained weights.
    weights: Path | None = None
    # For a zero-shot model: the data whose classes it predicts, the templates of --prompt, and the
    # device that encodes them.
    data: Dataset | ImageDirectory | None = None
    prompts: Sequence[str] = ()
    device: torch.device = torch.device("cpu")


@dataclass(frozen=True)
class ModelEntry:
    """A loaded model, trained or still to be fitted, with its metadata."""

    name: str
    label: str
    model: Defense | nn.Module
    # For a trained model: the options that distinguish it from others with the same name.
    options: dict[str, Any] = field(default_factory=dict)
    # A factory built it and no --weights were loaded, so it may be untrained.
    may_be_untrained: bool = False
    # The resize and crop of image files. Normalization is part of `model`.
    preprocessing: Preprocessing | None = None
    # The differentiable version of `preprocessing`, for data of one fixed size. A defense's module
    # contains it already. Without it, such data is stretched.
    resize: nn.Module | None = None
    # The name of each output, if the loader knows them.
    class_names: list[str] | None = None
    # Whether the loader included the input normalization in `model`.
    has_normalization: bool = False
    # In a hyperparameter sweep: the settings that distinguish it from the other entries.
    variant: str = ""

    @property
    def display_name(self) -> str:
        return f"{self.name} [{self.variant}]" if self.variant else self.name

    @property
    def is_trainable(self) -> bool:
        return isinstance(self.model, Defense) and not self.model.is_fitted

    def is_trained_on(self, dataset: Dataset) -> bool:
        """Whether it is known to be trained on `dataset.train` and not on `dataset.holdout`."""
        if dataset.read_train is None or self.is_trainable:
            return self.is_trainable
        if isinstance(self.model, Defense):
            return self.model.training.trained_on == dataset.train.fingerprint
        return dataset.declared_holdout is not None

    def copy_unfitted(self, seed_offset: int) -> Defense:
        """Return a copy of the unfitted defense, with `seed_offset` added to its seed."""
        assert isinstance(self.model, Defense)
        defense = copy.copy(self.model)
        defense.seed += seed_offset
        return defense
