"""The similarity of a layer's weights before and after retraining."""

from pathlib import Path

import pandas as pd
import torch

from robvib.pipeline.studies.stability import compute_unit_cosines


def test_retrained_layers_start_from_new_weights(run, synthetic_file):
    before = torch.tensor([[1.0, 0], [1, 1]])
    assert compute_unit_cosines(before, torch.tensor([[5.0, 0], [1, -1]])).tolist() == [1, 0]
    code, out, _ = run("stability --seeds 2 --epochs 2 --dataset", synthetic_file)
    table = pd.read_csv("results/blobs_stability.csv")
    assert code == 0 and "Layer 6" in out and Path("results/blobs_stability.png").exists()
    # A warm start would give nearly 1.
    assert all(-0.2 < float(table[f"Layer {k}"][0].split()[0]) < 0.9 for k in range(1, 7))
