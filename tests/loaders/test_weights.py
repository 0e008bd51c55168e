"""Finding weights in training checkpoints, and the errors for unreadable files."""

import collections
from pathlib import Path

import pytest
import torch
from safetensors.torch import save
from torch import nn

from helpers.synthetic import (
    build_linear_model,
)
from robvib import RobvibError
from robvib.loaders.weights import load_weights


class Hyperparameters(dict):
    pass


EXPECTED_WEIGHTS = build_linear_model().state_dict()

OTHER_WEIGHTS = {name: -tensor for name, tensor in EXPECTED_WEIGHTS.items()}


def add_prefix(prefix, weights):
    return {prefix + name: tensor for name, tensor in weights.items()}


def loads_expected_weights(path):
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 4))
    load_weights(model, Path(path))
    return torch.equal(model[1].weight, EXPECTED_WEIGHTS["1.weight"])


@pytest.mark.parametrize(
    "content",
    [
        {
            "state_dict": add_prefix("net.", EXPECTED_WEIGHTS) | {"loss.weight": torch.ones(4)},
            "hp": Hyperparameters(a=1),
        },
        torch.optim.swa_utils.AveragedModel(build_linear_model()).state_dict(),
        {
            "model": EXPECTED_WEIGHTS,
            "metrics": {"loss": torch.tensor(0.1)},
            "torch": torch.__version__,
        },
        {
            "model": EXPECTED_WEIGHTS,
            "history": collections.defaultdict(list, a=[collections.deque([1])]),
        },
    ],
)
def test_training_state_in_a_checkpoint_is_ignored(content):
    torch.save(content, "run#1.pt")
    assert loads_expected_weights("run#1.pt")


@pytest.mark.parametrize(
    "content, selector",
    [
        ({"model": OTHER_WEIGHTS, "ema": EXPECTED_WEIGHTS}, "ema"),
        ({"model": OTHER_WEIGHTS, "ema": {"module": EXPECTED_WEIGHTS, "decay": 0.9}}, "ema.module"),
        ({"model": OTHER_WEIGHTS, "ema": add_prefix("module.", EXPECTED_WEIGHTS)}, "ema"),
        (
            {
                "state_dict": add_prefix("net.", OTHER_WEIGHTS)
                | add_prefix("ema.", EXPECTED_WEIGHTS)
            },
            "state_dict.ema",
        ),
        (
            {"model": EXPECTED_WEIGHTS, "ema": {"shadow_params": list(OTHER_WEIGHTS.values())}},
            "model",
        ),
        ({"model": EXPECTED_WEIGHTS, "ema": build_linear_model()}, "model"),
    ],
)
def test_one_of_several_weight_sets_must_be_selected(content, selector):
    torch.save(content, "w.pt")
    with pytest.raises(RobvibError, match="several sets"):
        loads_expected_weights("w.pt")
    with pytest.raises(RobvibError, match="no weights called best"):
        loads_expected_weights("w.pt#best")
    assert loads_expected_weights(f"w.pt#{selector}")


def test_each_unreadable_file_format_has_a_specific_error():
    torch.save(EXPECTED_WEIGHTS, "new.pt")
    torch.save(EXPECTED_WEIGHTS, "old.pt", _use_new_zipfile_serialization=False)
    torch.save(build_linear_model(), "whole.pt")
    torch.save(EXPECTED_WEIGHTS | {"3.weight": torch.ones(4, 4)}, "deeper.pt")
    for content, message in [
        (Path("new.pt").read_bytes()[:900], "truncated"),
        (Path("old.pt").read_bytes(), "before 1.6"),
        (save(EXPECTED_WEIGHTS)[:-9], "truncated"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git-lfs"),
        (b"\n<!DOCTYPE html><title>404</title>", "web page"),
        (Path("whole.pt").read_bytes(), "whole pickled model"),
        (Path("deeper.pt").read_bytes(), "does not fit"),
    ]:
        Path("w.pt").write_bytes(content)
        with pytest.raises(RobvibError, match=message):
            loads_expected_weights("w.pt")
