"""Tables as terminal text."""

import re
import textwrap
from collections import Counter
from dataclasses import replace

from robvib.leaderboards.renderers import compact
from robvib.leaderboards.tables.explanations import NEXT_ROW_NOTE
from robvib.leaderboards.tables.model import NEXT_ROW_COLUMN, Row, Table, get_cell
from robvib.leaderboards.tables.wording import make_printable
from robvib.records.flags import explain_flag

WIDTH, MAX_NAME_WIDTH = 100, 50
SEPARATOR = "  "
NO_BREAK_SPACE = "\N{NO-BREAK SPACE}"


def render_terminal(tables: list[Table], subject: str) -> str:
    """Each title starts with `subject`. Repeated notes, footnotes and advice come at the end."""
    tables = [_remove_p_values(compact.compact_table(table)) for table in tables]
    letters, blocks = compact.assign_footnotes(tables), []
    note_counts = Counter(note for table in tables for note in table.notes)
    for table in tables:
        notes = [*(n for n in table.notes if note_counts[n] == 1), table.shared_values_note]
        title, lines = _wrap_text(f"{subject}: {table.title}"), _render_lines(table, letters)
        blocks.append([title, *lines, _wrap_text(" ".join(filter(None, notes)))])
    blocks.append([_wrap_text(" ".join(note for note, count in note_counts.items() if count > 1))])
    blocks.append(
        [_wrap_text(f"[{letters[flag]}] {flag}: {explain_flag(flag)}") for flag in letters]
    )
    blocks.append([*map(_wrap_text, dict.fromkeys(a for table in tables for a in table.advice))])
    return "\n\n".join("\n".join(filter(None, block)) for block in blocks if any(block))


def _remove_p_values(table: Table) -> Table:
    """The ties say the same in less space."""
    table = replace(table, notes=[note for note in table.notes if note != NEXT_ROW_NOTE])
    return table.select_columns(column for column in table.columns if column != NEXT_ROW_COLUMN)


def _wrap_text(text: str) -> str:
    """Options in backticks stay on one line, so that they can be copied."""
    text = re.sub(r"`[^`]+`", lambda match: match[0].replace(" ", NO_BREAK_SPACE), text)
    wrapped = textwrap.fill(text, WIDTH, subsequent_indent="    ", break_on_hyphens=False)
    return wrapped.replace(NO_BREAK_SPACE, " ")


def _wrap_name(row: Row) -> list[Row]:
    """A long name continues in rows that have no other cells."""
    name = get_cell(row, "Method")
    first, *others = textwrap.wrap(name.text, MAX_NAME_WIDTH, subsequent_indent="  ") or [""]
    continuations: list[Row] = [{"Method": each} for each in others]
    return [row | {"Method": replace(name, text=first)}, *continuations]


def _render_lines(table: Table, letters: dict[str, str]) -> list[str]:
    table = replace(table, rows=[line for row in table.rows for line in _wrap_name(row)])
    padded = {column: _pad_column(table, column, letters) for column in table.columns}

    def get_width(column: str) -> int:
        return len(padded[column][0] + SEPARATOR)

    return [
        SEPARATOR.join(row).rstrip()
        for chunk in compact.split_columns(table, get_width, WIDTH + len(SEPARATOR))
        for row in zip(*(padded[column] for column in chunk.columns), strict=True)
    ]


def _pad_column(table: Table, column: str, letters: dict[str, str]) -> list[str]:
    """The header and the cells at one width. Numbers align whether or not they have footnotes."""
    header = make_printable(compact.abbreviate_header(column))
    cells = [replace(cell, text=make_printable(cell.text)) for cell in table.columns[column]]
    # Next to the worst case the title names the distance, and the shorter header saves a split.
    header = "Median" if header == "Median distance" and "Worst" in table.columns else header
    footnotes = (",".join(letters[flag] for flag in cell.footnote_flags) for cell in cells)
    suffixes = [c.note_mark + f" [{f}]" * bool(f) for c, f in zip(cells, footnotes, strict=True)]
    width = 0
    if table.is_numeric(column):
        # A long header extends over the footnotes.
        width = max(*(len(cell.text) for cell in cells), len(header) - max(map(len, suffixes)))
    texts = [header.rjust(width)]
    texts += [cell.text.rjust(width) + suffix for cell, suffix in zip(cells, suffixes, strict=True)]
    padded_width = max(map(len, texts))
    return [text.ljust(padded_width) for text in texts]
