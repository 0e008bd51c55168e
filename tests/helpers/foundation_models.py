"""Tiny transformers models with random weights, saved with their processors, and image data."""

import string
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from robvib.pipeline.context import open_context
from robvib.pipeline.planner import build_plan
from robvib.pipeline.request import Request

transformers = pytest.importorskip("transformers")
TOWER = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
TOWER |= {"num_hidden_layers": 1}
VISION_TOWER = TOWER | {"image_size": 16, "patch_size": 8}
MAX_TOKEN_COUNT = 64


def randomize_weights(model, seed):
    """Also the biases and norms, whose constant initial values would hide a mix-up."""
    generator = torch.Generator().manual_seed(seed)
    for parameter in model.parameters():
        parameter.data += 0.2 * torch.randn(parameter.shape, generator=generator)
    return model.eval().requires_grad_(False)


def build_clip(seed=0):
    characters = string.ascii_lowercase + string.digits + string.punctuation
    tokens = ["<|startoftext|>", "<|endoftext|>", *characters, *(f"{c}</w>" for c in characters)]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    text = TOWER | {"vocab_size": len(tokens), "max_position_embeddings": MAX_TOKEN_COUNT}
    text |= {"bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 1}
    config = transformers.CLIPConfig(
        text_config=text, vision_config=VISION_TOWER, projection_dim=16
    )
    processor = transformers.CLIPProcessor(
        transformers.CLIPImageProcessor(size={"shortest_edge": 19}, crop_size=16),
        transformers.CLIPTokenizer(vocab=vocabulary, merges=[]),
    )
    torch.manual_seed(seed)
    return randomize_weights(transformers.CLIPModel(config), seed), processor


def build_siglip(directory, seed=0):
    pytest.importorskip("sentencepiece").SentencePieceTrainer.train(
        sentence_iterator=iter([f"{string.ascii_lowercase} {string.digits}"]),
        model_prefix=directory / "characters",
        model_type="char",
        vocab_size=40,
        minloglevel=2,
    )
    text = TOWER | {"vocab_size": 40, "max_position_embeddings": MAX_TOKEN_COUNT}
    text |= {"bos_token_id": 1, "eos_token_id": 2}
    config = transformers.SiglipConfig(text_config=text, vision_config=VISION_TOWER)
    processor = transformers.SiglipProcessor(
        transformers.SiglipImageProcessor(size={"height": 16, "width": 16}),
        transformers.SiglipTokenizer(str(directory / "characters.model")),
    )
    torch.manual_seed(seed)
    model = randomize_weights(transformers.SiglipModel(config), seed)
    model.logit_scale.fill_(2.5)
    model.logit_bias.fill_(-3.0)
    return model, processor


def build_dinov2(seed=0):
    torch.manual_seed(seed)
    config = transformers.Dinov2Config(**VISION_TOWER)
    processor = transformers.BitImageProcessor(size={"shortest_edge": 20}, crop_size=16)
    return randomize_weights(transformers.Dinov2Model(config), seed), processor


def save_pretrained(directory, model, processor):
    model.save_pretrained(directory)
    processor.save_pretrained(directory)
    return directory


def write_images(root, class_names, count=2, size=None):
    """Noise around one color for each class, in mixed sizes unless `size` is given."""
    generator = np.random.RandomState(count)
    for class_index, name in enumerate(class_names):
        Path(root, name).mkdir(parents=True)
        color = np.random.RandomState(class_index).randint(224, size=3)
        for index in range(count):
            noise = generator.randint(32, size=(*(size or generator.randint(20, 50, 2)), 3))
            Image.fromarray((color + noise).astype("uint8")).save(f"{root}/{name}/{index}.png")
    return root


def evaluate_model(model, data, **options):
    """Return the evaluated test split, its logits and the `ModelInfo`."""
    plan = build_plan(Request.from_options(model, data, attacks="none", **options))
    with open_context(plan, plan.entries[0], 0) as context:
        return context.test, context.model.compute_logits(context.test.x), context.model_info


def to_pillow_images(split):
    """The source images of `split`, before any resize."""
    if split.files:
        return [Image.open(split.files.paths[index]).convert("RGB") for index in split.ids]
    pixels = split.pixels.expand(-1, 3, -1, -1).permute(0, 2, 3, 1).numpy()
    return [*map(Image.fromarray, pixels)]
