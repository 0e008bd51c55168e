"""The report as Markdown."""

import re

from robvib.leaderboards.renderers.section import Section, build_legend
from robvib.leaderboards.renderers.summary import Summary
from robvib.leaderboards.tables.model import Cell, Table, format_with_flags


def render_markdown(sections: list[Section], summary: Summary) -> str:
    blocks = ["# robvib report", *_render_summary(summary)]
    for section in sections:
        subject, legend = section.leaderboard.title, build_legend(section.tables)
        blocks += [f"## {escape_text(subject)}", escape_text(section.description)]
        blocks += [render_markdown_table(table, subject) for table in section.tables]
        blocks += ["\n".join(escape_text(f"- {flag}: {text}") for flag, text in legend.items())]
    return "\n\n".join(filter(None, blocks)) + "\n"


def _render_summary(summary: Summary) -> list[str]:
    blocks = ["## Summary"]
    for title, findings in summary.findings.items():
        blocks += [f"On {escape_text(title)}:"] * bool(findings)
        items = (f"- **{escape_text(f.topic)}.** {escape_text(f.text)}" for f in findings)
        blocks.append("\n".join(items))
    blocks += ["What not to trust:"] * bool(summary.caveats)
    return [*blocks, "\n".join(f"- {escape_text(caveat)}" for caveat in summary.caveats)]


def escape_text(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&$~#])", r"\\\1", text)


def _render_cell(cell: Cell, table: Table) -> str:
    """Markdown has no highlight, so a table without a column for flags names each warning."""
    if "Flags" in table.columns or not cell.is_numeric:
        return cell.annotated_text
    flags = {*cell.inline_flags, *cell.footnote_flags}
    return format_with_flags(cell.text + cell.note_mark, flags, cell.remark)


def render_markdown_table(table: Table, subject: str) -> str:
    alignment = ["---:" if table.is_numeric(column) else "---" for column in table.columns]
    rows = [
        [_render_cell(c, table) for c in row] for row in zip(*table.columns.values(), strict=True)
    ]
    grid = [table.columns, alignment, *rows]
    lines = (f"| {' | '.join(map(escape_text, row))} |" for row in grid)
    heading = f"### {escape_text(f'{subject}: {table.title}')}"
    return "\n\n".join([heading, "\n".join(lines), *map(escape_text, table.notes)])
