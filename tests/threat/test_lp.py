"""Projection, random starts, verification and the key of Lp threat models."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import minimize

from robvib.threat import LpThreatModel, random_point


@settings(derandomize=True, deadline=None, max_examples=40, database=None)
@given(st.sampled_from(["Linf", "L2", "L1"]), st.floats(0, 1), st.integers(0, 999))
def test_projection_and_random_starts_stay_within_eps(norm, eps, seed):
    torch.manual_seed(seed)
    threat, x = LpThreatModel(norm, eps), torch.rand(5, 3, 4, 4).round(decimals=1)
    projected = threat.build_projector(x)(x + 3 * torch.randn_like(x))
    assert threat.verify(x, projected).all() and threat.verify(x, random_point(norm, eps, x)).all()
    torch.testing.assert_close(threat.build_projector(x)(projected), projected)


@pytest.mark.parametrize("seed", range(3))
def test_the_l1_projection_is_the_nearest_point_that_a_solver_finds(seed):
    torch.manual_seed(seed)
    x = torch.rand(1, 1, 2, 3).round(decimals=1)
    candidate = x + torch.randn_like(x)
    start, point = x.flatten().double().numpy(), candidate.flatten().double().numpy()
    # In the perturbation's positive and negative components, the problem is smooth.
    nearest = minimize(
        lambda p: np.square(start + p[:6] - p[6:] - point).sum(),
        np.zeros(12),
        bounds=[(0, limit) for limit in (*(1 - start), *start)],
        constraints={"type": "ineq", "fun": lambda p: 0.9 - p.sum()},
        tol=1e-12,
    ).x
    actual = LpThreatModel("L1", 0.9).build_projector(x)(candidate).flatten()
    np.testing.assert_allclose(actual, start + nearest[:6] - nearest[6:], atol=1e-4)


def test_verify_rejects_excess_distance_out_of_range_pixels_and_nan():
    x = torch.full((4, 1, 2, 2), 0.95)
    x_adv = x + torch.tensor([-0.1, -0.101, 0.06, math.nan]).view(-1, 1, 1, 1)
    assert LpThreatModel("Linf", 0.1).verify(x, x_adv).tolist() == [True, False, False, False]


def test_the_key_keeps_the_spelling_that_seeds_attacks():
    assert LpThreatModel("Linf", 0.3).key == "Threat(norm='Linf', eps=0.3)"
