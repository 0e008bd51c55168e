"""Evaluation works in the caller's modes and wrappers, and restores the model afterwards."""

import random

import numpy as np
import pytest
import torch
from torch import nn

import robvib
from helpers.synthetic import (
    Wrapped,
    build_linear_model,
    build_stochastic_model,
    get_value,
    make_synthetic_tensors,
)


@pytest.mark.parametrize("is_stochastic", [False, True])
def test_evaluation_restores_model_and_global_generators(is_stochastic, synthetic_file):
    model = nn.Sequential(
        nn.BatchNorm2d(1), build_stochastic_model() if is_stochastic else build_linear_model()
    ).train()
    model[1].eval()
    model[0].bias.requires_grad_(False)

    def capture_state():
        return (
            [layer.training for layer in model.modules()],
            [(p.requires_grad, p.grad, p.dtype) for p in model.parameters()],
            [tensor.tolist() for tensor in model.state_dict().values()],
            (torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()),
        )

    before = capture_state()
    with torch.no_grad():
        attacks = "fgsm,pgd,cw,autoattack,audit"
        results = robvib.bench(model, synthetic_file, attacks=attacks, eps=0.3, l2_eps=2, n_test=8)
        robvib.audit(model, *make_synthetic_tensors(8), 0.3)
    assert capture_state() == before and get_value(results, "worst", norm="Linf") == 0


def test_audit_runs_in_inference_mode():
    model = build_linear_model()
    with torch.inference_mode():
        result = robvib.audit(model, *make_synthetic_tensors(20), 0.2)
    assert result.accuracy == 0 and not result.flags


@pytest.mark.parametrize(
    "wrap",
    [
        lambda model: torch.compile(model, backend="eager"),
        lambda model: Wrapped(model, after=torch.squeeze),
        nn.DataParallel,
    ],
)
def test_common_wrappers_preserve_results(wrap, synthetic_file):
    options = {"attacks": "pgd,audit", "eps": 0.07, "n_test": 9, "device": "cpu"}
    expected, actual = (
        robvib.bench(model, synthetic_file, name=name, **options).value.tolist()
        for name, model in {
            "unwrapped": build_linear_model(),
            "wrapped": wrap(build_linear_model()),
        }.items()
    )
    assert expected == actual
