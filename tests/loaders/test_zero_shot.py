"""Zero-shot classifiers against transformers' own CLIP and SigLIP outputs."""

import gc
import os
import shutil
import weakref
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import nn

import robvib
from helpers import foundation_models
from helpers.foundation_models import evaluate_model, to_pillow_images, transformers, write_images
from robvib import RobvibError
from robvib.data import open_data
from robvib.data.wordnet import get_imagenet_ids
from robvib.loaders.dispatch import load_model_entries
from robvib.loaders.prompts import describe_classes, get_class_names
from robvib.pipeline.context import open_context
from robvib.pipeline.planner import build_plan
from robvib.pipeline.request import Request

HUB_PHOTOS = os.environ.get("ROBVIB_HUB_TESTS")
CLASSES = ["cat, {big}", "golden_retriever", "zebra"]
PROMPTS = [f"a photo of a {name}." for name in ("cat, {big}", "golden retriever", "zebra")]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """The specification, model and processor of each family."""
    root = tmp_path_factory.mktemp("zero-shot")
    pairs = {"clip": foundation_models.build_clip(), "siglip": foundation_models.build_siglip(root)}
    return {
        name: (f"zeroshot:{foundation_models.save_pretrained(root / name, *pair)}", *pair)
        for name, pair in pairs.items()
    }


@torch.no_grad()
def run_transformers(model, processor, split, prompts):
    padding = "max_length" if model.config.model_type == "siglip" else True
    images = to_pillow_images(split)
    return model(**processor(text=prompts, images=images, padding=padding, return_tensors="pt"))


def load_entry(spec, data, **options):
    return load_model_entries([spec], dataset="", norm="Linf", data=open_data(data), **options)[0]


@pytest.mark.parametrize("family", ["clip", "siglip"])
def test_logits_equal_those_of_transformers(models, family):
    spec, model, processor = models[family]
    split, logits, _ = evaluate_model(spec, write_images("photos", CLASSES))
    expected = run_transformers(model, processor, split, PROMPTS).logits_per_image
    assert expected.std(1).min() > 0.01
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("family", "shape"), [("clip", (3, 8, 11)), ("siglip", (1, 7, 7))])
def test_arrays_are_attacked_at_their_stored_size(models, family, shape):
    spec, model, processor = models[family]
    x = np.random.RandomState(0).randint(256, size=(6, *shape), dtype="uint8")
    np.savez("arrays.npz", x_test=x, y_test=CLASSES * 2)
    split, logits, _ = evaluate_model(spec, "arrays.npz")
    expected = run_transformers(model, processor, split, PROMPTS).logits_per_image
    assert split.shape == shape
    # The processor's fixed-point arithmetic rounds a few pixels the other way.
    torch.testing.assert_close(logits, expected, atol=0.01, rtol=0)


@pytest.mark.parametrize("family", ["clip", "siglip"])
def test_tracing_finds_no_masked_gradients(models, family):
    plan = build_plan(
        Request(models[family][0], write_images("small", CLASSES, size=(8, 8)), attacks="none")
    )
    with open_context(plan, plan.entries[0], 0) as context:
        assert context.model.autograd_source.has_only_standard_operators
        assert context.model.gradient_sources == [context.model.autograd_source]


def test_several_templates_average_their_normalized_embeddings(models):
    spec, model, processor = models["clip"]
    templates = ["{} {0} {x}, blurred", "a {}"]
    split, logits, info = evaluate_model(spec, write_images("photos", "ab"), prompt=templates)
    prompts = ["a {0} {x}, blurred", "b {0} {x}, blurred", "a a", "a b"]
    outputs = run_transformers(model, processor, split, prompts)
    head = F.normalize(outputs.text_embeds[:2] + outputs.text_embeds[2:])
    expected = model.logit_scale.exp() * outputs.image_embeds @ head.T
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)
    assert info.settings["prompt"] == sorted(templates)


def test_each_prompt_has_its_own_row_and_results(models, run):
    command = f"bench --defense {models['clip'][0]} --attacks fgsm --eps 2/255 --dataset"
    write_images("photos", CLASSES)
    for templates in (["a {}, small"], ["a {}", "b {}", "c {}"], ["a {}", "b {}", "d {}"]):
        code, _, stderr = run(command, "photos", *(f"--prompt={each}" for each in templates))
        assert code == 0, stderr
    titles = set(pd.read_csv("results/results.csv").method)
    assert len(titles) == 3 and "clip zero-shot [prompt=a {}, small]" in titles
    assert len(list(Path("cache/evidence").glob("*/"))) == 3


def test_the_text_tower_runs_once_and_is_released(models, monkeypatch):
    towers, forward = [], transformers.CLIPTextModel.forward

    def record_tower(tower, **inputs):
        towers.append(weakref.ref(tower))
        return forward(tower, **inputs)

    monkeypatch.setattr(transformers.CLIPTextModel, "forward", record_tower)
    write_images("photos", CLASSES)
    first, second = (load_entry(models["clip"][0], "photos").model for _ in range(2))
    gc.collect()
    assert [tower() for tower in towers] == [None]
    assert torch.equal(first.net.head.weight, second.net.head.weight)


def test_class_names_read_as_text():
    names = [
        "001.Black_footed_Albatross",
        "n02085620-Chihuahua",
        "AnnualCrop",
        "T-shirt/top",
        "3.5",
    ]
    expected = ["Black footed Albatross", "Chihuahua", "Annual Crop", "T-shirt/top", "3.5"]
    assert describe_classes(names) == expected
    assert get_class_names(robvib.load_dataset("mnist5k")) == list("0123456789")
    descriptions = describe_classes(get_imagenet_ids())
    assert descriptions[0] == "tench, Tinca tinca" and "bird" in descriptions[134]
    assert len({text.lower() for text in descriptions}) == 1000


def test_a_subset_of_imagenet_has_only_its_own_classes_and_says_so(models):
    spec, model, processor = models["clip"]
    write_images("photos", ["n01443537", "n02099601"])
    Path("photos/n01440764").mkdir()
    split, logits, info = evaluate_model(spec, "photos")
    names = ["tench, Tinca tinca", "goldfish, Carassius auratus", "golden retriever"]
    expected = run_transformers(model, processor, split, [f"a photo of a {n}." for n in names])
    torch.testing.assert_close(logits, expected.logits_per_image, atol=1e-4, rtol=0)
    assert info.settings["classes"] == "restricted" and info.changed == ["classes"]


@pytest.mark.parametrize(
    ("class_names", "prompt", "message"),
    [
        ("ab", "a photo", "has no {} for the class name"),
        ("ab", "a {}\n", "one line of printable text"),
        ("ab", "x" * 70 + "{}", "has 73 tokens, and .* takes at most 64"),
        (["Sea lion", "sea_lion"], "{}", "'Sea lion' and 'sea_lion' have the same tokens"),
        ("01", "{}", "only numbers its classes"),
        (["n01443537", "n99999999"], "{}", "n99999999 is not in ImageNet-21k"),
    ],
)
def test_invalid_text_is_refused(models, class_names, prompt, message):
    with pytest.raises(RobvibError, match=message):
        evaluate_model(models["clip"][0], write_images("photos", class_names), prompt=prompt)


def test_unsuitable_models_are_refused(models):
    write_images("photos", "ab")
    foundation_models.save_pretrained("dinov2", *foundation_models.build_dinov2())
    source = models["clip"][0].removeprefix("zeroshot:")
    shutil.copytree(source, "clip", ignore=shutil.ignore_patterns("tokenizer*"))
    for spec, message in {
        "zeroshot:dinov2": "model_type 'dinov2'",
        "zeroshot:clip": "has no tokenizer",
        "hf:clip": "use probe:clip .* or zeroshot:NAME",
        "hf:dinov2": "use probe:dinov2 .* or zeroshot:NAME",
    }.items():
        with pytest.raises(RobvibError, match=message):
            load_entry(spec, "photos")
    with pytest.raises(RobvibError, match="--prompt applies to zeroshot: models only"):
        evaluate_model("baseline", "photos", prompt="{}")


def select_weights(model, *prefixes):
    return {name: value for name, value in model.state_dict().items() if name.startswith(prefixes)}


@pytest.mark.parametrize("layout", ["whole", "projection", "prefixed", "bare"])
def test_fine_tuned_weights_replace_the_towers_that_they_have(models, layout):
    spec, _, processor = models["clip"]
    (model, _), (tuned, _) = foundation_models.build_clip(), foundation_models.build_clip(seed=1)
    prefixes = {"whole": [""], "projection": ["vis"]}.get(layout, ["vision_model."])
    weights = select_weights(tuned, *prefixes)
    model.load_state_dict(weights, strict=False)
    weights = tuned.vision_model.state_dict() if layout == "bare" else weights
    torch.save({"epoch": 1, "state_dict": {f"module.{k}": v for k, v in weights.items()}}, "w.pt")
    split, logits, info = evaluate_model(spec, write_images("photos", CLASSES), weights="w.pt")
    expected = run_transformers(model, processor, split, PROMPTS).logits_per_image
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)
    assert info.settings.keys() == {"prompt", "weights"}


class OpenClipImageTower(nn.Module):
    """One block of OpenCLIP's vision transformer, with its parameter names."""

    def __init__(self, width=16):
        super().__init__()
        self.conv1 = nn.Conv2d(3, width, 8, 8, bias=False)
        self.class_embedding = nn.Parameter(torch.zeros(width))
        self.positional_embedding = nn.Parameter(torch.zeros(5, width))
        self.ln_pre, self.ln_post = nn.LayerNorm(width), nn.LayerNorm(width)
        block = nn.ModuleDict({"ln_1": nn.LayerNorm(width), "ln_2": nn.LayerNorm(width)})
        block["attn"] = nn.MultiheadAttention(width, 2, batch_first=True)
        block["mlp"] = nn.ModuleDict({"c_fc": nn.Linear(width, 24), "c_proj": nn.Linear(24, width)})
        self.transformer = nn.ModuleDict({"resblocks": nn.ModuleList([block])})
        self.proj = nn.Parameter(torch.zeros(width, width))

    def forward(self, x):
        x = torch.cat([self.class_embedding.expand(len(x), 1, -1), self.conv1(x).flatten(2).mT], 1)
        x, block = self.ln_pre(x + self.positional_embedding), self.transformer.resblocks[0]
        x = x + block.attn(*[block.ln_1(x)] * 3)[0]
        hidden = block.mlp.c_fc(block.ln_2(x))
        x = x + block.mlp.c_proj(hidden * (1.702 * hidden).sigmoid())
        return self.ln_post(x[:, 0]) @ self.proj


def test_an_open_clip_image_tower_loads(models):
    spec, model, processor = models["clip"]
    tower = foundation_models.randomize_weights(OpenClipImageTower(), seed=2)
    torch.save(tower.state_dict(), "w.pt")
    split, logits, _ = evaluate_model(spec, write_images("photos", CLASSES), weights="w.pt")
    pixels = processor(images=to_pillow_images(split), return_tensors="pt").pixel_values
    head = run_transformers(model, processor, split, PROMPTS).text_embeds
    expected = model.logit_scale.exp() * F.normalize(tower(pixels)) @ head.T
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", ["clip", "siglip"])
def test_foreign_and_incomplete_weights_are_refused(models, family):
    spec, model, _ = models[family]
    write_images("photos", CLASSES)
    for weights in (nn.Linear(2, 2).state_dict(), select_weights(model, "vision_model.encoder")):
        save_file(weights, "w.safetensors")
        with pytest.raises(RobvibError, match="does not fit the model"):
            load_entry(spec, "photos", weights=["w.safetensors"])


@pytest.mark.skipif(not HUB_PHOTOS, reason="needs ROBVIB_HUB_TESTS, a directory of photographs")
@pytest.mark.parametrize(
    "name", ["laion/CLIP-ViT-B-32-laion2B-s34B-b79K", "google/siglip-base-patch16-224"]
)
@pytest.mark.parametrize("dataset", ["photos", "cifar10"])
def test_hub_models_predict_as_in_transformers(name, dataset, request):
    if dataset == "cifar10":
        request.getfixturevalue("require_full_data")
    for directory in sorted(Path(HUB_PHOTOS).glob("**/n????????"))[::50]:
        shutil.copytree(directory, Path("photos", directory.name))
    plan = build_plan(Request(f"zeroshot:{name}", dataset, attacks="none", n_test=8, device="cpu"))
    with torch.no_grad():
        split, logits = plan.test, plan.entries[0].model(plan.test.x)
    prompts = [f"a photo of a {n}." for n in describe_classes(get_class_names(open_data(dataset)))]
    model = transformers.AutoModel.from_pretrained(name)
    processor = transformers.AutoProcessor.from_pretrained(name)
    expected = run_transformers(model, processor, split, prompts).logits_per_image
    assert torch.equal(logits.argmax(1), expected.argmax(1))
    assert (logits.argmax(1) == split.y).float().mean() > 0.5
    torch.testing.assert_close(logits, expected, atol=1e-3 if dataset == "photos" else 0.15, rtol=0)
