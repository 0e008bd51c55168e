"""Arranges a comparison as tables and sentences."""

import math
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from robvib.leaderboards.gates import changes
from robvib.leaderboards.gates.changes import MEDIAN_DISTANCE, Metric
from robvib.leaderboards.gates.comparison import Comparison, Limits
from robvib.leaderboards.gates.documents import Document, list_json_rows
from robvib.leaderboards.tables.model import Cell, NumberCell, Row, Table, build_number_cell
from robvib.leaderboards.tables.wording import make_printable
from robvib.utils.notation import format_distance, select_denominator

STEM = "comparison"
MAX_PAGE_ROWS = 300
VERDICT_TITLES = {
    changes.REGRESSION: "regression",
    changes.IMPROVEMENT: "improvement",
    changes.TOLERATED: "within the allowed loss",
    changes.NOT_SIGNIFICANT: "not significant",
}
METHOD_NOTE = (
    "A change is NEW minus OLD on the same images, in percentage points for an accuracy. All "
    "intervals hold together with 95% confidence. A regression is a change whose whole interval is "
    "worse than the allowed loss: the tolerance (--tolerance, or --distance-tolerance for a "
    "median) plus the search slack."
)


def _get_metric(row: Any) -> Metric:
    return Metric(row.metric, row.norm, None if math.isnan(row.eps) else row.eps)


class _CellFormatter:
    """Formats accuracies as decimals, and distances in the units of the budgets."""

    def __init__(self, comparison: Comparison) -> None:
        self.has_model_column = len(comparison.models) > 1
        self.denominators = {"": 1}
        for norm, rows in comparison.changes.groupby("norm"):
            medians = rows.old[rows.metric == MEDIAN_DISTANCE]
            epsilons = rows.eps.dropna().tolist()
            self.denominators[norm] = select_denominator(norm, epsilons, medians.max())
        self.default_norm = next(filter(None, comparison.changes.norm), "")

    def format_distance(self, norm: str, distance: float) -> str:
        return format_distance(distance, self.denominators[norm or self.default_norm])

    def format_value(self, row: Any, value: float, is_signed: bool = False) -> str:
        is_distance = row.metric == MEDIAN_DISTANCE
        text = self.format_distance(row.norm, value) if is_distance else f"{value:.2f}"
        return f"+{text}" if is_signed and value > 0 else text

    def build_cell(self, row: Any, value: float, is_signed: bool = False) -> Cell:
        return NumberCell(self.format_value(row, value, is_signed), build_number_cell(value).value)

    def start_row(self, row: Any) -> Row:
        return {"Model": row.model} if self.has_model_column else {}


def _build_change_table(comparison: Comparison, formatter: _CellFormatter) -> Table:
    rows: list[Row] = []
    for row in comparison.changes.itertuples():
        build_cell = partial(formatter.build_cell, row)
        bounds = (formatter.format_value(row, bound, True) for bound in (row.ci_low, row.ci_high))
        cells: Row = {"Metric": _get_metric(row).title}
        cells |= {"OLD": build_cell(row.old), "NEW": build_cell(row.new)}
        cells |= {"Change": build_cell(row.change, True), "Interval": " to ".join(bounds)}
        if comparison.changes.allowed_loss.any():
            cells["Allowed loss"] = build_cell(row.allowed_loss)
        rows.append(formatter.start_row(row) | cells | {"Verdict": VERDICT_TITLES[row.verdict]})
    models = comparison.models
    title = "Changes" if len(models) > 1 else f"{models.model[0]}: changes"
    return Table("changes", title, rows, [METHOD_NOTE] if rows else [])


def _format_text(value: object) -> str:
    return "" if pd.isna(value) else make_printable(str(value))


def _sort_regressions_first(frame: pd.DataFrame, comparison: Comparison) -> pd.DataFrame:
    """So that a truncated table shows the models that failed."""
    regressed = comparison.changes.model[comparison.changes.verdict == changes.REGRESSION]
    return frame.sort_values("model", key=lambda models: ~models.isin(regressed), kind="stable")


def _note_truncation(frame: pd.DataFrame) -> list[str]:
    note = f"These are the first {MAX_PAGE_ROWS}; {STEM}.json lists all."
    return [note] if len(frame) > MAX_PAGE_ROWS else []


def _build_image_table(comparison: Comparison, formatter: _CellFormatter) -> Table:
    """Each image once, under the first metric in which it got worse."""
    frame = comparison.images.drop_duplicates(["model", "image_id"])
    frame = frame.rename(columns={"index": "image_index"})
    rows: list[Row] = []
    for row in _sort_regressions_first(frame, comparison).head(MAX_PAGE_ROWS).itertuples():
        metric = _get_metric(row)
        predicted = row.adversarial_class if metric.norm else row.predicted
        cells: Row = {"Index": _format_text(row.image_index), "File": _format_text(row.file)}
        cells |= {"Class": _format_text(row.label), "Now predicted": _format_text(predicted)}
        cells["Worse in"] = metric.title.replace("median ", "")
        for column, distance in (("OLD", row.old_distance), ("NEW", row.new_distance)):
            text = "" if math.isnan(distance) else formatter.format_distance(row.norm, distance)
            cells[f"{column} distance"] = NumberCell(text, build_number_cell(distance).value)
        rows.append(formatter.start_row(row) | cells)
    table = Table("images", _format_image_title(frame), rows, _note_truncation(frame))
    filled = [name for name, cells in table.columns.items() if any(cell.text for cell in cells)]
    # In an image directory, the path already names the class.
    is_class_in_path = all(str(row["File"]).startswith(f"{row['Class']}/") for row in rows)
    return table.select_columns(name for name in filled if name != "Class" or not is_class_in_path)


def _format_image_title(frame: pd.DataFrame) -> str:
    distance_count = int((frame.metric == MEDIAN_DISTANCE).sum())
    counts = {"newly failing": len(frame) - distance_count, "in distance only": distance_count}
    phrases = [f"{count:,} {text}" for text, count in counts.items() if count]
    return f"Images that got worse ({', '.join(phrases)})"


def _build_class_table(comparison: Comparison, formatter: _CellFormatter) -> Table:
    """Each class once, under the accuracy in which it lost most images, or else its distance."""
    frame = comparison.classes
    keys = {
        "is_distance": frame.metric == MEDIAN_DISTANCE,
        "net": frame.better_count - frame.worse_count,
    }
    frame = frame.assign(**keys).sort_values([*keys]).drop_duplicates(["model", "label"])
    rows: list[Row] = []
    for row in _sort_regressions_first(frame, comparison).head(MAX_PAGE_ROWS).itertuples():
        cells: Row = {"Class": _format_text(row.label), "Metric": _get_metric(row).title}
        cells |= {
            "OLD": formatter.build_cell(row, row.old),
            "NEW": formatter.build_cell(row, row.new),
        }
        cells |= {"Images": str(row.n), "Worse": str(row.worse_count)}
        rows.append(formatter.start_row(row) | cells | {"Better": str(row.better_count)})
    return Table("classes", "Classes that got worse", rows, _note_truncation(frame))


def _format_headline(comparison: Comparison) -> str:
    codes, models = {failure.code for failure in comparison.failures}, comparison.models
    low, high = models.paired_count.min(), models.paired_count.max()
    images = f"{low:,} paired images" if low == high else f"{low:,} to {high:,} paired images"
    if "regression" in codes:
        return f"NEW is significantly worse than OLD, on {images}."
    if codes:
        return "This evaluation cannot show that NEW is as robust as OLD."
    headline = f"NEW has no significant regression beyond the allowed loss, on {images}."
    loss = -comparison.changes.ci_low[comparison.changes.metric != MEDIAN_DISTANCE].min()
    return headline + f" A loss of up to {loss:.1f} points is still possible." * bool(loss > 0)


def build_document(comparison: Comparison, old: Path, new: Path, limits: Limits) -> Document:
    formatter = _CellFormatter(comparison)
    details = [_build_class_table(comparison, formatter), _build_image_table(comparison, formatter)]
    data = {"old": str(old), "new": str(new), **asdict(limits)}
    data["confidence_level"] = comparison.confidence_level
    for name in ("models", "changes", "classes", "images"):
        data[name] = list_json_rows(getattr(comparison, name))
    return Document(
        *(STEM, _format_headline(comparison), comparison.failures, comparison.notes),
        *(_build_change_table(comparison, formatter), data),
        [table for table in details if table.rows],
    )
