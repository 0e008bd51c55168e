"""The paired outcomes of two rows for each metric, and the change between them."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

import numpy as np

from robvib import statistics
from robvib.leaderboards.analysis import seeds
from robvib.leaderboards.analysis.leaderboard import Leaderboard
from robvib.leaderboards.gates.findings import format_threat
from robvib.leaderboards.gates.pairing import RowPair
from robvib.leaderboards.gates.rows import Threat
from robvib.records import FixedEpsilonRecord
from robvib.records.accuracies import AccuracyResult
from robvib.records.curves import RobustnessCurve, SampledRobustnessCurve
from robvib.records.flags import CURVE_ONLY
from robvib.utils.notation import parse_epsilon, select_denominator

CLEAN_ACCURACY, WORST_CASE, MEDIAN_DISTANCE = "clean_accuracy", "worst_case", "median_distance"
REGRESSION, IMPROVEMENT = "regression", "improvement"
TOLERATED, NOT_SIGNIFICANT = "tolerated", "not_significant"


@dataclass(frozen=True)
class Metric:
    name: str
    norm: str = ""
    eps: float | None = None
    # Whether `eps` comes from OLD's distances, because the runs have no informative budget.
    is_derived: bool = False

    @property
    def title(self) -> str:
        if self.eps is not None:
            return f"worst case at {format_threat(self.norm, self.eps)}"
        return f"median {self.norm} distance" if self.norm else "clean accuracy"


@dataclass(frozen=True)
class Sample:
    """One row's outcomes for one metric on the paired images, averaged over its seeds."""

    # Shape (n,): each image's accuracy from 0 to 1, or its distance.
    outcomes: np.ndarray
    # The accuracy in percent, or the median distance.
    value: float
    flags: set[str]
    # The amounts by which `value` may be too high or too low, because it comes from a curve.
    overestimate: float = 0.0
    underestimate: float = 0.0
    # Each seed's curve on these images, if `value` comes from it.
    curves: tuple[RobustnessCurve, ...] = ()


@dataclass(frozen=True, eq=False)
class PairedSamples:
    pair: RowPair
    metric: Metric
    # Indices into the pair's images. An unfinished attack covers only some of them.
    image_indices: np.ndarray
    old: Sample
    new: Sample


@dataclass(frozen=True)
class Change:
    samples: PairedSamples
    # NEW minus OLD, in the metric's units.
    estimate: statistics.Estimate
    # The user's tolerance plus the search slack, in the metric's units.
    allowed_loss: float
    verdict: str


def select_threats(pair: RowPair, requested: Collection[Threat]) -> list[Threat]:
    """The threats that either row was ranked or strongly attacked at, and those `requested`.

    A norm that has none takes the epsilons at which the rows' curves were tabulated.
    """
    records = pair.old.attack_records + pair.new.attack_records
    ranking_records = [record for record in records if record.details.is_ranking_attack]
    threats = {*pair.old.ranking_threats, *pair.new.ranking_threats, *requested}
    threats |= {
        (r.job.norm, r.job.eps) for r in ranking_records if isinstance(r, FixedEpsilonRecord)
    }
    norms = {norm for norm, _ in threats}
    curve_jobs = [r.job for r in ranking_records if r.job.eps is None and r.job.norm not in norms]
    return sorted(threats | {(job.norm, eps) for job in curve_jobs for eps in job.sweep or ()})


def _derive_threats(pair: RowPair, threats: list[Threat]) -> Iterator[Threat]:
    """The lower quartile of OLD's distances on correct images, in each norm that needs a budget.

    That is a norm without one of `threats` at which OLD keeps a tenth of those images. The median
    alone misses a loss among the weaker half, and any loss at a clean accuracy near or below 50%.
    """
    leaderboard = pair.old.build_leaderboard()
    for norm in sorted(pair.old.ranked_norms):
        curves = _get_curves(leaderboard, norm)
        distances = np.concatenate([[], *(c.distances for c in curves if c.distances is not None)])
        distances = distances[distances > 0]
        is_finite, epsilons = np.isfinite(distances), [e for n, e in threats if n == norm and e]
        if is_finite.any() and all((distances > eps).mean() < 0.1 for eps in epsilons):
            quartile = float(np.quantile(distances[is_finite], 0.25))
            denominator = select_denominator(norm, epsilons, quartile)
            eps = parse_epsilon(norm, f"{quartile * denominator:.2g}/{denominator}")
            if eps not in epsilons:
                yield norm, eps


def collect_samples(pair: RowPair, threats: list[Threat]) -> Iterator[PairedSamples]:
    """Yield the samples of each metric that both rows have."""
    derived = list(_derive_threats(pair, threats))
    leaderboards = [row.build_leaderboard([*threats, *derived]) for row in (pair.old, pair.new)]
    metrics = [Metric(CLEAN_ACCURACY), *(Metric(WORST_CASE, *threat) for threat in threats)]
    metrics += [Metric(WORST_CASE, *threat, is_derived=True) for threat in derived]
    metrics += [Metric(MEDIAN_DISTANCE, norm) for norm in leaderboards[0].curves]
    for metric in metrics:
        old, new = (_select_seed_results(leaderboard, metric) for leaderboard in leaderboards)
        old_count, new_count = (min((r.image_count for r in s), default=0) for s in (old, new))
        indices = np.flatnonzero((pair.old_indices < old_count) & (pair.new_indices < new_count))
        if len(indices):
            yield PairedSamples(
                *(pair, metric, indices),
                _build_sample(leaderboards[0], metric, old, pair.old_indices[indices]),
                _build_sample(leaderboards[1], metric, new, pair.new_indices[indices]),
            )


def _get_curves(leaderboard: Leaderboard, norm: str) -> list[RobustnessCurve]:
    return next(iter(leaderboard.curves.get(norm, {}).values()), [])


def _select_seed_results(leaderboard: Leaderboard, metric: Metric) -> list[seeds.SeedResult]:
    (name,) = leaderboard.rows
    if metric.name == CLEAN_ACCURACY:
        return [*leaderboard.get_clean(name)]
    curves = _get_curves(leaderboard, metric.norm)
    if metric.eps is None:
        return [*curves]
    worst = leaderboard.get_accuracies(name, "worst", metric.norm, metric.eps)
    grids = [curve for curve in curves if isinstance(curve, SampledRobustnessCurve)]
    if grids and not any(map(seeds.is_audited, worst)):
        eps = metric.eps
        return [
            AccuracyResult(
                "worst", c.norm, eps, c.evaluate_at(eps), c.flags | {CURVE_ONLY}, seed=c.seed
            )
            for c in grids
        ]
    return [*seeds.select_comparable_seeds(worst)]


def _select_images(curve: RobustnessCurve, indices: np.ndarray) -> RobustnessCurve:
    assert curve.distances is not None
    if isinstance(curve, SampledRobustnessCurve):
        curve = replace(curve, correct=curve.correct[:, indices])
    return replace(curve, distances=np.asarray(curve.distances, float)[indices])


def _build_sample(
    leaderboard: Leaderboard, metric: Metric, results: list[seeds.SeedResult], indices: np.ndarray
) -> Sample:
    flags = seeds.collect_flags(results)
    if curves := tuple(
        _select_images(r, indices) for r in results if isinstance(r, RobustnessCurve)
    ):
        value = float(np.mean([curve.median[0] for curve in curves]))
        slack = max(curve.slack for curve in curves) * value if np.isfinite(value) else 0.0
        distances = np.mean([np.asarray(curve.distances) for curve in curves], 0)
        return Sample(distances, value, flags, slack, curves=curves)
    accuracies = [result for result in results if isinstance(result, AccuracyResult)]
    outcomes = np.mean([np.asarray(each.correct, float)[indices] for each in accuracies], 0)
    read_seeds = {accuracy.seed for accuracy in accuracies if CURVE_ONLY in accuracy.flags}
    curves = tuple(
        _select_images(curve, indices)
        for curve in _get_curves(leaderboard, metric.norm)
        if curve.seed in read_seeds and curve.image_count > indices.max()
    )
    errors = _bound_reading_errors(curves, metric.eps or 0)
    return Sample(outcomes, 100 * float(outcomes.mean()), flags, *errors, curves)


def _bound_reading_errors(curves: Collection[RobustnessCurve], eps: float) -> tuple[float, float]:
    """The points by which the accuracy that `curves` give at `eps` may be too high and too low."""
    errors = []
    for curve in curves:
        value = upper = curve.evaluate_at(eps).mean()
        if isinstance(curve, SampledRobustnessCurve):
            # A grid is read at its next epsilon, and the accuracy is at most that at its previous.
            upper = curve.evaluate_at(curve.epsilons[curve.epsilons <= eps][-1]).mean()
        errors.append([value - curve.subtract_slack().evaluate_at(eps).mean(), upper - value])
    overestimate, underestimate = (100 * np.mean(errors or [[0, 0]], 0)).clip(0).tolist()
    return overestimate, underestimate


def estimate_change(
    samples: PairedSamples, confidence_level: float, tolerance: float, distance_tolerance: float
) -> Change:
    """A regression is a change whose whole interval lies below minus the allowed loss.

    `tolerance` is in percentage points, and `distance_tolerance` in percent of OLD's median.
    """
    old, new = samples.old, samples.new
    if samples.metric.name == MEDIAN_DISTANCE:
        estimate = statistics.estimate_paired_median_difference(
            (_average_medians(new), _average_medians(old)),
            (_evaluate_at_median(new), _evaluate_at_median(old)),
            confidence_level,
        )
        tolerance = distance_tolerance / 100 * old.value if np.isfinite(old.value) else 0.0
    else:
        estimate = statistics.estimate_paired_difference(
            new.outcomes, old.outcomes, confidence_level
        )
    if samples.metric.is_derived and distance_tolerance:
        # At a derived budget, the tolerance covers what the accepted loss of distance would cost.
        shrunk = [replace(c, slack=min(c.slack + distance_tolerance / 100, 1)) for c in old.curves]
        tolerance += _bound_reading_errors(shrunk, samples.metric.eps or 0)[0] - old.overestimate
    _, low, high = estimate
    allowed_loss = tolerance + old.overestimate + new.underestimate
    if high < 0:
        verdict = REGRESSION if high < -allowed_loss else TOLERATED
    else:
        verdict = IMPROVEMENT if low > new.overestimate + old.underestimate else NOT_SIGNIFICANT
    return Change(samples, estimate, allowed_loss, verdict)


def _average_medians(sample: Sample) -> statistics.Estimate:
    value, low, high = seeds.average_estimates(sample.curves).tolist()
    return value, low, high


def _evaluate_at_median(sample: Sample) -> np.ndarray:
    return np.mean([curve.evaluate_at(curve.median[0]) for curve in sample.curves], 0)
