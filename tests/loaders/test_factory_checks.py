"""`robvib check` on users' models."""

from pathlib import Path

import pytest
from torch import nn

import robvib
from helpers.synthetic import (
    Wrapped,
    build_linear_model,
    make_synthetic_tensors,
)
from robvib.nets.classifier import Normalize


@pytest.mark.parametrize(
    "head, expected_exit_code", [("nn.Softmax(1), nn.Dropout()", 0), ("nn.Threshold(1e9, 0)", 1)]
)
def test_check_fails_only_for_diagnostics_that_affect_results(
    head, expected_exit_code, synthetic_file, run
):
    Path("nets.py").write_text(
        "from helpers.synthetic import build_linear_model, nn\n"
        f"def net():\n    return nn.Sequential(build_linear_model(), {head})"
    )
    exit_code, stdout, _ = run(f"check --defense nets.py:net --dataset {synthetic_file}")
    assert exit_code == expected_exit_code and "no problems" not in stdout


def test_check_detects_a_missing_normalization_with_a_small_accuracy_loss():
    x, y = make_synthetic_tensors(128, shape=(3, 8, 8))
    normalize = Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    model = Wrapped(
        build_linear_model(shape=(3, 8, 8)), before=lambda x: x * normalize.std + normalize.mean
    )
    assert 0.9 < (model(x).argmax(1) == y).float().mean() < 0.98
    (diagnostics,) = robvib.check(model, (x, y)).values()
    assert "--mean 0.485,0.456,0.406" in diagnostics["normalisation"]
    assert robvib.check(nn.Sequential(normalize, model), (x, y)) == {"Sequential": {}}
