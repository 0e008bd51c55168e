"""The gradient and black-box optimizers, and the executor that runs them."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from helpers.synthetic import (
    Wrapped,
    build_evaluated_model,
    build_linear_model,
    compute_boundary_distance,
    make_synthetic_tensors,
)
from robvib.attacks.black_box.square import run_square_search, sample_square_masks
from robvib.attacks.optimizers.presets import MOMENTUM, PRESETS
from robvib.attacks.scheduling.config import SchedulerConfig
from robvib.attacks.scheduling.executor import SearchExecutor
from robvib.attacks.scheduling.fixed_epsilon_objective import FixedEpsilonObjective
from robvib.attacks.scheduling.state import SearchModels
from robvib.threat import LpThreatModel
from robvib.utils.seeding import fork_seeded_rng


def build_executor(module, x, y, threat):
    model = build_evaluated_model(module, x, y)
    models = SearchModels(model.reference_model, model.reference_model)
    return SearchExecutor(FixedEpsilonObjective(model, x, y, threat), models, SchedulerConfig())


def test_adaptive_steps_approach_an_interior_minimum_sooner_than_sign_steps():
    x, y = torch.full((8, 1, 8, 8), 0.5), torch.zeros(8, dtype=torch.long)

    def compute_logits(x):
        """The margin is quadratic in half of the pixels, linear in the others, and at least 1."""
        quadratic, linear = x.flatten(1).chunk(2, 1)
        margin = 1 + 30 * (quadratic - 0.53).square().sum(1) + 0.1 * (linear - 0.4).sum(1)
        return torch.stack([margin, 0 * margin], 1)

    module, excess = Wrapped(nn.Identity(), after=compute_logits), []
    for optimizer in (PRESETS["Linf"].restarts[0], MOMENTUM):
        executor = build_executor(module, x, y, LpThreatModel("Linf", 0.1))
        with fork_seeded_rng("start"):
            excess.append(executor.restart(torch.arange(8), optimizer, 10).mean() - 1)
    assert 0 <= excess[0] < 0.5 * excess[1]


def test_verification_restores_the_best_point_after_an_underestimated_loss():
    module, (x, y) = build_linear_model(2), make_synthetic_tensors(8, classes=2)
    executor, indices = build_executor(module, x, y, LpThreatModel("Linf", 0.001)), torch.arange(8)
    executor.restart(indices, PRESETS["Linf"].initial_descent, 3)
    executor.verify_best_points(indices)
    state = executor.state
    points, losses = state.best_points.clone(), state.best_losses.clone()
    state.best_points[:], state.best_losses[:] = x, 0
    executor.verify_best_points(indices)
    assert torch.equal(state.best_points, points) and torch.equal(state.best_losses, losses)


@settings(derandomize=True, deadline=None, max_examples=10, database=None)
@given(st.integers(1, 40), st.integers(1, 40))
def test_square_masks_are_complete_and_within_the_size_range(height, width):
    masks = sample_square_masks(torch.zeros(50, 3, height, width), 0.25, 0.5)[:, 0]
    heights, widths, side = masks.any(2).sum(1), masks.any(1).sum(1), min(height, width)
    assert torch.equal(heights, widths) and torch.equal(masks.sum((1, 2)), heights**2)
    assert heights.min() >= max(1, side / 4 - 0.5) and heights.max() <= max(1, side / 2 + 0.5)


def test_square_search_finds_l2_adversarial_examples():
    module, (x, y) = build_linear_model(), make_synthetic_tensors(30)
    threat = LpThreatModel("L2", 1.3 * compute_boundary_distance(module, x, y, "L2").max().item())
    model = build_evaluated_model(module, x, y)
    problem = FixedEpsilonObjective(model, x, y, threat).create_problem(torch.arange(30))
    with fork_seeded_rng("test"):
        points = run_square_search(model.reference_model, problem, x, 1000).points
    assert threat.verify(x, points).all() and (module(points).argmax(1) != y).all()
