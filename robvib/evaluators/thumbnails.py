"""Selects the pictures that `records.thumbnails` describes: in each chunk, then over all chunks."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from robvib.data.dataset import to_uint8
from robvib.records.archive import Arrays
from robvib.records.images import MAX_MISCLASSIFIED_RATE, select_weakest
from robvib.records.thumbnails import PIXELS, POSITIONS, THUMBNAIL_COUNT
from robvib.threat import LINF

MAX_THUMBNAIL_SIDE = 160
# Shape (k, 2), in chunks only: each thumbnail's distance and clean confidence.
_SORT_KEYS = "thumbnail_sort_keys"


def build_thumbnails(x: Tensor, x_adv: Tensor, distances: np.ndarray, clean: Arrays) -> Arrays:
    """Return the thumbnails of the weakest of the N images `x`, if any attack succeeded.

    `clean` is the outcome of `compute_clean_outcome` for a chunk that starts with `x`.
    """
    distances = np.where(clean["correct"][: len(x)] > MAX_MISCLASSIFIED_RATE, distances, 0)
    confidences = clean["confidence"][: len(x)]
    if not len(positions := select_weakest(distances, confidences, THUMBNAIL_COUNT)):
        return {}
    channels = slice(3 if x.shape[1] == 3 else 1)
    x, x_adv = (images[positions.tolist(), channels].cpu() for images in (x, x_adv))
    x, delta, x_adv = map(_limit_size, (x, x_adv - x, x_adv))
    magnified = 0.5 + delta / (2 * LINF.compute_norm(delta).clamp_min(1e-12))
    return {
        POSITIONS: positions,
        PIXELS: to_uint8(torch.stack([x, magnified, x_adv], 1)).numpy(),
        _SORT_KEYS: np.stack([distances, confidences], 1)[positions],
    }


def _limit_size(images: Tensor) -> Tensor:
    height, width = images.shape[2:]
    if (scale := MAX_THUMBNAIL_SIDE / max(height, width)) >= 1:
        return images
    return F.adaptive_avg_pool2d(
        images, (max(1, round(height * scale)), max(1, round(width * scale)))
    )


def merge_thumbnails(chunks: Sequence[Arrays], chunk_sizes: Sequence[int]) -> Arrays:
    """Return a record's thumbnails, from those of consecutive chunks."""
    starts = np.cumsum([0, *chunk_sizes[:-1]])
    pairs = [(c, start) for c, start in zip(chunks, starts, strict=True) if POSITIONS in c]
    if not pairs:
        return {}
    positions = np.concatenate([chunk[POSITIONS] + start for chunk, start in pairs])
    distances, confidences = np.concatenate([chunk[_SORT_KEYS] for chunk, _ in pairs]).T
    pixels = [thumbnail for chunk, _ in pairs for thumbnail in chunk[PIXELS]]
    selected = select_weakest(distances, confidences, THUMBNAIL_COUNT)
    return {POSITIONS: positions[selected], PIXELS: np.stack([pixels[i] for i in selected])}
