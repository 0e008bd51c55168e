"""Builds a classifier from a CLIP or SigLIP model: the text embeddings become a fixed head."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
lazy import transformers

from robvib.cache.code_hash import hash_object
from robvib.cache.features import hash_inputs, load_or_encode
from robvib.data.wordnet import is_imagenet_subset
from robvib.loaders import pretrained
from robvib.loaders.clip_weights import load_encoder_weights
from robvib.loaders.entry import LoadOptions, ModelEntry
from robvib.loaders.hub import find_file
from robvib.loaders.huggingface import Repository, fuse_quick_gelu
from robvib.loaders.image_processor import build_resize_crop, get_input_config
from robvib.loaders.prompts import build_prompts, get_class_names, parse_templates
from robvib.models.eval_mode import use_frozen_eval_mode
from robvib.utils.errors import RobvibError
from robvib.utils.files import get_cache_directory, hash_values
from robvib.utils.precision import use_strict_float32

# SigLIP 2's fixed-resolution models have the type "siglip" too.
MODEL_TYPES = ("clip", "siglip")
TOKENIZER_FILES = ("tokenizer.json", "vocab.json", "spiece.model", "tokenizer.model")
MAX_QUOTED_LENGTH = 80


# The class and attribute names are part of a model's stored key, so they must not change.
class ZeroShotClassifier(nn.Module):
    """The image tower of `model`, and a head of `class_embeddings` (classes, D) of unit norm."""

    @torch.no_grad()
    def __init__(self, model: Any, class_embeddings: Tensor) -> None:
        super().__init__()
        self.vision_model = model.vision_model
        self.projection = getattr(model, "visual_projection", nn.Identity())
        self.head = nn.Linear(class_embeddings.shape[1], len(class_embeddings))
        self.head.weight.copy_(model.logit_scale.exp() * class_embeddings)
        self.head.bias.fill_(float(getattr(model, "logit_bias", 0.0)))

    def forward(self, x: Tensor) -> Tensor:
        embeddings = self.projection(self.vision_model(pixel_values=x).pooler_output)
        return self.head(embeddings / embeddings.norm(dim=1, keepdim=True))


def load_zero_shot_model(name: str, options: LoadOptions) -> ModelEntry:
    """Load the model in the repository or directory `name`, for the classes of `options.data`."""
    assert options.data is not None
    spec, templates = f"zeroshot:{name}", parse_templates(options.prompts)
    class_names = get_class_names(options.data)
    prompts = build_prompts(class_names, templates)
    with pretrained.guard_loading(spec):
        repository = Repository(spec, name)
        if (model_type := repository.config.model_type) not in MODEL_TYPES:
            raise RobvibError(
                f"{spec} has model_type {model_type!r}, and zeroshot: takes CLIP and "
                "fixed-resolution SigLIP models in transformers' format"
            )
        tokenizer = _load_tokenizer(repository)
        tokens = _tokenize_prompts(tokenizer, prompts, repository.config.text_config, spec)
        _check_distinct(class_names, tokens, spec)
        processor = repository.load_processor()
        input_config = get_input_config(processor, "RGB", spec)
        model, missing_names = repository.load_model(transformers.AutoModel)
        repository.check_weights(missing_names)
        if options.weights:
            load_encoder_weights(model, options.weights)
        embeddings = _encode_prompts(model, tokenizer, tokens, options.device)
        embeddings = F.normalize(embeddings).unflatten(0, (len(templates), -1)).mean(0)
        module = ZeroShotClassifier(model, F.normalize(embeddings)).eval()
        fuse_quick_gelu(module)
    entry = pretrained.build_entry(
        spec, f"{repository.label} zero-shot", module, input_config, None
    )
    settings: dict[str, Any] = {"prompt": templates if templates[1:] else templates[0]}
    # Such a row shares its leaderboard with models that have all 1,000 outputs.
    settings |= {"classes": "restricted"} if is_imagenet_subset(class_names) else {}
    resize = build_resize_crop(processor, input_config[0])
    return replace(entry, class_names=class_names, options=settings, resize=resize)


def _load_tokenizer(repository: Repository) -> Any:
    # Without these files, transformers would build a tokenizer with an empty vocabulary.
    location = repository.locate_files(*TOKENIZER_FILES)
    if not find_file(location, *TOKENIZER_FILES):
        raise RobvibError(f"{repository.spec} has no tokenizer; save its processor beside it")
    return transformers.AutoTokenizer.from_pretrained(location, trust_remote_code=False)


def _tokenize_prompts(
    tokenizer: Any, prompts: list[str], config: Any, spec: str
) -> list[list[int]]:
    tokens = tokenizer(prompts, verbose=False)["input_ids"]
    for prompt, ids in zip(prompts, tokens, strict=True):
        if len(ids) > config.max_position_embeddings:
            quoted = prompt[:MAX_QUOTED_LENGTH] + "..." * (len(prompt) > MAX_QUOTED_LENGTH)
            raise RobvibError(
                f"the prompt {quoted!r} has {len(ids)} tokens, and {spec} takes at most "
                f"{config.max_position_embeddings}; shorten --prompt or the class name"
            )
    return tokens


def _check_distinct(class_names: list[str], tokens: list[list[int]], spec: str) -> None:
    """Tokenizers drop letter case or punctuation, so the tokens are compared and not the text."""
    first_indices: dict[str, int] = {}
    for index, name in enumerate(class_names):
        first_index = first_indices.setdefault(repr(tokens[index :: len(class_names)]), index)
        if first_index != index:
            raise RobvibError(
                f"the classes {class_names[first_index]!r} and {name!r} have the same tokens in "
                f"{spec}, so their logits would be equal; rename one"
            )


def _encode_prompts(
    model: Any, tokenizer: Any, tokens: list[list[int]], device: torch.device
) -> Tensor:
    """Return one embedding for each prompt's `tokens`, from the cache where it has them."""
    projection = getattr(model, "text_projection", nn.Identity())
    tower, config = nn.ModuleList([model.text_model, projection]), model.config.text_config
    # SigLIP pools the last position, so the padding is part of its input. CLIP ignores it.
    padding: dict[str, Any] = {"padding": "longest"}
    if model.config.model_type == "siglip":
        padding = {"padding": "max_length", "max_length": config.max_position_embeddings}

    def encode(indices: np.ndarray) -> Tensor:
        batch = {"input_ids": [tokens[index] for index in indices]}
        inputs = tokenizer.pad(batch, return_tensors="pt", verbose=False, **padding)
        return projection(model.text_model(**inputs.to(device)).pooler_output)

    versions = [transformers.__version__, torch.__version__, device.type]
    padding_config = [tokenizer.pad_token_id, tokenizer.padding_side, tokenizer.model_input_names]
    weights_hash = hash_object(tower.state_dict())
    key = hash_values(weights_hash, config.to_json_string(), padding_config, versions)
    keys, directory = hash_inputs(map(np.array, tokens)), get_cache_directory() / "features" / key
    with use_frozen_eval_mode(tower, device), use_strict_float32(), torch.no_grad():
        return load_or_encode(keys, encode, directory, "encoding prompts", "prompt")
