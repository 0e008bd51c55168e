"""What identifies each test image in the records: an ID, its index and its file."""

from collections import Counter

import numpy as np

from robvib.data.dataset import Split
from robvib.utils.files import hash_bytes

ID_DIGITS = 16


def describe_images(split: Split) -> dict[str, np.ndarray]:
    """Return the arrays "image_id" and "label", and those of `describe_origins`."""
    ids, labels = np.array(compute_image_ids(split), "S"), split.y.numpy().astype(np.int32)
    return {"image_id": ids, "label": labels} | describe_origins(split)


def describe_origins(split: Split) -> dict[str, np.ndarray]:
    """Return the array "index" and, if the images come from files, the array "file_name"."""
    indices = split.ids if split.source_indices is None else split.source_indices[split.ids]
    files = {"file_name": np.array(split.files.list_names(split.ids))} if split.files else {}
    return {"index": indices} | files


def compute_image_ids(split: Split) -> list[str]:
    """Hash each image's file content or, without a file, its 8-bit pixels.

    The ID is independent of the other images, the file's name and any preprocessing of the file.
    Repeats of an image get the suffixes -2, -3 and so on, in the order of their labels.
    """
    if split.files:
        hashes = split.files.list_hashes(split.ids)
    else:
        hashes = [hash_bytes(key) for key in split.image_keys.tolist()]
    ids, counts = [""] * len(split), Counter[str]()
    for position in split.y.numpy().argsort(stable=True).tolist():
        # The leading letter keeps spreadsheets from reading the ID as a number.
        image_id = f"i{hashes[position][:ID_DIGITS]}"
        counts[image_id] += 1
        ids[position] = image_id if counts[image_id] == 1 else f"{image_id}-{counts[image_id]}"
    return ids
