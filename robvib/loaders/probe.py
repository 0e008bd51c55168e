"""The linear probe: a defense that fits only a head, on a frozen backbone's cached features."""

import logging
import time
from collections import OrderedDict
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from robvib.cache.features import hash_inputs, load_or_encode
from robvib.data import Split
from robvib.defenses.base import Defense
from robvib.loaders import pretrained
from robvib.loaders.backbone import Backbone, BackboneConfig, build_backbone, load_backbone
from robvib.loaders.entry import LoadOptions, ModelEntry
from robvib.loaders.transformers_weights import convert_saved_weights, get_saved_state
from robvib.models.batched import BatchedModel
from robvib.models.eval_mode import use_frozen_eval_mode
from robvib.settings import Positive
from robvib.training.linear_head import fit_linear_head
from robvib.training.recipe import Recipe, Task
from robvib.training.trainer import Trainer
from robvib.utils.errors import RobvibError
from robvib.utils.files import hash_values
from robvib.utils.precision import use_strict_float32
from robvib.utils.progress import track_progress
from robvib.utils.runtime import Runtime, configure_allocator

log = logging.getLogger("robvib")


class ProbeSettings(Recipe):
    l2_penalty: Positive | None = None
    """The weight of the L2 penalty; by default, cross-validation selects it."""


class LinearProbe(Defense[ProbeSettings]):
    """Logistic regression on the features of a frozen timm or transformers backbone."""

    name = "probe"
    Settings = ProbeSettings
    derived_attributes: ClassVar[set[str]] = Defense.derived_attributes | {"_backbone"}

    def __init__(self, backbone: str | Path = "facebook/dinov2-small", **arguments: Any) -> None:
        """`backbone` is a timm name, a Hub repository or a directory, and loads on first use."""
        super().__init__(**arguments)
        self.backbone_name = str(backbone)
        self._backbone: Backbone | None = None

    @property
    def backbone(self) -> Backbone:
        self._backbone = self._backbone or load_backbone(self.backbone_name)
        return self._backbone

    @classmethod
    def list_setting_names(cls) -> list[str]:
        return [name for name in super().list_setting_names() if name not in Recipe.model_fields]

    def defaults(self, task: Task) -> dict[str, Any]:
        return {}

    def compute_identity(self) -> Any:
        return [super().compute_identity(), self.backbone.content_hash]

    def build(self) -> nn.Module:
        channel_count = self.backbone.preprocessing.shape[0]
        if self.shape[0] not in (1, channel_count):
            raise RobvibError(
                f"probe:{self.backbone_name} takes {channel_count}-channel images, but these have "
                f"{self.shape[0]} channels"
            )
        head = nn.Linear(self.backbone.feature_count, len(self.classes_))
        return nn.Sequential(OrderedDict(encoder=self.backbone.encoder, head=head))

    def train(self, module: Any, trainer: Trainer, task: Task, _: list[Any], /) -> None:
        start_time, device = time.perf_counter(), trainer.runtime.device
        with torch.inference_mode(False), torch.autocast(device.type, enabled=False):
            features = self._compute_features(task.train, trainer.runtime).to(device)
            if not features.sum().isfinite():
                raise RobvibError(f"{self.backbone_name} returns NaN or infinite features")
            with use_strict_float32():
                y = task.train.y.to(device)
                penalty = fit_linear_head(module.head, features, y, self.settings.l2_penalty)
        if self.settings.l2_penalty is None:
            log.info("probe:%s: selected l2_penalty=%.3g", self.backbone_name, penalty)
        trainer.seconds = time.perf_counter() - start_time
        trainer.trained_parameters = sum(p.numel() for p in module.head.parameters())
        trainer.peak_bytes = features.nbytes + sum(p.nbytes for p in module.parameters())

    def _compute_features(self, split: Split, runtime: Runtime) -> Tensor:
        configure_allocator()
        encoder, device, directory = self.backbone.encoder, runtime.device, runtime.cache_directory
        if directory:
            key = [self.version, self.backbone.content_hash, split.shape, device.type]
            directory = directory / "features" / hash_values(key, torch.__version__)
        chunks = track_progress(split.chunks(), "reading training images", "chunk")
        keys = hash_inputs(image for chunk in chunks for image in chunk.pixels.numpy())
        with use_frozen_eval_mode(encoder, device):
            model = BatchedModel(encoder, split[:2].x.to(device))

            def encode(indices: np.ndarray) -> Tensor:
                return model.compute_logits(split[indices].x.to(device))

            return load_or_encode(keys, encode, directory, "computing features", "image")

    def get_cached_weights(self) -> dict[str, Tensor]:
        """Only the head, since the cache key identifies the backbone."""
        return self.module.get_submodule("head").state_dict(prefix="head.")

    def get_checkpoint_content(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """transformers keeps its saved weight names across versions, but not those in memory."""
        backbone = {"name": self.backbone_name, "config": asdict(self.backbone.config)}
        return get_saved_state(self.module), {"backbone": backbone}

    def restore_module(self, weights: dict[str, Tensor], header: dict[str, Any]) -> nn.Module:
        if "backbone" not in header:
            module = self.build()
            module.load_state_dict(module.state_dict() | weights)
            return module
        self.backbone_name, config = header["backbone"]["name"], header["backbone"]["config"]
        self._backbone = build_backbone(self.backbone_name, BackboneConfig(**config))
        module = self.build()
        module.load_state_dict(convert_saved_weights(module, weights))
        return module


def load_probe(name: str, options: LoadOptions) -> ModelEntry:
    """Return an unfitted probe of the backbone `name`."""
    return build_probe_entry(LinearProbe(name, device="cpu"))


def build_probe_entry(probe: LinearProbe) -> ModelEntry:
    """Return an entry that is named after the backbone of `probe`."""
    name = probe.backbone_name
    return ModelEntry(f"probe:{name}", f"{pretrained.get_label(name)} probe", probe)


def add_backbone_preprocessing(entry: ModelEntry) -> ModelEntry:
    """Return `entry` with the resize and crop of its backbone, if it is a probe."""
    if not isinstance(entry.model, LinearProbe):
        return entry
    backbone = entry.model.backbone
    return replace(entry, preprocessing=backbone.preprocessing, resize=backbone.encoder.resize)
