"""Loading a user's model: weights files, normalization and class indices."""

import argparse
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import robvib
from helpers.synthetic import (
    Wrapped,
    build_linear_model,
    get_value,
    make_synthetic_data,
)
from robvib import RobvibError
from robvib.models.art import to_art

FACTORY = """
from torch import nn
def net():
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 4))
"""


def compute_clean_accuracy(model, data, **options):
    return get_value(robvib.bench(model, data, attacks="none", **options), "clean")


@pytest.mark.parametrize("file_format", ["safetensors", "flat", "nested and parallel"])
@pytest.mark.parametrize("spec", ["my_nets.py:net", "my_nets:net"])
def test_factory_loads_weights_file(file_format, spec, synthetic_file):
    Path("my_nets.py").write_text(FACTORY)
    weights, path = (
        build_linear_model().state_dict(),
        "w.safetensors" if file_format == "safetensors" else "w.pt",
    )
    if file_format == "safetensors":
        save_file(weights, path)
    else:
        nested = {"epoch": 3, "state_dict": {f"module.{k}": v for k, v in weights.items()}}
        nested |= {"best": np.float64(0.9), "curve": np.ones(3), "rng": np.random.get_state()}
        nested |= {"args": argparse.Namespace(lr=0.1, out=Path("runs"))}
        torch.save(weights if file_format == "flat" else nested, path)
    assert compute_clean_accuracy(spec, synthetic_file, weights=path) == 100


class PickledCall:
    def __reduce__(self):
        return Path("executed").touch, ()


@pytest.mark.parametrize(
    "content, cause",
    [
        (PickledCall(), "runs no pickled code"),
        (
            {"model": build_linear_model().state_dict(), "log": np.array([PickledCall()])},
            "runs no pickled code",
        ),
        ({"1.weight": np.zeros((4, 64)), "1.bias": np.zeros(4)}, "holds no weights"),
        ({"1.weight": torch.zeros(4, 64)}, "does not fit"),
        (
            {"model": build_linear_model().state_dict(), "ema": build_linear_model().state_dict()},
            "model, ema",
        ),
    ],
)
def test_invalid_weights_are_rejected_without_running_pickled_code(content, cause, synthetic_file):
    Path("nets.py").write_text(FACTORY)
    torch.save(content, "w.pt")
    with pytest.raises(RobvibError, match=cause):
        compute_clean_accuracy("nets.py:net", synthetic_file, weights="w.pt")
    assert not Path("executed").exists()


def test_normalization_comes_from_options_or_art_classifier(synthetic_file):
    # This model undoes a normalization, so it works only on normalized input.
    model = Wrapped(build_linear_model(), before=lambda x: 0.02 * x + 0.9)
    assert compute_clean_accuracy(model, synthetic_file) < 60
    assert (
        compute_clean_accuracy(model, synthetic_file, mean=0.9, std=0.02, name="normalized") == 100
    )
    classifier = to_art(model, (1, 8, 8), 4, torch.device("cpu"))
    classifier.set_params(clip_values=(0, 255), preprocessing=(0.9 * 255, 0.02 * 255))
    assert compute_clean_accuracy(classifier, synthetic_file) == 100


def test_test_set_without_a_named_class_keeps_class_indices():
    (x, y), names = make_synthetic_data(256, noise=0.05), np.array(["ant", "bee", "cat", "dog"])
    np.savez("all.npz", x_train=x, y_train=names[y], x_test=x, y_test=names[y])
    np.savez("some.npz", x_test=x[y != 1], y_test=names[y][y != 1])
    (path,) = robvib.train("baseline", "all.npz", epochs=6, settings={"batch_size": 32})
    assert compute_clean_accuracy(path, "some.npz") == 100
    result = robvib.audit(robvib.Defense.load(path), x[y != 0][:9], names[y][y != 0][:9], 0.001)
    assert result.clean_accuracy == 100
    with pytest.raises(RobvibError, match="names only 3 classes"):
        compute_clean_accuracy(build_linear_model(), "some.npz")
