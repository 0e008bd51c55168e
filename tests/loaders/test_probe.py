"""Linear probes against scikit-learn and the backbones' own libraries."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file
from sklearn.linear_model import LogisticRegression
from torch import nn

import robvib
from helpers import foundation_models
from helpers.foundation_models import evaluate_model, to_pillow_images, transformers, write_images
from helpers.stopping import stop_at_call
from helpers.synthetic import (
    build_evaluated_model,
    get_flags,
    get_value,
    make_synthetic_data,
    make_synthetic_tensors,
    save_synthetic_data,
)
from robvib import LinearProbe, RobvibError
from robvib.loaders.backbone import load_backbone
from robvib.models.batched import BatchedModel
from robvib.models.export import export_model
from robvib.nets.resize import ResizeCrop
from robvib.training import linear_head
from robvib.utils.errors import DeadlineExceeded
from robvib.utils.tensorfile import read_tensors, write_tensors

timm = pytest.importorskip("timm")


@pytest.fixture
def dinov2():
    model, processor = foundation_models.build_dinov2()
    foundation_models.save_pretrained("dinov2", model, processor)
    return model, processor


@pytest.fixture
def encoded_counts(monkeypatch):
    """The image count of each call that computes the 16 features of `dinov2`."""
    counts, compute_logits = [], BatchedModel.compute_logits

    def count_images(model, x):
        counts.extend([len(x)] * (model.class_count == 16))
        return compute_logits(model, x)

    monkeypatch.setattr(BatchedModel, "compute_logits", count_images)
    return counts


def save_timm_backbone(name="byobnet"):
    module = timm.create_model("test_byobnet", num_classes=0).eval()
    module.pretrained_cfg |= {"input_size": (3, 32, 32), "crop_pct": 0.86, "num_classes": 0}
    config = {"architecture": "test_byobnet", "pretrained_cfg": module.pretrained_cfg}
    Path(name).mkdir()
    Path(name, "config.json").write_text(json.dumps(config))
    save_file(module.state_dict(), f"{name}/model.safetensors")
    return module


def write_photos():
    write_images("photos/train", "abc", count=8)
    write_images("photos/test", "abc", count=3)
    return "photos"


def fit_head(features, y, penalty):
    head = nn.Linear(features.shape[1], int(y.max()) + 1)
    return head, linear_head.fit_linear_head(head, features.clone(), y, penalty)


def test_the_head_equals_scikit_learns(monkeypatch):
    monkeypatch.setattr(linear_head, "CHUNK_SIZE", 50)
    torch.manual_seed(0)
    y = torch.arange(120) % 3
    features = 5 + 3 * torch.randn(120, 6) + 2 * torch.eye(6)[y]
    scaled = features - features.mean(0)
    scaled /= scaled.square().sum(1).mean().sqrt()
    expected = LogisticRegression(alpha=0.3, tol=1e-8).fit(scaled, y).predict_proba(scaled)
    actual = fit_head(features, y, 0.3)[0](features).softmax(1).detach()
    np.testing.assert_allclose(actual, expected, atol=1e-3)


def test_cross_validation_adapts_the_penalty_to_the_signal():
    torch.manual_seed(0)
    y, noise = torch.arange(40) % 2, torch.randn(40, 30)
    assert fit_head(noise, y, None)[1] == linear_head.PENALTIES[0]
    assert fit_head(noise + 3 * y[:, None], y, None)[1] < 0.01
    head, penalty = fit_head(noise[:5], torch.arange(5), None)
    assert penalty == linear_head.FALLBACK_PENALTY
    assert head(noise[:5]).argmax(1).tolist() == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("size", [(9, 9), (7, 12), (13, 6), (50, 41)])
def test_the_resize_inside_the_model_matches_each_library(dinov2, size):
    save_timm_backbone()
    resnet = transformers.ResNetModel(transformers.ResNetConfig(hidden_sizes=[8], depths=[1]))
    foundation_models.save_pretrained(
        "resnet", resnet, transformers.ConvNextImageProcessor(size=16)
    )
    pixels = torch.randint(256, (3, *size), generator=torch.Generator().manual_seed(0)).byte()
    for backbone in map(load_backbone, ["dinov2", "timm:byobnet", "hf:resnet"]):
        expected = backbone.preprocessing.apply(Image.fromarray(pixels.permute(1, 2, 0).numpy()))
        errors = ((255 * backbone.encoder.resize(pixels[None] / 255)[0]).round() - expected).abs()
        assert errors.max() <= 1 and errors.mean() < 0.03


def test_the_resize_has_one_trusted_gradient_source_and_can_be_exported():
    resize = ResizeCrop(20, (3, 16, 16), "bicubic")
    module = nn.Sequential(resize, nn.Flatten(), nn.Linear(3 * 16 * 16, 4)).eval()
    x, y = make_synthetic_tensors(16, noise=0.4)
    model = build_evaluated_model(module, x, y)
    assert model.gradient_sources == [model.autograd_source]
    assert model.autograd_source.has_only_standard_operators
    assert model.autograd_source.has_informative_gradients and not model.has_masked_gradients(x, y)
    assert b"robvib" not in export_model(module, x)["model.py"]


@pytest.mark.parametrize("family", ["dinov2", "vit classifier", "clip", "timm"])
def test_a_checkpoint_has_the_librarys_features_without_the_repository(family):
    model, processor = foundation_models.build_dinov2()
    images = to_pillow_images(robvib.load_dataset(write_photos(), image_shape="3x8x8").test)
    pixels = processor(images, return_tensors="pt").pixel_values
    if family == "dinov2":
        expected = model(pixels).pooler_output
    elif family == "vit classifier":
        config = transformers.ViTConfig(**foundation_models.VISION_TOWER)
        model = transformers.ViTForImageClassification(config).eval()
        expected = model.vit(pixels).last_hidden_state[:, 0]
    elif family == "clip":
        model = foundation_models.build_clip()[0]
        expected = model.vision_model(pixels).pooler_output
    if family == "timm":
        model = save_timm_backbone("backbone")
        transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
        expected = model(torch.stack([*map(transform, images)]))
    else:
        foundation_models.save_pretrained("backbone", model, processor)
    (path,) = robvib.train("probe:backbone", "photos", settings={"l2_penalty": 0.01})
    _, logits, _ = evaluate_model("probe:backbone", "photos", settings={"l2_penalty": 0.01})
    shutil.rmtree("backbone")
    split, restored_logits, _ = evaluate_model(str(path), "photos")
    torch.testing.assert_close(restored_logits, logits, atol=1e-5, rtol=0)
    assert torch.equal(logits.argmax(1), split.y)
    features = robvib.Defense.load(path, device="cpu").module.encoder(split.x)
    torch.testing.assert_close(features, expected, atol=1e-4, rtol=1e-4)


def test_the_class_fits_gray_arrays_and_leaves_the_backbone_unchanged(dinov2):
    (x, y), labels = make_synthetic_data(80, noise=0.005), np.array(list("wxyz"))
    probe = LinearProbe("dinov2", device="cpu").fit(x[:60], labels[y[:60]])
    assert (probe.predict(x[60:]) == labels[y[60:]]).all()
    for name, value in probe.module.encoder.net.model.state_dict().items():
        assert torch.equal(value, dinov2[0].state_dict()[name])
    probe.save("probe.safetensors")
    restored = LinearProbe.load("probe.safetensors", device="cpu")
    np.testing.assert_array_equal(restored.predict_proba(x), probe.predict_proba(x))
    result = robvib.audit(restored, x[60:66], y[60:66], eps=0.3)
    assert (result.clean_accuracy, result.accuracy, result.flags) == (100, 0, {})
    with pytest.raises(RobvibError, match="takes 3-channel images, but these have 2"):
        LinearProbe("dinov2").fit(torch.rand(8, 2, 9, 9), y[:8] % 2)


def test_features_are_computed_once_for_all_seeds_and_settings(dinov2, encoded_counts):
    save_synthetic_data("data.npz", train=100, test=8, noise=0.02)
    settings = {"probe.l2_penalty": "0.01,1"}
    paths = robvib.train("probe:dinov2", "data.npz", seeds=2, settings=settings)
    assert len(set(paths)) == 4 and encoded_counts == [64, 26]
    next(Path("cache/features").glob("*/*.safetensors")).write_bytes(b"damaged")
    robvib.train("probe:dinov2", "data.npz", settings={"l2_penalty": 0.1})
    assert encoded_counts[2:] in ([64], [26])
    foundation_models.save_pretrained("dinov2", *foundation_models.build_dinov2(seed=1))
    robvib.train("probe:dinov2", "data.npz", settings={"l2_penalty": 0.1})
    assert encoded_counts[3:] == [64, 26]


def test_a_stopped_fit_keeps_its_features(dinov2, encoded_counts):
    save_synthetic_data("data.npz", train=200, test=8)
    options = {"settings": {"l2_penalty": 0.1}}
    with stop_at_call("deadline", call_index=6), pytest.raises(DeadlineExceeded):
        robvib.train("probe:dinov2", "data.npz", max_minutes=10, **options)
    encoded_counts.clear()
    robvib.train("probe:dinov2", "data.npz", **options)
    assert encoded_counts == [64, 52]


def test_probes_with_different_preprocessing_share_a_leaderboard(dinov2):
    save_timm_backbone()
    models = [LinearProbe("dinov2", l2_penalty=0.01), "probe:byobnet"]
    results = robvib.bench(models, write_photos(), attacks="fgsm", eps="1/255")
    assert results.data.nunique() == 1
    for name in ("probe:dinov2", "probe:byobnet"):
        assert get_value(results, "clean", defense=name) == 100
    assert not get_flags(results, "clean")
    with pytest.raises(RobvibError, match=r"gives features, not classes.* probe:byobnet"):
        robvib.check("timm:byobnet", "photos")


def test_the_settings_are_listed_without_loading_a_backbone(run):
    code, stdout, _ = run("list probe:nonexistent")
    assert code == 0 and "l2_penalty=None" in stdout and "epochs" not in stdout


def test_a_checkpoint_cannot_name_other_code(dinov2):
    LinearProbe("dinov2", l2_penalty=1).fit(*make_synthetic_data(8)).save("probe.safetensors")
    weights, header = read_tensors(path := Path("probe.safetensors"))
    header["backbone"]["config"]["processor"]["image_processor_type"] = "AutoConfig"
    write_tensors(path, weights, header)
    with pytest.raises(RobvibError, match="invalid image processor"):
        LinearProbe.load(path)


def test_a_crop_without_a_resize_keeps_perturbations_below_one_grey_level():
    x = torch.randint(1, 255, (2, 3, 20, 20), generator=torch.manual_seed(0)) / 255 + 0.1 / 255
    assert torch.equal(ResizeCrop(20, (3, 16, 16), "bicubic")(x), x[..., 2:18, 2:18])
