"""Models as transformers, PEFT, timm and torchvision save them, against those libraries."""

import json
import os
import subprocess
import sys
import threading
from hashlib import sha1
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision
from PIL import Image
from torch import nn

import robvib
from helpers.synthetic import Wrapped, get_digit_net, get_flags, get_value
from robvib import RobvibError
from robvib.loaders.dispatch import load_model_entries
from robvib.loaders.entry import LoadOptions, ModelEntry
from robvib.loaders.torchvision import load_torchvision_model

timm = pytest.importorskip("timm")
transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")

VIT = {"image_size": 32, "patch_size": 8, "hidden_size": 16, "num_hidden_layers": 1}
VIT |= {"num_attention_heads": 2, "intermediate_size": 16}
SEGFORMER = dict.fromkeys(("depths", "sr_ratios", "num_attention_heads", "mlp_ratios"), (1,))
SEGFORMER |= {"num_encoder_blocks": 1, "hidden_sizes": [8], "patch_sizes": [7], "strides": [4]}
ARCHITECTURES = {
    **dict.fromkeys(("ViT", "DeiT", "Beit"), VIT),
    "Dinov2": VIT | {"use_swiglu_ffn": True},
    "Swin": {"image_size": 32, "embed_dim": 8, "depths": [1], "num_heads": [2], "window_size": 4},
    "Segformer": SEGFORMER,
}
IMAGE = Image.fromarray(np.random.RandomState(0).randint(256, size=(50, 70, 3), dtype="uint8"))


def build_hf_model(architecture="ViT", suffix="ForImageClassification", **options):
    config = getattr(transformers, f"{architecture}Config")(**ARCHITECTURES[architecture] | options)
    model = getattr(transformers, architecture + suffix)(config).eval()
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.3)
    return model


def save_hf_model(model, directory, processor=None):
    processor = processor or transformers.ViTImageProcessor(size={"height": 32, "width": 32})
    model.save_pretrained(directory)
    processor.save_pretrained(directory)
    return processor


def load_entry(spec, *weights, **options) -> ModelEntry:
    return load_model_entries([spec], dataset="", norm="Linf", weights=weights, **options)[0]


def assert_same_logits(entry, expected, image=IMAGE):
    x = torch.as_tensor(entry.preprocessing.apply(image))[None] / 255
    assert x.shape[1:] == entry.preprocessing.shape
    torch.testing.assert_close(entry.model(x), expected, atol=1e-4, rtol=1e-3)


def compute_hf_logits(model, processor, image=IMAGE):
    return model(**processor(image, return_tensors="pt")).logits


def write_images(class_names):
    for name in class_names:
        Path("images", name).mkdir(parents=True)
        IMAGE.save(f"images/{name}/0.png")
    return "images"


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_weights_from_save_pretrained_load_with_a_new_head(architecture):
    save_hf_model(build_hf_model(architecture, num_labels=3), "base")
    tuned = build_hf_model(architecture, num_labels=5)
    expected = compute_hf_logits(tuned, save_hf_model(tuned, "tuned"))
    assert_same_logits(load_entry("hf:base", "tuned/model.safetensors"), expected)


def test_legacy_names_load_into_a_factorys_model_and_must_all_be_present():
    from safetensors.torch import load_file

    tuned, x = build_hf_model(), torch.rand(2, 3, 32, 32)
    tuned.save_pretrained("tuned")
    saved = {f"net.model.{k}": v for k, v in load_file("tuned/model.safetensors").items()}
    torch.save({"state_dict": saved}, "lightning.ckpt")
    entry = load_entry(Wrapped(build_hf_model()), "lightning.ckpt")
    assert torch.equal(entry.model(x).logits, tuned(x).logits)
    for options in ({"num_hidden_layers": 2}, {"qkv_bias": False}, {"intermediate_size": 8}):
        with pytest.raises(RobvibError, match="does not fit"):
            load_entry(build_hf_model(**options), "tuned/model.safetensors")


@pytest.mark.parametrize("rescale_offset", [False, True])
def test_efficientnets_second_normalization_is_reproduced(rescale_offset):
    processor = transformers.EfficientNetImageProcessor(
        size={"height": 32, "width": 32}, include_top=True, rescale_offset=rescale_offset
    )
    save_hf_model(model := build_hf_model(), "model", processor)
    assert_same_logits(load_entry("hf:model"), compute_hf_logits(model, processor))


def test_a_one_channel_hf_model_matches_transformers():
    processor = transformers.ViTImageProcessor(size=32, image_mean=[0.3], image_std=[0.2])
    save_hf_model(model := build_hf_model(num_channels=1), "model", processor)
    gray = IMAGE.convert("L")
    assert_same_logits(load_entry("hf:model"), compute_hf_logits(model, processor, gray), gray)


@pytest.mark.parametrize("base_suffix", ["ForImageClassification", "Model"])
def test_a_lora_adapter_with_its_own_head_is_merged(base_suffix):
    processor = save_hf_model(build_hf_model(suffix=base_suffix), "base")
    base = transformers.ViTForImageClassification.from_pretrained(
        Path("base").resolve(), num_labels=5, ignore_mismatched_sizes=True
    )
    config = peft.LoraConfig(
        r=2, target_modules="all-linear", modules_to_save=["classifier"], init_lora_weights=False
    )
    model = peft.get_peft_model(base, config).eval()
    model.save_pretrained("adapter")
    assert_same_logits(load_entry("hf:adapter"), compute_hf_logits(model, processor))
    Path("adapter/adapter_model.safetensors").unlink()
    model.save_pretrained("adapter", safe_serialization=False)
    with pytest.raises(RobvibError, match=r"no adapter_model\.safetensors"):
        load_entry("hf:adapter")


def test_a_repository_with_only_a_pickle_is_rejected_without_a_conversion_request():
    save_hf_model(model := build_hf_model(), "repository")
    Path("repository/model.safetensors").unlink()
    torch.save(model.state_dict(), "repository/pytorch_model.bin")
    requests, commit = [], "a" * 40

    class MockHubHandler(BaseHTTPRequestHandler):
        def respond(self):
            requests.append((self.command, self.path))
            file = Path("repository", self.path.rpartition("/")[2])
            is_file = "/resolve/" in self.path and file.is_file()
            is_info = self.path.startswith("/api/models/") and "discussions" not in self.path
            info = json.dumps({"id": "user/model", "sha": commit}).encode()
            body = file.read_bytes() if is_file else info * is_info
            self.send_response(200 if body else 404)
            headers = {
                "Content-Length": len(body),
                "ETag": sha1(body).hexdigest(),
                "X-Repo-Commit": commit,
            }
            for header in (headers | ({} if body else {"X-Error-Code": "EntryNotFound"})).items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(body * (self.command != "HEAD"))

        do_GET = do_HEAD = do_POST = respond

    with HTTPServer(("127.0.0.1", 0), MockHubHandler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        # The hub's address is read at import, so this needs a subprocess.
        environment = {k: v for k, v in os.environ.items() if not k.startswith("HF_")}
        environment |= {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": "hf"}
        command = "-m robvib check --defense hf:user/model --dataset mnist5k"
        process = subprocess.run(
            [sys.executable, *command.split()], env=environment, capture_output=True, text=True
        )
        server.shutdown()
    assert "user/model has no model.safetensors" in process.stderr, requests
    assert {method for method, _ in requests} == {"GET", "HEAD"}
    assert not [path for _, path in requests if "discussions" in path or path.endswith(".bin")]


@pytest.mark.parametrize("problem_type", ["multi_label_classification", "regression"])
def test_regression_and_multi_label_models_are_rejected(problem_type):
    save_hf_model(build_hf_model(num_labels=3, problem_type=problem_type), "model")
    with pytest.raises(RobvibError, match=f"problem_type '{problem_type}'"):
        load_entry("hf:model")


@pytest.mark.parametrize("class_names", [("n01440764", "n01443537"), ("0", "1")])
def test_a_background_class_does_not_shift_imagenets_classes(class_names):
    names = ["background", *timm.data.ImageNetInfo().label_descriptions()]
    model = build_hf_model(id2label=dict(enumerate(names)))
    save_hf_model(model, "model")
    data = write_images(class_names)
    Path(data, class_names[1], "1.png").write_bytes(
        Path(data, class_names[1], "0.png").read_bytes()
    )
    for output_index, expected in enumerate([0, 100 / 3, 200 / 3]):
        model.classifier.bias.data = 1e3 * (torch.arange(1001) == output_index)
        model.save_pretrained("model")
        results = robvib.bench("hf:model", data, attacks="none", out=f"out{output_index}")
        assert get_value(results, "clean") == pytest.approx(expected)
    if class_names[0] != "0":
        results = robvib.bench(model, data, attacks="none", preprocess="Res32")
        assert get_value(results, "clean") == pytest.approx(200 / 3)


def test_extra_outputs_on_a_built_in_data_set_count_as_misclassifications(caplog):
    def run_bench(after, name):
        model = Wrapped(get_digit_net(), after=after)
        return robvib.bench(model, "mnist5k", attacks="none", n_test=100, out=name)

    def add_reject_class(logits):
        is_rejected = logits.softmax(1).amax(1, keepdim=True) < 0.9
        return torch.cat([logits, torch.where(is_rejected, 100.0, -100.0)], 1)

    test = robvib.load_dataset("mnist5k").test[:100]
    confidence, predicted = get_digit_net()(test.x).softmax(1).max(1)
    expected = int(((predicted == test.y) & (confidence >= 0.9)).sum())
    assert get_value(run_bench(add_reject_class, "reject"), "clean") == expected
    assert "outputs, but" not in caplog.text
    other_data = run_bench(lambda logits: nn.functional.pad(logits, (90, 0), value=-100), "other")
    assert "chance_level" in get_flags(other_data, "clean")
    assert "has 100 outputs, but mnist5k has 10 classes" in caplog.text


def compute_timm_logits(module, image=IMAGE, **arguments):
    """As timm's validate.py, given `arguments`."""
    transform = timm.data.create_transform(**timm.data.resolve_input_data_config(module, arguments))
    return module(transform(image)[None])


@pytest.mark.parametrize(
    "options, expected",
    [({"num_labels": 3}, None), ({"id2label": {0: "ant", 1: "bee"}}, ["ant", "bee"])],
)
def test_a_timm_model_saved_by_transformers_loads_through_both_loaders(options, expected):
    config = transformers.TimmWrapperConfig(architecture="test_byobnet", **options)
    model = transformers.TimmWrapperForImageClassification(config).eval()
    model.save_pretrained("model")
    assert json.loads(Path("model/config.json").read_text())["model_args"] is None
    for spec in ("hf:model", "timm:model"):
        entry = load_entry(spec)
        assert entry.class_names == expected
        assert_same_logits(entry, compute_timm_logits(model.timm_model))


@pytest.mark.parametrize(
    "options, shape",
    [({"img_size": 64}, (3, 64, 64)), ({"in_chans": 1, "img_size": (32, 48)}, (1, 32, 48))],
)
@pytest.mark.parametrize("is_flexible", [False, True])
def test_timms_data_configuration_follows_the_models_arguments(options, shape, is_flexible):
    options = options | {"dynamic_img_size": is_flexible, "depth": 1}
    module = timm.create_model("vit_tiny_patch16_224", num_classes=3, **options).eval()
    labels = {"label_names": {2: "bee", 0: "ant"}}
    timm.models._hub.save_for_hf(
        module, "model", labels, safe_serialization=True, data_config={"input_size": shape}
    )
    image = IMAGE.convert("L" if shape[0] == 1 else "RGB")
    for entry in (load_entry(module, use_timm_preprocessing=True), load_entry("timm:model")):
        assert entry.preprocessing.shape == shape
        assert_same_logits(entry, compute_timm_logits(module, image, model_kwargs=options), image)
    assert entry.class_names == ["ant", "LABEL_1", "bee"]
    results = robvib.bench(module, write_images("012"), attacks="none", preprocess="timm")
    assert get_value(results, "clean") == pytest.approx(100 / 3)


def test_a_clip_projection_head_is_rejected_and_a_fine_tuned_head_is_accepted():
    for directory, options in [("clip", {}), ("tuned", {"num_classes": 3})]:
        module = timm.create_model("vit_xsmall_patch16_clip_224", depth=1, **options)
        timm.models._hub.save_for_hf(module, directory, safe_serialization=True)
    with pytest.raises(RobvibError, match="512 outputs are an embedding"):
        load_entry("timm:clip")
    expected = compute_timm_logits(module.eval())
    assert_same_logits(load_entry("timm:tuned"), expected)
    assert_same_logits(load_entry("timm:clip", "tuned/model.safetensors"), expected)


@pytest.mark.parametrize(
    "name, aux_logits, transform_input",
    [
        ("googlenet", False, True),
        ("googlenet", True, False),
        ("googlenet.IMAGENET1K_V1", True, True),
        ("inception_v3", False, False),
    ],
)
def test_inception_arguments_are_inferred_from_the_weights(name, aux_logits, transform_input):
    options = {"aux_logits": aux_logits, "transform_input": transform_input, "init_weights": False}
    module = torchvision.models.get_model(name.partition(".")[0], num_classes=3, **options).eval()
    torch.save(module.state_dict(), "weights.pt")
    loaded = load_entry(f"torchvision:{name}", "weights.pt").model.net
    x = torch.rand(1, 3, 80, 80)
    assert loaded.transform_input == transform_input and torch.equal(loaded(x), module(x))


def test_vit_weights_get_the_size_and_preprocessing_of_their_version():
    module = torchvision.models.vit_b_16(image_size=384, num_classes=3)
    torch.save(module.half().state_dict(), "weights.pt")
    preset = torchvision.models.ViT_B_16_Weights.IMAGENET1K_SWAG_E2E_V1.transforms()
    entry = load_torchvision_model("vit_b_16", LoadOptions("", "Linf", Path("weights.pt")))
    x = torch.tensor(entry.preprocessing.apply(IMAGE))[None] / 255
    assert entry.model.net.image_size == 384
    assert torch.allclose(entry.model.normalise(x)[0], preset(IMAGE), atol=1e-5)
