"""A model's results for each image: its identity, its classes and its strongest attack.

A position counts the images in the order of the records, which may be a shuffle of the source.
Records of formats 1 and 2 have no identities and no classes, so those are derived or unknown.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from robvib.records import outcomes
from robvib.records.model_results import ModelResults
from robvib.records.record import SANITY_CHECKS_KIND, AttackRecord, MetricRecord, Record

# The class of an output that prefers no class.
ABSTENTION = -1
ABSTENTION_NAME = "(abstains)"
# The class of an image that has no adversarial example, or whose class was not stored.
NO_CLASS = -2
# A stochastic model misclassifies an image if at most this fraction of its passes is correct.
MAX_MISCLASSIFIED_RATE = 0.5


def get_clean_array(results: ModelResults, name: str, default: object) -> np.ndarray:
    """Return the clean record's array `name`, or else `default` broadcast to shape (n,)."""
    arrays = results.clean_record.arrays if results.clean_record else {}
    return arrays[name] if name in arrays else np.full(results.data.n, default)


def get_source_indices(results: ModelResults) -> np.ndarray:
    """Return each image's index in its source or, if that was not stored, its position."""
    return get_clean_array(results, "index", np.arange(results.data.n))


def has_image_ids(results: ModelResults) -> bool:
    """Return whether `get_image_ids` gives stored IDs, which hold across test sets."""
    return results.clean_record is not None and "image_id" in results.clean_record.arrays


def get_image_ids(results: ModelResults) -> np.ndarray:
    """Return a unique text for each position.

    Without stored IDs, it is derived from the test set's fingerprint and the position, and so
    matches no stored ID. Results with equal `data` have the same image at each position.
    """
    if has_image_ids(results):
        return get_clean_array(results, "image_id", "").astype(str)
    return np.array([f"{results.data.fingerprint}-{i}" for i in range(results.data.n)])


def get_labels(results: ModelResults) -> np.ndarray:
    """Return each image's true class, or `NO_CLASS` if it is unknown."""
    record = _find_label_record(results)
    return record.arrays["label"] if record else np.full(results.data.n, NO_CLASS)


def get_class_names(results: ModelResults) -> list[str]:
    """Return the names of the leading classes. It is empty if the classes are only numbered."""
    record = _find_label_record(results)
    return getattr(record.details, "class_names", []) if record else []


def _find_label_record(results: ModelResults) -> Record | None:
    """In format 2, only the record of the sanity checks has the labels."""
    checks = [r for r in results.select_records(MetricRecord) if r.kind == SANITY_CHECKS_KIND]
    return next((r for r in (results.clean_record, *checks) if r and "label" in r.arrays), None)


def format_class(class_index: int, names: Sequence[str]) -> str:
    """Return the class's entry in `names`, or else its number. `NO_CLASS` gives empty text."""
    if class_index < 0:
        return ABSTENTION_NAME if class_index == ABSTENTION else ""
    return names[class_index] if class_index < len(names) else str(class_index)


def split_by_class(results: ModelResults, values: np.ndarray) -> dict[str, np.ndarray]:
    """Group `values`, which belong to the leading images, by the name of their true class."""
    labels, names = get_labels(results)[: len(values)], get_class_names(results)
    order = labels.argsort(stable=True)
    classes, starts = np.unique(labels[order], return_index=True)
    groups = np.split(values[order], starts[1:])
    return {format_class(c, names): g for c, g in zip(classes.tolist(), groups, strict=True)}


def get_distances(arrays: dict[str, np.ndarray], eps: float | None) -> np.ndarray:
    """Return the distances in an attack's outcome. For a stochastic model, `eps` bounds them."""
    if "distance" in arrays:
        return arrays["distance"]
    assert eps is not None
    return np.where(arrays["correct"] <= MAX_MISCLASSIFIED_RATE, float(eps), np.inf)


def sort_by_weakness(distances: np.ndarray, confidences: np.ndarray) -> np.ndarray:
    """Return the positions by ascending distance, with NaN last.

    Of equal distances, a confident error or an unconfident correct prediction comes first.
    """
    return np.lexsort((np.where(distances == 0, -confidences, confidences), distances))


def select_weakest(distances: np.ndarray, confidences: np.ndarray, count: int) -> np.ndarray:
    """Return the positions of the `count` weakest images that only an attack made fail."""
    order = sort_by_weakness(distances, confidences)
    return order[(distances[order] > 0) & np.isfinite(distances[order])][:count]


@dataclass(frozen=True)
class StrongestExamples:
    """Each image's closest adversarial example over all attacks in one norm. Shapes are (n,)."""

    distances: np.ndarray
    """0 if misclassified, infinity if no attack succeeded, and NaN if no attack reached it."""
    classes: np.ndarray
    """The class that the model predicts for the example, or `NO_CLASS`."""
    record_indices: np.ndarray
    """The index in `records` of the attack that found the example, or -1."""
    records: list[AttackRecord]


def find_strongest_examples(results: ModelResults, norm: str) -> StrongestExamples:
    """For a stochastic model, a distance is the first evaluated eps at which the image fails."""
    records = outcomes.select_with_outcomes(results.select_attack_records(norm))
    distances, record_indices = np.full(results.data.n, np.nan), np.full(results.data.n, -1)
    distances[: outcomes.count_covered_images(records)] = np.inf
    if results.model.draws:
        candidates = _list_stochastic_candidates(results, records)
    else:
        # The first of equal distances is selected, so the most informative records go first.
        records.sort(
            key=lambda r: ("adversarial_class" not in r.arrays, not r.details.is_ranking_attack)
        )
        candidates = [(record.arrays["distance"], index) for index, record in enumerate(records)]
    for candidate_distances, indices in candidates:
        count = len(candidate_distances)
        is_closer = candidate_distances < distances[:count]
        np.copyto(distances[:count], candidate_distances, where=is_closer)
        np.copyto(record_indices[:count], indices, where=is_closer)
    classes = np.full(results.data.n, NO_CLASS)
    for index, record in enumerate(records):
        if "adversarial_class" in record.arrays:
            positions = np.flatnonzero(record_indices == index)
            classes[positions] = record.arrays["adversarial_class"][positions]
    is_misclassified = get_clean_array(results, "correct", 1) <= MAX_MISCLASSIFIED_RATE
    distances[is_misclassified], record_indices[is_misclassified] = 0, -1
    classes[is_misclassified] = get_clean_array(results, "predicted", NO_CLASS)[is_misclassified]
    return StrongestExamples(distances, classes, record_indices, records)


def _list_stochastic_candidates(
    results: ModelResults, records: list[AttackRecord]
) -> list[tuple[np.ndarray, np.ndarray | int]]:
    """For each eps, the distances and indices in `records` of the examples in its worst case."""
    candidates: list[tuple[np.ndarray, np.ndarray | int]] = []
    clean = [results.clean_record] if results.clean_record else []
    for eps in sorted({record.job.eps for record in records if record.job.eps is not None}):
        indices = [index for index, record in enumerate(records) if record.is_within(eps)]
        group: list[Record] = [*clean, *(records[index] for index in indices)]
        distances = get_distances({"correct": outcomes.compute_worst_outcome(group)}, eps)
        selected = outcomes.select_worst_records(group)
        candidates.append((distances, np.array([-1] * len(clean) + indices)[selected]))
    return candidates
