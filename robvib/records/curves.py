"""A model's robustness curve (accuracy against epsilon) in each norm, and its median distance."""

from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from robvib import statistics
from robvib.records import outcomes
from robvib.records.accuracies import PENDING_NOTE, describe_missing_outcomes
from robvib.records.flags import WEAKLY_EVALUATED
from robvib.records.model_results import ModelResults
from robvib.records.record import AttackRecord, FixedEpsilonRecord, GridRecord
from robvib.records.schema import CurveDetails

GRID_MEDIAN_DESCRIPTION = "where the accuracy on a grid of budgets falls through 50%"


@dataclass(eq=False)
class RobustnessCurve:
    """A curve defined by each image's minimum perturbation distance.

    `distances` has shape (n,): 0 for a misclassified image, and infinity if no adversarial example
    was found. It is None if the attack failed, is not applicable or is pending.
    """

    attack: str
    norm: str
    seed: int
    flags: set[str]
    distances: np.ndarray | None
    note: str = ""
    slack: float = 0.0
    """The estimated fraction by which further search would still lower the distances."""

    @property
    def image_count(self) -> int:
        return 0 if self.distances is None else len(self.distances)

    @property
    def is_pending(self) -> bool:
        """Whether the run stopped before there was any outcome."""
        return self.note == PENDING_NOTE

    def subtract_slack(self) -> RobustnessCurve:
        """Return the curve that further search is expected to give."""
        assert self.distances is not None
        # The factor stays positive, so that an infinite distance does not become NaN.
        return replace(self, distances=self.distances * max(1 - self.slack, 1e-9), slack=0.0)

    def evaluate_at(self, eps: float) -> np.ndarray:
        """Return each image's accuracy at `eps`, from 0 to 1, with shape (n,)."""
        assert self.distances is not None
        return (self.distances > eps).astype(float)

    @cached_property
    def median(self) -> statistics.Estimate:
        if self.distances is None:
            return np.nan, np.nan, np.nan
        return statistics.estimate_median(self.distances)


@dataclass(eq=False, kw_only=True)
class SampledRobustnessCurve(RobustnessCurve):
    """A stochastic model's curve, measured on a grid of epsilons that starts at zero.

    `correct` has shape (epsilons, n), and holds the fraction of correct forward passes. An image's
    distance is the first epsilon at which that fraction is at most one half.
    """

    epsilons: np.ndarray
    correct: np.ndarray
    note: str = GRID_MEDIAN_DESCRIPTION

    def subtract_slack(self) -> RobustnessCurve:
        curve = super().subtract_slack()
        assert isinstance(curve, SampledRobustnessCurve)
        return replace(curve, epsilons=self.epsilons * (1 - self.slack))

    def evaluate_at(self, eps: float) -> np.ndarray:
        """Round `eps` up to the grid, so that the accuracy is not overestimated."""
        return self.correct[min(int(np.searchsorted(self.epsilons, eps)), len(self.epsilons) - 1)]

    @cached_property
    def median(self) -> statistics.Estimate:
        value, low, high = np.array([statistics.percent(each) for each in self.correct]).T
        return self._find_crossing(value), self._find_crossing(low), self._find_crossing(high)

    def _find_crossing(self, accuracies: np.ndarray) -> float:
        """Interpolate the epsilon at which `accuracies`, in percent, first falls to 50."""
        below = np.flatnonzero(accuracies <= 50)
        if not len(below) or not below[0]:
            return 0.0 if len(below) else np.inf
        neighbors = [below[0], below[0] - 1]
        return float(np.interp(50, accuracies[neighbors], self.epsilons[neighbors]))


def compute_curves(results: ModelResults) -> list[RobustnessCurve]:
    """Return, for each norm, each minimum-norm attack's curve and then "worst" over all attacks."""
    if results.clean_record is None and not results.is_partial:
        return []
    by_norm: dict[str, dict[str, list[AttackRecord]]] = defaultdict(lambda: defaultdict(list))
    for record in results.select_records(AttackRecord):
        if not isinstance(record, FixedEpsilonRecord):
            by_norm[record.job.norm][record.job.attack].append(record)
    curves: list[RobustnessCurve] = []
    for norm, by_attack in by_norm.items():
        attack_curves = [_build_curve(results, name, each) for name, each in by_attack.items()]
        curves += attack_curves
        if any(curve.distances is not None for curve in attack_curves):
            curves.append(_build_curve(results, "worst", results.select_attack_records(norm)))
    return curves


def _has_unresolved_masking(records: list[AttackRecord]) -> bool:
    """Masking that defeats an audit makes the distances unreliable, even if they have no flag."""
    audits = [r for r in records if isinstance(r, FixedEpsilonRecord) and r.details.uses_bpda]
    return any(
        "masked" in outcomes.merge_flags([audit for audit in audits if audit.job.eps == eps])
        for eps in {audit.job.eps for audit in audits}
    )


def _estimate_slack(ranking_records: list[AttackRecord]) -> float:
    """Of several runs of one search, the most converged one bounds what remains."""
    slacks = defaultdict(list)
    for record in [each for each in ranking_records if not each.is_partial] or ranking_records:
        assert isinstance(record.details, CurveDetails)
        slacks[record.job.attack, record.job.eps].append(record.details.search_slack)
    return max(map(min, slacks.values()), default=0.0)


def _build_curve(
    results: ModelResults, attack: str, records: list[AttackRecord]
) -> RobustnessCurve:
    measured = outcomes.select_with_outcomes(records)
    if not measured:
        flags, note = describe_missing_outcomes(records)
        return RobustnessCurve(attack, records[0].job.norm, results.model.seed, flags, None, note)
    # Only a minimum-norm search gives an image a distance that can enter a median.
    curve_records = [record for record in measured if not isinstance(record, FixedEpsilonRecord)]
    decisive = [r for r in curve_records if r.details.is_ranking_attack] or curve_records
    decisive_count = min(
        outcomes.count_covered_images(r for r in decisive if r.job.eps == eps)
        for eps in {record.job.eps for record in decisive}
    )
    candidates = [
        _build_prefix_curve(results, attack, measured, count)
        for count in outcomes.list_image_counts(curve_records, decisive_count)
    ]
    curve = min(candidates, key=lambda each: each.median[0]) if candidates[1:] else candidates[0]
    curve.flags |= results.get_partial_flags(records)
    return curve


def _build_prefix_curve(
    results: ModelResults, attack: str, records: list[AttackRecord], image_count: int
) -> RobustnessCurve:
    """Return the curve of the first `image_count` images, from `records` that have outcomes."""
    norm, seed = records[0].job.norm, results.model.seed
    covering = [record for record in records if record.image_count >= image_count]
    curve_records = [record for record in covering if not isinstance(record, FixedEpsilonRecord)]
    ranking_records = [record for record in curve_records if record.details.is_ranking_attack]
    slack = _estimate_slack(ranking_records)
    flags = set(results.model.flags) | (set() if ranking_records else {WEAKLY_EVALUATED})
    flags |= {"masked"} if _has_unresolved_masking(records) else set()
    grid = sorted({record.job.eps for record in covering if isinstance(record, GridRecord)})
    if not grid:
        flags |= outcomes.merge_flags(ranking_records or curve_records)
        distances = outcomes.compute_min_distances(records)[:image_count]
        return RobustnessCurve(attack, norm, seed, flags, distances, slack=slack)
    flags |= outcomes.collect_record_flags(curve_records)
    clean = [results.clean_record] if results.clean_record else []
    # Without a clean record, the first grid point stands for eps 0, which understates the accuracy.
    groups = [
        [*clean, *(record for record in records if record.is_within(eps))]
        for eps in [0 if clean else grid[0], *grid]
    ]
    correct = np.array([outcomes.compute_worst_outcome(g)[:image_count] for g in groups], float)
    epsilons, is_adversarial = np.array([0, *grid], float), correct <= 0.5
    distances = np.where(is_adversarial.any(0), epsilons[is_adversarial.argmax(0)], np.inf)
    return SampledRobustnessCurve(
        attack, norm, seed, flags, distances, slack=slack, epsilons=epsilons, correct=correct
    )
