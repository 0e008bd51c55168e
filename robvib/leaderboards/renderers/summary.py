"""The plain sentences that open the report: the results, and what not to trust."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from robvib.leaderboards.analysis import comparisons, metrics, rankings, sanity_checks
from robvib.leaderboards.analysis.leaderboard import Leaderboard
from robvib.leaderboards.analysis.metric_comparisons import compare_metric_rows
from robvib.leaderboards.analysis.rankings import RankingRow
from robvib.leaderboards.analysis.seeds import Aggregate
from robvib.leaderboards.analysis.significance import SIGNIFICANCE_LEVEL, PairwiseTests
from robvib.leaderboards.tables.explanations import HIGHER, LOWER
from robvib.leaderboards.tables.model import format_range
from robvib.leaderboards.tables.wording import join_row_names, join_words
from robvib.records.flags import (
    DIAGNOSTIC_FLAGS,
    INEFFECTIVE_ATTACK_FLAGS,
    UNRANKED_FLAGS,
    explain_flag,
)
from robvib.records.model_results import describe_superseded
from robvib.utils.notation import format_distance, format_epsilon

SINGLE_MODEL_CAVEAT = (
    "Where a row has one trained model, a difference holds for that model and not for its method. "
    "Another training seed may reverse it."
)
UPPER_BOUND_CAVEAT = (
    "A worst case is an upper bound, and a stronger attack may lower it. Its interval covers only "
    "the sampling of the test images."
)
# Other flags that remove no rank, but limit what a result means.
LIMITING_FLAGS = {"dynamic", "generated", "training_mode"}


@dataclass(frozen=True)
class Finding:
    # What the rows are ranked by.
    topic: str
    text: str
    rows: list[RankingRow]
    is_compared: bool


@dataclass(frozen=True)
class Summary:
    # By the title of their leaderboard.
    findings: dict[str, list[Finding]]
    caveats: list[str]


def build_summary(leaderboards: Sequence[Leaderboard]) -> Summary:
    findings = {each.title: [*_describe_rankings(each)] for each in leaderboards}
    caveats, has_single_models = [], False
    for leaderboard in leaderboards:
        group = findings[leaderboard.title]
        sentences = [*_describe_flags(group), *_describe_checks(leaderboard)]
        caveats += [f"{leaderboard.title}: " * (len(leaderboards) > 1) + s for s in sentences]
        has_single_models |= any(finding.is_compared for finding in group) and any(
            len({results.model.key for results in row}) == 1 for row in leaderboard.rows.values()
        )
    if names := [r.model.defense for b in leaderboards for r in b.accuracies if r.supersedes_model]:
        caveats.insert(0, describe_superseded(names))
    caveats += [SINGLE_MODEL_CAVEAT] * has_single_models
    caveats += [UPPER_BOUND_CAVEAT] * any(each.attack_records for each in leaderboards)
    return Summary(findings, caveats)


def _has_value(value: Aggregate | None) -> bool:
    return value is not None and value.mean is not None and not math.isnan(value.mean)


def _format_estimate(value: Aggregate, format_number: Callable[[float], str]) -> str:
    """As `46.90% (95% interval 43.82% to 50.00%)`. `value` must have a mean."""
    assert value.mean is not None
    remarks = []
    if not math.isnan(value.interval[0]):
        remarks.append("95% interval {} to {}".format(*map(format_number, value.interval)))
    if value.image_counts:
        remarks.append(f"on the first {format_range(value.image_counts)} images")
    return format_number(value.mean) + f" ({', '.join(remarks)})" * bool(remarks)


def _build_finding(
    topic: str,
    rows: list[RankingRow],
    tests: PairwiseTests | None,
    describe: Callable[[RankingRow], str],
) -> Finding:
    """`describe` gives the predicate of a sentence about a row, or "" if that has no value."""
    ranked = [row for row in rows if row.rank]
    if ranked:
        first, *others = ranked
        sentences = [f"{first.name} {describe(first)}."]
        if others:
            tied = [row.name for row in others if row.rank == 1]
            position = f"shares rank 1 with {join_row_names(tied)}" if tied else "ranks first"
            sentences = [f"Of {len(ranked)} ranked rows, {first.name} {position}."]
            sentences.append(f"It {describe(first)}.")
        sentences += _describe_tests(tests) if tests and others else []
        if unranked := [row.name for row in rows if not row.rank]:
            sentences.append(f"There is no rank for {join_row_names(unranked)}.")
    elif len(rows) == 1 and describe(rows[0]):
        name, predicate = rows[0].name, describe(rows[0])
        sentences = [f"{name} has no rank, so do not quote this result: it {predicate}."]
    else:
        sentences = [f"There is no rank for {join_row_names([row.name for row in rows])}."]
    return Finding(topic, " ".join(sentences), rows, len(ranked) > 1)


def _describe_tests(tests: PairwiseTests) -> list[str]:
    first, *others = tests.ranks
    similar = [name for name in others if tests.p_values[first, name] >= SIGNIFICANCE_LEVEL]
    if not similar:
        rest = others[0] if len(others) == 1 else "every other ranked row"
        sentences = [f"It is significantly better than {rest}."]
    else:
        worse = [name for name in others if name not in similar]
        listed = worse[0] if len(worse) == 1 else f"the other {len(worse)} rows"
        rest = f", but is better than {listed}" * bool(worse)
        sentences = [f"It does not differ significantly from {join_row_names(similar)}{rest}."]
    count = sum(p_value < SIGNIFICANCE_LEVEL for p_value in tests.p_values.values())
    if len(others) > 1 and count:
        total, verb = len(tests.p_values), "differs" if count == 1 else "differ"
        subject = f"All {total} pairs" if count == total else f"Of the {total} pairs, {count}"
        sentences.append(f"{subject} {verb} significantly.")
    return sentences


def _describe_worst_case(row: RankingRow) -> str:
    if not _has_value(row.values["worst"]):
        return ""
    worst = _format_estimate(row.values["worst"], "{:.2f}%".format)
    clean = f", and {row.clean.mean:.2f}% without an attack" if _has_value(row.clean) else ""
    return f"classifies {worst} of the images correctly under attack{clean}"


def _describe_median(row: RankingRow, denominator: int) -> str:
    if not row.median or not _has_value(row.median):
        return ""
    if row.median.mean == math.inf:
        return "withstood the search on at least half of the images"
    digits = 4 if denominator == 1 else 3
    distance = _format_estimate(row.median, lambda d: format_distance(d, denominator, digits))
    return f"fails on half of the images at a perturbation of {distance}"


def _describe_clean_accuracy(row: RankingRow) -> str:
    if not _has_value(row.clean):
        return ""
    return f"classifies {_format_estimate(row.clean, '{:.2f}%'.format)} of the images correctly"


def _describe_metric(row: RankingRow, ranking: metrics.MetricRanking) -> str:
    if not _has_value(value := row.values.get(ranking.rank_column, Aggregate())):
        return ""
    metric = ranking.columns[ranking.rank_column].metric
    template = "{:.2f}%" if metric.startswith(metrics.PERCENT_METRIC_PREFIXES) else "{:.3f}"
    estimate = _format_estimate(value, template.format)
    direction = LOWER if ranking.is_ascending else HIGHER
    return f"has {estimate} in {ranking.rank_column}, where {direction}"


def _describe_rankings(leaderboard: Leaderboard) -> Iterator[Finding]:
    for norm, eps in leaderboard.ranking_threats:
        rows = rankings.rank_by_worst_case(leaderboard, norm, eps)
        topic = f"Worst case at {norm} eps {format_epsilon(eps)}"
        if len(rows) > 1 and all(row.values["worst"].mean == 0 for row in rows):
            yield Finding(topic, "No row classifies any image correctly under attack.", rows, False)
        else:
            tests = comparisons.compare_robustness(leaderboard, norm, eps)
            yield _build_finding(topic, rows, tests, _describe_worst_case)
    for norm in leaderboard.curves:
        rows = rankings.rank_by_median_distance(leaderboard, norm)
        tests = comparisons.compare_robustness(leaderboard, norm, None)
        describe = partial(_describe_median, denominator=leaderboard.get_denominator(norm))
        yield _build_finding(f"Median {norm} distance", rows, tests, describe)
    clean = leaderboard.by_attack.get(("clean", "", 0))
    if clean and not (leaderboard.ranking_threats or leaderboard.curves):
        rows = rankings.rank_by_clean_accuracy(leaderboard)
        tests = comparisons.compare_accuracies({r.name: r.rank for r in rows if r.rank}, clean)
        yield _build_finding("Accuracy without an attack", rows, tests, _describe_clean_accuracy)
    for kind, records in metrics.group_metric_records(leaderboard).items():
        ranking = metrics.rank_by_metric(leaderboard, records)
        if ranking.rank_column:
            topic = kind.capitalize().replace("_", ", ")
            tests = compare_metric_rows(records, ranking).tests
            describe = partial(_describe_metric, ranking=ranking)
            yield _build_finding(topic, ranking.rows, tests, describe)


def _describe_flags(findings: list[Finding]) -> Iterator[str]:
    names: dict[str, dict[str, None]] = defaultdict(dict)
    for row in (row for finding in findings for row in finding.rows):
        for flag in row.flags:
            names[flag][row.name] = None
    for flag in sorted(names.keys() & (UNRANKED_FLAGS | DIAGNOSTIC_FLAGS | LIMITING_FLAGS)):
        verb = "has" if len(names[flag]) == 1 else "have"
        yield f"{join_row_names([*names[flag]])} {verb} the flag {flag}: {explain_flag(flag)}."
    if flags := sorted(names.keys() & INEFFECTIVE_ATTACK_FLAGS):
        affected = [*dict.fromkeys(name for flag in flags for name in names[flag])]
        yield (
            f"Single attacks overestimate the accuracy of {join_row_names(affected)}, so quote "
            f"only the worst case (flag{'s' * (len(flags) > 1)} {join_words(flags)})."
        )


def _describe_checks(leaderboard: Leaderboard) -> Iterator[str]:
    names: dict[str, dict[str, None]] = defaultdict(dict)
    for threat in leaderboard.ranking_threats:
        for name, seeds in sanity_checks.group_checks(leaderboard, *threat).items():
            for check, (outcome, _) in sanity_checks.select_worst_outcomes(seeds).items():
                if outcome.margin < 0:
                    names[check][name] = None
    for check, failed in names.items():
        yield f'The check "{check}" failed for {join_row_names([*failed])}.'
