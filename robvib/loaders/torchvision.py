"""Loads torchvision's classifiers."""

import logging
import sys
from contextlib import redirect_stdout
from math import isqrt
from pathlib import Path
from typing import Any

from torch import Size
from torchvision import models
from torchvision.transforms import CenterCrop, Resize

from robvib.data.preprocessing import build_preprocessing
from robvib.loaders.entry import LoadOptions, ModelEntry
from robvib.loaders.pretrained import build_entry, guard_loading, load_fine_tuned_weights
from robvib.loaders.weights import read_weight_shapes
from robvib.utils.errors import build_unknown_name_error

log = logging.getLogger("robvib")
# For the architectures that have `transform_input`: the last layer of an auxiliary head.
AUXILIARY_HEADS = {"googlenet": "aux1.fc2.weight", "inception_v3": "AuxLogits.fc.weight"}


def load_torchvision_model(name: str, options: LoadOptions) -> ModelEntry:
    """Load an architecture (`resnet50`) or one version of it (`resnet50.IMAGENET1K_V1`)."""
    architecture, _, tag = name.partition(".")
    if architecture not in (known_names := models.list_models(models)):
        raise build_unknown_name_error("torchvision model", architecture, known_names)
    versions = models.get_model_weights(architecture).__members__
    if (tag := tag.upper()) and tag not in versions:
        raise build_unknown_name_error(f"version of {architecture}", tag, versions)
    version = versions[tag or "DEFAULT"]
    arguments: dict[str, Any] = {"weights": version}
    if options.weights:
        version, arguments = _infer_version_and_arguments(architecture, tag, options.weights)
    with guard_loading(f"torchvision:{name}"), redirect_stdout(sys.stderr):
        module = models.get_model(architecture, **arguments).eval()
    class_names = version.meta["categories"]
    if not load_fine_tuned_weights(module, options.weights, len(class_names)):
        class_names = None
    preset = version.transforms()
    crop_size = arguments.get("image_size", preset.crop_size[0])
    resize_size = round(preset.resize_size[0] * crop_size / preset.crop_size[0])
    steps = [Resize(resize_size, preset.interpolation), CenterCrop(crop_size)]
    preprocessing = build_preprocessing(steps, crop_size, preset.interpolation.value)
    input_config = preprocessing, preset.mean, preset.std
    return build_entry(f"torchvision:{name}", name, module, input_config, class_names)


def _infer_version_and_arguments(
    architecture: str, tag: str, path: Path
) -> tuple[Any, dict[str, Any]]:
    """Return the version whose preprocessing applies, and the builder arguments for `path`.

    torchvision's builders set these arguments only when they load their own weights.
    """
    versions = models.get_model_weights(architecture).__members__
    tag = tag or next((t for t, v in versions.items() if Path(v.url).name == path.name), "")
    candidates = [versions[tag]] if tag else [versions["DEFAULT"], *versions.values()]
    if architecture in AUXILIARY_HEADS:
        return candidates[0], _infer_inception_arguments(architecture, tag, path)
    if architecture.startswith("vit_") and (side := _infer_image_size(path)):
        matching = [version for version in candidates if version.meta["min_size"][0] == side]
        return (matching or candidates)[0], {"image_size": side}
    return candidates[0], {}


def _infer_image_size(path: Path) -> int | None:
    shapes = read_weight_shapes(path)
    patches = _find_shape(shapes, "conv_proj.weight")
    positions = _find_shape(shapes, "encoder.pos_embedding")
    return patches[-1] * isqrt(positions[1] - 1) if patches and positions else None


def _infer_inception_arguments(architecture: str, tag: str, path: Path) -> dict[str, Any]:
    """`transform_input` is not saved; it is on in exactly the networks that began pretrained."""
    shapes = read_weight_shapes(path)
    auxiliary_shape = _find_shape(shapes, AUXILIARY_HEADS[architecture])
    head_shape = _find_shape({n: s for n, s in shapes.items() if "AuxLogits" not in n}, "fc.weight")
    # Pretrained GoogLeNet drops its auxiliary heads, and fine-tuning may replace only `fc`.
    is_fine_tuned = architecture == "googlenet"
    if head_shape and auxiliary_shape:
        is_fine_tuned = head_shape[0] != auxiliary_shape[0]
    if not tag:
        hint = f"for fine-tuned ImageNet weights, give torchvision:{architecture}.IMAGENET1K_V1"
        if is_fine_tuned:
            hint = "for weights trained from scratch, use a factory"
        message = "%s does not record transform_input, so robvib assumes %s; %s"
        log.warning(message, path, is_fine_tuned, hint)
    return {
        "aux_logits": auxiliary_shape is not None,
        "transform_input": bool(tag) or is_fine_tuned,
        "init_weights": False,
    }


def _find_shape(shapes: dict[str, Size], suffix: str) -> Size | None:
    matches = (shape for name, shape in shapes.items() if f".{name}".endswith(f".{suffix}"))
    return next(matches, None)
