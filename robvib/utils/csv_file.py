"""Reads CSV files as spreadsheets and editors save them, and writes ones that are safe to open."""

import csv
import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import charset_normalizer
lazy import pandas as pd

from robvib.utils.errors import RobvibError

DELIMITERS = ",;\t|"
# In lower case.
MISSING_VALUES = {"", "na", "n/a", "nan", "#n/a", "null", "-"}
NUMERIC_LITERAL = re.compile(r"[+-]?\d[\d.]*(e[+-]?\d+)?")


class CsvRow(NamedTuple):
    line_number: int
    cells: list[str]


def read_csv_text(path: Path) -> str:
    """Decode `path` as UTF-8, UTF-16 or Windows-1252. Return "" if none of them applies."""
    encodings = ["utf_8", "utf_16", "cp1252"]
    return str(charset_normalizer.from_path(path, cp_isolation=encodings).best() or "")


def parse_csv_rows(text: str, delimiter: str, path: Path) -> Iterator[CsvRow]:
    """Yield the rows of `text`, with whitespace normalized. `path` is only for error messages."""
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    try:
        for cells in reader:
            yield CsvRow(reader.line_num, [" ".join(cell.split()) for cell in cells])
    except csv.Error as error:
        raise RobvibError(f"{path} is not a CSV file: {error}") from error


def escape_formula(text: str) -> str:
    """Prefix an apostrophe if a spreadsheet would run `text` as a formula."""
    is_formula = text.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{text}" if is_formula and not NUMERIC_LITERAL.fullmatch(text) else text


def render_frame_csv(frame: pd.DataFrame) -> str:
    """Return `frame` without its index, and with `escape_formula` applied to each distinct text."""
    escaped = {}
    for name, column in frame.select_dtypes(exclude="number").items():
        texts = [value for value in column.unique() if isinstance(value, str)]
        if changes := {text: safe for text in texts if (safe := escape_formula(text)) != text}:
            escaped[name] = column.map(changes).fillna(column)
    return frame.assign(**escaped).to_csv(index=False, lineterminator="\n")
