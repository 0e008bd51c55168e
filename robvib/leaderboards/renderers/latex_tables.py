"""LaTeX tables that fit a two-column article at its normal font size. They need only booktabs."""

import math
import re
from collections.abc import Iterator
from dataclasses import replace

from robvib.leaderboards.renderers.compact import (
    abbreviate_header,
    assign_footnotes,
    compact_table,
    split_columns,
)
from robvib.leaderboards.renderers.latex_text import escape_text, measure_text, typeset_prose
from robvib.leaderboards.tables.model import Cell, NumberCell, Table
from robvib.records.flags import explain_flag

# In points: the standard two-column article's widths, plus the padding that `@{}` removes.
COLUMN_WIDTH, PAGE_WIDTH = 234, 474
PADDING, MAX_CELL_WIDTH, FOOTNOTE_WIDTH = 4, 135, 6.5
MAX_LINES_PER_PAGE = 30
BOLD_NOTE = "Bold marks the best unflagged value, not a significant difference."


def render_floats(table: Table, subject: str) -> Iterator[str]:
    """One float, or several if `table` is too wide or too long. Captions start with `subject`."""
    table = compact_table(table)
    letters, best_keys = assign_footnotes([table]), _find_best_keys(table)
    widths, headers = {}, {}
    for column, cells in table.columns.items():
        width = max(map(_measure_cell, cells))
        headers[column] = _wrap_header(abbreviate_header(column), width)
        # "eps=" is typeset as one letter and a spaced equals sign.
        header_widths = (measure_text(line.replace("eps=", "e = ")) for line in headers[column])
        widths[column] = min(max(width, *header_widths), MAX_CELL_WIDTH) + 2 * PADDING

    def is_best(column: str, cell: Cell) -> bool:
        is_reliable = isinstance(cell, NumberCell) and cell.value.is_reliable
        return is_reliable and _get_sort_key(cell) >= best_keys.get(column, math.nan)

    groups = split_columns(table, widths.__getitem__, PAGE_WIDTH)
    chunks = [chunk for group in groups for chunk in _split_rows(group)]
    for number, chunk in enumerate(chunks, 1):
        columns = chunk.columns
        environment = "table" if sum(widths[c] for c in columns) <= COLUMN_WIDTH else "table*"
        caption = escape_text(subject) + typeset_prose(f": {table.title}")
        caption += f" (part {number} of {len(chunks)})" * (len(chunks) > 1)
        alignment = "".join("r" if chunk.is_numeric(column) else "l" for column in columns)
        header = " & ".join(_render_header(headers[column]) for column in columns)
        body = [[_render_cell(c, is_best(n, c), letters) for c in columns[n]] for n in columns]
        rows = [rf"{' & '.join(row)} \\" for row in zip(*body, strict=True)]
        notes = [
            rf"\textsuperscript{{{letters[flag]}}}{_render_sentence(explain_flag(flag))}"
            for flag in assign_footnotes([chunk])
        ]
        if any(is_best(column, cell) for column in columns for cell in columns[column]):
            notes.append(BOLD_NOTE)
        for note in [*table.notes, *filter(None, [table.shared_values_note])]:
            # An option's two hyphens must not become a dash.
            notes.append(_allow_line_breaks(_render_sentence(note)).replace(" --", " -{}-"))
        yield "\n".join(
            [
                rf"\begin{{{environment}}}[tp]",
                rf"\centering\setlength{{\tabcolsep}}{{{PADDING}pt}}",
                rf"\caption{{{_allow_line_breaks(caption)}.}}",
                rf"\label{{tab:{table.stem}{f'-{number}' * (number > 1)}}}\smallskip",
                rf"\begin{{tabular}}{{@{{}}{alignment}@{{}}}}",
                *(r"\toprule", rf"{header} \\", r"\midrule", *rows),
                *(r"\bottomrule", r"\end{tabular}"),
                rf"\par\smallskip{{\footnotesize\raggedright {' '.join(notes)}\par}}",
                rf"\end{{{environment}}}",
            ]
        )


def _wrap_header(header: str, cell_width: float) -> list[str]:
    """Two lines, if one would be wider than `cell_width`."""
    words = header.split()
    if len(words) < 2 or measure_text(header) <= cell_width:
        return [header]
    candidates = ([" ".join(words[:i]), " ".join(words[i:])] for i in range(1, len(words)))
    return min(candidates, key=lambda lines: max(map(measure_text, lines)))


def _render_header(lines: list[str]) -> str:
    latex = r"\\".join(_limit_width(typeset_prose(line), measure_text(line)) for line in lines)
    return rf"\begin{{tabular}}[b]{{@{{}}r@{{}}}}{latex}\end{{tabular}}" if lines[1:] else latex


def _render_sentence(text: str) -> str:
    # A sentence that has its period may begin with a symbol, such as p.
    return escape_text(text if text.endswith(".") else f"{text[:1].upper()}{text[1:]}.")


def _get_sort_key(cell: Cell) -> float:
    return round(cell.value.sort_key, 9) if isinstance(cell, NumberCell) else math.nan


def _find_best_keys(table: Table) -> dict[str, float]:
    """Each column's highest sort key less its slack, unless it is 0 or all means look equal."""
    best_keys = {}
    for column, cells in table.columns.items():
        best = max((key for key in map(_get_sort_key, cells) if not math.isnan(key)), default=0)
        if best and len({c.mean_text if isinstance(c, NumberCell) else c.text for c in cells}) > 1:
            best_cells = [
                c for c in cells if isinstance(c, NumberCell) and _get_sort_key(c) == best
            ]
            best_keys[column] = best - max(cell.value.sort_slack for cell in best_cells)
    return best_keys


def _measure_cell(cell: Cell) -> float:
    # Any cell with a sort key may be bold, which is 15% wider.
    scale = 1 if math.isnan(_get_sort_key(cell)) else 1.15
    mark_count = len(cell.footnote_flags) + len(cell.note_mark)
    return scale * measure_text(cell.text) + FOOTNOTE_WIDTH * mark_count


def _split_rows(table: Table) -> Iterator[Table]:
    start, line_count = 0, 0
    for index, cells in enumerate(zip(*table.columns.values(), strict=True)):
        height = max(math.ceil(_measure_cell(cell) / MAX_CELL_WIDTH) for cell in cells)
        if line_count and line_count + height > MAX_LINES_PER_PAGE:
            yield replace(table, rows=table.rows[start:index])
            start, line_count = index, 0
        line_count += height
    yield replace(table, rows=table.rows[start:])


def _render_cell(cell: Cell, is_bold: bool, letters: dict[str, str]) -> str:
    latex = rf"\textbf{{{escape_text(cell.text)}}}" if is_bold else escape_text(cell.text)
    latex += rf"\textsuperscript{{{escape_text(cell.note_mark)}}}" * bool(cell.note_mark)
    if cell.footnote_flags:
        latex += rf"\textsuperscript{{{','.join(letters[flag] for flag in cell.footnote_flags)}}}"
    return _limit_width(latex, _measure_cell(cell))


def _limit_width(latex: str, width: float) -> str:
    if width <= MAX_CELL_WIDTH:
        return latex
    return rf"\parbox[t]{{{MAX_CELL_WIDTH}pt}}{{\raggedright {_allow_line_breaks(latex)}\strut}}"


def _allow_line_breaks(latex: str) -> str:
    """Paths contain no spaces, so allow a line break after their separators."""
    return re.sub(r"(/(?!255)|\\_|\{\]\})", r"\1\\allowbreak{}", latex)
