"""A frozen timm or transformers feature extractor, and its form in a checkpoint."""

import json
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
lazy import timm
lazy import transformers

from robvib.cache.code_hash import hash_object
from robvib.data.preprocessing import Preprocessing
from robvib.loaders import pretrained
from robvib.loaders.huggingface import MODEL_ARGUMENTS, Repository, fuse_quick_gelu, get_image_mode
from robvib.loaders.image_processor import build_resize_crop, get_input_config, is_blue_first
from robvib.loaders.timm import (
    build_timm_resize_crop,
    create_timm_model,
    get_timm_input_config,
    is_timm_model,
    parse_saved_config,
)
from robvib.nets.classifier import Normalize
from robvib.nets.resize import ResizeCrop
from robvib.utils.errors import RobvibError
from robvib.utils.extras import require_extra
from robvib.utils.files import hash_values


# The attribute names are checkpoint keys, so they must not change.
class PooledOutput(nn.Module):
    """Returns a transformers model's pooled output, or else its class token or mean feature."""

    def __init__(self, model: Any, blue_first: bool) -> None:
        super().__init__()
        self.model, self.blue_first = model, blue_first
        self.has_class_token = any(name.endswith("cls_token") for name in model.state_dict())

    def forward(self, x: Tensor) -> Tensor:
        outputs = self.model(pixel_values=x.flip(1) if self.blue_first else x)
        if (pooled := outputs.get("pooler_output")) is not None:
            return pooled.flatten(1)
        hidden = outputs.last_hidden_state
        if hidden.ndim == 4:
            return hidden.mean((2, 3))
        return hidden[:, 0] if self.has_class_token else hidden.mean(1)


class Encoder(nn.Module):
    """Maps images in [0, 1], of any size, to features of shape (N, D)."""

    def __init__(self, resize: ResizeCrop, normalize: Normalize, net: nn.Module) -> None:
        super().__init__()
        self.resize, self.normalize, self.net = resize, normalize, net

    def forward(self, x: Tensor) -> Tensor:
        return self.net(self.normalize(self.resize(x)))


@dataclass(frozen=True)
class BackboneConfig:
    """All that rebuilds a backbone without its repository. The field names are stored."""

    # "timm" or "transformers".
    library: str
    # The content of that library's config.json.
    model: dict[str, Any]
    # The content of transformers' preprocessor_config.json.
    processor: dict[str, Any] | None = None


@dataclass(eq=False)
class Backbone:
    config: BackboneConfig
    encoder: Encoder
    preprocessing: Preprocessing

    @cached_property
    def content_hash(self) -> str:
        """A hash of the weights, the configuration and the library's version."""
        weights_hash = hash_object(self.encoder.state_dict())
        return hash_values(weights_hash, asdict(self.config), self.preprocessing.key)

    @cached_property
    def feature_count(self) -> int:
        x = self.encoder.normalize.mean.new_zeros(1, *self.preprocessing.shape)
        with torch.no_grad():
            return self.encoder(x).shape[1]


def load_backbone(name: str) -> Backbone:
    """Load a timm name, a Hub repository or a directory. "timm:" or "hf:" may precede `name`."""
    spec, location = f"probe:{name}", name.removeprefix("timm:").removeprefix("hf:")
    require_extra("timm", "timm", "probes")
    with pretrained.guard_loading(spec):
        if not is_timm_model(location):
            return _load_transformers_backbone(Repository(spec, location))
        module, arguments = create_timm_model(location, is_pretrained=True)
        # This drops the path of the weights file, among others.
        architecture, fields, _ = parse_saved_config(location, module.pretrained_cfg)
        model = {"architecture": architecture, "pretrained_cfg": fields, "model_args": arguments}
        return _wrap_timm_model(module, BackboneConfig("timm", json.loads(json.dumps(model))))


def build_backbone(name: str, config: BackboneConfig) -> Backbone:
    """Return the backbone that a checkpoint's `config` describes, with random weights."""
    spec = f"probe:{name}"
    require_extra("timm" if config.library == "timm" else "hf", config.library, "such probes")
    with pretrained.guard_loading(spec):
        if config.library == "timm":
            architecture, fields, arguments = parse_saved_config(name, config.model)
            # A prefix such as "hf-hub:" would make timm read another configuration.
            if ":" in architecture:
                raise RobvibError(f"{spec} has the invalid architecture {architecture!r}")
            module = timm.create_model(architecture, pretrained_cfg_overlay=fields, **arguments)
            return _wrap_timm_model(module, config)
        assert config.processor is not None
        model_config = transformers.AutoConfig.for_model(**config.model)
        model = transformers.AutoModel.from_config(model_config, **MODEL_ARGUMENTS)
        processor_class = getattr(transformers, config.processor["image_processor_type"])
        if not issubclass(processor_class, transformers.BaseImageProcessor):
            raise RobvibError(f"{spec} has the invalid image processor {processor_class.__name__}")
        return _wrap_transformers_model(model, processor_class.from_dict(config.processor), spec)


def _wrap_timm_model(module: Any, config: BackboneConfig) -> Backbone:
    module.reset_classifier(0)
    preprocessing, mean, std = get_timm_input_config(module)
    encoder = Encoder(build_timm_resize_crop(module), Normalize(mean, std), module)
    return Backbone(config, encoder.eval(), preprocessing)


def _load_transformers_backbone(repository: Repository) -> Backbone:
    processor = repository.load_processor()
    # Of an image-text model, only the image tower is read.
    repository.config = getattr(repository.config, "vision_config", repository.config)
    model, missing_names = repository.load_model(transformers.AutoModel)
    backbone = _wrap_transformers_model(model, processor, repository.spec)
    repository.check_weights([name for name in missing_names if name in model.state_dict()])
    return backbone


def _wrap_transformers_model(model: Any, processor: Any, spec: str) -> Backbone:
    # A ViT's dense pooler is untrained in most repositories, and its classifier does not use it.
    if hasattr(getattr(model, "pooler", None), "dense"):
        model.pooler = None
    # A masked autoencoder would hide most patches.
    if hasattr(model.config, "mask_ratio"):
        model.config.mask_ratio = 0.0
    fuse_quick_gelu(model)
    preprocessing, mean, std = get_input_config(processor, get_image_mode(model.config), spec)
    net = PooledOutput(model, is_blue_first(processor))
    encoder = Encoder(build_resize_crop(processor, preprocessing), Normalize(mean, std), net)
    saved_configs = (json.loads(each.to_json_string()) for each in (model.config, processor))
    return Backbone(BackboneConfig("transformers", *saved_configs), encoder.eval(), preprocessing)
