"""Hashing a model installs a profile function, which must not disturb a user's profiler."""

import torch

import robvib
from helpers.synthetic import build_linear_model, get_value, make_synthetic_tensors


def test_bench_runs_under_the_pytorch_profiler_with_stack_tracing():
    with torch.profiler.profile(with_stack=True):
        results = robvib.bench(build_linear_model(), make_synthetic_tensors(20), attacks="none")
    assert get_value(results, "clean") == 100
