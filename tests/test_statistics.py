"""Confidence intervals and tests, against closed forms, SciPy and scikit-learn."""

import numpy as np
import pytest
from scipy.stats import quantile_test
from sklearn.metrics import roc_auc_score

from robvib import statistics


def test_median_interval_matches_scipy_and_accepts_infinite_distances():
    values = np.random.RandomState(0).rand(101)
    expected = quantile_test(values).confidence_interval()
    assert statistics.estimate_median(values) == (np.median(values), expected.low, expected.high)
    assert statistics.estimate_median(np.array([1, np.inf, np.inf])) == (np.inf, 0, np.inf)


def test_percent_gives_the_wilson_interval():
    estimate = statistics.percent(np.arange(100) < 81)
    assert estimate == pytest.approx((81, 72.22, 87.49), abs=0.01)


def test_ece_is_near_zero_when_calibrated_and_equals_a_known_gap():
    generator = np.random.RandomState(0)
    confidence = generator.uniform(0.3, 1, 100_000)
    assert statistics.estimate_ece(confidence, generator.rand(100_000) < confidence)[0] < 0.7
    # Two bins that err in opposite directions must not cancel.
    confidence, correct = np.repeat([0.9, 0.6], 10), np.r_[np.arange(10) < 7, np.arange(10) < 8]
    assert statistics.estimate_ece(confidence, correct)[0] == pytest.approx(20)


def test_auc_matches_scikit_learn_with_ties_and_its_interval_covers():
    generator = np.random.RandomState(0)
    positive, negative = generator.randint(1, 6, 300), generator.randint(0, 5, 60)
    expected = roc_auc_score(np.arange(360) < 300, np.r_[positive, negative])
    assert statistics.estimate_auc(positive, negative)[0] == pytest.approx(expected)
    intervals = [
        statistics.estimate_auc(generator.randn(250), generator.randn(50)) for _ in range(200)
    ]
    assert 0.9 < np.mean([low <= 0.5 <= high for _, low, high in intervals]) < 1


def test_tied_scores_do_not_hide_true_positives():
    # Half of the members tie with 2% of the non-members: splitting the tie gives 25% at 1%.
    members, non_members = np.arange(1000) < 500, np.arange(1000) < 20
    value, low, high = statistics.estimate_tpr_at_fpr(members * 1.0, non_members * 1.0, 0.01)
    assert value == pytest.approx(25) and low < 20 and high > 30


def test_paired_p_value_is_the_exact_mcnemar_test():
    first, second = np.r_[np.ones(8), np.ones(90)], np.r_[np.zeros(8), np.ones(90)]
    assert statistics.compute_paired_p_value(first, second) == pytest.approx(2 / 2**8)
    assert statistics.compute_paired_p_value(first, first) == 1
