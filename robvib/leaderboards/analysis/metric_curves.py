"""The (x, y) curves of metrics, each from one row's records, which hold one seed each."""

import numpy as np

from robvib import statistics
from robvib.records.record import MetricRecord

type Points = tuple[np.ndarray, np.ndarray]
# The accuracy of a bin with fewer images is mostly noise.
MIN_BIN_SIZE = 10
# The false-positive rates of a ROC curve: 20 in each decade, which include those of the table.
ROC_RATES = np.logspace(-4, 0, 81).round(12)


def compute_reliability(records: list[MetricRecord]) -> Points:
    """The mean confidence and the accuracy of each bin, from 0 to 1 (Guo et al., 2017)."""
    confidence = np.concatenate([record.arrays["confidence"] for record in records])
    correct = np.concatenate([record.arrays["correct"] for record in records])
    bins = statistics.assign_confidence_bins(confidence)
    counts = np.bincount(bins)
    mask = counts >= min(MIN_BIN_SIZE, int(counts.max()))
    x, y = (np.bincount(bins, weights)[mask] / counts[mask] for weights in (confidence, correct))
    return x, y


def compute_membership_roc(records: list[MetricRecord]) -> Points:
    """False-positive rates, and the mean over seeds of the best attack's true-positive rate."""
    rates = np.array([_compute_best_rates(record) for record in records]).mean(0)
    return ROC_RATES[~np.isnan(rates)], rates[~np.isnan(rates)]


def _compute_best_rates(record: MetricRecord) -> np.ndarray:
    """NaN at each of `ROC_RATES` that every attack has too few non-members to measure."""
    best = np.full(len(ROC_RATES), np.nan)
    for scores in record.arrays.values():
        members, non_members = np.split(scores, 2)
        rates = np.interp(ROC_RATES, *statistics.compute_roc_curve(members, non_members)[:2])
        best = np.fmax(best, np.where(len(non_members) * ROC_RATES >= 1, rates, np.nan))
    return best


def compute_stability(records: list[MetricRecord]) -> Points:
    """Layer numbers from 1, and each layer's mean cosine similarity."""
    means = np.array([[each.value for each in record.figures] for record in records]).mean(0)
    return np.arange(1, len(means) + 1), means
