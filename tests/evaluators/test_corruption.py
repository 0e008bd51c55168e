"""Accuracy on official and generated corruptions."""

import hashlib
import io
import tarfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import robvib
from helpers.metrics import run_metrics
from helpers.servers import serve_files
from helpers.synthetic import (
    build_linear_model,
    get_flags,
    get_value,
    make_synthetic_data,
    save_synthetic_data,
)
from robvib import RobvibError
from robvib.data import corruptions

CIFAR = (3, 32, 32)


def test_official_corruptions_download_and_are_read_by_severity(monkeypatch):
    x, y = make_synthetic_data(12, shape=CIFAR)
    misclassified = x[[np.flatnonzero(y == (label + 1) % 4)[0] for label in y]]
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as tar:
        # Misclassified: fog at severities 4 and 5, and saturate, which is not evaluated, at all.
        for name in (*corruptions.CORRUPTIONS, "saturate", "labels"):
            error_count = {"fog": 2, "saturate": 5}.get(name, 0)
            images = np.concatenate(
                [x] * (5 - error_count) + [misclassified] * error_count
            ).transpose(0, 2, 3, 1)
            np.save(f"{name}.npy", np.tile(y, 5).astype("uint8") if name == "labels" else images)
            tar.add(f"{name}.npy", f"CIFAR-10-C/{name}.npy")
    files, md5 = {"c.tar": archive.getvalue()}, hashlib.md5(archive.getvalue()).hexdigest()
    data = replace(
        robvib.load_dataset(save_synthetic_data("d.npz", 12, 12, shape=CIFAR)), name="cifar10"
    )

    def download_and_evaluate(truncated):
        with serve_files(files, truncated) as url:
            monkeypatch.setitem(corruptions.ARCHIVES, "cifar10", ("CIFAR-10-C", f"{url}c.tar", md5))
            return run_metrics(build_linear_model(shape=CIFAR), data, "corruption", n_test=10)

    with pytest.raises(RobvibError, match=r"unpack http.*into"):
        download_and_evaluate({"c.tar"})
    results = download_and_evaluate(())
    assert [get_value(results, f"corruption:fog:{s}") for s in range(1, 6)] == [100, 100, 100, 0, 0]
    assert get_value(results, "corruption:fog") == 60
    assert get_value(results, "corruption") == pytest.approx(100 * 73 / 75)
    assert get_value(results, "corruption:fog:5", "ece") > 99
    assert pd.read_csv("results/cifar10_corruption.csv").fog[0] == 60


def test_generated_corruptions_are_flagged_and_have_a_separate_leaderboard(synthetic_file):
    with pytest.raises(RobvibError, match="no official corruptions"):
        run_metrics(build_linear_model(), synthetic_file, "corruption")
    pytest.importorskip("imagecorruptions")
    settings = {"corruption.generated": True}
    results = run_metrics(
        build_linear_model(), synthetic_file, "corruption", settings=settings, n_test=8
    )
    assert 25 < get_value(results, "corruption_generated") < get_value(results, "clean")
    assert get_flags(results, "corruption_generated") == {"generated"}
    assert [path.name for path in Path("results").glob("*corruption*.csv")] == [
        "blobs_corruption_generated.csv"
    ]
