"""CSV text in which a spreadsheet cannot take users' text for a formula."""

import csv
import io

from robvib.leaderboards.tables.model import Cell, Table
from robvib.utils.csv_file import escape_formula


def _escape_formula(cell: Cell) -> str:
    text = cell.csv_text
    return text if cell.is_numeric else escape_formula(text)


def render_table_csv(table: Table) -> str:
    """A ranked table ends with the column `Ranked by`, and `Notes` in its first row."""
    buffer, columns = io.StringIO(), dict(table.columns)
    if table.ranked_by:
        columns["Ranked by"] = [Cell(table.ranked_by)] * len(table.rows)
        columns["Notes"] = [Cell(" ".join(table.notes)), *[Cell()] * (len(table.rows) - 1)]
    rows = [map(Cell, columns), *zip(*columns.values(), strict=True)]
    csv.writer(buffer, lineterminator="\n").writerows(map(_escape_formula, row) for row in rows)
    return buffer.getvalue()
