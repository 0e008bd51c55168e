"""The pictures of an attack record's weakest images, which are the only pixels in any record.

Each record keeps those of its own `THUMBNAIL_COUNT` weakest images. A model's weakest images over
all attacks are among them, since `select_weakest` orders every subset of the images alike.
"""

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from robvib.records.archive import PACKED_RECORDS, Arrays, DamagedFile, iter_record_files
from robvib.records.images import get_distances
from robvib.records.record import AttackRecord, Record

log = logging.getLogger("robvib")
THUMBNAIL_COUNT = 6
# Shape (k,): each image's position.
POSITIONS = "thumbnail_positions"
# Shape (k, 3, C, H, W), uint8: the image, the magnified perturbation and the adversarial example.
PIXELS = "thumbnail_pixels"
# Formats 1 and 2 have these instead, for the first successes rather than the weakest images.
_EARLIER_ARRAYS = ("examples", "example_changes", "example_classes")
_ALL_ARRAYS = {POSITIONS, PIXELS, *_EARLIER_ARRAYS}


def has_thumbnails(record: Record) -> bool:
    return isinstance(record, AttackRecord) and not _ALL_ARRAYS.isdisjoint(record.arrays)


def drop_thumbnails[R: Record](record: R) -> R:
    """Return `record` without any pixels."""
    if not has_thumbnails(record):
        return record
    return replace(record, arrays={k: v for k, v in record.arrays.items() if k not in _ALL_ARRAYS})


def filter_thumbnails[R: Record](record: R, is_kept: np.ndarray) -> R:
    """Return `record` with the thumbnails of only those positions at which `is_kept` is true."""
    if POSITIONS not in record.arrays:
        return record
    mask = is_kept[record.arrays[POSITIONS]]
    selected: Arrays = {name: record.arrays[name][mask] for name in (POSITIONS, PIXELS)}
    return replace(record, arrays=record.arrays | selected)


def drop_redundant_thumbnails(record: Record, others: Sequence[Record]) -> Record:
    """Drop the thumbnails that cannot be among the weakest, given the finished records `others`."""
    if POSITIONS not in record.arrays or not others:
        return record
    distances, *other_distances = (
        get_distances(each.arrays, getattr(each.job, "eps", None)) for each in (record, *others)
    )
    closest = np.min(other_distances, 0)
    closer_counts = np.searchsorted(np.sort(closest[closest > 0]), distances)
    return filter_thumbnails(record, (distances <= closest) & (closer_counts < THUMBNAIL_COUNT))


def find_thumbnail(record: Record, position: int) -> np.ndarray | None:
    """Return the entry of `PIXELS` for the image at `position`, if `record` has one."""
    matches = np.flatnonzero(record.arrays.get(POSITIONS, np.empty(0)) == position)
    return record.arrays[PIXELS][matches[0]] if len(matches) else None


def remove_stored_thumbnails(output_directory: Path) -> None:
    """Rewrite the records in `output_directory` without their thumbnails."""
    # A damaged file is reported when the tables are written.
    with suppress(DamagedFile):
        for path in iter_record_files(output_directory):
            with suppress(DamagedFile):
                if not has_thumbnails(record := Record.load(path)):
                    continue
                if not isinstance(path, Path):
                    packed = output_directory / PACKED_RECORDS
                    log.warning("%s still has thumbnails; unzip it and delete it first", packed)
                    return
                drop_thumbnails(record).save(output_directory)
                # A migration can change a record's file name.
                if path.name != record.file_name:
                    path.unlink(missing_ok=True)
