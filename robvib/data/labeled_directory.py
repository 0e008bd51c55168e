"""An image directory whose labels are in CSV files, instead of class directories."""

import logging
import re
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from robvib.data import listing
from robvib.data.annotations import Annotation, read_annotations, read_labels_and_splits
from robvib.data.custom import SPLITS, parse_split
from robvib.data.image_directory import ImageDirectory, LayoutError
from robvib.data.image_index import ImageIndex, normalize_integer
from robvib.data.label_table import LabelTable, is_label_header, read_label_table
from robvib.utils.errors import RobvibError

log = logging.getLogger("robvib")

TABLE_SUFFIXES = (".csv", ".tsv", ".txt")
SPREADSHEET_SUFFIXES = (".xlsx", ".xls", ".ods")
LABEL_FILE_NAME = re.compile(r"label|annotation|truth|metadata", re.IGNORECASE)
# These list the test images too, but with placeholders or a model's outputs as labels.
PREDICTION_FILE_NAME = re.compile(r"submission|predict|preds", re.IGNORECASE)
# Directories such as `train_images` or `images_part2`, which are no classes.
CONTAINER_NAME = re.compile(r"(?<![a-z])(images?|imgs?|photos|pictures)(?![a-z])", re.IGNORECASE)


class LabeledDirectory(ImageDirectory):
    """The same data set as these images in class directories, whatever the order of the rows."""

    def __init__(self, name: str, root: Path, annotations: list[Annotation]) -> None:
        self.name, self.root = listing.decode_file_name(name), root
        labels_by_split: dict[str, dict[Path, str]] = defaultdict(dict)
        for annotation in sorted(annotations, key=lambda each: (each.label, each.file)):
            labels_by_split[annotation.split or "test"][annotation.file] = annotation.label
        if not labels_by_split.keys() & {"test", "val"}:
            raise RobvibError(
                f"{root} has labels for its {' and '.join(sorted(labels_by_split))} images, "
                "but for no test or val images; to test on all the images of one CSV file, give it "
                "as --dataset"
            )
        labels_by_split.setdefault("test", labels_by_split["val"])
        self._labels_by_split = {
            split: labels_by_split[split] for split in ("test", *SPLITS) if split in labels_by_split
        }
        self._split_directories = dict.fromkeys(self._labels_by_split, root)
        self._number_classes({s: set(self.get_labels(s).values()) for s in self._labels_by_split})


def open_label_file(path: Path) -> ImageDirectory:
    """Only the images that this file lists, from its directory or below."""
    root = path.parent
    images = ImageIndex(root, listing.iterate_image_files(root))
    if (table := read_label_table(path, images)) is None:
        raise RobvibError(f"{path} names none of the image files under {root.resolve()}")
    annotations = read_annotations([table], images)
    if len({annotation.split for annotation in annotations}) == 1:
        annotations = [replace(annotation, split="test") for annotation in annotations]
    # Many data sets have a labels.csv, and results are filed under the data set's name.
    return LabeledDirectory(f"{root.resolve().name}-{path.stem}", root, annotations)


def open_image_directory(root: Path) -> ImageDirectory:
    """By its class directories if it has such, and otherwise by its label tables."""
    try:
        class_directories = ImageDirectory(root)
    except LayoutError as error:
        paths = _find_table_files(root, TABLE_SUFFIXES)
        if labeled := _open_labeled_directory(root, paths):
            return labeled
        if paths:
            raise RobvibError(f"{error}, and {paths[0]} names none of the image files") from error
        if spreadsheets := _find_table_files(root, SPREADSHEET_SUFFIXES):
            raise RobvibError(f"{error}; save the labels of {spreadsheets[0]} as CSV") from error
        raise RobvibError(f"{error}; give a directory for each class, or a labels.csv") from error
    paths = _find_table_files(root, TABLE_SUFFIXES)
    labels = class_directories.get_labels("test")
    if all(CONTAINER_NAME.search(name) or parse_split(name) for name in labels.values()):
        return _open_labeled_directory(root, paths) or class_directories
    if paths := list(filter(_has_label_file_name, paths)):
        images = ImageIndex(root, labels)
        for path in paths:
            _check_labels_agree(path, labels, images)
    return class_directories


def _find_table_files(root: Path, suffixes: tuple[str, ...]) -> list[Path]:
    """In `root` and its subdirectories."""
    return [
        path
        for directory in (root, *listing.list_subdirectories(root))
        for path in listing.list_entries(directory)
        if path.suffix.lower() in suffixes
        and not PREDICTION_FILE_NAME.search(path.stem)
        and (path.suffix.lower() != ".txt" or _is_label_text_file(path))
        and path.is_file()
    ]


def _has_label_file_name(path: Path) -> bool:
    return bool(LABEL_FILE_NAME.search(path.stem) or parse_split(path.stem))


def _is_label_text_file(path: Path) -> bool:
    """Each image may have a text file of its own, such as `test_0042.txt`."""
    return _has_label_file_name(path) and path.stem[-1].isalpha()


def _open_labeled_directory(root: Path, paths: list[Path]) -> ImageDirectory | None:
    """None if no file of `paths` names an image."""
    if not paths:
        return None
    images = ImageIndex(root, listing.iterate_image_files(root))
    # Other files are read only if no file whose name suggests labels names an image.
    for is_label_name in (True, False):
        group = [path for path in paths if _has_label_file_name(path) == is_label_name]
        if tables := [table for path in group if (table := read_label_table(path, images))]:
            annotations = read_annotations(tables, images)
            _check_all_labeled(annotations, images, tables)
            return LabeledDirectory(root.resolve().name, root, annotations)
    return None


def _check_all_labeled(
    annotations: list[Annotation], images: ImageIndex, tables: list[LabelTable]
) -> None:
    """A truncated table must not pass for a smaller data set. Unused directories do not count."""

    def get_top_directory(file: Path) -> tuple[str, ...]:
        return file.parts[len(images.root.parts) : -1][:1]

    labeled = {annotation.file for annotation in annotations}
    directories = set(map(get_top_directory, labeled))
    candidates = [file for file in images.files if get_top_directory(file) in directories]
    unlabeled = [f for f in candidates if f not in labeled and listing.has_image_suffix(f.name)]
    if unlabeled:
        paths = " or ".join(str(table.path) for table in tables)
        more = f" and {len(unlabeled) - 1:,} more" if len(unlabeled) > 1 else ""
        raise RobvibError(
            f"there is no row in {paths} for {unlabeled[0]}{more}; add the rows, or give the CSV "
            "file as --dataset to use only the images that it lists"
        )


def _check_labels_agree(path: Path, class_names: dict[Path, str], images: ImageIndex) -> None:
    """Refuses a label table that puts the test images of one class directory in several classes."""
    try:
        table = read_label_table(path, images)
        has_label_header = table is not None and any(map(is_label_header, table.header))
        if table is None or not (has_label_header or "label" in path.stem.lower()):
            return
        labels_and_splits = read_labels_and_splits(table, images.root)
    except RobvibError as error:
        log.debug("%s is no label table, so the class directories apply: %s", path, error)
        return
    labels: dict[str, str] = {}
    test_split = parse_split(images.files[0].parts[len(images.root.parts)]) or "test"
    for row, (label, split) in zip(table.rows, labels_and_splits, strict=True):
        files = images.find_files(row.cells[table.file_column])
        if len(files) == 1 and label and split in (None, test_split):
            label = normalize_integer(label) or label
            if (other := labels.setdefault(class_names[files[0]], label)) != label:
                raise RobvibError(
                    f"{path}, line {row.line_number}: {files[0]} has the label {label!r}, but "
                    f"another image of its class directory has {other!r}; give {path} as --dataset "
                    "to use its labels, or move it away to use the directories"
                )
