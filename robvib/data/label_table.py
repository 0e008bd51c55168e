"""One CSV file of image names and labels: its delimiter, its header and its rows."""

import re
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from robvib.data.image_index import ImageIndex
from robvib.data.listing import has_image_suffix
from robvib.utils.csv_file import DELIMITERS, CsvRow, parse_csv_rows, read_csv_text
from robvib.utils.errors import RobvibError

# The delimiter and the file column are inferred from this many rows.
SAMPLE_ROW_COUNT = 500
FILE_HEADER = re.compile(r"(image|img|photo|picture)?(file)?(name|path|id)?|fname")
LABEL_HEADER = re.compile(
    r"(true|gt)?(labels?|class|classlabel|category|target|groundtruth|y)(name|id|idx|index)?"
)


def normalize_header(text: str) -> str:
    return re.sub(r"[\W_]+", "", text.casefold())


@dataclass(frozen=True)
class LabelTable:
    path: Path
    # Empty strings if the file has no header.
    header: list[str]
    # All are as wide as the header.
    rows: list[CsvRow]
    file_column: int

    def get_column(self, column: int) -> list[str]:
        return [row.cells[column] for row in self.rows]


def read_label_table(path: Path, images: ImageIndex) -> LabelTable | None:
    """None if no cell near the top of the file names one of `images`."""
    text = read_csv_text(path)
    delimiter = max(DELIMITERS + " ", key=lambda each: _score_delimiter(text, each, path, images))
    rows = [row for row in parse_csv_rows(text, delimiter, path) if any(row.cells)]
    column_count = max((len(row.cells) for row in rows), default=0)
    for row in rows:
        row.cells.extend([""] * (column_count - len(row.cells)))
    if (file_column := _find_file_column(rows[:SAMPLE_ROW_COUNT], path, images)) is None:
        return None
    header, rows = _split_header(rows, file_column, images)
    named_count = max((index + 1 for index, name in enumerate(header) if name), default=0)
    filled_counts = [max(i + 1 for i, cell in enumerate(row.cells) if cell) for row in rows]
    # R writes no header above its row names.
    has_extra_cell = named_count and set(filled_counts) == {named_count + 1}
    if has_extra_cell and is_label_header(header[file_column]):
        header, named_count = ["", *header[:-1]], named_count + 1
    for row, filled_count in zip(rows, filled_counts, strict=True):
        if filled_count > named_count > 1:
            raise RobvibError(
                f"{path}, line {row.line_number}: it has {filled_count} cells under "
                f"{named_count} headers; put quotes around a cell that contains {delimiter!r}"
            )
    return LabelTable(path, header, rows, file_column)


def is_label_header(header: str) -> bool:
    return bool(LABEL_HEADER.fullmatch(normalize_header(header)))


def _is_file_header(header: str) -> bool:
    name = normalize_header(header)
    return bool(name and FILE_HEADER.fullmatch(name))


def _score_delimiter(text: str, delimiter: str, path: Path, images: ImageIndex) -> tuple[int, int]:
    """More rows that name an image are better, and then shorter cells that do so."""
    rows = (row.cells for row in parse_csv_rows(text, delimiter, path) if any(row.cells))
    names = [next(filter(images.find_files, cells), "") for cells in islice(rows, SAMPLE_ROW_COUNT)]
    return sum(map(bool, names)), -sum(map(len, names))


def _find_file_column(rows: list[CsvRow], path: Path, images: ImageIndex) -> int | None:
    """Where files are numbered, an index column or a label column matches some of them too."""
    columns = list(zip(*(row.cells for row in rows), strict=True))
    matches = [[tuple(images.find_files(cell)) for cell in column] for column in columns]
    counts = [len(set(filter(None, files))) for files in matches]
    if not any(counts):
        return None
    candidates = [index for index, count in enumerate(counts) if 2 * count > max(counts)]
    first_index = next(index for index, files in enumerate(matches[candidates[0]]) if files)
    for is_preferred in (
        lambda cells: any(map(has_image_suffix, cells)),
        lambda cells: any(_is_file_header(c) and c.lower() != "id" for c in cells[:first_index]),
        lambda cells: any(map(_is_file_header, cells[:first_index])),
        lambda cells: not any(map(is_label_header, cells[:first_index])),
    ):
        candidates = [index for index in candidates if is_preferred(columns[index])] or candidates
    # A path and a bare name may both name the same files; the path is the more specific.
    best = min(candidates, key=lambda index: sum(map(len, matches[index])))
    for other in candidates:
        pairs = zip(matches[best], matches[other], strict=True)
        if any(files and others and not set(files) <= set(others) for files, others in pairs):
            first, second = sorted((best + 1, other + 1))
            raise RobvibError(
                f"{path}: columns {first} and {second} both name image files; give the header "
                "filename to only the right one"
            )
    return best


def _split_header(
    rows: list[CsvRow], file_column: int, images: ImageIndex
) -> tuple[list[str], list[CsvRow]]:
    """The header and the data rows, without titles, comments, repeated headers and footers."""

    def names_image(row: CsvRow) -> bool:
        name = row.cells[file_column]
        return bool(images.find_files(name)) or (has_image_suffix(name) and not is_comment(row))

    def is_comment(row: CsvRow) -> bool:
        return row.cells[0].startswith("#") and not images.find_files(row.cells[file_column])

    def is_wide(row: CsvRow) -> bool:
        return sum(map(bool, row.cells)) > 1

    start = next(index for index, row in enumerate(rows) if names_image(row))
    end = next(index for index in reversed(range(len(rows))) if names_image(rows[index])) + 1
    if not has_image_suffix(rows[start].cells[file_column]):
        # A row whose image is missing then looks like a title or a footer, apart from its label.
        values = {item for row in rows[start:end] for item in enumerate(row.cells) if item[1]}
        similar = [i for i, row in enumerate(rows) if values.intersection(enumerate(row.cells))]
        data_indices = [i for i in similar if not any(map(is_label_header, rows[i].cells))]
        start, end = min([start, *data_indices]), max([end - 1, *data_indices]) + 1
    above = [row.cells for row in reversed(rows[:start]) if is_wide(row)]
    recognized = [cells for cells in above if any(map(is_label_header, cells))]
    header = next(iter(recognized + above), [""] * len(rows[0].cells))
    return header, [row for row in rows[start:end] if row.cells != header and not is_comment(row)]
