"""Results published by others, matched with the leaderboard's own."""

from collections import defaultdict
from dataclasses import dataclass, replace

import numpy as np

from robvib.leaderboards.analysis import seeds
from robvib.leaderboards.analysis.leaderboard import Leaderboard
from robvib.leaderboards.analysis.sweeps import SINGLE_ATTACK_FLAGS
from robvib.leaderboards.external_results import ExternalResult
from robvib.records.accuracies import AccuracyResult
from robvib.records.flags import CURVE_ONLY, UNRANKED_FLAGS
from robvib.records.model_results import ModelResults

# A spreadsheet displays, and therefore saves, 8/255 with fewer digits.
EPS_DECIMALS = 5


@dataclass(frozen=True)
class ExternalComparison:
    external: ExternalResult
    quoted: seeds.Aggregate
    # The matching row's accuracy under the same attack, and its audited worst case.
    measured: seeds.Aggregate
    audited: seeds.Aggregate
    # Measured minus quoted, in percentage points.
    difference: float | None
    flags: set[str]
    # The matching row's distinguishing settings, each as "name=value".
    settings: list[str]
    # The matching row's, or empty.
    display_name: str


def is_same_eps(first: float, second: float) -> bool:
    return round(first, EPS_DECIMALS) == round(second, EPS_DECIMALS)


def _group_results(
    leaderboard: Leaderboard, externals: list[ExternalResult]
) -> list[tuple[ExternalResult, list[float]]]:
    """The results on this data set, each with all values that its source lists, as for seeds."""
    groups = defaultdict(list)
    for each in dict.fromkeys(externals):
        if each.dataset == leaderboard.data.name.lower():
            eps = round(each.eps, EPS_DECIMALS)
            groups[each.source, each.method, each.attack, each.norm, eps].append(each)
    merged = []
    for group in groups.values():
        flags = frozenset(flag for each in group for flag in each.flags)
        merged.append((replace(group[0], flags=flags), [each.value for each in group]))
    return merged


def _find_row(leaderboard: Leaderboard, name: str) -> ModelResults | None:
    """A defense's name matches its only row, or else its row with the default settings."""
    if name in leaderboard.rows:
        return leaderboard.rows[name][0]
    rows = [r for r, *_ in leaderboard.rows.values() if name in (r.model.defense, r.model.label)]
    if len(rows) > 1:
        rows = [results for results in rows if not results.changed_settings]
    return rows[0] if len(rows) == 1 else None


def _find_accuracies(
    leaderboard: Leaderboard, results: ModelResults | None, external: ExternalResult
) -> list[AccuracyResult]:
    for (attack, norm, eps), rows in leaderboard.by_attack.items():
        if (attack, norm) == (external.attack, external.norm) and is_same_eps(eps, external.eps):
            return rows.get(results.display_name, []) if results else []
    return []


def _collect_warnings(
    measured: list[AccuracyResult], worst: list[AccuracyResult], *, is_worst: bool
) -> set[str]:
    """The flags of a measured value, and those of the worst case that stands beside it."""
    flags = seeds.collect_flags(worst) & UNRANKED_FLAGS
    if is_worst:
        return flags
    # The curve's flag says nothing about another attack's value.
    return flags - {CURVE_ONLY} | seeds.collect_flags(measured) & SINGLE_ATTACK_FLAGS


def compare_with_external(
    leaderboard: Leaderboard, externals: list[ExternalResult]
) -> list[ExternalComparison]:
    """Match each external result with the row of the same defense, attack and threat, if any."""
    comparisons = []
    for external, values in _group_results(leaderboard, externals):
        row = _find_row(leaderboard, external.method)
        worst = _find_accuracies(leaderboard, row, replace(external, attack="worst"))
        worst = seeds.select_comparable_seeds(worst)
        audited = worst if any(map(seeds.is_audited, worst)) else []
        is_worst = external.attack == "worst"
        measured = audited if is_worst else _find_accuracies(leaderboard, row, external)
        difference = seeds.average_accuracies(measured) - np.mean(values) if measured else np.nan
        settings = row.format_settings(row.changed_settings | row.display_settings) if row else []
        comparison = ExternalComparison(
            external,
            seeds.aggregate_values(values),
            seeds.aggregate_accuracies(measured),
            seeds.aggregate_accuracies(audited),
            None if np.isnan(difference) else float(difference),
            _collect_warnings(measured, worst, is_worst=is_worst) | external.flags,
            settings if measured or audited else [],
            row.display_name if row else "",
        )
        comparisons.append(comparison)
    # A data set's smaller leaderboards repeat the results only if they have a matching one.
    is_unrelated = leaderboard.file_suffix and all(e.measured.is_empty for e in comparisons)
    return [] if is_unrelated else comparisons


def select_external_worst_cases(
    leaderboard: Leaderboard, externals: list[ExternalResult], norm: str, eps: float
) -> list[tuple[ExternalResult, seeds.Aggregate, seeds.Aggregate]]:
    """Each external worst case at the threat, best first, as (result, clean, worst)."""
    groups = sorted(_group_results(leaderboard, externals), key=lambda group: -np.mean(group[1]))
    clean = {(e.source, e.method): values for e, values in groups if e.attack == "clean"}
    return [
        (e, seeds.aggregate_values(clean.get((e.source, e.method), [])), seeds.aggregate_values(v))
        for e, v in groups
        if (e.attack, e.norm) == ("worst", norm)
        and (is_same_eps(eps, e.eps) or is_same_eps(eps, e.board_eps or e.eps))
    ]
