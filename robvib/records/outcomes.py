"""Merges the per-image outcomes and the flags of several records on the same images.

A partial record covers only the first images. The merged arrays are as long as the longest
record's, and each image takes its value from the records that cover it.
"""

from collections.abc import Iterable, Sequence

import numpy as np

from robvib.records.flags import PARTIAL, WARNING_FLAGS
from robvib.records.record import Record


def select_with_outcomes[R: Record](records: Iterable[R]) -> list[R]:
    """Drop the records that have an error, and those of attacks that have not begun."""
    return [record for record in records if not record.error and record.image_count]


def count_covered_images(records: Iterable[Record]) -> int:
    """Return the number of leading test images that at least one of `records` covers."""
    return max((record.image_count for record in records), default=0)


def list_image_counts(records: Iterable[Record], decisive_count: int) -> list[int]:
    """Return the image counts that a value may be stated on, largest first.

    Weak attacks may cover more images than the `decisive_count` that the strong search reached.
    Either count gives an upper bound, and callers report the lower one.
    """
    return sorted({count_covered_images(records), decisive_count} - {0}, reverse=True)


def _stack_arrays(records: Sequence[Record], name: str, fill_value: float) -> np.ndarray:
    arrays, count = [record.arrays[name] for record in records], count_covered_images(records)
    return np.stack([np.pad(a, (0, count - len(a)), constant_values=fill_value) for a in arrays])


def select_worst_records(records: Sequence[Record]) -> np.ndarray:
    """Return the index in `records` of each image's strongest attack, with shape (n,)."""
    # `argmin` takes the first of equal values, so the padding of shorter records must come last.
    order = np.argsort([-record.image_count for record in records], stable=True)
    # Selection and evaluation use independent samples, so more attacks add no selection bias.
    name = "safety" if "safety" in records[0].arrays else "correct"
    return order[_stack_arrays(records, name, np.inf)[order].argmin(0)]


def compute_worst_outcome(records: Sequence[Record]) -> np.ndarray:
    """Return each image's `correct` value, shape (n,), under its strongest attack in `records`."""
    correct = _stack_arrays(records, "correct", 1)
    if "safety" not in records[0].arrays:
        return correct.min(0)
    return np.take_along_axis(correct, select_worst_records(records)[None], 0)[0]


def compute_min_distances(records: Sequence[Record]) -> np.ndarray:
    """Return each image's minimum perturbation distance, shape (n,), for a deterministic model."""
    return _stack_arrays(records, "distance", np.inf).min(0)


def is_reliable(record: Record) -> bool:
    """Return whether the search finished without an error or a warning flag."""
    return not record.error and not record.is_partial and not WARNING_FLAGS & set(record.flags)


def collect_record_flags(records: Iterable[Record]) -> set[str]:
    """Return all flags but `partial`, which `ModelResults.get_partial_flags` decides."""
    return {flag for record in records for flag in record.flags} - {PARTIAL}


def merge_flags(records: Sequence[Record]) -> set[str]:
    """Merge the flags of runs of one search. A reliable run clears the others' warning flags."""
    flags = collect_record_flags(records)
    return flags - WARNING_FLAGS if any(map(is_reliable, records)) else flags
