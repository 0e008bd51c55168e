"""Compares the records of two results directories."""

from collections.abc import Collection
from dataclasses import dataclass, field

import pandas as pd

from robvib.leaderboards.gates import changes, validity, worsened
from robvib.leaderboards.gates.changes import Change, PairedSamples
from robvib.leaderboards.gates.findings import Finding, format_threat
from robvib.leaderboards.gates.matching import Matching
from robvib.leaderboards.gates.pairing import RowPair
from robvib.leaderboards.gates.rows import ModelRow, Threat
from robvib.records import FixedEpsilonRecord
from robvib.utils.errors import RobvibError

# The probability that any interval of a comparison misses its true value is at most this.
FAMILY_ERROR_RATE = 0.05
CHANGE_COLUMNS = [
    *(*worsened.METRIC_COLUMNS, "n", "old", "new", "change", "ci_low", "ci_high"),
    *("allowed_loss", "verdict"),
]


@dataclass(frozen=True)
class Limits:
    # In percentage points of accuracy.
    tolerance: float
    # In percent of OLD's median distance.
    distance_tolerance: float
    # In percent of OLD's images.
    min_overlap: float


@dataclass(frozen=True, eq=False)
class Comparison:
    """The result of `robvib.compare`. Accuracies are in percent, and changes are NEW minus OLD."""

    failures: list[Finding]
    notes: list[Finding]
    # The level of each interval, at which all of them hold together with 95% confidence.
    confidence_level: float
    # One row for each pair of matched models.
    models: pd.DataFrame = field(repr=False)
    # One row for each model and metric.
    changes: pd.DataFrame = field(repr=False)
    # One row for each model, metric and image or class that got worse.
    images: pd.DataFrame = field(repr=False)
    classes: pd.DataFrame = field(repr=False)
    # The curves behind each median distance, which the page plots.
    distance_samples: list[PairedSamples] = field(repr=False)

    @property
    def passed(self) -> bool:
        return not self.failures

    def __bool__(self) -> bool:
        """So that `assert robvib.compare(old, new)` can fail."""
        return self.passed


def compare_pairs(matching: Matching, limits: Limits, requested: Collection[Threat]) -> Comparison:
    """Estimate each pair's changes. Raises `RobvibError` if no pair has a threat in common."""
    pairs, failures, notes = matching.pairs, [*matching.failures], [*matching.notes]
    threats = {pair: changes.select_threats(pair, requested) for pair in pairs}
    if not any(_have_common_threat(pair, threats[pair]) for pair in pairs):
        raise RobvibError(
            f"OLD ({_describe_threats(pairs[0].old)}) and NEW ({_describe_threats(pairs[0].new)}) "
            "share no threat; run both with the same --norm and --eps, or with the attack curve"
        )
    samples = {pair: [*changes.collect_samples(pair, threats[pair])] for pair in pairs}
    all_samples = [each for pair in pairs for each in samples[pair]]
    estimated, confidence_level = estimate_changes(all_samples, limits)
    failures += [_describe_regression(c) for c in estimated if c.verdict == changes.REGRESSION]
    for pair in pairs:
        failures += validity.find_failures(
            pair, samples[pair], limits.min_overlap, confidence_level
        )
        notes += validity.find_notes(pair, samples[pair])
    measured = {(each.metric.norm, each.metric.eps) for each in all_samples}
    if not failures and (missing := sorted(set(requested) - measured)):
        raise RobvibError(f"--eps needs a curve in both runs, to read {format_threat(*missing[0])}")
    return Comparison(
        *(failures, notes, confidence_level),
        pd.DataFrame(map(_describe_pair, pairs)),
        pd.DataFrame(map(_tabulate_change, estimated), columns=CHANGE_COLUMNS),
        *worsened.list_worsened(estimated),
        [each for each in all_samples if each.metric.name == changes.MEDIAN_DISTANCE],
    )


def estimate_changes(
    all_samples: list[PairedSamples], limits: Limits
) -> tuple[list[Change], float]:
    """Return the changes, and the confidence level of each one's interval."""
    # Bonferroni's correction needs no independence, and the metrics of one model have none.
    confidence_level = 1 - FAMILY_ERROR_RATE / max(len(all_samples), 1)
    arguments = confidence_level, limits.tolerance, limits.distance_tolerance
    return [changes.estimate_change(each, *arguments) for each in all_samples], confidence_level


def _have_common_threat(pair: RowPair, threats: list[Threat]) -> bool:
    """Judged by the jobs, so that an attack that is pending or failed gives a verdict."""
    # A minimum-norm attack has None as its epsilon, and covers all of them.
    old, new = (
        {
            (record.job.norm, record.job.eps if isinstance(record, FixedEpsilonRecord) else None)
            for record in row.attack_records
        }
        for row in (pair.old, pair.new)
    )
    candidates = [*threats, *old]
    return any(
        all((norm, eps) in side or (norm, None) in side for side in (old, new))
        for norm, eps in candidates
    )


def _describe_threats(row: ModelRow) -> str:
    norms = row.ranked_norms - {norm for norm, _ in row.ranking_threats}
    threats = [format_threat(*threat) for threat in sorted(row.ranking_threats)]
    return ", ".join([*threats, *sorted(norms)]) or "no attack"


def _describe_regression(change: Change) -> Finding:
    samples, is_distance = change.samples, change.samples.metric.name == changes.MEDIAN_DISTANCE
    if is_distance:
        loss = f"by {100 * (1 - samples.new.value / samples.old.value):.3g}%"
    else:
        loss = f"from {samples.old.value:.2f}% to {samples.new.value:.2f}%"
    return Finding(samples.pair.title, "regression", f"The {samples.metric.title} fell {loss}.")


def _describe_pair(pair: RowPair) -> dict[str, object]:
    fields: dict[str, object] = {"model": pair.title, "paired_count": pair.image_count}
    for side, row in (("old", pair.old), ("new", pair.new)):
        values = {"name": row.name, "fingerprint": row.model.key, "dataset": row.data.name}
        counts = {"image_count": row.data.n, "seed_count": len(row.seeds)}
        fields |= {f"{side}_{key}": value for key, value in [*values.items(), *counts.items()]}
    return fields


def _tabulate_change(change: Change) -> list[object]:
    samples = change.samples
    return [
        *worsened.get_metric_fields(samples).values(),
        *(len(samples.image_indices), samples.old.value, samples.new.value, *change.estimate),
        *(change.allowed_loss, change.verdict),
    ]
