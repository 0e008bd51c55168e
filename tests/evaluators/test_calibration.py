"""Calibration metrics and out-of-distribution detection."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import log_loss

from helpers.metrics import get_row, run_metrics
from helpers.synthetic import (
    Wrapped,
    build_linear_model,
    get_value,
)


def test_ece_is_low_if_calibrated_and_high_if_overconfident():
    rng = np.random.RandomState(0)
    x = rng.rand(20_000, 1, 8, 8).astype("float32")
    probabilities = build_linear_model()(torch.from_numpy(x)).softmax(1).detach().double().numpy()
    probabilities /= probabilities.sum(1, keepdims=True)
    y = (rng.rand(20_000, 1) > probabilities.cumsum(1)[:, :3]).sum(1)
    np.savez("data.npz", x_test=x, y_test=y)
    results = run_metrics(build_linear_model(), "data.npz", "calibration")
    assert get_value(results, "clean", "ece") < 1
    assert get_value(results, "clean", "nll") == pytest.approx(log_loss(y, probabilities), abs=1e-4)
    brier = np.square(probabilities - np.eye(4)[y]).sum(1).mean()
    assert get_value(results, "clean", "brier") == pytest.approx(brier, abs=1e-4)
    assert "not applicable" in get_row(results, "clean", "ood_auroc").note
    sharpened = run_metrics(
        Wrapped(build_linear_model(), after=lambda z: 4 * z), "data.npz", "calibration"
    )
    assert get_value(sharpened, "clean", "ece") > 10
    assert list(pd.read_csv("results/data_calibration.csv").Method) == ["Sequential", "Wrapped"]
    assert Path("results/data_calibration.png").read_bytes().startswith(b"\x89PNG")


def test_entropy_detects_out_of_distribution_images(synthetic_file):
    np.savez("gray.npz", x_test=np.full((60, 8, 8), 0.5), y_test=np.arange(60) % 2)
    results = run_metrics(
        build_linear_model(),
        synthetic_file,
        "calibration",
        settings={"calibration.ood": "gray.npz"},
    )
    assert get_value(results, "clean", "ood_auroc") > 0.95
