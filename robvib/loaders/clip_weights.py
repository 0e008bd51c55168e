"""Loads a fine-tuned image encoder, or a whole model, into transformers' CLIP or SigLIP."""

import re
from pathlib import Path
from typing import Any

import torch
from torch import nn

from robvib.loaders.weights import load_weights, read_weight_shapes

# Regular expressions for transformers' parameter names, and OpenCLIP's names; applied in order.
OPEN_CLIP_NAMES = {
    r"^vision_model\.embeddings\.class_embedding": "visual.class_embedding",
    r"^vision_model\.embeddings\.patch_embedding": "visual.conv1",
    r"^vision_model\.": "visual.",
    r"^visual_projection\.weight": "visual.proj",
    r"^text_model\.embeddings\.token_embedding": "token_embedding",
    r"^text_model\.": "",
    r"^text_projection\.weight": "text_projection",
    r"embeddings\.position_embedding\.weight": "positional_embedding",
    r"pre_layrnorm": "ln_pre",
    r"post_layernorm": "ln_post",
    r"final_layer_norm": "ln_final",
    r"encoder\.layers": "transformer.resblocks",
    r"layer_norm(\d)": r"ln_\1",
    r"self_attn\.[qkv]_proj\.": "attn.in_proj_",
    r"self_attn": "attn",
    r"fc1": "c_fc",
    r"fc2": "c_proj",
}
TRANSPOSED_NAMES = ("visual.proj", "text_projection")


def load_encoder_weights(model: Any, path: Path) -> None:
    """Load the towers of `model` that `path` has, in transformers' or OpenCLIP's layout."""
    names = list(read_weight_shapes(path))

    def has_name(fragment: str) -> bool:
        return any(fragment in name for name in names)

    if model.config.model_type == "clip" and has_name("transformer.resblocks."):
        _load_open_clip_weights(model, path, has_text_tower=has_name("ln_final."))
    elif has_name("text_model."):
        load_weights(model, path)
    elif has_name("visual_projection.") and hasattr(model, "visual_projection"):
        layers = {name: getattr(model, name) for name in ("vision_model", "visual_projection")}
        load_weights(nn.ModuleDict(layers), path)
    else:
        load_weights(model.vision_model, path)


@torch.no_grad()
def _load_open_clip_weights(model: nn.Module, path: Path, has_text_tower: bool) -> None:
    """Load the file into a module with OpenCLIP's parameters, and copy those to `model`."""
    views: dict[str, list[torch.Tensor]] = {}
    # OpenCLIP concatenates the query, key and value projections in this order.
    for name, parameter in sorted(
        model.named_parameters(), key=lambda item: ("v_proj" in item[0]) - ("q_proj" in item[0])
    ):
        for pattern, replacement in OPEN_CLIP_NAMES.items():
            name = re.sub(pattern, replacement, name)
        views.setdefault(name, []).append(parameter.T if name in TRANSPOSED_NAMES else parameter)
    container = nn.Module()
    for name, tensors in views.items():
        *module_names, parameter_name = name.split(".")
        parent = container
        for module_name in module_names:
            if not hasattr(parent, module_name):
                parent.add_module(module_name, nn.Module())
            parent = parent.get_submodule(module_name)
        value = torch.cat(tensors) if tensors[1:] else tensors[0]
        parent.register_parameter(parameter_name, nn.Parameter(value))
    load_weights(container if has_text_tower else container.get_submodule("visual"), path)
    for name, tensors in views.items():
        # Any parameter that is not a concatenation shares its memory with `model`.
        if len(tensors) > 1:
            for tensor, value in zip(tensors, container.get_parameter(name).chunk(3), strict=True):
                tensor.copy_(value)
