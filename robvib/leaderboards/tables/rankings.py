"""The ranked tables: by clean accuracy, worst case, median perturbation distance or a metric."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise

from robvib.leaderboards.analysis import comparisons, external, metrics, rankings
from robvib.leaderboards.analysis.leaderboard import Leaderboard
from robvib.leaderboards.analysis.metric_comparisons import compare_metric_rows
from robvib.leaderboards.analysis.rankings import RankingRow
from robvib.leaderboards.analysis.significance import PairwiseTests
from robvib.leaderboards.external_results import ExternalResult
from robvib.leaderboards.tables import advice, explanations, model
from robvib.leaderboards.tables.model import Row, Table, build_name_cell, build_number_cell
from robvib.records.model_results import COLUMN_SETTINGS
from robvib.utils.notation import format_epsilon

# The prefixes of `Figure.attack` for one corruption's accuracy.
SINGLE_CORRUPTIONS = ("corruption:", "corruption_generated:")


def _build_name_cells(leaderboard: Leaderboard, name: str) -> Row:
    """The row's name and, if any row changes `COLUMN_SETTINGS`, its changes to them."""
    cells: Row = {"Method": build_name_cell(leaderboard, name)}
    if any(r.changed_settings.intersection(COLUMN_SETTINGS) for r in leaderboard.accuracies):
        results = leaderboard.rows[name][0]
        changed = results.changed_settings.intersection(COLUMN_SETTINGS)
        cells["Trained with"] = ", ".join(results.format_settings(changed))
    return cells


def _build_test_cells(tests: PairwiseTests, name: str) -> Row:
    return {
        model.TIES_COLUMN: model.format_range(tests.tied_ranks.get(name, ())),
        model.NEXT_ROW_COLUMN: model.build_p_value_cell(tests.next_p_values.get(name)),
    }


def _build_median_cells(row: RankingRow, denominator: int) -> Row:
    if not row.median:
        return {}
    value, interval = model.build_distance_cells(row.median, denominator)
    return {"Median distance": value, "Its 95% CI": interval}


def _build_row(leaderboard: Leaderboard, row: RankingRow, values: Row) -> Row:
    cells: Row = {"Rank": build_number_cell(row.rank, "d")}
    cells |= {**_build_name_cells(leaderboard, row.name), "Clean": build_number_cell(row.clean)}
    cells |= values
    ranked_value = row.values.get("worst", row.median)
    if ranked_value and any(results.is_partial for results in leaderboard.accuracies):
        counts = ranked_value.image_counts or [leaderboard.data.n]
        cells["Images"] = "" if ranked_value.is_empty else model.format_range(counts)
    cells["Seeds"] = build_number_cell(row.seed_count, "d")
    return cells | {"Flags": model.build_flags_cell(row.flags)}


def _complete_table(
    leaderboard: Leaderboard,
    table: Table,
    ranking: list[RankingRow],
    test: str = explanations.PAIRED_TEST,
) -> Table:
    """Add the flags of `ranking`, and the notes on its intervals and on the `test` of its ties."""
    flags = {flag for row in ranking for flag in row.flags}
    flags |= {flag for row in ranking if row.median for flag in row.median.warning_flags}
    notes = [explanations.GRID_NOTE] * any(row.is_interpolated for row in ranking)
    notes += [explanations.SLACK_NOTE] * _has_slack_tie(ranking)
    if any(isinstance(cell, model.IntervalCell) and cell.text for cell in table.cells):
        notes.append(explanations.INTERVAL_NOTE)
    notes += [explanations.SEEDS_NOTE] * any(row.seed_count > 1 for row in ranking)
    if len(ranked := [row.name for row in ranking if row.rank]) > 1:
        column = table.ranked_by.rpartition(", ")[0]
        notes += [explanations.TIES_NOTE.format(column), test, explanations.NEXT_ROW_NOTE]
        if any(len({r.model.key for r in leaderboard.rows[name]}) == 1 for name in ranked):
            notes.append(explanations.SINGLE_MODEL_NOTE)
    notes += model.explain_marks(table)
    return replace(table, notes=table.notes + notes, flags=table.flags | flags)


def _has_slack_tie(ranking: list[RankingRow]) -> bool:
    medians = [(row.rank, row.median) for row in ranking if row.rank and row.median]
    return any(
        rank == next_rank and median.sort_slack and median.mean != next_median.mean
        for (rank, median), (next_rank, next_median) in pairwise(medians)
    )


def build_clean_tables(leaderboard: Leaderboard) -> Iterator[Table]:
    """The clean accuracies, if there is no robustness to rank by."""
    clean = leaderboard.by_attack.get(("clean", "", 0))
    if clean and not (leaderboard.ranking_threats or leaderboard.curves):
        ranking, rows = rankings.rank_by_clean_accuracy(leaderboard), []
        tests = comparisons.compare_accuracies({r.name: r.rank for r in ranking if r.rank}, clean)
        for row in ranking:
            cells: Row = {"95% CI": model.build_interval_cell(row.clean)}
            rows.append(_build_row(leaderboard, row, cells | _build_test_cells(tests, row.name)))
        table = Table(
            *(leaderboard.get_stem("leaderboard"), "accuracy (%)", rows),
            notes=[explanations.CLEAN_NOTE],
            ranked_by=f"Clean, {explanations.HIGHER}",
            advice=advice.advise_on_flags(ranking),
        )
        yield _complete_table(leaderboard, table, ranking)


def build_worst_case_tables(
    leaderboard: Leaderboard, externals: list[ExternalResult]
) -> Iterator[Table]:
    """One table for each ranking threat. The worst cases of `externals` follow, without a rank."""
    # The file name without a threat goes to Linf, then to the most rows, then to the largest eps.
    main_threat = max(
        leaderboard.ranking_threats,
        key=lambda t: (t[0] == "Linf", len(leaderboard.by_attack["worst", t[0], t[1]]), t[1]),
        default=None,
    )
    for norm, eps in leaderboard.ranking_threats:
        ranking = rankings.rank_by_worst_case(leaderboard, norm, eps)
        quoted_rows = _build_quoted_rows(leaderboard, externals, norm, eps)
        variant = "" if (norm, eps) == main_threat else f"_{norm}_{eps:.6g}"
        title = f"accuracy (%) at {norm} eps {format_epsilon(eps)}"
        title += ", and median distance" * (norm in leaderboard.curves)
        table = Table(
            leaderboard.get_stem("leaderboard", variant),
            title,
            [*_build_worst_case_rows(leaderboard, ranking, norm, eps), *quoted_rows],
            _explain_worst_case(ranking, has_medians=norm in leaderboard.curves),
            {"quoted"} if quoted_rows else set(),
            ranked_by=f"Worst, {explanations.HIGHER}",
            advice=advice.advise_on_robustness(leaderboard, ranking, norm, eps),
        )
        yield _complete_table(leaderboard, table, ranking)


def _build_worst_case_rows(
    leaderboard: Leaderboard, ranking: list[RankingRow], norm: str, eps: float
) -> Iterator[Row]:
    tests = comparisons.compare_robustness(leaderboard, norm, eps)
    denominator = leaderboard.get_denominator(norm)
    for row in ranking:
        values = row.values.items()
        cells: Row = {leaderboard.get_attack_title(a): build_number_cell(v) for a, v in values}
        # The row's flags and its image count have columns here.
        worst_cell = build_number_cell(row.values["worst"])
        cells["Worst"] = replace(worst_cell, inline_flags=(), note_flags=(), remark="")
        cells["95% CI"] = model.build_interval_cell(row.values["worst"])
        cells |= _build_test_cells(tests, row.name) | _build_median_cells(row, denominator)
        yield _build_row(leaderboard, row, cells)


def _build_quoted_rows(
    leaderboard: Leaderboard, externals: list[ExternalResult], norm: str, eps: float
) -> list[Row]:
    rows = []
    quoted = external.select_external_worst_cases(leaderboard, externals, norm, eps)
    for result, clean, worst in quoted:
        remark = "" if external.is_same_eps(result.eps, eps) else f", at eps {result.eps:.4g}"
        citation = f"quoted from {result.source}{remark}"
        cells: Row = {"Method": build_name_cell(leaderboard, result.method)}
        cells |= {"Clean": build_number_cell(clean), "Worst": build_number_cell(worst)}
        rows.append(cells | {"Flags": model.FlagsCell(citation, ["quoted"], is_citation=True)})
    return rows


def _explain_worst_case(ranking: list[RankingRow], *, has_medians: bool) -> list[str]:
    notes = [explanations.WORST_CASE_NOTE, *[explanations.MEDIAN_NOTE] * has_medians]
    notes.append(explanations.WORST_CASE_RULE.format(explanations.TIE_BREAK_RULE * has_medians))
    exceeds_attack = any(
        value.mean is not None and value.mean + 0.005 < (row.values["worst"].mean or 0)
        for row in ranking
        if "random" in row.flags
        for value in row.values.values()
    )
    return notes + [explanations.SAMPLING_NOTE] * exceeds_attack


def build_distance_tables(leaderboard: Leaderboard) -> Iterator[Table]:
    """One table for each norm. Without a ranking threat, the first is the main leaderboard."""
    for index, norm in enumerate(leaderboard.curves):
        topic = "distances" if leaderboard.ranking_threats or index else "leaderboard"
        ranking, rows = rankings.rank_by_median_distance(leaderboard, norm), []
        tests = comparisons.compare_robustness(leaderboard, norm, None)
        denominator = leaderboard.get_denominator(norm)
        for row in ranking:
            cells = _build_median_cells(row, denominator) | _build_test_cells(tests, row.name)
            rows.append(_build_row(leaderboard, row, cells))
        table = Table(
            leaderboard.get_stem(topic, f"_{norm}" if index else ""),
            f"median {norm} perturbation distance",
            rows,
            [explanations.MEDIAN_NOTE, explanations.MEDIAN_RULE],
            ranked_by=f"Median distance, {explanations.HIGHER}",
            advice=advice.advise_on_robustness(leaderboard, ranking, norm, None),
        )
        yield _complete_table(leaderboard, table, ranking)


def build_metric_tables(leaderboard: Leaderboard) -> Iterator[Table]:
    """One table for each evaluator behind `--metrics`."""
    for kind, records in metrics.group_metric_records(leaderboard).items():
        ranking = metrics.rank_by_metric(leaderboard, records)
        tests, is_paired = compare_metric_rows(records, ranking)
        rows = [
            _build_row(leaderboard, row, _build_metric_cells(row, ranking, tests))
            for row in ranking.rows
        ]
        notes = explanations.explain_metric(kind, ranking)
        table = Table(leaderboard.get_stem(kind), kind.replace("_", ", "), rows, notes)
        if ranking.rank_column:
            ranked_by = explanations.describe_direction(ranking)
            rank_advice = advice.advise_on_metric(ranking.rows, records)
            table = replace(table, ranked_by=ranked_by, advice=rank_advice)
        else:
            table = table.select_columns(column for column in table.columns if column != "Rank")
        test = explanations.PAIRED_TEST if is_paired else explanations.UNPAIRED_TEST
        yield _complete_table(leaderboard, table, ranking.rows, test)


def _build_metric_cells(
    row: RankingRow, ranking: metrics.MetricRanking, tests: PairwiseTests
) -> Row:
    cells: Row = {}
    for column, value in row.values.items():
        example = ranking.columns[column]
        format_spec = ".2f" if example.metric.startswith(metrics.PERCENT_METRIC_PREFIXES) else ".3f"
        cells[column] = build_number_cell(value, format_spec)
        # The intervals of the 15 single corruptions would double the width; results.csv has them.
        if example.ci_low is not None and not example.attack.startswith(SINGLE_CORRUPTIONS):
            cells[f"{column} 95% CI"] = model.build_interval_cell(value, format_spec)
        if column == ranking.rank_column:
            cells |= _build_test_cells(tests, row.name)
    return cells
