"""Models and data with one channel, or with more than three."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.utils.data import TensorDataset

import robvib
from helpers.report_text import read_document
from helpers.synthetic import (
    Wrapped,
    build_linear_model,
    compute_boundary_distance,
    get_value,
    make_synthetic_data,
    make_synthetic_tensors,
    save_synthetic_data,
)
from robvib import RobvibError
from robvib.data import open_data
from robvib.data.arrays import to_images
from robvib.data.preprocessing import parse_preprocessing
from robvib.loaders.entry import ModelEntry
from robvib.loaders.inputs import adapt_input_size

GREY_IMAGES = np.random.RandomState(0).randint(256, size=(4, 8, 8), dtype=np.uint8)


def write_images(images, mode="L", suffix="png", labels=(0, 1, 0, 1)):
    for index, (pixels, label) in enumerate(zip(images, labels, strict=True)):
        path = Path("images", str(label), f"{index:02}.{suffix}")
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).convert(mode).save(path, lossless=True)
    return "images"


@pytest.mark.parametrize("crop_size", [4, 8])
def test_one_channel_preprocessing_decodes_rgb_files_to_one_channel(crop_size):
    directory = open_data(write_images(GREY_IMAGES, "RGB"))
    entry = ModelEntry(
        "model", "model", nn.Identity(), preprocessing=parse_preprocessing(f"Crop{crop_size}", 1)
    )
    entry = adapt_input_size(entry, directory, None, None)
    test = directory.build_dataset(entry.preprocessing).test
    crop = slice(4 - crop_size // 2, 4 + crop_size // 2)
    expected = GREY_IMAGES[[0, 2, 1, 3]][test.ids, None, crop, crop]
    assert np.array_equal(entry.model(test.pixels), expected)


def test_one_channel_preprocessing_converts_colour_arrays_inside_the_model():
    np.savez("rgb.npz", x_test=make_synthetic_data(4, shape=(3, 8, 8))[0], y_test=[0, 1, 0, 1])
    dataset = open_data("rgb.npz")
    entry = ModelEntry(
        "model", "model", nn.Identity(), preprocessing=parse_preprocessing("Crop8", 1)
    )
    actual = adapt_input_size(entry, dataset, None, None).model(dataset.test.x)
    luma = torch.einsum("nchw,c->nhw", dataset.test.x, torch.tensor([0.299, 0.587, 0.114]))
    assert actual.shape[1] == 1 and torch.allclose(actual[:, 0], luma, atol=1e-3)
    with pytest.raises(RobvibError, match="takes 6-channel images, but rgb has 3 channels"):
        adapt_input_size(
            replace(entry, preprocessing=parse_preprocessing("Crop8", 6)), dataset, None, None
        )


def test_image_files_cannot_supply_six_channels():
    with pytest.raises(RobvibError, match=r"takes 6 channels.*\.npz"):
        open_data(write_images(GREY_IMAGES)).build_dataset(parse_preprocessing("Crop4", 6))


X, Y = make_synthetic_data(20)
L2_EPS = 0.45


def compute_exact_accuracy(model, x, y, norm, eps):
    return 100 * (compute_boundary_distance(model, x, y, norm) > eps).double().mean().item()


def assert_exact_l2_result(model, dataset, **options):
    """On three equal channels, the same L2 budget would leave more images correct."""
    results = robvib.bench(model, dataset, attacks="audit", norm="L2", eps=L2_EPS, **options)
    expected = compute_exact_accuracy(
        build_linear_model(), *make_synthetic_tensors(20), "L2", L2_EPS
    )
    assert 0 < expected < 100 and get_value(results, "audit") == pytest.approx(expected)


@pytest.mark.parametrize(
    "mode, suffix",
    [("P", "gif"), ("P", "png"), ("RGB", "bmp"), ("RGBA", "png"), ("CMYK", "tif"), ("RGB", "webp")],
)
def test_one_channel_module_reads_grey_images_in_any_mode(mode, suffix):
    assert_exact_l2_result(build_linear_model(), write_images(X[:, 0], mode, suffix, Y))


def test_module_that_reshapes_channels_into_the_batch_gets_one_channel():
    model = Wrapped(build_linear_model(), before=lambda x: x.reshape(-1, 64))
    assert_exact_l2_result(model, write_images(X[:, 0], "RGB", labels=Y))


def test_fitted_defense_reads_grey_images_saved_as_rgb():
    defense = robvib.Baseline(arch="mlp", epochs=2).fit(X, Y)
    results = robvib.bench(defense, write_images(X[:, 0], "RGB", labels=Y), attacks="none")
    assert get_value(results, "clean") == pytest.approx(100 * (defense.predict(X) == Y).mean())


@pytest.mark.parametrize("source", ["L", "RGB", "array", "load_dataset"])
def test_one_channel_module_accepts_a_crop(source):
    padded = np.pad(X[:, 0], ((0, 0), (0, 0), (4, 4)))
    if source == "array":
        assert_exact_l2_result(build_linear_model(), (padded, Y), preprocess="Crop8")
    elif source == "load_dataset":
        dataset = robvib.load_dataset(write_images(padded, labels=Y), preprocess="Crop8")
        assert_exact_l2_result(build_linear_model(), dataset)
    else:
        assert_exact_l2_result(
            build_linear_model(), write_images(padded, source, labels=Y), preprocess="Crop8"
        )


def test_one_channel_module_is_audited_on_tensors_with_three_equal_channels():
    x, y = make_synthetic_tensors(20)
    actual = robvib.audit(build_linear_model(), x.repeat(1, 3, 1, 1), y, L2_EPS, "L2")
    expected = robvib.audit(build_linear_model(), x, y, L2_EPS, "L2")
    assert torch.equal(actual.adversarial, expected.adversarial.repeat(1, 3, 1, 1))


def test_colour_arrays_are_not_converted_for_a_module_of_unknown_channel_count():
    x, y = make_synthetic_tensors(20)
    x = x.repeat(1, 3, 1, 1)
    x[-1, 2] = 0
    with pytest.raises(RobvibError, match="fails on float32 images of shape 3 x 8 x 8"):
        robvib.audit(build_linear_model(), x, y, 0.1)


def test_rgb_module_keeps_three_channels_on_grey_images_saved_as_rgb():
    model = Wrapped(build_linear_model(), before=lambda x: x.mean(1))
    options = {"attacks": "audit", "eps": 0.5, "save_adversarial": True}
    robvib.bench(model, write_images(X[:, 0], "RGB", labels=Y), **options)
    (path,) = Path("results/adversarial").glob("*.npz")
    assert np.load(path)["x_adv"].shape[1:] == (3, 8, 8)


@pytest.mark.parametrize(
    "shape", [(2, 8, 8), (4, 8, 8), (4, 6, 40), (6, 8, 12), (6, 12, 8), (13, 8, 8), (103, 5, 5)]
)
def test_bands_are_read_from_either_end(shape):
    x, y = make_synthetic_data(8, shape=shape)
    for stored in (x, x.transpose(0, 2, 3, 1)):
        np.savez("bands.npz", x_test=stored, y_test=y)
        test = robvib.load_dataset("bands.npz").test
        assert np.array_equal(test.pixels, x[test.ids])


@pytest.mark.parametrize("shape", [(8, 8, 8), (103, 11, 9)])
def test_ambiguous_channel_axis_is_required(shape):
    x, y = make_synthetic_data(8, shape=shape)
    with pytest.raises(RobvibError, match=r"which axis.*channel_axis=1"):
        to_images(x)
    assert np.array_equal(to_images(torch.from_numpy(x)), x)
    np.savez("bands.npz", x_test=x.transpose(0, 2, 3, 1), y_test=y, channel_axis=-1)
    test = robvib.load_dataset("bands.npz").test
    assert np.array_equal(test.pixels, x[test.ids])
    np.savez("bands.npz", x_test=x, y_test=y, channel_axis=2)
    with pytest.raises(RobvibError, match="channel_axis must be 1, 3 or -1, got 2"):
        robvib.load_dataset("bands.npz")


@pytest.mark.parametrize("band_count", [2, 4, 6])
def test_audit_is_exact_on_multispectral_images(band_count):
    shape = (band_count, 8, 8)
    model, (x, y) = build_linear_model(shape=shape), make_synthetic_tensors(20, shape=shape)
    eps = compute_boundary_distance(model, x, y, "Linf").quantile(0.5).item()
    assert robvib.audit(model, TensorDataset(x, y), eps=eps).accuracy == 50


def test_multispectral_images_are_trained_on_and_reported():
    path = save_synthetic_data(Path("bands.npz"), 200, 20, shape=(6, 8, 8))
    results = robvib.bench("baseline", path, attacks="fgsm", eps=0.3, arch="cnn4", epochs=5)
    assert get_value(results, "clean") > 90 and get_value(results, "fgsm") < 10
    robvib.report("results")
    assert "data:image/png" in read_document("results/report.html")


def test_transparency_is_refused_in_image_files_and_pillow_images():
    pixels = np.stack([GREY_IMAGES] * 4, 3)
    with pytest.raises(RobvibError, match="transparent pixels"):
        robvib.bench(build_linear_model(2, (4, 8, 8)), write_images(pixels, "RGBA"), attacks="none")
    items = [(Image.fromarray(image), index % 2) for index, image in enumerate(pixels)]
    with pytest.raises(RobvibError, match="transparent pixels"):
        robvib.curve(build_linear_model(2, (4, 8, 8)), torch.utils.data.Subset(items, range(4)))


def test_each_band_has_its_own_normalisation():
    shape, mean = (6, 8, 8), torch.linspace(0.1, 0.6, 6)
    model = Wrapped(build_linear_model(shape=shape), before=lambda x: x + mean.view(-1, 1, 1))
    data, options = make_synthetic_tensors(20, shape=shape), {"attacks": "none", "std": 1}
    assert get_value(robvib.bench(model, data, mean=mean.tolist(), **options), "clean") == 100
    with pytest.raises(RobvibError, match="has 6 channels, so --mean and --std take 1 or 6"):
        robvib.bench(model, data, mean=[0.5] * 3, **options)
