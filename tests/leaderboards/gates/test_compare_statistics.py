"""The intervals of `compare` hold their level, and detect what they should."""

import numpy as np
import pytest

from helpers.release_builder import EPS, ReleaseBuilder, draw_distances, weaken_images
from robvib import statistics
from robvib.leaderboards.gates import changes
from robvib.leaderboards.gates.comparison import Limits, estimate_changes
from robvib.leaderboards.gates.pairing import RowPair
from robvib.leaderboards.gates.rows import group_rows
from robvib.records.model_results import group_records

STOCHASTIC = {"draws": {"draws": 1, "selection": 8, "scoring": 8}}


def estimate(*builder_pairs, tolerance=0, distance_tolerance=0):
    """Return the changes of `robvib.compare`, without its files."""
    samples = []
    for builders in builder_pairs:
        old, new = (group_rows(group_records(each.records))[0] for each in builders)
        pair = RowPair(old, new, np.arange(old.data.n), np.arange(old.data.n))
        samples += changes.collect_samples(pair, changes.select_threats(pair, ()))
    return estimate_changes(samples, Limits(tolerance, distance_tolerance, 50))[0]


def get_verdicts(*arguments, **options):
    return {
        change.samples.metric.name: change.verdict for change in estimate(*arguments, **options)
    }


def build_release(distances, slack=0.0):
    return ReleaseBuilder(distances, has_ids=False).add_curve(slack).add_attack()


def draw_equal_models(seed, noise):
    """Two models with one distribution of distances, which agree on the difficult images."""
    random = np.random.default_rng(seed)
    scores = np.sqrt(1 - noise**2) * random.normal(size=200) + noise * random.normal(size=(2, 200))
    return 0.13 * np.exp(0.5 * scores) * (scores > -1.3)


def test_at_most_17_of_200_pairs_of_equally_robust_models_are_regressions():
    regression_count = 0
    for seed in range(200):
        distances = draw_equal_models(seed, noise=(0.1, 0.3, 0.6, 1)[seed % 4])
        verdicts = get_verdicts([*map(build_release, distances)])
        assert len(verdicts) == 3
        regression_count += "regression" in verdicts.values()
    assert regression_count <= 17


def test_the_error_rate_is_shared_among_models_and_threats():
    # 10 lost images and 1 gained are significant among 3 tests, and not among 24.
    old = np.r_[np.full(150, 1.0), np.full(50, 0.07)]
    new = np.r_[np.full(11, 0.07), old[11:-1], 1.0]
    assert get_verdicts([build_release(old), build_release(new)])["worst_case"] == "regression"
    pair = [build_release(each).add_attack(eps=0.05, is_ranked=False) for each in (old, new)]
    verdicts = [change.verdict for change in estimate(*[pair] * 6)]
    assert verdicts == ["not_significant"] * 24


@pytest.mark.parametrize("seed", range(5))
def test_20_newly_failing_images_among_200_are_a_regression(seed):
    old = draw_distances(seed)
    new, _ = weaken_images(old * np.random.default_rng(seed).lognormal(0, 0.05, 200))
    assert get_verdicts([build_release(old), build_release(new)])["worst_case"] == "regression"
    assert get_verdicts([build_release(new), build_release(old)])["worst_case"] == "improvement"


def test_without_a_budget_a_loss_that_leaves_the_median_unchanged_is_a_regression():
    def build_curve(distances):
        return ReleaseBuilder(distances, has_ids=False).add_curve()

    # The clean accuracy is under 50%, so both medians are 0.
    old = draw_distances() * (np.arange(200) % 5 < 2)
    pair = [build_curve(old), build_curve(0.6 * old)]
    verdicts = get_verdicts(pair)
    assert (verdicts["median_distance"], verdicts["worst_case"]) == (
        "not_significant",
        "regression",
    )
    assert get_verdicts(pair, distance_tolerance=40)["worst_case"] == "tolerated"


def test_a_budget_that_breaks_both_models_is_joined_by_a_smaller_one():
    old = draw_distances() / 10
    new = np.where(old < np.quantile(old, 0.45), old / 100, old)
    _, derived, median = estimate([build_release(old), build_release(new)])[1:]
    assert (derived.verdict, median.verdict) == ("regression", "not_significant")


def test_the_verdict_agrees_with_the_interval_at_any_tolerance():
    old = draw_distances()
    pair = [build_release(old), build_release(0.7 * old)]
    _, accuracy, median = estimate(pair)
    assert median.estimate[0] == pytest.approx(-0.3 * np.median(old))
    assert accuracy.estimate[0] == pytest.approx(
        100 * np.mean(0.7 * old > EPS) - 100 * np.mean(old > EPS)
    )
    for factor, expected in ((0.99, "regression"), (1.01, "tolerated")):
        points, percent = -accuracy.estimate[2], -100 * median.estimate[2] / np.median(old)
        verdicts = get_verdicts(
            pair, tolerance=factor * points, distance_tolerance=factor * percent
        )
        assert verdicts["worst_case"] == verdicts["median_distance"] == expected


@pytest.mark.parametrize(("slack", "expected"), [(0, "regression"), (0.05, "tolerated")])
def test_a_difference_within_the_search_slack_is_no_regression(slack, expected):
    distances = draw_distances(count=5000)
    old = ReleaseBuilder(distances, has_ids=False).add_curve(slack)
    new = build_release(0.96 * distances, slack)
    verdicts = get_verdicts([old, new])
    assert verdicts["worst_case"] == verdicts["median_distance"] == expected
    assert ("improvement" in get_verdicts([new, old]).values()) == (not slack)


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        (np.inf, np.inf, "not_significant"),
        (np.inf, 0.2, "regression"),
        (0, 0, "not_significant"),
        (0.2, np.inf, "improvement"),
        (0.2, 0, "regression"),
    ],
)
def test_infinite_and_zero_medians_have_a_verdict(old, new, expected):
    *_, median = estimate([build_release(np.full(30, each)) for each in (old, new)])
    assert median.verdict == expected and not np.isnan(median.estimate).any()


@pytest.mark.parametrize(("factor", "expected"), [(1, "not_significant"), (0.7, "regression")])
def test_stochastic_models_on_different_grids_are_compared(factor, expected):
    distances = draw_distances()
    old = ReleaseBuilder(distances, **STOCHASTIC).add_grid()
    new = ReleaseBuilder(factor * distances, **STOCHASTIC).add_grid((0.15, 0.4, 0.6, 0.8, 1))
    # Without an audit, OLD's accuracy is read from its grid.
    assert get_verdicts([old, new.add_attack()])["median_distance"] == expected
    verdicts = get_verdicts([old.add_attack(), new])
    assert verdicts["worst_case"] == verdicts["median_distance"] == expected


def test_the_interval_of_a_paired_difference_is_bonett_and_prices():
    first, second = np.zeros((2, 1000))
    first[:30], second[30:40] = 1, 1
    gained, lost = 31 / 1002, 11 / 1002
    half_width = 1.96 * np.sqrt((gained + lost - (gained - lost) ** 2) / 1002)
    expected = 2, 100 * (gained - lost - half_width), 100 * (gained - lost + half_width)
    actual = statistics.estimate_paired_difference(first, second, 0.95)
    assert actual == pytest.approx(expected, abs=0.003)
