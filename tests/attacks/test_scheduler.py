"""The schedulers: their configuration, the curve's stopping rule, and its choice of classes."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import robvib
from helpers.robust_net import load_robust_net
from helpers.synthetic import build_evaluated_model, load_digits
from robvib.attacks.curve import Curve
from robvib.attacks.scheduling.config import Schedule, SchedulerConfig
from robvib.attacks.scheduling.fixed_epsilon_objective import FixedEpsilonObjective
from robvib.attacks.scheduling.line_search import estimate_class_distances
from robvib.attacks.scheduling.minimum_norm_objective import MinimumNormObjective
from robvib.attacks.scheduling.minimum_norm_scheduler import MinimumNormScheduler
from robvib.attacks.scheduling.search import run_scheduler
from robvib.attacks.scheduling.state import SearchModels
from robvib.attacks.session import SearchSession
from robvib.threat import L2, LINF, LpThreatModel
from robvib.utils.passes import PASS_COUNTS
from robvib.utils.seeding import fork_seeded_rng


def build_linear_case(image_count=40):
    """Return an evaluated linear model with rows of unequal norms, its weights, and its images."""
    with fork_seeded_rng("model"):
        x, layer = 0.25 + torch.rand(image_count, 1, 8, 8) / 2, torch.nn.Linear(64, 10)
        layer.weight.data *= 0.3 + torch.rand(10, 1)
    module = torch.nn.Sequential(torch.nn.Flatten(), layer).requires_grad_(False)
    layer.bias -= module(x).mean(0)
    y = module(x).argmax(1)
    return build_evaluated_model(module, x, y), layer.weight, x, y


def test_scheduler_runs_only_the_configured_stages():
    model, _, x, y = build_linear_case()
    schedule = Schedule(initial=("run_initial_descent",), repeated=(), final=())
    config = replace(SchedulerConfig(), fixed_epsilon_schedule=schedule, initial_steps=7)
    objective = FixedEpsilonObjective(model, x, y, LpThreatModel("Linf", 0.02))
    assert model.reference_model.is_differentiable
    start = PASS_COUNTS["backward"]
    run_scheduler(objective, SearchModels(model.reference_model, model.reference_model), config)
    assert PASS_COUNTS["backward"] - start == 7 * 40


@pytest.mark.parametrize("norm, dual_order", [(LINF, 1), (L2, 2)])
def test_linearized_class_distances_of_a_linear_model_are_exact_at_any_point(norm, dual_order):
    model, weight, x, y = build_linear_case()
    classes = (y[:, None] + torch.arange(1, 10)) % 10
    logits, points = model.compute_logits(x), x.roll(1, 0).lerp(x, 0.8)
    slopes = (weight[y, None] - weight[classes]).norm(dual_order, dim=2)
    expected = (logits.gather(1, y[:, None]) - logits.gather(1, classes)) / slopes
    expected.scatter_(1, model.compute_logits(points).gather(1, classes).argmax(1, True), torch.inf)
    actual = estimate_class_distances(model.reference_model, x, y, norm, points, classes)
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("test_size, log_iqr", [(50, 1.0), (50, 0.1), (10_000, 1.0)])
def test_tolerance_is_2_percent_or_a_tenth_of_a_quartile_interval(test_size, log_iqr):
    model, _, x, y = build_linear_case(41)
    objective = MinimumNormObjective(model, x, y, LINF, session=SearchSession(test_size))
    objective.distances = 0.01 * torch.linspace(0, 2 * log_iqr, 41).exp()
    models = SearchModels(model.reference_model, model.reference_model)
    scheduler = MinimumNormScheduler(objective, models, SchedulerConfig())
    tolerance = scheduler.compute_tolerance(scheduler.config.max_interval_fraction)
    samples = np.random.default_rng(0).uniform(0, 2 * log_iqr, (1000, test_size))
    low, high = np.quantile(np.quantile(samples, 0.25, axis=1), [0.025, 0.975])
    expected = min(0.02, (high - low) / 10)
    assert tolerance * objective.compute_log_spread() == pytest.approx(expected, rel=0.1)


def test_curve_of_a_smooth_model_takes_at_most_40_gradients_an_image():
    model, _, x, y = build_linear_case(100)
    with fork_seeded_rng("test"):
        Curve().minimize_distance(model, x[:4], y[:4], LINF)
        start = PASS_COUNTS["backward"]
        Curve().minimize_distance(model, x, y, LINF)
    assert PASS_COUNTS["backward"] - start <= 40 * len(x)


def test_larger_test_set_is_searched_harder_and_the_slack_predicts_the_difference():
    test, module = load_digits().test[:40], load_robust_net()
    is_correct = module(test.x).argmax(1) == test.y
    x, y = test.x[is_correct], test.y[is_correct]
    model, results = build_evaluated_model(module, x, y), []
    for test_size in (len(x), 10_000):
        with SearchSession(test_size) as session, fork_seeded_rng("test"):
            proposal = Curve().minimize_distance(model, x, y, L2)
        log_distance = float((proposal.images - x).flatten(1).norm(dim=1).log().mean())
        results.append((session.pass_count, proposal.slack, log_distance))
    (short_passes, slack, short_log), (long_passes, long_slack, long_log) = results
    assert long_passes > 1.5 * short_passes and 0 < long_slack < slack < 0.04
    assert 0 < short_log - long_log < 1.5 * slack


def test_higher_effort_only_lowers_distances():
    test = load_digits().test[:12]
    first, second = (robvib.curve(load_robust_net(), test.x, test.y, effort=n) for n in (1, 2))
    assert (second.distances <= first.distances).all()
    assert second.distances.sum() < first.distances.sum()
