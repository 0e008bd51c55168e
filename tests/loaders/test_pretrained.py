"""Pretrained models on image directories, against their own libraries."""

import json
import os
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import torchvision
from PIL import Image
from safetensors.torch import save_file
from torch import nn

import robvib
from helpers.synthetic import build_linear_model, get_value
from robvib import RobvibError
from robvib.data import corruptions, files
from robvib.data.wordnet import get_imagenet_ids
from robvib.loaders import robustbench
from robvib.loaders.entry import LoadOptions
from robvib.pipeline.context import open_context
from robvib.pipeline.planner import build_plan
from robvib.pipeline.request import Request
from robvib.pipeline.submission.command import submit

timm = pytest.importorskip("timm")
HUB_PHOTOS = os.environ.get("ROBVIB_HUB_TESTS")
# Outputs 1 and 207 of an ImageNet model.
GOLDFISH, RETRIEVER = "n01443537", "n02099601"


def write_photos(root="photos", classes=(GOLDFISH, RETRIEVER), images_per_class=2, size=None):
    generator = np.random.RandomState(0)
    for name in classes:
        Path(root, name).mkdir(parents=True)
        for index in range(images_per_class):
            pixels = generator.randint(256, size=(*(size or generator.randint(40, 90, 2)), 3))
            Image.fromarray(pixels.astype("uint8")).save(f"{root}/{name}/{index}.png")
    return root


def run_model(model, data, count=4, **options):
    """Return the first `count` source images, their preprocessed pixels and the logits."""
    plan = build_plan(
        Request.from_options(model, data, attacks="none", n_test=count, **options), cached=False
    )
    with open_context(plan, plan.entries[0], 0) as context:
        images = [Image.open(context.test.source_pixels.files[index]) for index in context.test.ids]
        x = context.test.x
        return [image.convert("RGB") for image in images], x, context.model.compute_logits(x)


def save_timm_model(name="tiny", side=32, classes=1000):
    module = timm.create_model("test_byobnet", num_classes=classes).eval()
    module.pretrained_cfg |= {
        "input_size": (3, side, side),
        "crop_pct": 0.8,
        "std": (0.2, 0.3, 0.4),
    }
    config = {"architecture": "test_byobnet", "num_classes": classes}
    Path(name).mkdir()
    Path(name, "config.json").write_text(
        json.dumps(config | {"pretrained_cfg": module.pretrained_cfg})
    )
    save_file(module.state_dict(), f"{name}/model.safetensors")
    return module


def compute_timm_logits(module, images):
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(module))
    return module(torch.stack([transform(image) for image in images]))


def save_hf_model(name="hf", has_head=True):
    transformers = pytest.importorskip("transformers")
    labels = {0: "cat, true cat", 1: "Golden retriever", 2: "crane", 3: "crane"}
    config = transformers.ResNetConfig(
        embedding_size=4, hidden_sizes=[8], depths=[1], id2label=labels
    )
    model_class = (
        transformers.ResNetForImageClassification if has_head else transformers.ResNetModel
    )
    module = model_class(config).eval()
    processor = transformers.ConvNextImageProcessor(size=24, image_std=[0.2, 0.3, 0.4])
    module.save_pretrained(name)
    processor.save_pretrained(name)
    return module, processor


class TupleOutput(nn.Sequential):
    def forward(self, x):
        return (super().forward(x),)


class ConstantRanking(nn.Module):
    """Ranks `top_classes` first for every input."""

    def __init__(self, *top_classes):
        super().__init__()
        self.scores = nn.Parameter(torch.zeros(1000))
        self.scores.data[list(top_classes)] = torch.arange(len(top_classes), 0, -1.0)

    def forward(self, x):
        return self.scores + x.mean((1, 2, 3))[:, None] * torch.linspace(0, 1e-3, 1000)


def test_a_timm_model_matches_timm_with_the_directorys_classes_first():
    module = save_timm_model()
    images, x, logits = run_model("timm:tiny", write_photos())
    expected = compute_timm_logits(module, images)
    assert x.shape == (4, 3, 32, 32) and logits.shape == (4, 1000)
    assert torch.allclose(logits[:, :3], expected[:, [1, 207, 0]], atol=1e-5)


def test_a_timm_name_fetches_only_safetensors(monkeypatch):
    module, requests = timm.create_model("test_vit").eval(), []
    save_file(module.state_dict(), "hub.safetensors")
    monkeypatch.setattr(
        "huggingface_hub.hf_hub_download", lambda *a: requests.append(a) or "hub.safetensors"
    )
    images, _, logits = run_model("timm:test_vit", write_photos(classes="01", images_per_class=1))
    assert requests == [("timm/test_vit.r160_in1k", "model.safetensors")]
    assert torch.allclose(logits, compute_timm_logits(module, images), atol=1e-5)


def test_an_hf_model_matches_transformers_and_maps_class_names():
    module, processor = save_hf_model()
    images, _, logits = run_model("hf:hf", write_photos(classes=["golden_retriever", "true cat"]))
    expected = module(**processor(images, return_tensors="pt")).logits
    assert torch.allclose(logits, expected[:, [1, 0, 2, 3]], atol=1e-5)
    for classes, message in [
        (["cat", "crane"], r"crane may be any of the model's outputs \[2, 3\]"),
        (["cat", "true_cat"], "have the same model output"),
        (["cat", "dog"], "not trained on the classes dog"),
    ]:
        with pytest.raises(RobvibError, match=message):
            run_model("hf:hf", write_photos(classes[1], classes))
    save_hf_model("headless", has_head=False)
    with pytest.raises(RobvibError, match="no weights for classifier"):
        run_model("hf:headless", "photos")


def test_an_hf_directory_with_only_a_pickle_is_rejected():
    module, _ = save_hf_model()
    Path("hf/model.safetensors").unlink()
    torch.save(module.state_dict(), "hf/pytorch_model.bin")
    with pytest.raises(RobvibError, match=r"cannot load hf:hf.*model\.safetensors"):
        run_model("hf:hf", write_photos())


def test_weights_with_a_resized_head_load_into_a_named_architecture():
    module = torchvision.models.squeezenet1_1(num_classes=2).eval()
    torch.save(module.state_dict(), "two.pt")
    data = write_photos(classes=["ant", "bee"], images_per_class=1)
    images, _, logits = run_model("torchvision:squeezenet1_1", data, weights="two.pt")
    transform = torchvision.models.SqueezeNet1_1_Weights.DEFAULT.transforms()
    assert torch.allclose(logits, module(torch.stack([*map(transform, images)])), atol=1e-5)


def test_options_override_preprocessing_and_only_l2_leaderboards_depend_on_size():
    save_timm_model("small", 24), save_timm_model("large", 32)
    models = ["timm:small", "timm:large"]
    linf = robvib.bench(models, write_photos(), attacks="fgsm")
    assert linf.data.nunique() == 1 and linf.eps.max() == pytest.approx(4 / 255)
    assert robvib.bench(models, "photos", attacks="fgsm", norm="L2", eps=1).data.nunique() == 2
    changed = robvib.bench("timm:small", "photos", attacks="none", preprocess="Res16", mean=0.1)
    assert set(changed.data) == set(linf.data)
    assert any("mean=[0.1], preprocess=Res16, std=[0.2, 0.3, 0.4]" in m for m in changed.method)


def test_on_fixed_size_data_the_resize_is_inside_the_model():
    module = save_timm_model(classes=2)
    _, x, logits = run_model("timm:tiny", write_photos(classes="01", size=(8, 8)), mean=0, std=1)
    large = nn.functional.interpolate(x, 32, mode="bicubic", antialias=True)
    assert x.shape == (4, 3, 8, 8) and torch.allclose(logits, module(large), atol=1e-5)


def test_a_factorys_timm_model_gets_its_preprocessing_only_when_asked(caplog):
    module = save_timm_model()
    with pytest.raises(RobvibError, match="--preprocess timm gives"):
        run_model(module, write_photos(classes="01"))
    robvib.check(module, "photos", image_shape="3x32x32")
    assert "--preprocess timm applies" in caplog.text
    images, _, logits = run_model(module, "photos", preprocess="timm")
    assert torch.allclose(logits, compute_timm_logits(module, images), atol=1e-5)


def test_every_output_can_be_predicted_unless_classes_are_restricted():
    options = {"attacks": "none", "preprocess": "Res8"}
    unrestricted = robvib.bench(ConstantRanking(5, 207, 6, 7, 8, 1), write_photos(), **options)
    assert (
        get_value(unrestricted, "clean") == 0
        and get_value(unrestricted, "clean", "top5_accuracy") == 50
    )
    restricted = robvib.bench(
        TupleOutput(ConstantRanking(5, 207)), "photos", restrict_classes=True, out="b", **options
    )
    assert get_value(restricted, "clean") == 50 and "classes=restricted" in restricted.method[0]
    assert all(path.stat().st_size < 8000 for path in Path("cache/results").rglob("*.npz"))


def test_only_the_images_that_are_read_get_decoded_and_only_once(monkeypatch):
    reads, read = [], files.ImageFiles._read_image
    monkeypatch.setattr(files.ImageFiles, "_read_image", lambda *a: reads.append(a[1]) or read(*a))
    write_photos(images_per_class=20)
    first, second = (robvib.load_dataset("photos", preprocess="Res224").test[:3].x for _ in "12")
    assert len(reads) == 16 and torch.equal(first, second)
    for path in Path("photos").rglob("*.png"):
        Image.new("RGB", (9, 9)).save(path)
    assert not robvib.load_dataset("photos", preprocess="Res224").test[:3].x.any()


def test_bad_names_and_missing_extras_are_explained(monkeypatch):
    np.savez("d.npz", x_test=np.zeros((4, 3, 8, 8)), y_test=[1, 2, 3, 4])
    with pytest.raises(RobvibError, match="labels run from 1 to 4"):
        robvib.check(build_linear_model(4, (3, 8, 8)), "d.npz")
    with pytest.raises(RobvibError, match=r"did you mean 'resnet18\.a1_in1k'"):
        robvib.check("timm:resnet18.a1_in1", "d.npz")
    with pytest.raises(RobvibError, match="unknown --preprocess"):
        robvib.check(build_linear_model(), "d.npz", preprocess="crop")
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(RobvibError, match=r'pip install "\.\[hf\]"'):
        robvib.check("hf:some/model", "d.npz")


@pytest.fixture
def small_imagenet(monkeypatch):
    write_photos("data/imagenet/val")
    first = [f"{RETRIEVER}/1.png", f"{RETRIEVER}/0.png"]
    monkeypatch.setattr("robvib.data.imagenet.list_robustbench_images", lambda: first)
    monkeypatch.setattr("robvib.pipeline.submission.eligibility.IMAGENET_IMAGES", 2)


def test_imagenet_starts_with_robustbenchs_images(small_imagenet):
    test = robvib.load_dataset("imagenet", preprocess="Res8").test
    assert test.ids[:2].tolist() == [3, 2] and sorted(test.ids) == [0, 1, 2, 3]
    Path(f"data/imagenet/val/{RETRIEVER}/1.png").unlink()
    with pytest.raises(RobvibError, match="lacks 1 of RobustBench's images"):
        robvib.load_dataset("imagenet", preprocess="Res8")


def test_an_imagenet_c_submission_reports_accuracy_and_mce(small_imagenet):
    class DarkIsRetriever(ConstantRanking):
        def forward(self, x):
            brightness = x.mean((1, 2, 3))[:, None].clamp(0.6)
            return super().forward(x) - 9 * brightness * self.scores.eq(2)

    for name in corruptions.CORRUPTIONS:
        for severity in corruptions.SEVERITIES:
            directory = Path("data/ImageNet-C", name, str(severity), RETRIEVER)
            directory.mkdir(parents=True)
            for index in "01":
                Image.new("L", (224, 224), 255 * (name == "fog")).save(directory / f"{index}.png")
    model = DarkIsRetriever(207, 1)
    model.scores.data[[n for n in range(1000) if n != 207]] -= 6
    with pytest.raises(RobvibError, match=r"not eligible.*Res256Crop224"):
        submit(model, "imagenet", threat="corruptions", preprocess="Res8")
    path = submit(model, "imagenet", threat="corruptions", preprocess="Res224", entry_id="A")
    assert json.loads(path.read_text())["corruptions_acc"] == "93.33"
    # All errors are under fog, where AlexNet's is 82.364%.
    assert json.loads(path.read_text())["corruptions_mce"] == f"{100 / 0.82364 / 15:.2f}"
    assert "Res224" in Path("results/submission/A/issue.md").read_text()
    assert pd.read_csv("results/imagenet_corruption.csv").fog[0] == 0


def test_a_zoo_model_has_robustbenchs_preprocessing(monkeypatch):
    from robvib.data.imagenet import list_robustbench_images
    from robvib.data.preprocessing import parse_preprocessing

    try:
        package = robustbench._import_robustbench()
    except RobvibError:
        pytest.skip("needs the robustbench extra")
    image_names = list_robustbench_images()
    assert len(image_names) == 5000 and {name.split("/")[0] for name in image_names} <= {
        *get_imagenet_ids()
    }
    image = Image.open(f"{write_photos()}/{GOLDFISH}/0.png")
    for name in filter(None, package.data.PREPROCESSINGS):
        expected = package.data.PREPROCESSINGS[name](image)
        assert torch.equal(torch.tensor(parse_preprocessing(name).apply(image)) / 255, expected)
    monkeypatch.setattr(package, "load_model", lambda *_: nn.Identity())
    entry = robustbench.load_robustbench_model("Wong2020Fast", LoadOptions("imagenet", "Linf"))
    assert entry.preprocessing == parse_preprocessing("Crop288")


@pytest.mark.skipif(not HUB_PHOTOS, reason="needs ImageNet photographs in ROBVIB_HUB_TESTS")
@pytest.mark.parametrize(
    "spec",
    [
        *("timm:resnet18.a1_in1k", "timm:resnet50.a1_in1k"),
        "timm:vit_tiny_patch16_224.augreg_in21k_ft_in1k",
        *("hf:microsoft/resnet-50", "hf:google/vit-base-patch16-224"),
    ],
)
@torch.no_grad()
def test_hub_models_match_their_libraries_inputs_and_outputs(spec):
    from huggingface_hub import hf_hub_download
    from transformers import AutoImageProcessor, AutoModelForImageClassification

    plan = build_plan(
        Request.from_options(spec, HUB_PHOTOS, attacks="none", n_test=96), cached=False
    )
    test, loaded, (loader_name, name) = plan.test, plan.entries[0].model, spec.split(":")
    images = [Image.open(test.source_pixels.files[index]).convert("RGB") for index in test.ids]
    if loader_name == "timm":
        weights = hf_hub_download(f"timm/{name}", "model.safetensors")
        module = timm.create_model(name, checkpoint_path=weights).eval()
        transform = timm.data.create_transform(**timm.data.resolve_model_data_config(module))
        inputs = torch.stack([transform(image) for image in images])
        expected = module(inputs[:8])
    else:
        inputs = AutoImageProcessor.from_pretrained(name)(images, return_tensors="pt").pixel_values
        expected = AutoModelForImageClassification.from_pretrained(name)(inputs[:8]).logits
    assert torch.allclose(loaded.normalise(test.x), inputs, atol=1e-4)
    assert torch.allclose(loaded(test[:8].x), expected, atol=1e-2)
    true_classes = [get_imagenet_ids().index(plan.dataset.labels[index]) for index in test.y[:8]]
    assert (expected.argmax(1) == torch.tensor(true_classes)).sum() >= 4
