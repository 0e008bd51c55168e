"""Loads timm models by registered name, from a Hugging Face Hub repository or from a directory."""

import json
import math
import re
from pathlib import Path
from typing import Any

from torch import nn
lazy import timm
lazy from huggingface_hub import hf_hub_download
lazy from timm.data import ImageNetInfo, infer_imagenet_subset
lazy from timm.models import PretrainedCfg

from robvib.data.preprocessing import Preprocessing
from robvib.loaders import pretrained
from robvib.loaders.entry import LoadOptions, ModelEntry
from robvib.loaders.weights import load_weights
from robvib.nets.resize import ResizeCrop
from robvib.utils.errors import RobvibError, build_unknown_name_error
from robvib.utils.extras import require_extra


def load_timm_model(name: str, options: LoadOptions) -> ModelEntry:
    """Load the model `name`, with `options.weights` instead of the pretrained ones if set."""
    with pretrained.guard_loading(f"timm:{name}"):
        module, _ = create_timm_model(name, is_pretrained=not options.weights)
    advice = f"give --weights with a head, or {pretrained.describe_headless_options(name)}"
    if not module.num_classes and not options.weights:
        raise RobvibError(f"timm:{name} gives features, not classes; {advice}")
    class_names, has_projection_head = _get_class_names(module), _has_projection_head(module)
    if options.weights and not module.num_classes:
        module.reset_classifier(1)
    class_count = module.num_classes
    has_original_head = pretrained.load_fine_tuned_weights(module, options.weights, class_count)
    if has_original_head and has_projection_head:
        raise RobvibError(
            f"timm:{name} is a CLIP image encoder: its {module.num_classes} outputs are "
            f"an embedding, not classes; {advice}"
        )
    class_names = class_names if has_original_head else None
    input_config = get_timm_input_config(module)
    return pretrained.build_entry(f"timm:{name}", name, module, input_config, class_names)


def create_timm_model(name: str, is_pretrained: bool) -> tuple[Any, dict[str, Any]]:
    """Return the model `name` in eval mode, and the arguments of its architecture."""
    require_extra("timm", "timm", "timm models")
    saved_config: dict[str, Any] = {}
    if is_repository := _is_repository(name):
        saved_config = _read_saved_config(name)
        architecture, config, arguments = parse_saved_config(name, saved_config)
    else:
        architecture, config, arguments = name, _get_registered_config(name), {}
    # transformers may prefix the names of the weights, which timm's loader rejects.
    uses_timm_loader = is_pretrained and saved_config.get("model_type") != "timm_wrapper"
    if uses_timm_loader:
        if not (repository := name if is_repository else config.get("hf_hub_id")):
            raise RobvibError(f"timm has no safetensors weights for {name}; give --weights")
        # timm's download would fall back to a pickle. `custom_load` is for JAX checkpoints.
        config |= {"file": _fetch_file(repository, "model.safetensors"), "custom_load": False}
    module = timm.create_model(
        architecture, uses_timm_loader, pretrained_cfg_overlay=config, **arguments
    ).eval()
    if is_pretrained and not uses_timm_loader:
        load_weights(module, Path(_fetch_file(name, "model.safetensors")))
    return module, arguments


def is_timm_model(name: str) -> bool:
    """Whether `name` is not a repository or directory in transformers' own format."""
    return not _is_repository(name) or "architecture" in _read_saved_config(name)


def _is_repository(name: str) -> bool:
    return "/" in name or Path(name).expanduser().is_dir()


def _read_saved_config(repository: str) -> dict[str, Any]:
    return json.loads(Path(_fetch_file(repository, "config.json")).read_bytes())


def _has_projection_head(module: Any) -> bool:
    """timm has no field for it, and registers a CLIP embedding's width as `num_classes`."""
    name = f"{module.pretrained_cfg['architecture']}.{module.pretrained_cfg.get('tag')}"
    if not re.search("clip|pe_core", name) or _get_class_names(module):
        return False
    known_name = name if name in timm.list_pretrained() else module.pretrained_cfg["architecture"]
    return module.num_classes == timm.get_pretrained_cfg_value(known_name, "num_classes")


def _get_registered_config(name: str) -> dict[str, Any]:
    known_names = [*timm.list_models(), *timm.list_models(include_tags=True)]
    if not timm.is_model(name) or ("." in name and name not in known_names):
        raise build_unknown_name_error("timm model", name, known_names)
    config = timm.get_pretrained_cfg(name)
    return {"hf_hub_id": config.hf_hub_id} if config else {}


def parse_saved_config(
    repository: str, saved_config: dict[str, Any]
) -> tuple[str, dict[str, Any], dict[str, Any]]:
    """Return the architecture, configuration and model arguments in a repository's config.json."""
    if "architecture" not in saved_config:
        raise RobvibError(f"{repository} holds no timm model; try hf:{repository}")
    class_count = saved_config.get("num_classes", 0)
    pretrained.check_problem_type(repository, saved_config.get("problem_type"), class_count)
    saved_fields = (saved_config.get("pretrained_cfg") or saved_config) | {
        key: saved_config[key] for key in ("num_classes", "label_names") if key in saved_config
    }
    # `file` and `state_dict` would let the configuration choose what is loaded.
    allowed_fields = PretrainedCfg.__dataclass_fields__.keys() - {"file", "state_dict", "source"}
    config = {key: value for key, value in saved_fields.items() if key in allowed_fields}
    arguments = saved_config.get("model_args") or {}
    if "checkpoint_path" in arguments:
        raise RobvibError(f"the config.json of {repository} names a checkpoint; give --weights")
    return saved_config["architecture"], config, arguments


def _fetch_file(repository: str, name: str) -> str:
    directory = Path(repository).expanduser()
    return str(directory / name) if directory.is_dir() else hf_hub_download(repository, name)


def _get_class_names(module: Any) -> list[str] | None:
    labels = module.pretrained_cfg.get("label_names")
    if names := pretrained.parse_class_names(labels, module.num_classes):
        return names
    if not (subset := infer_imagenet_subset(module)):
        return None
    info = ImageNetInfo(subset)
    return list(info.label_descriptions() if subset == "imagenet-1k" else info.label_names())


def find_timm_model(module: nn.Module) -> Any:
    """Return the first timm model in `module`, which may be `module` itself, or None."""
    return next((layer for layer in module.modules() if hasattr(layer, "pretrained_cfg")), None)


def is_missing_timm_preprocessing(entry: ModelEntry) -> bool:
    """Whether `entry` is a custom timm model for which the user set no --preprocess."""
    if entry.has_normalization or "preprocess" in entry.options:
        return False
    return isinstance(entry.model, nn.Module) and find_timm_model(entry.model) is not None


def get_timm_input_config(module: Any, at_built_size: bool = False) -> pretrained.InputConfig:
    """Return the resize and crop of timm's `validate.py`, the mean and the standard deviation.

    A network that takes any size gets its checkpoint's, or with `at_built_size` its `img_size`.
    """
    built_size = timm.models.get_model_input_config(module)["input_size"]
    overrides = {"input_size": built_size} if at_built_size else {}
    config = timm.data.resolve_input_data_config(module, overrides)
    key, shape = f"timm {timm.__version__} {config}", tuple(config["input_size"])
    transform = timm.data.create_transform(**config, normalize=False)
    preprocessing = Preprocessing(key, shape, transform, config["interpolation"])
    return preprocessing, list(config["mean"]), list(config["std"])


def build_timm_resize_crop(module: Any) -> ResizeCrop:
    """Return the differentiable version of `get_timm_input_config`'s resize and crop."""
    config = timm.data.resolve_input_data_config(module, {})
    shape = config["input_size"]
    height, width = (math.floor(side / config["crop_pct"]) for side in shape[1:])
    size = height if height == width and config["crop_mode"] == "center" else (height, width)
    return ResizeCrop(size, shape, config["interpolation"], rounds_offset=True)
