"""PyTorch data sets and loaders give the same results and errors as tensors."""

import pickle
import tempfile

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, SubsetRandomSampler, TensorDataset

import robvib
from helpers.synthetic import (
    build_linear_model,
    get_value,
    make_synthetic_tensors,
)
from robvib import RobvibError
from robvib.data import torch_data

EPS = 0.07


def test_a_shuffling_loader_gives_what_its_tensors_give_and_leaves_no_file(tmp_path, monkeypatch):
    x, y = make_synthetic_tensors(30)
    # The first batches are 8-bit levels, and the later ones are not.
    x[:16], x[16:] = (x[:16] * 255).round() / 255, 0.999 * x[16:]
    expected = robvib.audit(build_linear_model(), x, y, EPS)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(torch_data, "MAX_CHUNK_VALUES", 100)
    data = TensorDataset(x, y)
    for source in (data, DataLoader(data, 8, shuffle=True, drop_last=True)):
        actual = robvib.audit(build_linear_model(), source, eps=EPS)
        assert torch.equal(actual.adversarial, expected.adversarial)
    assert not list(tmp_path.iterdir())
    subset_loader = DataLoader(data, 4, sampler=SubsetRandomSampler(range(10, 20)))
    np.testing.assert_array_equal(
        robvib.curve(build_linear_model(), subset_loader).distances,
        robvib.curve(build_linear_model(), x[10:20], y[10:20]).distances,
    )
    results = [
        robvib.bench(build_linear_model(), d, attacks="fgsm", eps=EPS)
        for d in (subset_loader, (x[10:20], y[10:20]))
    ]
    assert results[0].equals(results[1]) and get_value(results[0], "clean") == 100


def test_streamed_images_reach_another_worker_as_a_file(tmp_path):
    x, y = make_synthetic_tensors(200)
    split, _ = torch_data.read_split(TensorDataset(x, y), tmp_path)
    pickled = pickle.dumps(split)
    assert len(pickled) < x.nbytes / 4 and torch.equal(pickle.loads(pickled).x, x)


@pytest.mark.parametrize("scale, shift, message", [(4, -2, "looks normalised"), (300, 0, "white")])
def test_a_loader_gets_the_same_range_errors_as_arrays(scale, shift, message):
    x, y = make_synthetic_tensors(30)
    with pytest.raises(RobvibError, match=message):
        robvib.curve(build_linear_model(), DataLoader(TensorDataset(scale * x + shift, y), 8))
