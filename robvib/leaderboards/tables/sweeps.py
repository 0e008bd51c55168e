"""Tables of accuracy against epsilon: sweeps, the areas under them, and worst-case curves."""

from dataclasses import replace

from robvib.leaderboards.analysis import areas, curves, sweeps
from robvib.leaderboards.analysis.leaderboard import Leaderboard
from robvib.leaderboards.tables import model
from robvib.leaderboards.tables.model import Row, Table, build_name_cell, build_number_cell
from robvib.records.flags import UNRANKED_FLAGS
from robvib.utils.notation import format_epsilon

WEAK_NOTE = (
    "One attack gives only an upper bound on the accuracy. Weakly evaluated at eps {}: neither the "
    "audit nor AutoAttack ran."
)
AREA_NOTE = (
    "Where an attack gave each image's perturbation distance, the area is exact. Elsewhere it is a "
    "lower bound: between two measured budgets, accuracy is taken as that at the larger."
)


def build_sweep_table(
    leaderboard: Leaderboard, attack: str, norm: str, *, with_audit: bool = False
) -> Table:
    """A column for each epsilon of `attack` and, if `with_audit`, for each epsilon of the audit."""
    audit = sweeps.compute_sweep(leaderboard, "audit", norm) if with_audit else {}
    rows = []
    for name, sweep in sweeps.compute_sweep(leaderboard, attack, norm).items():
        row: Row = {"Method": build_name_cell(leaderboard, name)}
        row["Clean"] = build_number_cell(sweep.clean)
        row |= {f"eps={format_epsilon(e)}": build_number_cell(v) for e, v in sweep.by_eps.items()}
        for eps in leaderboard.sweeps["audit", norm] if with_audit else []:
            value = audit[name].by_eps[eps] if name in audit else None
            row[f"Audit at {format_epsilon(eps)}"] = build_number_cell(value)
        rows.append(row)
    stem = leaderboard.get_sweep_stem(attack, norm, "_audited" * with_audit)
    title = f"accuracy (%) under {leaderboard.get_attack_title(attack)}, {norm}"
    title = f"worst-case accuracy (%), {norm}" if attack == "worst" else title
    table = Table(stem, title + ", beside the audit" * with_audit, rows)
    return explain_sweep(leaderboard, table, attack, norm)


def explain_sweep(leaderboard: Leaderboard, table: Table, attack: str, norm: str) -> Table:
    """Add the flags that the cells of `table` show, and the notes on how far to trust them."""
    flags = {flag for cell in table.cells for flag in (*cell.footnote_flags, *cell.note_flags)}
    notes = []
    # Each cell of the worst case has its own flags.
    if attack != "worst" and (weak := sweeps.find_weak_epsilons(leaderboard, attack, norm)):
        notes.append(WEAK_NOTE.format(", ".join(map(format_epsilon, weak))))
    curve_only_note = model.CURVE_ONLY_NOTE
    if gap := sweeps.compute_curve_gap(leaderboard, norm):
        curve_only_note += f" Where both ran, the worst case was up to {gap:.2f} points lower."
    notes += model.explain_marks(table, curve_only_note)
    return replace(table, notes=table.notes + notes, flags=table.flags | flags)


def build_area_table(leaderboard: Leaderboard) -> Table:
    """A column for each sweep that has an area, and no rows if none has."""
    rows: dict[str, Row] = {}
    flags = set[str]()
    for (attack, norm), epsilons in leaderboard.sweeps.items():
        values = areas.compute_areas(leaderboard, attack, norm)
        title = leaderboard.get_attack_title(attack)
        for name in leaderboard.rows if values else []:
            row = rows.setdefault(name, {"Method": build_name_cell(leaderboard, name)})
            cell = replace(build_number_cell(values.get(name)), footnote_flags=())
            row[f"{title}, {norm} 0 to {format_epsilon(epsilons[-1])}"] = cell
        flags |= {flag for value in values.values() for flag in value.warning_flags}
    title = "area under accuracy against eps, as mean accuracy (%)"
    table = Table(leaderboard.get_stem("area"), title, [*rows.values()], flags=flags)
    return replace(table, notes=[AREA_NOTE, *model.explain_marks(table)])


def build_curve_table(leaderboard: Leaderboard) -> Table:
    """A row for each step of each worst-case curve."""
    rows: list[Row] = []
    for norm in leaderboard.curves:
        worst_curves = curves.compute_worst_curves(leaderboard, norm, curves.FILE_STEP_COUNT)
        for name, curve in worst_curves.items():
            band = curve.compute_band()
            slack = max((each.slack for each in leaderboard.curves[norm].get(name, [])), default=0)
            shared: Row = {
                "Flags": model.build_flags_cell(curve.flags & UNRANKED_FLAGS),
                "Images": build_number_cell(curve.image_count, "d"),
                "Slack": build_number_cell(slack, ".3g"),
            }
            for eps, *estimate in zip(curve.epsilons, curve.accuracies, *band, strict=True):
                row: Row = {"Method": name, "Norm": norm, "eps": format_epsilon(eps)}
                row |= zip(("Worst", "Low", "High"), map("{:.2f}".format, estimate), strict=True)
                rows.append(row | shared)
    return Table(leaderboard.get_stem("worst_curves"), "worst-case curves", rows)
