"""The defaults, initial points and module modes of adversarial training match the references."""

import pytest
import torch
from torch import nn

from helpers.synthetic import make_synthetic_tensors
from robvib.data.arrays import to_split
from robvib.threat import LpThreatModel
from robvib.training.objective import Batch
from robvib.training.recipe import Task
from robvib.utils.registry import DEFENSES

X, Y = make_synthetic_tensors(32)
THREATS = {"mnist": LpThreatModel("Linf", 0.3), "cifar": LpThreatModel("Linf", 8 / 255)}


def configure_defense(name, family="cifar", **settings):
    task = Task(to_split(X, Y)[0], None, [0, 1, 2, 3], family, THREATS[family])
    return DEFENSES.load(name)(device="cpu", **settings).configure(task)


def record_forward_calls(defense):
    """Return the input and the `training` flag of each forward pass in one training step."""
    net, calls = nn.Sequential(nn.Flatten(), nn.Linear(64, 4)), []
    net.register_forward_pre_hook(lambda net, inputs: calls.append((inputs[0], net.training)))
    defense.loss(net, Batch(X, Y, torch.arange(len(Y)), torch.tensor(1.0)))
    return calls


@pytest.mark.parametrize(
    "name, family, overrides, expected",
    [
        ("trades", "mnist", {}, {"consistency": 1, "steps": 40, "step_size": 0.01, "ramp": 0}),
        ("trades", "cifar", {}, {"consistency": 6, "steps": 10, "step_size": 0.007}),
        ("trades", "cifar", {"norm": "L2", "eps": 0.5}, {"step_size": 0.1}),
        ("trades", "mnist", {"steps": 4, "eps": 0.15}, {"step_size": 0.05}),
        ("mart", "cifar", {}, {"consistency": 5, "steps": 10, "step_size": 0.007}),
    ],
)
def test_defaults_match_reference_code(name, family, overrides, expected):
    settings = configure_defense(name, family, **overrides).get_used_settings()
    assert {key: settings[key] for key in expected} == expected


@pytest.mark.parametrize("name", ["trades", "mart"])
def test_attack_starts_near_clean_image_and_runs_in_eval_mode(name):
    calls = record_forward_calls(configure_defense(name))
    steps = [(x, training) for x, training in calls if x.requires_grad]
    assert float((steps[0][0].detach() - X).std()) == pytest.approx(0.001, rel=0.1)
    assert len(steps) == 10 and not any(training for _, training in steps)
    assert calls[-1][1] and calls[-2][1]


def test_nfgsm_attacks_in_training_mode():
    assert [training for _, training in record_forward_calls(configure_defense("nfgsm"))] == [
        True,
        True,
    ]


def test_trades_first_step_is_the_same_in_bfloat16():
    def compute_x_adv(use_bfloat16):
        with torch.random.fork_rng([]), torch.autocast("cpu", enabled=use_bfloat16):
            torch.manual_seed(0)
            return record_forward_calls(configure_defense("trades", steps=1))[-1][0]

    assert (compute_x_adv(True) == compute_x_adv(False)).float().mean() > 0.99
