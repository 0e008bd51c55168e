"""A user's `.npz` file: `x_test` and `y_test`, and optionally the train and holdout splits."""

import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from zipfile import BadZipFile, ZipFile

import numpy as np
from numpy.lib.format import read_array

from robvib.data.arrays import Allocate, check_counts, to_images, to_labels
from robvib.data.custom import SPLITS, TEST_FALLBACKS, LazyMemmap, load_or_decode
from robvib.data.dataset import Dataset, Split
from robvib.data.listing import decode_file_name
from robvib.utils.errors import RobvibError, format_error
from robvib.utils.files import get_cache_directory, hash_file


def read_npz(path: Path) -> Dataset:
    with _open_archive(path, "it") as archive:
        members = {name.removesuffix(".npy").lower(): name for name in archive.namelist()}
    present = {key[2:] for key in members if key.startswith(("x_", "y_"))}
    test_name = next((name for name in ("test", *TEST_FALLBACKS) if name in present), "test")
    # Each split, and its name in the file.
    stored_names = {split: split for split in SPLITS if split in present} | {"test": test_name}
    required = [f"{prefix}_{name}" for name in stored_names.values() for prefix in ("x", "y")]
    if missing := [key for key in required if key not in members]:
        raise RobvibError(f"{path} lacks {', '.join(missing)}; it has {', '.join(members)}")

    label_keys = [f"y_{name}" for name in stored_names.values()]
    labels, classes = to_labels({key: _read_member(path, members[key]) for key in label_keys})
    dataset_name, file_hash = decode_file_name(path.stem), hash_file(path)
    channel_axis = None
    if "channel_axis" in members:
        value = _read_member(path, members["channel_axis"]).tolist()
        if value not in (1, 3, -1):
            raise RobvibError(f"{path}: channel_axis must be 1, 3 or -1, got {value!r}")
        channel_axis = int(value)
    if len(classes) < 2:
        raise RobvibError(f"{dataset_name} has only one class")

    def read_split(split: str) -> Split:
        key, split_labels = f"x_{stored_names[split]}", labels[f"y_{stored_names[split]}"]

        def decode_images(allocate: Allocate) -> None:
            # Unpacked to disk first, because an array inside a zip cannot be memory-mapped.
            with tempfile.TemporaryDirectory(dir=get_cache_directory()) as directory:
                with _open_archive(path, key) as archive:
                    raw = np.load(archive.extract(members[key], directory), mmap_mode="r")
                to_images(raw, key, allocate, channel_axis=channel_axis)

        pixels = load_or_decode([file_hash, split], decode_images)
        check_counts(pixels, split_labels, f"the {split} split of {dataset_name}")
        if split != "test" and pixels.shape[1:] != test.shape:
            raise RobvibError(
                f"the {split} images of {dataset_name} have shape {pixels.shape[1:]}, "
                f"but its test images {test.shape}"
            )
        return Split.of(LazyMemmap(pixels), split_labels)

    test: Split = read_split("test")
    read_train = (lambda: read_split("train")) if "train" in stored_names else None
    holdout = read_split("holdout") if "holdout" in stored_names else None
    class_names = classes if isinstance(classes[0], str) else None
    return Dataset(dataset_name, len(classes), test, read_train, holdout, class_names=class_names)


def _read_member(path: Path, member: str) -> np.ndarray:
    with _open_archive(path, member.removesuffix(".npy")) as archive, archive.open(member) as file:
        return read_array(file, allow_pickle=False)


@contextmanager
def _open_archive(path: Path, description: str) -> Iterator[ZipFile]:
    try:
        with ZipFile(path) as archive:
            yield archive
    except (BadZipFile, EOFError, zlib.error) as error:
        raise RobvibError(f"{path} is not a complete .npz file: {format_error(error)}") from error
    except ValueError as error:
        raise RobvibError(
            f"{path}: cannot read {description} ({format_error(error)}); robvib never unpickles, "
            "so save plain arrays: np.stack(images) of one size, and labels.astype(str) for text"
        ) from error
