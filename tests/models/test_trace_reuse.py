"""A trace that is recorded once and replayed gives the same random numbers on every call."""

import numpy as np
import torch

from helpers.synthetic import (
    Wrapped,
    build_linear_model,
    build_stochastic_model,
    make_synthetic_tensors,
)
from robvib.models.gradients.bpda import BPDAConfig, BPDAModel, can_reuse_trace
from robvib.utils.seeding import fork_seeded_rng


def test_recording_a_reused_trace_does_not_advance_the_rng():
    model = BPDAModel(build_stochastic_model(), BPDAConfig(4), reuse_traces=True)
    x, outputs = make_synthetic_tensors(8)[0], []
    for _ in range(2):
        with fork_seeded_rng("noise"):
            outputs.append(model(x))
    assert torch.equal(*outputs)


def test_trace_is_reusable_only_if_it_draws_the_noise():
    def add_numpy_noise(x):
        return x + torch.from_numpy(np.random.rand(*x.shape)).float()

    x = make_synthetic_tensors(8)[0]
    assert can_reuse_trace(build_stochastic_model(), BPDAConfig(4), x)
    assert not can_reuse_trace(Wrapped(build_linear_model(), add_numpy_noise), BPDAConfig(4), x)
