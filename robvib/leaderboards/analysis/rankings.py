"""Rows ranked by the worst case at one threat, by median distance or by clean accuracy."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from robvib.leaderboards.analysis import seeds
from robvib.leaderboards.analysis.leaderboard import Leaderboard
from robvib.leaderboards.analysis.seeds import Aggregate, aggregate_accuracies, collect_flags
from robvib.leaderboards.analysis.sweeps import summarize_accuracy
from robvib.records.accuracies import AccuracyResult
from robvib.records.curves import RobustnessCurve, SampledRobustnessCurve
from robvib.records.flags import DIAGNOSTIC_FLAGS, UNRANKED_FLAGS

type RankKey = tuple[float, ...]


@dataclass(frozen=True)
class RankingRow:
    name: str
    rank: int | None
    seed_count: int
    flags: set[str]
    clean: Aggregate
    # By attack, or by a metric's column.
    values: dict[str, Aggregate]
    # The median perturbation distance, if the leaderboard has curves in the norm.
    median: Aggregate | None = None
    # Whether the median is interpolated on a grid of epsilons, as for a stochastic model.
    is_interpolated: bool = False


def compute_ranks(
    keys: Mapping[str, RankKey], floors: Mapping[str, RankKey] = {}
) -> dict[str, int]:
    """Each name's rank from 1, highest key first. Keys equal to 9 decimals share a rank.

    `floors` has the keys to which further search could lower those in `keys`. A name ties with
    every name down to its floor, and ties are transitive.
    """
    ranks: dict[str, int] = {}
    rank, lowest_floor = 0, None
    for position, name in enumerate(sorted(keys, key=lambda name: keys[name], reverse=True), 1):
        key, floor = (tuple(np.round(k, 9)) for k in (keys[name], floors.get(name, keys[name])))
        if lowest_floor is None or key < lowest_floor:
            rank, lowest_floor = position, floor
        ranks[name], lowest_floor = rank, min(lowest_floor, floor)
    return ranks


def average_medians(curves: list[RobustnessCurve]) -> float:
    """The mean of the seeds' median distances."""
    return sum(curve.median[0] for curve in curves) / len(curves)


def subtract_slack(curves: list[RobustnessCurve]) -> list[RobustnessCurve]:
    return [curve.subtract_slack() if curve.slack else curve for curve in curves]


def _compute_median_floor(curves: list[RobustnessCurve]) -> float:
    return average_medians(subtract_slack(curves))


def compute_rankable_medians(leaderboard: Leaderboard, norm: str) -> dict[str, float]:
    """The median distance of each row that can be ranked by it, largest first."""
    medians = {
        name: average_medians(curves)
        for name, curves in leaderboard.curves.get(norm, {}).items()
        if not collect_flags(curves) & UNRANKED_FLAGS and curves[0].distances is not None
    }
    return dict(sorted(medians.items(), key=lambda item: -item[1]))


def _collect_row_flags(all_seeds: list[AccuracyResult]) -> set[str]:
    disqualifying = collect_flags(all_seeds) & seeds.DISQUALIFYING_FLAGS
    return collect_flags(seeds.select_comparable_seeds(all_seeds)) | disqualifying


def compute_worst_case_ranks(leaderboard: Leaderboard, norm: str, eps: float) -> dict[str, int]:
    """The ranks of the audited rows without a disqualifying flag, best first."""
    means = {
        name: round(seeds.average_accuracies(seeds.select_comparable_seeds(all_seeds)), 9)
        for name, all_seeds in leaderboard.by_attack["worst", norm, eps].items()
        if any(map(seeds.is_audited, all_seeds))
        and not _collect_row_flags(all_seeds) & UNRANKED_FLAGS
    }
    # The median distance resolves a tie only if every tied row has one.
    medians = compute_rankable_medians(leaderboard, norm)
    unresolved = {mean for name, mean in means.items() if name not in medians}
    keys = {
        name: (mean, 0.0 if mean in unresolved else medians[name]) for name, mean in means.items()
    }
    floors = {
        name: (mean, _compute_median_floor(leaderboard.curves[norm][name]))
        for name, mean in means.items()
        if mean not in unresolved
    }
    return compute_ranks(keys, floors)


def rank_by_worst_case(leaderboard: Leaderboard, norm: str, eps: float) -> list[RankingRow]:
    """Every row that was attacked at the threat, ranked rows first."""
    ranks = compute_worst_case_ranks(leaderboard, norm, eps)
    worst_cases, rows = leaderboard.by_attack["worst", norm, eps], []
    attacks = [attack for attack, *threat in leaderboard.by_attack if threat == [norm, eps]]
    for name in dict.fromkeys([*ranks, *worst_cases]):
        worst = seeds.select_comparable_seeds(worst_cases[name])
        # All columns use the same seeds, so that they are comparable.
        selected, flags = seeds.collect_seeds(worst), _collect_row_flags(worst_cases[name])
        groups = {a: leaderboard.get_accuracies(name, a, norm, eps, selected) for a in attacks}
        values = {attack: aggregate_accuracies(group) for attack, group in groups.items()}
        _, low, high = seeds.average_estimates(worst)
        clean = aggregate_accuracies(leaderboard.get_clean(name, selected))
        values["worst"] = aggregate_accuracies(
            worst, interval=(low, high), warning_flags=flags & UNRANKED_FLAGS
        )
        if name in ranks:
            clean, values["worst"] = (_set_sort_key(v, flags) for v in (clean, values["worst"]))
        row = RankingRow(name, ranks.get(name), len(worst), flags, clean, values)
        if norm in leaderboard.curves:
            curves = leaderboard.curves[norm].get(name, [])
            row = _add_median(row, [curve for curve in curves if curve.seed in selected])
        rows.append(row)
    return rows


def rank_by_clean_accuracy(leaderboard: Leaderboard) -> list[RankingRow]:
    """Every row of the leaderboard, ranked rows first."""
    groups = {name: leaderboard.get_clean(name) for name in leaderboard.rows}
    flags = {name: collect_flags(group) for name, group in groups.items()}
    rankable = [name for name in groups if groups[name] and not flags[name] & UNRANKED_FLAGS]
    ranks = compute_ranks({name: (seeds.average_accuracies(groups[name]),) for name in rankable})
    rows = []
    for name in dict.fromkeys([*ranks, *groups]):
        _, low, high = seeds.average_estimates(groups[name])
        clean = replace(summarize_accuracy(leaderboard, name, groups[name]), interval=(low, high))
        rows.append(RankingRow(name, ranks.get(name), len(groups[name]), flags[name], clean, {}))
    return rows


def compute_median_ranks(leaderboard: Leaderboard, norm: str) -> dict[str, int]:
    """The ranks of the rows that can be ranked by their median distance, best first."""
    medians = compute_rankable_medians(leaderboard, norm)
    floors = {name: (_compute_median_floor(leaderboard.curves[norm][name]),) for name in medians}
    return compute_ranks({name: (median,) for name, median in medians.items()}, floors)


def rank_by_median_distance(leaderboard: Leaderboard, norm: str) -> list[RankingRow]:
    """Every row of the leaderboard, ranked rows first."""
    ranks, rows = compute_median_ranks(leaderboard, norm), []
    for name in dict.fromkeys([*ranks, *leaderboard.rows]):
        curves = leaderboard.curves[norm].get(name, [])
        clean = leaderboard.get_clean(name, seeds.collect_seeds(curves) or None)
        accuracy, flags = aggregate_accuracies(clean), collect_flags(curves)
        row = RankingRow(name, ranks.get(name), len(clean), flags, accuracy, {})
        rows.append(_add_median(row, curves))
    return rows


def _set_sort_key(value: Aggregate, flags: set[str]) -> Aggregate:
    sort_key = np.nan if value.mean is None else value.mean
    return replace(value, sort_key=sort_key, is_reliable=not flags & DIAGNOSTIC_FLAGS)


def _add_median(row: RankingRow, curves: list[RobustnessCurve]) -> RankingRow:
    applicable = [curve for curve in curves if "not_applicable" not in curve.flags]
    flags, (_, low, high) = collect_flags(curves), seeds.average_estimates(applicable)
    median = seeds.aggregate_values(
        [curve.median[0] for curve in applicable if not curve.is_pending],
        is_applicable=bool(applicable or not curves),
        interval=(low, high),
        warning_flags=flags & UNRANKED_FLAGS,
    )
    median = seeds.annotate_partial(median, applicable)
    if row.rank and not median.warning_flags:
        median = _set_sort_key(median, flags)
        if np.isfinite(median.sort_key):
            median = replace(median, sort_slack=median.sort_key - _compute_median_floor(applicable))
    is_interpolated = any(isinstance(curve, SampledRobustnessCurve) for curve in curves)
    return replace(row, median=median, is_interpolated=is_interpolated)
