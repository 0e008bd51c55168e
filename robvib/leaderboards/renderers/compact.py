"""Tables for a narrow page or terminal: the main columns first, and flags as footnotes."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import count, product
from string import ascii_lowercase

from robvib.leaderboards.tables import model
from robvib.leaderboards.tables.model import Cell, FlagsCell, NameCell, Table, get_cell

KEY_COLUMNS = ("Rank", "Method")
MAIN_COLUMNS = (
    *(*KEY_COLUMNS, "Clean", "Worst", "95% CI", model.TIES_COLUMN, model.NEXT_ROW_COLUMN, "Images"),
    *("Median distance", "Its 95% CI", "Flags"),
)


def move_worst_case_first(table: Table) -> Table:
    """Reorder so that a reader who sees only the first columns sees the worst case, not FGSM."""
    if "Worst" not in table.columns:
        return table
    first = [column for column in MAIN_COLUMNS if column in table.columns]
    return table.select_columns(dict.fromkeys([*first, *table.columns]))


def describe_constant_columns(table: Table) -> dict[str, str]:
    """For each collapsible column with the same text in every row, a phrase such as `seeds 1`."""
    return {
        column: f"{column.lower()} {cells[0].text}"
        for column, cells in table.columns.items()
        if column in table.collapsible_columns and all(column in row for row in table.rows)
        if len({cell.text for cell in cells}) == 1
    }


def compact_table(table: Table) -> Table:
    """Move each row's flags to its name, and the settings that all rows share to a note."""
    names, shared = _abbreviate_names(table.columns["Method"])
    constants = describe_constant_columns(table)
    removed = ["Flags", *_list_empty_details(table), *constants]
    shared += constants.values()
    rows = [
        _fold_remarks(row) | {"Method": _attach_flags(name, get_cell(row, "Flags"))}
        for row, name in zip(table.rows, names, strict=True)
    ]
    notes = [note for note in table.notes if note != model.INLINE_FLAGS_NOTE]
    shared_note = f"In every row: {'; '.join(shared)}." if shared else ""
    table = replace(table, rows=rows, notes=notes, shared_values_note=shared_note)
    table = move_worst_case_first(table)
    return table.select_columns(column for column in table.columns if column not in removed)


def _is_detail(column: str) -> bool:
    """Whether `column` qualifies the value before it, and means nothing without that."""
    is_test = column in (model.TIES_COLUMN, model.NEXT_ROW_COLUMN)
    return is_test or column.endswith(model.INTERVAL_SUFFIX)


def _list_empty_details(table: Table) -> list[str]:
    # Empty ties are a result, unless there was no test.
    has_tests = any(cell.text for cell in table.columns.get(model.NEXT_ROW_COLUMN, []))
    return [
        column
        for column, cells in table.columns.items()
        if _is_detail(column) and not any(cell.text for cell in cells)
        if not (column == model.TIES_COLUMN and has_tests)
    ]


def abbreviate_header(column: str) -> str:
    """An interval stands next to its value, so its header need not name that."""
    return model.INTERVAL_SUFFIX if column.endswith(model.INTERVAL_SUFFIX) else column


def _fold_remarks(row: model.Row) -> model.Row:
    """Move each cell's remark into its text, which is all that a narrow format prints."""
    cells = {column: get_cell(row, column) for column in row}
    return {
        column: replace(cell, text=model.format_with_flags(cell.text, (), cell.remark), remark="")
        for column, cell in cells.items()
    }


def _abbreviate_names(cells: list[Cell]) -> tuple[list[str], list[str]]:
    """The names without the settings that all of them show, and those settings."""
    names = [cell for cell in cells if isinstance(cell, NameCell) and cell.settings]
    if len(names) < max(2, len(cells)):
        return [cell.text for cell in cells], []
    shared = [each for each in names[0].settings if all(each in name.settings for name in names)]
    remaining = {name.text: [s for s in name.settings if s not in shared] for name in names}
    return [model.format_name(name.label, remaining[name.text]) for name in names], shared


def _attach_flags(name: str, cell: Cell) -> Cell:
    if not isinstance(cell, FlagsCell):
        return Cell(name)
    return Cell(f"{name} ({cell.text})" if cell.is_citation else name, footnote_flags=cell.flags)


def assign_footnotes(tables: Iterable[Table]) -> dict[str, str]:
    """A letter for each flag that a cell of `tables` has as a footnote."""
    flags = {flag for table in tables for cell in table.cells for flag in cell.footnote_flags}
    letters = ("".join(each) for size in count(1) for each in product(ascii_lowercase, repeat=size))
    return dict(zip(sorted(flags), letters, strict=False))


def split_columns(
    table: Table, get_width: Callable[[str], float], max_width: float
) -> Iterator[Table]:
    """The fewest tables within `max_width`, each with the key columns. `get_width` takes a name."""
    keys = [column for column in table.columns if column in KEY_COLUMNS]
    others = [column for column in table.columns if column not in KEY_COLUMNS]

    def is_too_wide(columns: list[str]) -> bool:
        return sum(map(get_width, [*keys, *columns])) > max_width

    # A value stays with its interval and ties, if they fit.
    units: list[list[str]] = []
    for column in others:
        if not (units and _is_detail(column)) or is_too_wide([*units[-1], column]):
            units.append([])
        units[-1].append(column)

    def build_groups(max_count: int) -> list[list[str]]:
        groups: list[list[str]] = [[]]
        for unit in units:
            extended = [*groups[-1], *unit]
            if groups[-1] and (is_too_wide(extended) or len(extended) > max_count):
                groups.append([])
            groups[-1] += unit
        return groups

    # `min` returns the first, and therefore most even, of the splits with the fewest groups.
    groups = min(map(build_groups, range(1, len(others) + 2)), key=len)
    return (table.select_columns([*keys, *group]) for group in groups)
