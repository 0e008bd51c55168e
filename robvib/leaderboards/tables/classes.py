"""The tables of the worst case for each class, and of the commonest confusions."""

from dataclasses import dataclass, field

from robvib.leaderboards.analysis import classes
from robvib.leaderboards.analysis.leaderboard import Leaderboard
from robvib.leaderboards.analysis.seeds import Aggregate
from robvib.leaderboards.tables.model import (
    Cell,
    Row,
    Table,
    build_distance_cells,
    build_interval_cell,
    build_name_cell,
    build_number_cell,
)
from robvib.leaderboards.tables.wording import shorten_name
from robvib.utils.notation import format_epsilon

# With more classes than this, only a CSV file lists them all.
MAX_SHOWN_CLASSES = 20
CONFUSIONS_PER_ROW = 5
# The terminal and the paper show every class only if the headers have this many characters at most.
MAX_NARROW_HEADER_LENGTH = 160
# The terminal shows the confusions only if there are at most this many.
MAX_NARROW_CONFUSIONS = 10
CLASSES_NOTE = (
    "Images is the size of the worst class. Among many small classes, one is low by chance."
)
CONFUSIONS_NOTE = (
    "Each image that fails counts once, with the class of its closest adversarial example. "
    "Without attack counts those that the model gets wrong anyway."
)


@dataclass
class ClassTables:
    by_class: list[Table] = field(default_factory=list)
    confusions: list[Table] = field(default_factory=list)
    csv_only: list[Table] = field(default_factory=list)
    # Shorter versions, for narrow formats.
    narrow_by_class: list[Table] = field(default_factory=list)
    narrow_confusions: list[Table] = field(default_factory=list)


def build_class_tables(leaderboard: Leaderboard) -> ClassTables:
    """The tables at each ranking threat or, if there is none, those of each norm's curves."""
    tables = ClassTables()
    curve_threats: list[tuple[str, float | None]] = [(norm, None) for norm in leaderboard.curves]
    for norm, eps in leaderboard.ranking_threats or curve_threats:
        _add_threat(tables, leaderboard, norm, eps)
    return tables


def _add_threat(
    tables: ClassTables, leaderboard: Leaderboard, norm: str, eps: float | None
) -> None:
    denominator = leaderboard.get_denominator(norm)

    def build_tables(topic: str, title: str, rows: list[Row], *notes: str) -> list[Table]:
        if eps is None:
            stem = leaderboard.get_stem(topic, f"_{norm}" * (len(leaderboard.curves) > 1))
        else:
            stem = leaderboard.get_threat_stem(topic, norm, eps)
        threat = f"in {norm}" if eps is None else f"at {norm} eps {format_epsilon(eps)}"
        return [Table(stem, f"{title} {threat}", rows, list(notes))] if rows else []

    def build_cells(value: Aggregate) -> tuple[Cell, Cell]:
        if eps is None:
            return build_distance_cells(value, denominator)
        return build_number_cell(value, ".1f"), build_interval_cell(value, ".1f")

    short_rows, full_rows, confusion_rows, is_too_wide = [], [], [], False
    for name in leaderboard.rows:
        if not (seeds := classes.select_seeds(leaderboard, name, norm, eps)):
            continue
        start: Row = {"Method": build_name_cell(leaderboard, name)}
        results = classes.compute_class_results(seeds)
        worst = classes.find_worst_class(results)
        value, interval = build_cells(worst.value)
        row = start | {"Worst class": worst.name}
        row |= {"Its distance" if eps is None else "Its accuracy": value, "95% CI": interval}
        row["Images"] = build_number_cell(worst.image_count, "d")
        zero_count = sum(each.value.mean == 0 for each in results)
        short_rows.append(row | {"Classes at 0": f"{zero_count} of {len(results)}"})
        full_rows.append(row | {f"Class {c.name}": build_cells(c.value)[0] for c in results})
        is_too_wide |= len(results) > MAX_SHOWN_CLASSES
        for confusion in classes.list_confusions(seeds, norm, eps, CONFUSIONS_PER_ROW):
            confusion_rows.append(start | _build_confusion_cells(confusion))

    title = f"{'median distance' if eps is None else 'worst-case accuracy (%)'} by class"
    shown_rows = short_rows if is_too_wide else full_rows
    tables.by_class += build_tables("classes", title, shown_rows, CLASSES_NOTE)
    tables.csv_only += build_tables(
        "all_classes", title, full_rows if is_too_wide else [], CLASSES_NOTE
    )
    headers = {column for row in shown_rows for column in row if column.startswith("Class ")}
    shown_rows = shown_rows if sum(map(len, headers)) <= MAX_NARROW_HEADER_LENGTH else short_rows
    shown_rows = [
        row | {"Worst class": shorten_name(str(row["Worst class"]))} for row in shown_rows
    ]
    tables.narrow_by_class += build_tables("classes", title, shown_rows, CLASSES_NOTE)
    title = "commonest confusions"
    tables.confusions += build_tables("confusions", title, confusion_rows, CONFUSIONS_NOTE)
    if len(confusion_rows) <= MAX_NARROW_CONFUSIONS:
        narrow_rows = [_shorten_confusion_row(row) for row in confusion_rows]
        tables.narrow_confusions += build_tables("confusions", title, narrow_rows)


def _shorten_confusion_row(row: Row) -> Row:
    names = {column: shorten_name(str(row[column])) for column in ("True class", "Predicted class")}
    return {"Method": row["Method"], **names, "Images": row["Images"]}


def _build_confusion_cells(confusion: classes.Confusion) -> Row:
    return {
        "True class": confusion.true_class,
        "Predicted class": confusion.predicted_class,
        "Images": build_number_cell(round(confusion.image_count, 1), "g"),
        "% of class": build_number_cell(100 * confusion.image_count / confusion.class_size, ".1f"),
        "Without attack": build_number_cell(round(confusion.clean_count, 1), "g"),
    }
