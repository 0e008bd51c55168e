"""The file, label and split that each row of a label table gives, checked against the others."""

import re
import unicodedata
from dataclasses import dataclass, replace
from pathlib import Path

from robvib.data.custom import parse_split
from robvib.data.image_index import ImageIndex, normalize_integer
from robvib.data.label_columns import read_labels, read_splits
from robvib.data.label_table import LabelTable
from robvib.utils.csv_file import MISSING_VALUES
from robvib.utils.errors import RobvibError

NUMBER = re.compile(r"[+-]?[0-9.,]+([eE][+-]?[0-9]+)?")


@dataclass(frozen=True)
class Annotation:
    file: Path
    label: str
    # None if neither the table nor a directory names one.
    split: str | None
    # The table's path and line, for error messages.
    location: str


def _parse_directory_split(file: Path, root: Path) -> str | None:
    """The split in the name of the outermost directory below `root` that has one."""
    return next(filter(None, map(parse_split, file.parts[len(root.parts) : -1])), None)


def read_labels_and_splits(table: LabelTable, root: Path) -> list[tuple[str, str | None]]:
    """For each row. Without a split column, the table's own name or directory gives the split."""
    split_column, splits = read_splits(table)
    default = parse_split(table.path.stem) or _parse_directory_split(table.path, root)
    labels = read_labels(table, split_column)
    return [(label, split or default) for label, split in zip(labels, splits, strict=True)]


def read_annotations(tables: list[LabelTable], images: ImageIndex) -> list[Annotation]:
    """One for each listed file. Either all of them have a split, or none does."""
    annotations = [each for table in tables for each in _read_table(table, images)]
    annotations = _merge_duplicates(_normalize_labels(annotations))
    without_split = next((each for each in annotations if each.split is None), None)
    with_split = next((each for each in annotations if each.split), None)
    if without_split and with_split:
        raise RobvibError(
            f"{without_split.location}: {without_split.file.name} has no split, unlike the image "
            f"of {with_split.location}; add a split column with train or test"
        )
    return annotations


def _read_table(table: LabelTable, images: ImageIndex) -> list[Annotation]:
    annotations = []
    labels_and_splits = read_labels_and_splits(table, images.root)
    for row, (label, split) in zip(table.rows, labels_and_splits, strict=True):
        location, name = f"{table.path}, line {row.line_number}", row.cells[table.file_column]
        if not (files := images.find_files(name)):
            raise RobvibError(f"{location}: there is no image file {name!r} under {images.root}")
        if len(files) > 1 and split:
            files = [f for f in files if _parse_directory_split(f, images.root) == split] or files
        if len(files) > 1:
            raise RobvibError(
                f"{location}: {name!r} may be {files[0]} or {files[1]}; give its relative path"
            )
        if label.lower() in MISSING_VALUES or label == "?":
            raise RobvibError(f"{location}: {name!r} has no label, got {label!r}")
        annotations.append(Annotation(files[0], label, split, location))
    if annotations[0].split:
        return annotations
    splits = [_parse_directory_split(each.file, images.root) for each in annotations]
    # A train/ beside car/ and boat/ is a class, but test/ beside images/ is a split.
    if None in splits and set(splits) <= {None, "train"}:
        return annotations
    return [replace(each, split=split) for each, split in zip(annotations, splits, strict=True)]


def _normalize_labels(annotations: list[Annotation]) -> list[Annotation]:
    locations = {each.label: each.location for each in reversed(annotations)}
    names = {label: unicodedata.normalize("NFC", label) for label in locations}
    numbers = {label: normalize_integer(label) for label in locations}
    # A stray word among numbers would turn them all into names, which are numbered otherwise.
    if 2 * sum(bool(numbers[label] or NUMBER.fullmatch(label)) for label in numbers) > len(numbers):
        for label, number in numbers.items():
            if number is None:
                raise RobvibError(
                    f"{locations[label]}: the labels must be all class names or all whole numbers "
                    f"from 0, got {label!r}"
                )
            names[label] = number
    spellings: dict[str, str] = {}
    for label, name in names.items():
        key = unicodedata.normalize("NFKC", name).casefold().strip(".,;:'\"\0")
        other = spellings.setdefault(key, label)
        # In handwriting, "a" and "A" are two classes.
        if names[other] != name and len(name) + len(other) > 2:
            raise RobvibError(
                f"{locations[label]}: the label {label!r} differs only in case or punctuation from "
                f"{other!r} ({locations[other]}); use one spelling for each class"
            )
    return [replace(each, label=names[each.label]) for each in annotations]


def _merge_duplicates(annotations: list[Annotation]) -> list[Annotation]:
    merged: dict[Path, Annotation] = {}
    for current in annotations:
        previous = merged.setdefault(current.file, current)
        for field in ("label", "split"):
            value, previous_value = getattr(current, field), getattr(previous, field)
            if value and previous_value and value != previous_value:
                raise RobvibError(
                    f"{current.location}: {current.file.name} has the {field} {value!r}, but "
                    f"{previous_value!r} in {previous.location}; list each image once"
                )
        if previous.split is None:
            merged[current.file] = current
    return list(merged.values())
