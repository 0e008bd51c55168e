"""Pairs the images of two rows by their identity."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from robvib.leaderboards.analysis.images import build_model_frame
from robvib.leaderboards.gates.rows import ModelRow
from robvib.records.images import NO_CLASS, get_class_names, get_labels, has_image_ids


def find_shared_indices(old: ModelRow, new: ModelRow) -> tuple[np.ndarray, np.ndarray]:
    """Return the positions in `old` and in `new` of the images that both have, with one label."""
    # Records of earlier releases have no identity but their test set and position.
    if old.data.fingerprint == new.data.fingerprint:
        return np.arange(old.data.n), np.arange(new.data.n)
    new_indices = pd.Index(new.image_ids).get_indexer(old.image_ids)
    old_indices, new_indices = np.flatnonzero(new_indices >= 0), new_indices[new_indices >= 0]
    # The outcomes of a relabeled image answer different questions.
    is_kept = _translate_labels(old, new)[old_indices] == get_labels(new.seeds[0])[new_indices]
    return old_indices[is_kept], new_indices[is_kept]


def _translate_labels(old: ModelRow, new: ModelRow) -> np.ndarray:
    """Return `old`'s labels in `new`'s numbering, which an added class directory shifts.

    A class whose name `new` lacks keeps its number, unless `new` gives that to another of `old`'s.
    """
    old_names, new_names = (get_class_names(row.seeds[0]) for row in (old, new))
    labels = get_labels(old.seeds[0])
    if old_names == new_names:
        return labels
    new_labels = {name: label for label, name in reversed([*enumerate(new_names)])}
    mapping = {i: new_labels[name] for i, name in enumerate(old_names) if name in new_labels}
    mapping = dict.fromkeys(mapping.values(), NO_CLASS) | mapping
    return np.array([mapping.get(label, label) for label in labels.tolist()])


@dataclass(frozen=True, eq=False)
class RowPair:
    """Two rows, and the positions in each of the images that they share."""

    old: ModelRow
    new: ModelRow
    old_indices: np.ndarray
    new_indices: np.ndarray
    # Distinguishes the test sets of one model.
    qualifier: str = ""

    @property
    def image_count(self) -> int:
        return len(self.old_indices)

    @cached_property
    def title(self) -> str:
        names = " → ".join(dict.fromkeys([self.old.name, self.new.name]))
        return f"{names} ({self.qualifier})" if self.qualifier else names

    @cached_property
    def _image_frames(self) -> dict[str, pd.DataFrame]:
        is_old_richer = has_image_ids(self.old.seeds[0]) and not has_image_ids(self.new.seeds[0])
        row = self.old if is_old_richer else self.new
        ids = pd.Index(
            row.image_ids[self.old_indices if is_old_richer else self.new_indices], name="image_id"
        )
        frame = build_model_frame(row.seeds[0], []).set_index("image_id")
        if is_old_richer:
            # OLD knows the files and labels, but not what NEW predicts.
            frame = frame.assign(predicted=None, adversarial_class=None)
        return {norm: rows.reindex(ids).reset_index() for norm, rows in frame.groupby("norm")}

    def describe_images(self, norm: str) -> pd.DataFrame:
        """NEW's per-image table in `norm`, or else in any norm, for the paired images."""
        return self._image_frames.get(norm, next(iter(self._image_frames.values())))
