"""Entries that are no classes or images, and file names that are not UTF-8."""

import os
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import robvib
from helpers.report_text import read_document
from helpers.synthetic import build_linear_model, get_value, make_synthetic_data

X, Y = make_synthetic_data(12)
NAMES = ["ant", "bee", "cat", "dog"]


def write_class_directories(root, class_names=NAMES, file_prefix=""):
    for index, (pixels, label) in enumerate(zip(X[:, 0], Y, strict=True)):
        path = Path(root, class_names[label], f"{file_prefix}{index:02}.png")
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(path)
    return Path(root)


@pytest.mark.parametrize(
    "class_names, entry",
    [
        (NAMES, "ant/@eaDir/00.png/SYNOPHOTO_THUMB_M.png"),
        (NAMES, "@eaDir/ant/thumbnail.png"),
        (NAMES, "#recycle/deleted.png"),
        (NAMES, "__pycache__/model.cpython-315.pyc"),
        (NAMES, "ant/00.png:Zone.Identifier"),
        (NAMES, "code/model.py"),
        (NAMES, "model.py"),
        (NAMES, "__pycache__/"),
        (NAMES, "results/"),
        (NAMES, "New folder (2)/"),
        ("0123", "backup/"),
        ([f"n0000000{index}" for index in range(4)], "backup/"),
    ],
)
def test_tool_entries_are_skipped(class_names, entry):
    root = write_class_directories("images", class_names)
    expected = robvib.load_dataset(root)
    (root / entry).parent.mkdir(parents=True, exist_ok=True)
    if entry.endswith("/"):
        (root / entry).mkdir()
    else:
        Image.fromarray(X[0, 0]).save(root / entry, "PNG")
    actual = robvib.load_dataset(root)
    assert (actual.labels, actual.test.fingerprint) == (expected.labels, expected.test.fingerprint)


def test_output_directory_among_the_classes_is_skipped():
    root = write_class_directories("images")
    robvib.bench(build_linear_model(), root, attacks="fgsm", eps=[0.1, 0.2], out=root / "benchmark")
    robvib.report(root / "benchmark")
    assert any((root / "benchmark").rglob("*.png"))
    assert robvib.load_dataset(root).labels == NAMES


@pytest.mark.parametrize("is_class", [True, False])
def test_empty_directory_is_a_class_only_if_the_model_has_an_output_for_it(is_class):
    root = write_class_directories("images")
    if is_class:
        for path in (root / "bee").iterdir():
            path.unlink()
    else:
        (root / "backup").mkdir()
    assert get_value(robvib.bench(build_linear_model(), root, attacks="none"), "clean") == 100


def test_latin_1_names_are_read():
    def encode(text):
        return os.fsdecode(text.encode("latin-1"))

    class_names = ["abeille", "bélier", "chèvre", "dingo"]
    root = write_class_directories(encode("données"), [*map(encode, class_names)], encode("é"))
    assert robvib.load_dataset(root).labels == class_names
    np.savez(encode("été.npz"), x_test=X, y_test=Y)
    for source, name in ((root, "données"), (encode("été.npz"), "été")):
        results = robvib.bench(build_linear_model(), source, attacks="fgsm", eps=0.3)
        assert get_value(results, "clean") == 100 and set(results.dataset) == {name}
    Path(encode("modèle.py")).write_text(
        "from helpers.synthetic import build_linear_model as linear"
    )
    torch.save(build_linear_model().state_dict(), encode("pondéré.pt"))
    results = robvib.bench(
        encode("modèle.py:linear"), root, weights=encode("pondéré.pt"), attacks="none"
    )
    assert set(results.defense) == {"modèle.py:linear"}
    robvib.report("results")
    assert "chèvre" in read_document("results/report.html")
