"""Significance tests between the ranked rows of a metric.

The test is paired if the records hold per-image terms whose mean is the metric's value. Otherwise
it rests on the values' confidence intervals, which ignore the pairing and so have less power.
"""

import math
from typing import NamedTuple

import numpy as np

from robvib import statistics
from robvib.leaderboards.analysis.metrics import MetricRanking, SeedRecords
from robvib.leaderboards.analysis.significance import (
    PairwiseTests,
    run_paired_tests,
    run_pairwise_tests,
)
from robvib.records import Figure
from robvib.records.record import MetricRecord


class MetricTests(NamedTuple):
    tests: PairwiseTests
    is_paired: bool


def compare_metric_rows(rows: dict[str, SeedRecords], ranking: MetricRanking) -> MetricTests:
    """Test the ranked rows by the column that ranks them."""
    ranks = {row.name: row.rank for row in ranking.rows if row.rank}
    values = {
        name: {
            record: each
            for record in rows[name].values()
            for each in record.figures
            if each.column == ranking.rank_column
        }
        for name in ranks
    }
    terms = {name: [_find_terms(*item) for item in values[name].items()] for name in ranks}
    keys = [set(each) for row in terms.values() for each in row]
    if not (shared := set.intersection(*keys) if keys else set()):
        figures = {name: [*row.values()] for name, row in values.items()}
        tests = run_pairwise_tests(ranks, lambda a, b: _compare_intervals(figures[a], figures[b]))
        return MetricTests(tests, is_paired=False)
    arrays = {name: np.array([each[min(shared)] for each in row]) for name, row in terms.items()}
    return MetricTests(run_paired_tests(ranks, arrays), is_paired=True)


def _find_terms(record: MetricRecord, metric_value: Figure) -> dict[str, np.ndarray]:
    """By name, each array with one entry for each test image whose mean is `metric_value`."""
    arrays = dict(record.arrays)
    if record.kind == "calibration" and arrays:
        arrays["ece"] = statistics.compute_ece_terms(arrays["confidence"], arrays["correct"])
    elif record.kind.startswith("corruption") and np.ndim(arrays.get("correct", 0)) == 2:
        # It has a row for each corruption and severity.
        arrays["correct"] = arrays["correct"].mean(0)
    assert metric_value.value is not None
    return {
        name: terms
        for name, array in arrays.items()
        if array.shape == (record.data.n,) and array.dtype.kind in "biuf"
        # The value may be in percent.
        for terms in (100 * array.astype(float), array.astype(float))
        if np.isfinite(terms).all() and math.isclose(terms.mean(), metric_value.value, rel_tol=1e-6)
    }


def _compare_intervals(*rows: list[Figure]) -> float:
    """Welch's t-test with the variance over seeds and that of the intervals; 1 without either."""
    values = [np.array([each.value for each in row], float) for row in rows]
    if not np.isfinite(np.concatenate(values)).all():
        return 1.0
    variances, sizes = [], []
    for row, seed_values in zip(rows, values, strict=True):
        bounds = np.array([(each.ci_low, each.ci_high) for each in row], float)
        # The longer side, because an interval can be asymmetric or clipped.
        half_width = np.abs(bounds - seed_values[:, None]).max(1).mean()
        if not np.isnan(half_width):
            variances.append((half_width / statistics.Z_95) ** 2)
            sizes.append(max(2, row[0].n))
        if len(row) > 1:
            variances.append(np.var(seed_values, ddof=1) / len(row))
            sizes.append(len(row))
        elif np.isnan(half_width):
            return 1.0
    if not 0 < sum(variances) < math.inf:
        return 1.0
    difference = values[0].mean() - values[1].mean()
    return statistics.compute_welch_p_value(difference, np.array(variances), np.array(sizes))
