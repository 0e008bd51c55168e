"""A gate's verdict as terminal text, Markdown for a pull request, and JSON."""

import json
import re
import textwrap
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from robvib.leaderboards.gates.findings import Finding
from robvib.leaderboards.renderers.markdown import escape_text
from robvib.leaderboards.renderers.terminal import SEPARATOR, WIDTH
from robvib.leaderboards.tables.model import Row, Table, get_cell
from robvib.leaderboards.tables.wording import make_printable, shorten_name

JSON_FORMAT_VERSION = 1
# Their cells are names from the user's models and data.
CLASS_COLUMNS = {"Class", "Now predicted"}
NAME_COLUMNS = {"Model", "File", *CLASS_COLUMNS}
MAX_DETAIL_ROWS = 10
# The terminal shows this many characters from the end of a path.
MAX_PATH_LENGTH = 32
# GitHub refuses a comment of more than 65,536 characters.
MAX_MARKDOWN_LENGTH = 60_000


@dataclass(frozen=True)
class Document:
    # The name of its files, without an extension.
    stem: str
    # One sentence that follows "passed" or "failed".
    headline: str
    failures: list[Finding]
    notes: list[Finding]
    table: Table
    # The keys of the JSON file, besides those that all gates have.
    data: dict[str, Any]
    # Long lists, which text formats truncate.
    details: list[Table] = field(default_factory=list)

    @property
    def status(self) -> str:
        return "failed" if self.failures else "passed"


def _truncate_table(table: Table, stem: str) -> Table:
    if len(table.rows) <= MAX_DETAIL_ROWS:
        return table
    note = f"These are the first {MAX_DETAIL_ROWS}; {stem}.json lists all."
    return replace(table, rows=table.rows[:MAX_DETAIL_ROWS], notes=[note])


def _shorten_names(row: Row) -> Row:
    texts = {column: shorten_name(get_cell(row, column).text) for column in CLASS_COLUMNS & {*row}}
    if len(path := get_cell(row, "File").text) > MAX_PATH_LENGTH:
        texts["File"] = f"...{path[3 - MAX_PATH_LENGTH :]}"
    return row | texts


def render_terminal(document: Document) -> str:
    def wrap_text(text: object, prefix: str = "") -> str:
        indent = " " * len(prefix)
        wrapper = textwrap.TextWrapper(
            WIDTH, prefix, indent, break_on_hyphens=False, break_long_words=False
        )
        return wrapper.fill(make_printable(str(text)))

    details = [_truncate_table(table, document.stem) for table in document.details]
    details = [replace(table, rows=[*map(_shorten_names, table.rows)]) for table in details]
    blocks = [
        [wrap_text(table.title), *_align_columns(table), *map(wrap_text, table.notes)]
        for table in [*details, document.table]
    ]
    # The verdict is last, where the reader of a build log looks.
    blocks.append([wrap_text(note, "Note: ") for note in document.notes])
    verdict = wrap_text(f"{document.status.upper()}: {document.headline}")
    blocks.append([verdict, *(wrap_text(failure, "- ") for failure in document.failures)])
    return "\n\n".join("\n".join(block) for block in blocks if block)


def _align_columns(table: Table) -> list[str]:
    columns = []
    for column, cells in table.columns.items():
        texts = [column, *(make_printable(cell.text) for cell in cells)]
        pad = str.rjust if table.is_numeric(column) else str.ljust
        columns.append([pad(text, max(map(len, texts))) for text in texts])
    return [SEPARATOR.join(row).rstrip() for row in zip(*columns, strict=True)]


def _escape_sentence(text: str) -> str:
    return escape_text(make_printable(text))


def _format_code(text: str) -> str:
    """Only a code span stops GitHub's mentions, issue links and autolinks."""
    text = make_printable(text)
    fence = "`" * (max(map(len, re.findall("`+", text)), default=0) + 1)
    return f"{fence} {text} {fence}" if "`" in text else f"`{text}`" if text else ""


def _render_findings(findings: list[Finding]) -> str:
    return "\n".join(
        f"- {_format_code(each.model)}{': ' * bool(each.model)}{_escape_sentence(each.message)}"
        for each in findings
    )


def _render_markdown_table(table: Table) -> str:
    def format_cell(column: str, text: str) -> str:
        is_name = column in NAME_COLUMNS
        return _format_code(text).replace("|", r"\|") if is_name else _escape_sentence(text)

    columns = [
        [column, "---:" if table.is_numeric(column) else "---"]
        + [format_cell(column, cell.text) for cell in cells]
        for column, cells in table.columns.items()
    ]
    lines = (f"| {' | '.join(row)} |" for row in zip(*columns, strict=True))
    return "\n\n".join(["\n".join(lines), *map(_escape_sentence, table.notes)])


def render_markdown(document: Document) -> str:
    blocks = [
        f"### {'❌' if document.failures else '✅'} robvib: {document.status}",
        _escape_sentence(document.headline),
        _render_findings(document.failures),
        _render_markdown_table(document.table),
        _render_findings(document.notes),
    ]
    for table in document.details:
        body = _render_markdown_table(_truncate_table(table, document.stem))
        block = f"<details><summary>{table.title}</summary>\n\n{body}\n\n</details>"
        if sum(map(len, [*blocks, block])) < MAX_MARKDOWN_LENGTH:
            blocks.append(block)
    return "\n\n".join(filter(None, blocks)) + "\n"


def list_json_rows(frame: pd.DataFrame) -> list[dict[str, Any]]:
    """JSON has neither NaN nor infinity, so both become null."""
    is_valid = frame.notna() & ~frame.isin([np.inf, -np.inf])
    return frame.astype(object).where(is_valid, None).to_dict("records")


def render_json(document: Document) -> str:
    content = {
        "format": JSON_FORMAT_VERSION,
        "passed": not document.failures,
        "failures": [*map(asdict, document.failures)],
        "notes": [*map(asdict, document.notes)],
    }
    return json.dumps(content | document.data, allow_nan=False) + "\n"
