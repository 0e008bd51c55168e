"""Arranges a table for an HTML page: intervals under their values, and flags under row names."""

from dataclasses import dataclass
from itertools import pairwise

from robvib.leaderboards.renderers.compact import (
    KEY_COLUMNS,
    describe_constant_columns,
    move_worst_case_first,
    split_columns,
)
from robvib.leaderboards.tables.model import (
    Cell,
    FlagsCell,
    IntervalCell,
    NumberCell,
    Row,
    Table,
    get_cell,
)
from robvib.records.flags import UNRANKED_FLAGS

# In digits. The width of a page at 1280 pixels, or in print.
MAX_TABLE_WIDTH = 132
CELL_PADDING, MAX_TEXT_WIDTH = 2.3, 24
# An interval is set in smaller type.
INTERVAL_SCALE = 0.85


@dataclass(frozen=True)
class HtmlCell:
    column: str
    text: str
    is_numeric: bool
    # The value to sort by; empty for text and for a missing value.
    sort_value: str
    interval: str
    # The flags that put this value in doubt, beyond those that its row shows.
    flags: list[str]
    # Whether one of those removes a rank.
    is_unreliable: bool


@dataclass(frozen=True)
class HtmlRow:
    cells: list[HtmlCell]
    flags: list[str]
    # The small print under the row's name, such as its training settings or its source.
    remarks: list[str]
    is_citation: bool


@dataclass(frozen=True)
class HtmlTable:
    # Each column's name, and whether it is numeric.
    columns: dict[str, bool]
    rows: list[HtmlRow]


def arrange_table(table: Table) -> list[HtmlTable]:
    """The non-empty columns of `table`, in several tables if they exceed `MAX_TABLE_WIDTH`."""
    intervals = _find_interval_columns(table)
    moved = {*intervals.values(), *["Flags"] * ("Method" in table.columns)}
    constants = describe_constant_columns(table)
    qualifiers = [
        column
        for column in table.columns
        if column in table.collapsible_columns and column not in constants
        if "Method" in table.columns and not table.is_numeric(column)
    ]
    moved |= {*constants, *qualifiers}
    columns = [
        column
        for column, cells in move_worst_case_first(table).columns.items()
        if column not in moved and (column in KEY_COLUMNS or any(cell.text for cell in cells))
    ]

    def get_width(column: str) -> float:
        texts = [*column.split(), *(cell.annotated_text for cell in table.columns[column])]
        bounds = table.columns.get(intervals.get(column, ""), [])
        width = max(
            [*map(_measure_text, texts), *(INTERVAL_SCALE * _measure_text(c.text) for c in bounds)]
        )
        return min(width, MAX_TEXT_WIDTH) + CELL_PADDING

    arranged = []
    for chunk in split_columns(table.select_columns(columns), get_width, MAX_TABLE_WIDTH):
        is_numeric = {column: table.is_numeric(column) for column in chunk.columns}
        rows = [_arrange_row(row, is_numeric, intervals, qualifiers) for row in table.rows]
        arranged.append(HtmlTable(is_numeric, rows))
    return arranged


def _measure_text(text: str) -> float:
    return len(text) - 0.5 * sum(map(text.count, " ./"))


def _find_interval_columns(table: Table) -> dict[str, str]:
    """For each column of values that a column of intervals follows, the name of the latter."""
    return {
        value_column: column
        for value_column, column in pairwise(table.columns)
        if any(isinstance(cell, IntervalCell) for cell in table.columns[column])
    }


def _arrange_row(
    row: Row, columns: dict[str, bool], intervals: dict[str, str], qualifiers: list[str]
) -> HtmlRow:
    flags_cell = get_cell(row, "Flags")
    is_citation = isinstance(flags_cell, FlagsCell) and flags_cell.is_citation
    flags = [*flags_cell.flags] if isinstance(flags_cell, FlagsCell) and not is_citation else []
    cells = []
    for column, is_numeric in columns.items():
        cell, interval = get_cell(row, column), get_cell(row, intervals.get(column, "")).text
        cell_flags = [flag for flag in cell.footnote_flags if flag not in flags]
        text, value = cell.annotated_text, _format_sort_value(cell)
        is_unreliable = not UNRANKED_FLAGS.isdisjoint(cell_flags)
        cells.append(HtmlCell(column, text, is_numeric, value, interval, cell_flags, is_unreliable))
    remarks = [f"{c.lower()} {text}" for c in qualifiers if (text := get_cell(row, c).text)]
    return HtmlRow(cells, flags, [flags_cell.text] * is_citation + remarks, is_citation)


def _format_sort_value(cell: Cell) -> str:
    """As JavaScript's `parseFloat` reads it."""
    if isinstance(cell, NumberCell) and cell.value.is_applicable and cell.value.mean is not None:
        return f"{cell.value.mean:.9g}".replace("inf", "Infinity")
    return cell.text if cell.is_numeric else ""
