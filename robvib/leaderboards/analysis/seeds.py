"""Which seeds of a row a value is computed from, and the aggregate over them.

A failed seed is never dropped, because it could be the least robust one. It makes the row's value
NaN (`select_comparable_seeds`), and leaves the row without a curve (`is_complete`).
A pending seed is dropped, and leaves the flag `partial` on the others (`resolve_partial_seeds`).
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from robvib.records.accuracies import AccuracyResult
from robvib.records.curves import RobustnessCurve
from robvib.records.flags import CURVE_ONLY, PARTIAL, UNRANKED_FLAGS, WEAKLY_EVALUATED

type SeedResult = AccuracyResult | RobustnessCurve
UNAUDITED_FLAGS = {WEAKLY_EVALUATED, CURVE_ONLY}
# On any seed, even one that is not selected, these remove the row's rank.
DISQUALIFYING_FLAGS = UNRANKED_FLAGS - UNAUDITED_FLAGS


@dataclass(frozen=True)
class Aggregate:
    """One quantity of one row, over its seeds."""

    # None if nothing was measured; NaN if a seed failed.
    mean: float | None = None
    # The sample standard deviation. None for a single seed or an infinite value.
    std: float | None = None
    is_applicable: bool = True
    # The mean bounds of the seeds' 95% confidence intervals.
    interval: tuple[float, float] = (np.nan, np.nan)
    # The flags that must be shown with the value.
    warning_flags: set[str] = field(default_factory=set)
    # Compares rows: higher is better. NaN excludes the value from the comparison.
    sort_key: float = np.nan
    # Whether the value may be highlighted as the best.
    is_reliable: bool = True
    # The amount by which further search is expected to lower `sort_key`.
    sort_slack: float = 0.0
    # For a partial value, each seed's number of images. Empty otherwise.
    image_counts: Sequence[int] = ()

    @property
    def is_empty(self) -> bool:
        return self.mean is None and self.is_applicable and not self.image_counts


def aggregate_values(values: Sequence[float], **fields: Any) -> Aggregate:
    """Aggregate one value per seed. `fields` are the remaining fields of `Aggregate`."""
    has_std = len(values) > 1 and np.isfinite(values).all()
    std = float(np.std(values, ddof=1)) if has_std else None
    return Aggregate(float(np.mean(values)) if values else None, std, **fields)


def aggregate_accuracies(accuracies: list[AccuracyResult], **fields: Any) -> Aggregate:
    """Like `aggregate_values`, over the seeds that the attack is applicable to."""
    applicable = [accuracy for accuracy in accuracies if accuracy.is_applicable]
    values = [accuracy.value for accuracy in applicable if not accuracy.is_pending]
    value = aggregate_values(values, is_applicable=bool(applicable or not accuracies), **fields)
    return annotate_partial(value, applicable)


def annotate_partial(value: Aggregate, results: Sequence[SeedResult]) -> Aggregate:
    """Add the flag and the image counts to `value`, if any of its `results` is partial."""
    if PARTIAL not in collect_flags(results):
        return value
    counts = [result.image_count for result in results]
    return replace(value, warning_flags=value.warning_flags | {PARTIAL}, image_counts=counts)


def resolve_partial_seeds[R: SeedResult](results: list[R], is_partial: bool = False) -> list[R]:
    """Flag all `results` of a row if one is partial, or if `is_partial`, and drop pending ones.

    The flag then survives any selection of seeds. If all seeds are pending, they are kept.
    """
    if not is_partial and PARTIAL not in collect_flags(results):
        return results
    measured = [result for result in results if not result.is_pending]
    return [replace(result, flags=result.flags | {PARTIAL}) for result in measured or results]


def average_accuracies(accuracies: list[AccuracyResult]) -> float:
    """The mean accuracy; NaN if any seed has none."""
    return float(np.mean([accuracy.value for accuracy in accuracies]))


def average_estimates(results: Sequence[SeedResult]) -> np.ndarray:
    """The mean (value, lower bound, upper bound) of accuracies, or of curves' median distances."""
    estimates = [r.estimate if isinstance(r, AccuracyResult) else r.median for r in results]
    return np.mean(estimates, 0) if estimates else np.full(3, np.nan)


def collect_flags(results: Iterable[SeedResult]) -> set[str]:
    return {flag for result in results for flag in result.flags}


def collect_seeds(results: Iterable[SeedResult]) -> set[int]:
    return {result.seed for result in results}


def is_audited(accuracy: AccuracyResult) -> bool:
    """Whether a strong fixed-epsilon attack ran at this threat."""
    return has_strong_attack(accuracy) and CURVE_ONLY not in accuracy.flags


def has_strong_attack(accuracy: AccuracyResult) -> bool:
    """Whether a strong fixed-epsilon or minimum-norm attack covers this threat."""
    is_attempted = accuracy.is_applicable and not accuracy.is_pending
    return is_attempted and WEAKLY_EVALUATED not in accuracy.flags


def select_comparable_seeds(accuracies: list[AccuracyResult]) -> list[AccuracyResult]:
    """Of one row's worst cases, those with the strongest evaluation, and those that failed."""
    for is_selected in (is_audited, has_strong_attack):
        if any(map(is_selected, accuracies)):
            return [each for each in accuracies if is_selected(each) or "failed" in each.flags]
    return accuracies


def is_complete(results: Sequence[SeedResult]) -> bool:
    """Whether every seed has per-image outcomes."""
    outcomes = (r.correct if isinstance(r, AccuracyResult) else r.distances for r in results)
    return all(outcome is not None for outcome in outcomes)
