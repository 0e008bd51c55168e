"""Which columns of a label table hold the label and the split."""

import re

from robvib.data.custom import SPLIT_NAMES
from robvib.data.image_index import normalize_integer
from robvib.data.label_table import LABEL_HEADER, LabelTable, normalize_header
from robvib.utils.errors import RobvibError

SPLIT_HEADER = re.compile(r"(data|traintest)?(split|partition)|subset|usage|phase|set")
BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


def read_splits(table: LabelTable) -> tuple[int | None, list[str | None]]:
    """The split column, if there is one, and each row's split."""
    for column, header in enumerate(map(normalize_header, table.header)):
        values = [value.lower() for value in table.get_column(column)]
        flagged_split = SPLIT_NAMES.get(header.removeprefix("is")) if header[:2] == "is" else None
        if flagged_split and set(values) <= BOOLEANS.keys():
            other_split = "test" if flagged_split == "train" else "train"
            return column, [flagged_split if BOOLEANS[value] else other_split for value in values]
        if column == table.file_column or LABEL_HEADER.fullmatch(header):
            continue
        named_splits = {SPLIT_NAMES[value] for value in set(values) & SPLIT_NAMES.keys()}
        # One such value alone may be a class, as "train" is beside "car" and "boat".
        has_split_values = len(named_splits) > 1 or set(values) <= SPLIT_NAMES.keys()
        if SPLIT_HEADER.fullmatch(header) or has_split_values:
            for row, value in zip(table.rows, values, strict=True):
                if value not in SPLIT_NAMES:
                    raise RobvibError(
                        f"{table.path}, line {row.line_number}: the split must be train, val, "
                        f"test or holdout, got {row.cells[column]!r}"
                    )
            return column, [SPLIT_NAMES[value] for value in values]
    return None, [None] * len(table.rows)


def read_labels(table: LabelTable, split_column: int | None) -> list[str]:
    others = [c for c in range(len(table.header)) if c not in (table.file_column, split_column)]
    columns = {column: values for column in others if any(values := table.get_column(column))}
    if not columns:
        raise RobvibError(f"{table.path} names image files, but has no column of labels")
    headers = {column: normalize_header(table.header[column]) for column in columns}
    candidates = [column for column in columns if LABEL_HEADER.fullmatch(headers[column])]
    candidates = [c for c in candidates if headers[c] in ("label", "labels")] or candidates
    if not candidates and (labels := _decode_one_hot(table, columns)):
        return labels
    if not candidates:
        # Row numbers and identifiers differ in every row, and a constant is no label either.
        file_count = len(set(table.get_column(table.file_column)))
        candidates = [c for c, values in columns.items() if 1 < len(set(values)) < file_count]
    options = [columns[column] for column in candidates or columns]
    # A class's name and its number may both be given. The number is the model's output index.
    numeric = [values for values in options if all(map(normalize_integer, values))]
    preferred = numeric or options
    combination_count = len(set(zip(*options, strict=True)))
    if len(set(map(tuple, preferred))) > 1 or any(len(set(v)) < combination_count for v in options):
        names = [repr(table.header[c] or c + 1) for c in candidates or columns]
        raise RobvibError(
            f"{table.path}: the labels may be in any of the columns {', '.join(names[:10])}; "
            "give the header label to only the right one"
        )
    return preferred[0]


def _decode_one_hot(table: LabelTable, columns: dict[int, list[str]]) -> list[str] | None:
    """Each row's class, if the table has a column of 0 and 1 under each class's name."""
    indicators = {
        table.header[column]: [normalize_integer(value) == "1" for value in values]
        for column, values in columns.items()
        if table.header[column] and set(map(normalize_integer, values)) <= {"0", "1"}
    }
    names, rows = list(indicators), list(zip(*indicators.values(), strict=True))
    if len(names) < 2 or any(sum(row) != 1 for row in rows):
        return None
    return [names[row.index(True)] for row in rows]
