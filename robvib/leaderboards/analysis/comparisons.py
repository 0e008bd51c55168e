"""Paired significance tests between ranked rows, by accuracy and by median distance."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from robvib import statistics
from robvib.leaderboards.analysis import rankings, seeds
from robvib.leaderboards.analysis.leaderboard import Leaderboard
from robvib.leaderboards.analysis.significance import (
    SIGNIFICANCE_LEVEL,
    PairwiseTests,
    run_paired_tests,
    run_pairwise_tests,
)
from robvib.records.accuracies import AccuracyResult
from robvib.records.curves import RobustnessCurve


@dataclass(frozen=True)
class Comparison:
    norm: str
    # None compares median distances, and a number compares the worst cases at that epsilon.
    eps: float | None
    # The higher-ranked row first.
    names: tuple[str, str]
    # The first minus the second, in percentage points or as a distance.
    difference: float
    p_value: float
    # Distinct trained models in each row. The seeds of a pretrained model vary only the attack.
    model_counts: list[int]
    # Whether the second row is directly below the first.
    is_adjacent: bool

    @property
    def is_significant(self) -> bool:
        return self.p_value < SIGNIFICANCE_LEVEL


def compare_rows(leaderboard: Leaderboard) -> list[Comparison]:
    """Compare all ranked rows at each ranking threat, and by median distance in each norm."""
    comparisons = []
    for norm, eps in [*leaderboard.ranking_threats, *((n, None) for n in leaderboard.curves)]:
        tests = compare_robustness(leaderboard, norm, eps)
        values, counts = {}, {}
        for name in tests.ranks:
            row: Sequence[seeds.SeedResult]
            if eps is None:
                row = curves = leaderboard.curves[norm][name]
                values[name] = rankings.average_medians(curves)
            else:
                row = accuracies = _select_worst_cases(leaderboard, name, norm, eps)
                values[name] = seeds.average_accuracies(accuracies)
            counts[name] = _count_models(leaderboard, name, seeds.collect_seeds(row))
        indices = {name: index for index, name in enumerate(tests.ranks)}
        for (first, second), p_value in tests.p_values.items():
            # Equal means can differ by rounding, and two infinite medians by NaN.
            is_ahead = values[first] > values[second] + 1e-12
            difference = values[first] - values[second] if is_ahead else 0.0
            fields = [counts[first], counts[second]], indices[second] == indices[first] + 1
            comparisons.append(Comparison(norm, eps, (first, second), difference, p_value, *fields))
    return comparisons


def _count_models(leaderboard: Leaderboard, name: str, selected_seeds: set[int]) -> int:
    """The number of distinct models among the `selected_seeds` of the row `name`."""
    models = (results.model for results in leaderboard.rows[name])
    return len({model.key for model in models if model.seed in selected_seeds})


def compare_robustness(leaderboard: Leaderboard, norm: str, eps: float | None) -> PairwiseTests:
    """Test the worst cases at `eps`, or the median distances if it is None."""
    if (norm, eps) not in leaderboard.test_cache:
        if eps is None:
            tests = _compare_medians(leaderboard, norm)
        else:
            ranks = rankings.compute_worst_case_ranks(leaderboard, norm, eps)
            rows = {name: _select_worst_cases(leaderboard, name, norm, eps) for name in ranks}
            tests = compare_accuracies(ranks, rows)
        leaderboard.test_cache[norm, eps] = tests
    return leaderboard.test_cache[norm, eps]


def _select_worst_cases(
    leaderboard: Leaderboard, name: str, norm: str, eps: float
) -> list[AccuracyResult]:
    return seeds.select_comparable_seeds(leaderboard.get_accuracies(name, "worst", norm, eps))


def compare_accuracies(
    ranks: dict[str, int], rows: Mapping[str, list[AccuracyResult]]
) -> PairwiseTests:
    """Test the rows of `ranks`, given the accuracy of each of their seeds."""
    correct = {name: np.array([each.correct for each in rows[name]], float) for name in ranks}
    return run_paired_tests(ranks, correct)


def _compare_medians(leaderboard: Leaderboard, norm: str) -> PairwiseTests:
    ranks, curves = rankings.compute_median_ranks(leaderboard, norm), leaderboard.curves[norm]

    def compute_p_value(larger: str, smaller: str) -> float:
        """The larger of the p-values with and without the search slack of the row `larger`."""
        p_value = _compute_median_p_value(curves[larger], curves[smaller])
        if not any(curve.slack for curve in curves[larger]):
            return p_value
        if floors[larger] <= rankings.average_medians(curves[smaller]) < np.inf:
            return 1.0
        return max(p_value, _compute_median_p_value(reduced[larger], curves[smaller]))

    reduced = {name: rankings.subtract_slack(curves[name]) for name in ranks}
    floors = {name: rankings.average_medians(reduced[name]) for name in ranks}
    return run_pairwise_tests(ranks, compute_p_value)


def _compute_median_p_value(*rows: list[RobustnessCurve]) -> float:
    # If the medians were equal, both rows would have the same accuracy at their midpoint.
    midpoint = min(sum(map(rankings.average_medians, rows)) / 2, np.finfo(float).max)
    first, second = (np.array([curve.evaluate_at(midpoint) for curve in row]) for row in rows)
    return statistics.compute_multi_seed_p_value(first, second)
