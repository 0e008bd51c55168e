"""The reasons, other than a regression, why a comparison must not pass or needs care."""

from collections.abc import Iterator

import numpy as np

from robvib import statistics
from robvib.leaderboards.analysis import rankings, seeds
from robvib.leaderboards.gates.attack_strength import list_weaker_attacks
from robvib.leaderboards.gates.changes import WORST_CASE, Metric, PairedSamples
from robvib.leaderboards.gates.findings import (
    NOTED_FLAGS,
    Finding,
    explain_missing_rank,
    format_threat,
)
from robvib.leaderboards.gates.pairing import RowPair
from robvib.leaderboards.gates.rows import ModelRow
from robvib.records.flags import CURVE_ONLY, explain_flag


def _iter_missing_ranks(row: ModelRow) -> Iterator[tuple[str, str]]:
    """Yield a code and a predicate for each rank that `row` lacks."""
    if any(results.is_partial for results in row.seeds):
        yield "partial", "is partial: its run stopped early, so run the same command again."
        return
    leaderboard = row.build_leaderboard()
    ranked_rows = {
        f"at {format_threat(*threat)}": rankings.rank_by_worst_case(leaderboard, *threat)
        for threat in sorted(row.ranking_threats)
    }
    for norm in row.ranked_norms & leaderboard.curves.keys():
        if not any(norm == other for other, _ in row.ranking_threats):
            ranked_rows[f"by {norm} distance"] = rankings.rank_by_median_distance(leaderboard, norm)
    if not ranked_rows:
        yield "unranked", "has no rank: neither audit, autoattack nor curve ran."
    for criterion, (ranked,) in ranked_rows.items():
        if ranked.rank is None:
            yield "unranked", f"has no rank {criterion}: {explain_missing_rank(ranked.flags)}."


def find_failures(
    pair: RowPair,
    all_samples: list[PairedSamples],
    min_overlap: float,
    confidence_level: float,
) -> Iterator[Finding]:
    """Yield each reason why `all_samples` could hide a worse model. `min_overlap` is in percent."""
    missing_ranks = list(_iter_missing_ranks(pair.new))
    for code, predicate in missing_ranks:
        yield Finding(pair.title, code, f"NEW {predicate}")
    if weaker := list_weaker_attacks(pair.old, pair.new, "OLD"):
        message = f"NEW is more weakly attacked than OLD: {'; '.join(weaker)}."
        yield Finding(pair.title, "weaker_attack", message)
    yield from (Finding(pair.title, "different_threat", m) for m in _iter_threat_differences(pair))
    if missing_ranks:
        return
    for samples in all_samples:
        if flags := (samples.new.flags - samples.old.flags) & seeds.DISQUALIFYING_FLAGS:
            message = f"NEW's {samples.metric.title} is unreliable: {explain_missing_rank(flags)}."
            yield Finding(pair.title, "unranked", message)
    measured = {samples.metric for samples in all_samples}
    for metric in (Metric(WORST_CASE, *threat) for threat in sorted(pair.old.ranking_threats)):
        if metric not in measured and not weaker:
            message = f"OLD and NEW do not both have a {metric.title}, so it cannot be compared."
            yield Finding(pair.title, "not_compared", message)
    if not any(metric.norm for metric in measured) and not weaker:
        message = "OLD and NEW have no attack results at the same threat."
        yield Finding(pair.title, "not_compared", message)
    count = min((len(samples.image_indices) for samples in all_samples), default=0)
    if 100 * count < min_overlap * pair.old.data.n:
        message = (
            f"Only {count:,} of OLD's {pair.old.data.n:,} images have results in both runs, and "
            f"--min-overlap requires {min_overlap:g}%."
        )
        yield Finding(pair.title, "low_overlap", message)
    elif count and not _can_detect_total_loss(count, confidence_level):
        message = f"On {count} images, even a fall from 100% to 0% would not be significant."
        yield Finding(pair.title, "too_few_images", message)


def _iter_threat_differences(pair: RowPair) -> Iterator[str]:
    """Yield a message for each load option that makes the same budget another threat in NEW."""
    old, new = pair.old.model.settings, pair.new.model.settings
    if new.get("classes") == "restricted" != old.get("classes"):
        yield "Only NEW ran with --restrict-classes, which leaves an attack fewer classes to reach."
    is_resized = any(old.get(name) != new.get(name) for name in ("preprocess", "image_shape"))
    # Test sets of different image sizes have different fingerprints, except under Linf.
    if is_resized and pair.old.data.fingerprint != pair.new.data.fingerprint:
        for norm in sorted(pair.old.ranked_norms - {"Linf"}):
            yield f"The runs resize the images differently, so their {norm} budgets are not equal."


def _can_detect_total_loss(image_count: int, confidence_level: float) -> bool:
    outcomes = np.zeros(image_count), np.ones(image_count)
    return statistics.estimate_paired_difference(*outcomes, confidence_level)[2] < 0


def find_notes(
    pair: RowPair,
    all_samples: list[PairedSamples],
) -> Iterator[Finding]:
    """Yield what a reader must know to interpret the changes."""
    old, new, notes = pair.old, pair.new, list[tuple[str, str]]()
    if old.model_keys == new.model_keys:
        notes.append(("same_model", "OLD and NEW are the same model, with the same weights."))
    if not pair.image_count == old.data.n == new.data.n:
        message = (
            f"{pair.image_count:,} images are paired, of {old.data.n:,} in OLD and {new.data.n:,} "
            "in NEW. The others were added, removed, edited or relabeled, and are not compared."
        )
        notes.append(("different_images", message))
    if max(len(old.seeds), len(new.seeds)) > 1:
        message = f"Values are means over seeds: {len(old.seeds)} in OLD, {len(new.seeds)} in NEW."
        notes.append(("seeds", message))
    for code, predicate in _iter_missing_ranks(old):
        notes.append((f"old_{code}", f"OLD's values may be too high. It {predicate}"))
    if weaker := list_weaker_attacks(new, old, "NEW"):
        message = f"A loss may be due to NEW's stronger attacks. On OLD, {'; '.join(weaker)}."
        notes.append(("stronger_attack", message))
    for samples in all_samples:
        if samples.metric.is_derived:
            message = (
                f"The runs have no budget at which OLD is robust, so the {samples.metric.title} is "
                "read from both curves. There, OLD loses a quarter of its correct images."
            )
            notes.append(("derived_budget", message))
        for side, sample in (("OLD", samples.old), ("NEW", samples.new)):
            if CURVE_ONLY in sample.flags and not samples.metric.is_derived:
                message = f"{side}'s {samples.metric.title} is read from its curve."
                notes.append(("read_from_curve", message))
        for flag in sorted((samples.new.flags - samples.old.flags) & NOTED_FLAGS):
            notes.append(("new_flag", f"NEW has the flag {flag}: {explain_flag(flag)}."))
    attacked = [samples.old.value for samples in all_samples if samples.metric.norm]
    if attacked and not any(attacked):
        message = "OLD has no robustness to lose here; use a smaller --eps, or the attack curve."
        notes.append(("no_robustness", message))
    return (Finding(pair.title, *note) for note in dict.fromkeys(notes))
