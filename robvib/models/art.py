"""A model as an ART classifier."""

from typing import Any

import torch
from torch import nn
lazy from art.estimators.classification import PyTorchClassifier

from robvib.nets.backbones import Shape
from robvib.utils.art_config import create_art_config
from robvib.utils.runtime import use_device


def to_art(module: nn.Module, shape: Shape, class_count: int, device: torch.device) -> Any:
    """Return an ART classifier of `module`, which maps (C, H, W) images in [0, 1] to logits."""
    create_art_config()
    with use_device(device):
        return PyTorchClassifier(
            module,
            nn.CrossEntropyLoss(),
            shape,
            class_count,
            clip_values=(0.0, 1.0),
            preprocessing=None,
            device_type="gpu" if device.type == "cuda" else "cpu",
        )
