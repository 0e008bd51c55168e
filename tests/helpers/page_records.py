"""Synthetic records with everything that the report's page shows: files, classes and pictures."""

import numpy as np

from helpers.record_builder import RecordBuilder
from robvib.records import thumbnails

HOSTILE_NAMES = [
    "</script><img src=x onerror=alert(1)>",
    "<b>bold</b> &amp; \"double\" 'single' <!--",
    "%{x} $\\alpha$ {{ 7 * 7 }} <a href=x>link</a>",
    "unbroken" * 12,
]


def get_file_name(index):
    return f"{HOSTILE_NAMES[index % len(HOSTILE_NAMES)]}{index}.png"


def save_model(name, distances, seed=0, flags=(), picture_side=8):
    """Save a clean record, the curve with `distances`, and the audit at eps 0.2, to `r`."""
    count, rng = len(distances), np.random.default_rng(seed)
    builder = RecordBuilder(
        name, seed, count, has_clean_record=False, recipe=name, key=name + str(seed)
    )
    labels, is_correct = np.arange(count) % len(HOSTILE_NAMES), distances > 0
    other_classes = (labels + 1) % len(HOSTILE_NAMES)
    arrays = {
        "correct": 1.0 * is_correct,
        "label": labels,
        "predicted": np.where(is_correct, labels, other_classes),
        "confidence": np.full(count, 0.9),
        "file_name": np.array([*map(get_file_name, range(count))]),
    }
    builder.save("clean", {}, arrays=arrays, details={"class_names": HOSTILE_NAMES})
    weakest = np.argsort(np.where(is_correct, distances, np.inf))[: thumbnails.THUMBNAIL_COUNT]
    # Noise is the worst case for compression.
    pixels = rng.integers(0, 256, (len(weakest), 3, 3, picture_side, picture_side), np.uint8)
    arrays = {thumbnails.POSITIONS: weakest, thumbnails.PIXELS: pixels}
    builder.save_curve(distances, arrays=arrays | {"adversarial_class": other_classes})
    job = {"attack": "audit", "version": 1, "norm": "Linf", "eps": 0.2, "parameters": {}}
    details = {"label": "Audit", "phrases": [], "strong": True, "headline": True, "right_after": 0}
    arrays = {
        "correct": 1.0 * (distances > 0.2),
        "distance": np.where(distances > 0.2, np.inf, 0.2),
    }
    return builder.save("evasion", job, details=details, arrays=arrays, flags=[*flags])


def sample_distances(median, count, seed):
    """Log-normal distances, with some misclassified images and some that no attack changed."""
    distances = median * np.random.default_rng(seed).lognormal(0, 0.5, count)
    distances[: count // 50], distances[-(count // 50) :] = 0, np.inf
    return distances
