"""AUC, balanced accuracy and true-positive rates of an attack's membership scores."""

from dataclasses import replace

import numpy as np

from robvib import statistics
from robvib.records import Figure

FOLD_COUNT = 2
FALSE_POSITIVE_RATES = {"mia_tpr_at_1pct_fpr": 0.01, "mia_tpr_at_0.1pct_fpr": 0.001}
COLUMNS = {
    "mia_auc": "AUC",
    "mia_balanced_accuracy": "Balanced accuracy",
    "mia_tpr_at_1pct_fpr": "TPR at 1% FPR",
    "mia_tpr_at_0.1pct_fpr": "TPR at 0.1% FPR",
}


def build_fold_masks(count: int) -> list[np.ndarray]:
    """Return a boolean mask over `count` images for each cross-validation fold."""
    return [np.arange(count) % FOLD_COUNT == fold for fold in range(FOLD_COUNT)]


def compute_metrics(attack: str, members: np.ndarray, non_members: np.ndarray) -> list[Figure]:
    """Return each metric of `COLUMNS` for the scores that `attack` gave to the two groups."""
    n, is_correct = len(members) + len(non_members), _cross_validate(members, non_members)
    values = [
        Figure("mia_auc", *statistics.estimate_auc(members, non_members), n, attack),
        Figure("mia_balanced_accuracy", *statistics.percent(is_correct), n, attack),
    ]
    for metric, rate in FALSE_POSITIVE_RATES.items():
        if (count := len(non_members)) >= 1 / rate:
            estimate = statistics.estimate_tpr_at_fpr(members, non_members, rate)
            values.append(Figure(metric, *estimate, n, attack))
        else:
            reason = f"this rate needs {1 / rate:,.0f} non-members, and there are {count:,}"
            values.append(Figure.not_applicable(metric, reason, attack=attack, n=n))
    return values


def _cross_validate(members: np.ndarray, non_members: np.ndarray) -> np.ndarray:
    """Return whether each score is classified correctly by the other fold's best threshold."""
    is_correct = []
    for fold in build_fold_masks(len(members)):
        fpr, tpr, thresholds = statistics.compute_roc_curve(members[~fold], non_members[~fold])
        threshold = thresholds[np.argmax(tpr - fpr)]
        is_correct += [members[fold] >= threshold, non_members[fold] < threshold]
    return np.concatenate(is_correct)


def select_worst_case(metric_values: list[Figure]) -> list[Figure]:
    """Return the highest value of each metric over the attacks, as the attack "worst"."""
    selected = []
    for metric, column in COLUMNS.items():
        candidates = [value for value in metric_values if value.metric == metric and value.n]
        best = max(candidates, key=lambda item: -1 if item.value is None else item.value)
        selected.append(replace(best, attack="worst", column=column, note=best.note or best.attack))
    return selected
