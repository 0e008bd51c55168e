"""Every file of `--save-adversarial png` is checked here with Pillow and the plain model."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

import robvib
from helpers.synthetic import (
    build_linear_model,
    build_stochastic_model,
    compute_boundary_distance,
    make_synthetic_data,
    make_synthetic_tensors,
)
from robvib.attacks.base import Attack
from robvib.evaluators.png_export import LOST_NOTE, OCCUPIED_NOTE, build_png_name

ORDERS = {"Linf": np.inf, "L2": 2, "L1": 1}


def read_listing(pattern="*"):
    (path,) = Path("results/adversarial").glob(f"{pattern}/files.csv")
    return path.parent, pd.read_csv(path)


def verify_files(model, x, y, norm="Linf", eps=np.inf):
    """Return the listing, after checking that it names exactly the files, all adversarial."""
    directory, listing = read_listing()
    written = listing.dropna(subset="png")
    assert sorted(path.name for path in directory.glob("*.png")) == sorted(written.png)
    for row in written.to_dict("records"):
        pixels = np.atleast_3d(Image.open(directory / row["png"])).transpose(2, 0, 1)
        image = torch.tensor(pixels) / 255
        assert model(image[None]).argmax() == row["adversarial_class"] != y[row["index"]]
        distance = (image - x[row["index"]]).norm(ORDERS[norm])
        assert distance == pytest.approx(row["distance"], rel=1e-4) and distance <= eps + 1e-6
    return listing


def test_budget_between_levels_keeps_exactly_the_examples_of_the_lower_level(monkeypatch, caplog):
    monkeypatch.setattr(Attack, "get_chunk_size", lambda *_: 50)
    caplog.set_level("INFO", "robvib")
    model, (x, y) = build_linear_model(2), make_synthetic_tensors(120, classes=2, noise=0.15)
    robvib.bench(model, (x, y), attacks="fgsm", eps="10.9/255", save_adversarial="png")
    listing = verify_files(model, x, y, eps=10.9 / 255)
    levels = 255 * compute_boundary_distance(model, x, y, "Linf")
    assert listing["index"].tolist() == np.flatnonzero((levels > 0) & (levels < 10.9)).tolist()
    is_lost = (levels > 10)[listing["index"].tolist()].tolist()
    assert (listing.note == LOST_NOTE).tolist() == is_lost and 0 < sum(is_lost) < len(is_lost)
    assert f"wrote {len(listing) - sum(is_lost)} of {len(listing)} adversarial" in caplog.text


@pytest.mark.parametrize(("norm", "eps"), [("L2", 0.4), ("L1", 2.0)])
def test_rounding_stays_inside_other_norms(norm, eps):
    shape = (3, 6, 4)
    model, (x, y) = build_linear_model(shape=shape), make_synthetic_tensors(24, shape=shape)
    robvib.bench(model, (x, y), attacks="audit", norm=norm, eps=eps, save_adversarial="png")
    listing = verify_files(model, x, y, norm, eps)
    assert listing.png.count() >= 0.8 * len(listing) > 3


def make_fragile_data(model):
    """Images on the 8-bit grid that are less than one grey level from the decision boundary."""
    x, y = make_synthetic_tensors(2000, classes=2, noise=0.3)
    levels = 255 * compute_boundary_distance(model, x, y, "Linf")
    indices = ((levels > 0.05) & (levels < 0.45)).nonzero()[:8, 0]
    return x[indices], y[indices]


def test_minimum_norm_example_below_one_level_is_saved_at_one_level():
    x, y = make_fragile_data(model := build_linear_model(2))
    robvib.bench(model, (x, y), attacks="curve", save_adversarial="png")
    assert (255 * robvib.read_images().distance < 0.5).all()
    assert (255 * verify_files(model, x, y).distance).tolist() == pytest.approx([1] * 8, rel=1e-4)


def test_budget_below_one_level_writes_no_file_and_says_why(caplog):
    caplog.set_level("INFO", "robvib")
    x, y = make_fragile_data(model := build_linear_model(2))
    robvib.bench(model, (x, y), attacks="fgsm", eps="0.9/255", save_adversarial="png")
    assert verify_files(model, x, y).png.count() == 0
    assert "wrote 0 of 8" in caplog.text and "below one grey level" in caplog.text


def test_stochastic_model_gets_files_that_fail_in_every_pass():
    x, y = make_synthetic_tensors(12)
    options = {"attacks": "fgsm", "eps": 0.2, "save_adversarial": "png"}
    robvib.bench(build_stochastic_model(level=0.02), (x, y), **options)
    directory, listing = read_listing()
    images = torch.tensor(np.stack([Image.open(directory / name) for name in listing.png])) / 255
    assert len(listing) == 12 and (build_linear_model()(images[:, None]).argmax(1) != y).all()


def test_files_are_named_after_their_sources_and_spare_edited_files(run):
    x, y = make_synthetic_data(8, classes=2)
    names = ["a.png", "a.bmp", "A.png", "=$(rm x) <b>.png", f"{'😀語' * 34}.png", "con.png"]
    for index, name in enumerate(names):
        (directory := Path("photos", ["cat", "dog"][y[index]])).mkdir(parents=True, exist_ok=True)
        Image.fromarray(x[index, 0]).save(directory / name)
    Path("model.py").write_text(
        "from helpers.synthetic import build_linear_model\nbuild = lambda: build_linear_model(2)"
    )
    command = "bench --defense model.py:build --dataset photos --attacks fgsm --save-adversarial"
    assert run(f"{command} --eps 0.2")[0] == 0
    assert {path.suffix for path in Path("results/adversarial").iterdir()} == {".npz"}
    assert run(f"{command} png --eps 0.2")[0] == 0
    directory, listing = read_listing()
    assert listing.png.str.lower().nunique() == 6 == len([*directory.glob("*.png")])
    row = listing[listing.file.str.endswith("a.bmp")].iloc[0]
    assert row.png == f"{row.label}_a-{row['index']}.png"
    (directory / row.png).write_text("annotated")
    assert run(f"{command} png --eps 0.2")[0] == 0
    assert (directory / row.png).read_text() == "annotated"
    assert read_listing()[1].note.dropna().tolist() == [OCCUPIED_NOTE]


@pytest.mark.parametrize("source", ["../../x.png", "𠮷" * 300, "con.x.png", "a\nb\\c", "-rf.png"])
def test_hostile_names_become_plain_file_names(source):
    name = build_png_name(source, 49999)
    assert name.removesuffix("-49999.png").replace("_", "").isalnum()
    Path(name).touch()


def test_unknown_formats_and_unsupported_channels_are_refused_first():
    data = make_synthetic_tensors(8, shape=(2, 8, 8))
    model = build_linear_model(shape=(2, 8, 8))
    with pytest.raises(robvib.RobvibError, match="1 or 3 channels"):
        robvib.bench(model, data, save_adversarial="png")
    with pytest.raises(robvib.RobvibError, match="format 'jpg'"):
        robvib.bench(model, data, save_adversarial="jpg")
    assert not Path("results").exists()
