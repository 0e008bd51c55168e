"""Results published by others, beside the measured ones: as a list, and in the papers' shape."""

import math
from collections import defaultdict
from dataclasses import replace

from robvib.leaderboards.analysis import sweeps
from robvib.leaderboards.analysis.external import ExternalComparison, is_same_eps
from robvib.leaderboards.analysis.leaderboard import Leaderboard
from robvib.leaderboards.analysis.seeds import Aggregate
from robvib.leaderboards.tables import model
from robvib.leaderboards.tables.model import Cell, Row, Table, build_number_cell
from robvib.leaderboards.tables.sweeps import explain_sweep
from robvib.utils.notation import format_epsilon

# By (source, method).
type MethodGroups = dict[tuple[str, str], list[ExternalComparison]]
MISSING = "-"
CELL_NOTE = (
    "Each cell is the quoted accuracy, and then ours; higher is better. A dash stands for a "
    "missing value. The flags describe our values."
)
WORST_NOTE = "Our worst case is the accuracy under all of our attacks together."


def build_external_list(leaderboard: Leaderboard, comparisons: list[ExternalComparison]) -> Table:
    """A row for each of `comparisons`."""
    rows: list[Row] = [
        {
            "Method": each.external.method,
            "Attack": leaderboard.get_attack_title(each.external.attack),
            "Norm": each.external.norm,
            "eps": _build_epsilon_cell(each.external.eps),
            "Quoted": build_number_cell(each.quoted),
            "Measured": build_number_cell(each.measured),
            "Difference": build_number_cell(each.difference, "+.2f"),
            "Audited": build_number_cell(each.audited),
            "Flags": model.build_flags_cell(each.flags),
            "Source": each.external.source,
            **({"Ours trained with": ", ".join(each.settings)} if each.settings else {}),
        }
        for each in comparisons
    ]
    flags = {"quoted"}.union(*(each.flags for each in comparisons))
    return Table(leaderboard.get_stem("quoted"), "quoted accuracy (%) beside ours", rows, [], flags)


def _build_epsilon_cell(eps: float) -> Cell:
    cell = build_number_cell(eps, ".4g")
    return replace(cell, text=format_epsilon(eps), plain_text=cell.text)


def group_by_sweep(comparisons: list[ExternalComparison]) -> dict[tuple[str, str], MethodGroups]:
    """For each (attack, norm) with a measured value, its comparisons and the clean ones."""
    by_method: MethodGroups = defaultdict(list)
    for each in comparisons:
        by_method[each.external.source, each.external.method].append(each)
    measured = (each.external for each in comparisons if not each.measured.is_empty)
    groups: dict[tuple[str, str], MethodGroups] = defaultdict(dict)
    for sweep in dict.fromkeys((each.attack, each.norm) for each in measured if each.norm):
        for key, row in by_method.items():
            if attacked := [e for e in row if (e.external.attack, e.external.norm) == sweep]:
                groups[sweep][key] = [e for e in row if e.external.attack == "clean"] + attacked
    return groups


def build_external_sweep(
    leaderboard: Leaderboard, attack: str, norm: str, groups: MethodGroups
) -> Table:
    """A row for each method of `groups`, and a column for each quoted epsilon."""
    measured = sweeps.compute_sweep(leaderboard, attack, norm)
    worst = sweeps.compute_sweep(leaderboard, "worst", norm) if attack != "worst" else {}
    ranked = [eps for other, eps in leaderboard.ranking_threats if other == norm and worst]
    epsilons = leaderboard.sweeps[attack, norm]
    quoted_epsilons = sorted({each.external.eps for row in groups.values() for each in row} - {0})
    # A quoted epsilon may be rounded, so the measured one names its column.
    columns = {q: next((e for e in epsilons if is_same_eps(e, q)), q) for q in quoted_epsilons}
    rows, missing = [], sweeps.SweepRow(Aggregate(), {})
    for (source, method), group in groups.items():
        name = group[0].display_name
        ours, quoted = measured.get(name, missing), {columns.get(e.external.eps): e for e in group}
        cells = {"Clean": _join_values(ours.clean, quoted.get(None))}
        for eps in columns.values():
            value = ours.by_eps.get(eps, Aggregate())
            cells[f"eps={format_epsilon(eps)}"] = _join_values(value, quoted.get(eps))
        for eps in ranked:
            cell = build_number_cell(worst.get(name, missing).by_eps.get(eps))
            cells[f"Our worst case at {format_epsilon(eps)}"] = cell
        flags = model.build_flags_cell({f for cell in cells.values() for f in cell.footnote_flags})
        row: Row = {"Method": method, **cells, "Flags": flags, "Source": source}
        settings = next(filter(None, (each.settings for each in group)), None)
        rows.append(row | ({"Ours trained with": ", ".join(settings)} if settings else {}))
    subject = "worst case" if attack == "worst" else leaderboard.get_attack_title(attack)
    table = Table(
        leaderboard.get_sweep_stem(attack, norm, "_quoted"),
        f"quoted accuracy / our accuracy (%), {subject}, {norm}",
        rows,
        [CELL_NOTE, *[WORST_NOTE] * bool(ranked)],
        collapsible_columns=("Source", "Ours trained with"),
    )
    return explain_sweep(leaderboard, table, attack, norm)


def _join_values(measured: Aggregate, comparison: ExternalComparison | None) -> Cell:
    cell = build_number_cell(measured)
    quoted = MISSING
    if comparison:
        quoted_text = build_number_cell(comparison.quoted).text
        quoted = model.format_with_flags(quoted_text, comparison.external.flags)
    # Our value is last, because its flags follow the cell.
    text = f"{quoted} / {cell.text or MISSING}"
    # Without a sort key, no cell is printed as the best.
    return replace(cell, text=text, value=replace(measured, sort_key=math.nan))
