"""The results of the evaluators behind `--metrics`, merged over records and ranked."""

from collections import defaultdict
from dataclasses import dataclass, replace

import numpy as np

from robvib.leaderboards.analysis.leaderboard import Leaderboard
from robvib.leaderboards.analysis.rankings import RankingRow, compute_ranks
from robvib.leaderboards.analysis.seeds import Aggregate, aggregate_accuracies, aggregate_values
from robvib.records import Figure
from robvib.records.flags import DIAGNOSTIC_FLAGS, UNRANKED_FLAGS
from robvib.records.model_results import ModelResults
from robvib.records.record import SANITY_CHECKS_KIND, MetricRecord

# One row's merged record of one metric, for each seed.
type SeedRecords = dict[ModelResults, MetricRecord]
# In these record kinds every attack is another attempt on the same model, and higher is worse.
CUMULATIVE_KINDS = {"membership"}
PERCENT_METRIC_PREFIXES = ("accuracy", "top5", "ece", "mia_balanced", "mia_tpr")


@dataclass(frozen=True)
class MetricRanking:
    rows: list[RankingRow]
    # Empty if the evaluator names none.
    rank_column: str
    is_ascending: bool
    # For each column, one of its values: a measured one, if there is any.
    columns: dict[str, Figure]
    # The evaluator's own description, which records of early releases lack.
    description: str
    # Why values are missing: at most one new reason per row.
    missing_reasons: list[str]


def merge_metric_records(results: ModelResults) -> dict[str, MetricRecord]:
    """For each record kind, one record with the newest of each metric value."""
    merged: dict[str, MetricRecord] = {}
    for record in sorted(results.records, key=lambda record: not record.error):
        if isinstance(record, MetricRecord):
            merged[record.kind] = _merge_records(merged.get(record.kind, record), record)
    return merged


def _merge_records(older: MetricRecord, newer: MetricRecord) -> MetricRecord:
    is_cumulative = newer.kind in CUMULATIVE_KINDS
    if not is_cumulative and older.job.version != newer.job.version:
        return newer
    merged = {(v.metric, v.attack, v.column): v for v in older.figures if v.value is not None}
    newest = {(v.metric, v.attack, v.column): v for v in newer.figures}
    for key, metric_value in newest.items():
        if not (is_cumulative and key in merged and _is_weaker(metric_value, merged[key])):
            merged[key] = metric_value
    metric_values = [merged[key] for key in newest | merged]
    arrays = older.arrays
    if is_cumulative and older is not newer:
        # The scores behind an older, stronger value must stay, for the ROC curve.
        arrays = {f"{name} (earlier run)": array for name, array in arrays.items()}
    return replace(newer, figures=metric_values, arrays=arrays | newer.arrays)


def _is_weaker(new: Figure, old: Figure) -> bool:
    return new.value is None or (new.attack == "worst" and new.value < (old.value or 0))


def get_metric_values(record: MetricRecord) -> list[Figure]:
    """The record's values, or one missing value that carries its error."""
    if record.error:
        return [Figure(record.kind, None, flags="failed", note=record.error, column="Note")]
    return record.figures


def group_metric_records(leaderboard: Leaderboard) -> dict[str, dict[str, SeedRecords]]:
    """The merged records by kind and display name."""
    groups: dict[str, dict[str, SeedRecords]] = defaultdict(lambda: defaultdict(dict))
    for results in leaderboard.accuracies:
        for kind, record in merge_metric_records(results).items():
            if kind != SANITY_CHECKS_KIND:
                groups[kind][results.display_name][results] = record
    return groups


def collect_attacks(record: MetricRecord) -> set[str]:
    """The attacks that `record` has a value of."""
    return {each.attack for each in record.figures if each.value is not None}


def collect_metric_flags(rows: dict[str, SeedRecords]) -> dict[str, set[str]]:
    """Each row's flags, given the records of one kind."""
    attacks = {r: collect_attacks(r) for records in rows.values() for r in records.values()}
    all_attacks = set[str]().union(*attacks.values())
    flags: dict[str, set[str]] = {name: set() for name in rows}
    for name, records in rows.items():
        for results, record in records.items():
            flags[name] |= results.diagnostic_flags | {v.flags for v in get_metric_values(record)}
            # A worst case over fewer attacks would rank higher for that reason alone.
            has_worst_case = record.kind in CUMULATIVE_KINDS and "worst" in attacks[record]
            if has_worst_case and attacks[record] < all_attacks:
                flags[name].add("fewer_attacks")
    return {name: row_flags - {"", "not_applicable"} for name, row_flags in flags.items()}


def rank_by_metric(leaderboard: Leaderboard, rows: dict[str, SeedRecords]) -> MetricRanking:
    """Aggregate the records of one kind, ranked by the column that their evaluator names."""
    records = [record for seed_records in rows.values() for record in seed_records.values()]
    rank_by = next(filter(None, (record.details.rank_by for record in records)), None)
    rank_column, is_ascending = rank_by or ("", False)
    groups = {name: _group_by_column(rows[name]) for name in rows}
    flags = collect_metric_flags(rows)
    columns = dict.fromkeys(column for row in groups.values() for column in row)
    values = {n: {c: _aggregate_column(groups[n].get(c, [])) for c in columns} for n in rows}
    keys = {}
    for name in rows:
        mean = values[name].get(rank_column, Aggregate()).mean
        if mean is not None and not np.isnan(mean) and not flags[name] & UNRANKED_FLAGS:
            keys[name] = (-mean if is_ascending else mean,)
    ranks = compute_ranks(keys)

    all_values = [each for record in records for each in get_metric_values(record)]
    examples = {v.column: v for v in sorted(all_values, key=lambda v: v.value is not None)}
    description = next(filter(None, (record.details.description for record in records)), "")
    examples = {column: examples[column] for column in columns}
    ranking = MetricRanking([], rank_column, is_ascending, examples, description, [])
    for name in dict.fromkeys([*ranks, *rows]):
        seeds, row = {results.model.seed for results in rows[name]}, values[name]
        clean = aggregate_accuracies(leaderboard.get_clean(name, seeds))
        if rank := ranks.get(name):
            is_reliable = not flags[name] & DIAGNOSTIC_FLAGS
            row[rank_column] = replace(row[rank_column], sort_key=1 / rank, is_reliable=is_reliable)
        ranking.rows.append(RankingRow(name, rank, len(seeds), flags[name], clean, row))
        reasons = [v.note for group in groups[name].values() for v in group if v.value is None]
        ranking.missing_reasons.extend([r for r in reasons if r not in ranking.missing_reasons][:1])
    return ranking


def _group_by_column(records: SeedRecords) -> dict[str, list[Figure]]:
    groups = defaultdict(list)
    for record in records.values():
        for metric_value in get_metric_values(record):
            if metric_value.column:
                groups[metric_value.column].append(metric_value)
    return groups


def _aggregate_column(metric_values: list[Figure]) -> Aggregate:
    values = [each.value for each in metric_values if each.value is not None]
    if len(values) < len(metric_values):
        return Aggregate(np.nan, is_applicable=metric_values[0].flags == "failed")
    bounds = np.array([(each.ci_low, each.ci_high) for each in metric_values], float)
    return aggregate_values(values, interval=tuple(bounds.mean(0))) if values else Aggregate()
