"""Point estimates with 95% confidence intervals, and significance tests.

An `Estimate` is (value, lower bound, upper bound). Arrays have shape (n,), with one entry for each
image, unless a docstring says otherwise.
"""

import math
from functools import cache

import numpy as np
lazy from scipy import special, stats
lazy from sklearn.metrics import roc_curve

Estimate = tuple[float, float, float]
ECE_BINS = 15
Z_95 = 1.959963984540054


@cache
def compute_wilson_interval(successes: int, count: int) -> tuple[float, float]:
    """Return the Wilson score interval of `successes / count`, as fractions."""
    interval = stats.binomtest(successes, count).proportion_ci(method="wilson")
    return float(interval.low), float(interval.high)


def percent(correct: np.ndarray) -> Estimate:
    """Estimate the mean of `correct` in percent. Fractional entries give a wider interval."""
    total, count = float(correct.sum(dtype=np.float64)), len(correct)
    low, _ = compute_wilson_interval(math.floor(total), count)
    _, high = compute_wilson_interval(math.ceil(total), count)
    return 100 * total / count, 100 * low, 100 * high


def compute_percent_intervals(percents: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the lower and upper bounds of `percent` for each of `percents` of `count` images."""
    successes = np.round(percents * count / 100, 6)
    low = stats.binomtest(np.floor(successes), count).proportion_ci(method="wilson").low
    high = stats.binomtest(np.ceil(successes), count).proportion_ci(method="wilson").high
    return 100 * low, 100 * high


def build_normal_estimate(
    value: float, std_error: float, low: float = 0.0, high: float = math.inf
) -> Estimate:
    """Return `value` with its normal interval, clipped to [`low`, `high`]."""
    return value, max(low, value - Z_95 * std_error), min(high, value + Z_95 * std_error)


def estimate_mean(values: np.ndarray, high: float = math.inf) -> Estimate:
    """Estimate the mean of `values`, with a normal interval clipped to [0, `high`]."""
    std_error = float(stats.sem(values)) if len(values) > 1 else math.inf
    return build_normal_estimate(float(values.mean(dtype=np.float64)), std_error, high=high)


@cache
def compute_prediction_factor(count: int, probability: float) -> float:
    """Return the one-sided prediction bound of a normal distribution, in standard deviations.

    A new sample exceeds the mean of `count` samples by this much with `probability`.
    """
    return float(stats.t.isf(probability, count - 1)) * math.sqrt(1 + 1 / count)


def assign_confidence_bins(confidence: np.ndarray) -> np.ndarray:
    """Return the index of each confidence among `ECE_BINS` equal-width bins of (0, 1]."""
    return np.clip(np.ceil(confidence.astype(float) * ECE_BINS).astype(int) - 1, 0, ECE_BINS - 1)


def compute_ece_terms(confidence: np.ndarray, correct: np.ndarray) -> np.ndarray:
    """Return per-image terms in percent. With each bin's sign fixed, the ECE is their mean."""
    bins, residuals = assign_confidence_bins(confidence), confidence.astype(float) - correct
    return 100 * residuals * np.sign(np.bincount(bins, residuals))[bins]


def estimate_ece(confidence: np.ndarray, correct: np.ndarray) -> Estimate:
    """Estimate the expected calibration error in percent (Guo et al., 2017)."""
    return estimate_mean(compute_ece_terms(confidence, correct), high=100)


def estimate_auc(positive: np.ndarray, negative: np.ndarray) -> Estimate:
    """Estimate the ROC AUC of two sets of scores, with Hanley and McNeil's (1982) interval."""
    m, n = len(positive), len(negative)
    area = float(stats.mannwhitneyu(positive, negative, method="asymptotic").statistic) / (m * n)
    q1, q2 = area / (2 - area), 2 * area**2 / (1 + area)
    variance = (area * (1 - area) + (m - 1) * (q1 - area**2) + (n - 1) * (q2 - area**2)) / (m * n)
    return build_normal_estimate(area, math.sqrt(max(variance, 0)), high=1)


def compute_roc_curve(
    positive: np.ndarray, negative: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the false-positive rates, true-positive rates and thresholds of two score sets."""
    labels = np.r_[np.ones(len(positive)), np.zeros(len(negative))]
    return roc_curve(labels, np.r_[positive, negative])


def estimate_tpr_at_fpr(positive: np.ndarray, negative: np.ndarray, fpr: float) -> Estimate:
    """Estimate the true-positive rate in percent at the false-positive rate `fpr`, a fraction.

    Ties are broken at random, and the interval includes the sampling error of the threshold.
    """
    fpr_values, tpr_values, _ = compute_roc_curve(positive, negative)
    rates = (fpr, *compute_wilson_interval(round(fpr * len(negative)), len(negative)))
    value, low, high = (float(np.interp(rate, fpr_values, tpr_values)) for rate in rates)
    low, _ = compute_wilson_interval(math.floor(low * len(positive)), len(positive))
    _, high = compute_wilson_interval(math.ceil(high * len(positive)), len(positive))
    return 100 * value, 100 * low, 100 * high


def compute_paired_p_value(first: np.ndarray, second: np.ndarray) -> float:
    """Return the p-value of McNemar's exact test, or of a paired t-test for fractional entries."""
    difference = first.astype(float) - second
    changed = difference[difference != 0]
    if not len(changed):
        return 1.0
    # A leaderboard tests every pair of rows, and `scipy.stats` takes a millisecond for each.
    if not np.ptp(np.abs(changed)):
        minority_count = min((changed > 0).sum(), (changed < 0).sum())
        return min(1.0, 2 * float(special.bdtr(minority_count, len(changed), 0.5)))
    t_statistic = abs(difference.mean()) / difference.std(ddof=1) * math.sqrt(len(difference))
    # No permutation of the signs gives less, and with few differing images the t-test would.
    minimum = 0.5 ** (len(changed) - 1)
    return max(minimum, 2 * float(special.stdtr(len(difference) - 1, -t_statistic)))


def compute_multi_seed_p_value(first: np.ndarray, second: np.ndarray) -> float:
    """Return the p-value for equal means of two arrays of shape (seeds, n) on the same images.

    This is Welch's t-test over seeds, with a third variance term for the sampling of the images.
    """
    means = first.mean(0), second.mean(0)
    image_p_value, difference = compute_paired_p_value(*means), means[0] - means[1]
    if len(first) == len(second) == 1:
        return image_p_value
    samples = [each for each in (first.mean(1), second.mean(1), difference) if len(each) > 1]
    variances = np.array([np.var(each, ddof=1) / len(each) for each in samples])
    if not variances.any():
        return image_p_value
    sample_sizes = np.array([len(each) for each in samples])
    # With few differing images, the exact test is the stricter one.
    return max(image_p_value, compute_welch_p_value(difference.mean(), variances, sample_sizes))


def compute_welch_p_value(difference: float, variances: np.ndarray, sizes: np.ndarray) -> float:
    """Test a `difference` whose variance is the sum of `variances`, from samples of `sizes`."""
    degrees_of_freedom = variances.sum() ** 2 / (variances**2 / (sizes - 1)).sum()
    t_statistic = abs(difference) / math.sqrt(variances.sum())
    return 2 * float(special.stdtr(degrees_of_freedom, -t_statistic))


@cache
def _find_median_bound_indices(count: int) -> tuple[float, float]:
    """SciPy returns NaN for a bound that `count` samples are too few to determine."""
    return tuple(stats.quantile_test(np.arange(count, dtype=float)).confidence_interval())


def estimate_median(values: np.ndarray) -> Estimate:
    """Estimate the median of `values` in [0, inf], with an interval from order statistics."""
    ordered, (first, last) = np.sort(values), _find_median_bound_indices(len(values))
    low = 0.0 if math.isnan(first) else ordered[int(first)]
    high = math.inf if math.isnan(last) else ordered[int(last)]
    return float(np.median(ordered)), float(low), float(high)


def estimate_paired_difference(
    first: np.ndarray, second: np.ndarray, confidence_level: float
) -> Estimate:
    """Estimate the mean of `first - second` in percentage points, for entries in [0, 1].

    This is Bonett and Price's adjusted Wald interval, which adds one discordant pair in each
    direction. It keeps its coverage when few images differ.
    """
    difference = first.astype(float) - second
    result = stats.ttest_1samp(np.r_[difference, 1, -1], 0)
    low, high = np.clip(result.confidence_interval(confidence_level), -1, 1)
    return 100 * float(difference.mean()), 100 * float(low), 100 * float(high)


def estimate_paired_median_difference(
    medians: tuple[Estimate, Estimate],
    is_above: tuple[np.ndarray, np.ndarray],
    confidence_level: float,
) -> Estimate:
    """Estimate the first minus the second of two `medians` of the same images.

    `is_above` says for each sample which images exceed its median. Two sample medians have the
    correlation of these indicators, and their intervals give their standard errors.
    """
    (first, first_low, first_high), (second, second_low, second_high) = medians
    difference = 0.0 if first == second else first - second
    if math.isinf(first_high) or math.isinf(second_high):
        low = -math.inf if math.isinf(second_high) else first_low - second_high
        return difference, low, math.inf if math.isinf(first_high) else first_high - second_low
    # One discordant pair in each direction keeps a small sample's correlation below 1.
    correlation = stats.pearsonr(np.r_[is_above[0], 0, 1], np.r_[is_above[1], 1, 0]).statistic
    first_error, second_error = ((high - low) / (2 * Z_95) for _, low, high in medians)
    variance = first_error**2 + second_error**2 - 2 * correlation * first_error * second_error
    half_width = float(stats.norm.isf((1 - confidence_level) / 2)) * math.sqrt(variance)
    return difference, difference - half_width, difference + half_width
