"""What users' `.npz` files and directories share: split names, and a decoded copy on disk."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.format import open_memmap

from robvib.data.arrays import Allocate
from robvib.utils.files import create_lock, get_cache_directory, hash_values, write_atomically

SPLITS = ("train", "test", "holdout")
# The first of these that exists replaces a missing test split.
TEST_FALLBACKS = ("val", "valid", "validation")
# The split that each name in a label table means.
SPLIT_NAMES = (
    {split: split for split in SPLITS}
    | dict.fromkeys((*TEST_FALLBACKS, "dev"), "val")
    | {"training": "train", "testing": "test"}
)
DECODER_VERSION = 2


def parse_split(name: str) -> str | None:
    """The split in a name such as `test`, `train_images` or `trainLabels`."""
    words = (word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+", name))
    splits = {SPLIT_NAMES[word] for word in words if word in SPLIT_NAMES}
    return splits.pop() if len(splits) == 1 else None


def load_or_decode(key: Any, decode: Callable[[Allocate], object]) -> np.ndarray:
    """The images that `decode` writes into the array it allocates, decoded once per `key`."""
    path = get_cache_directory() / "images" / f"{hash_values(DECODER_VERSION, key)}.npy"
    with create_lock(path):
        try:
            return np.load(path, mmap_mode="r")
        except OSError, ValueError, EOFError:
            with write_atomically(path) as temporary_path:
                decode(lambda shape, dtype: _allocate_file(temporary_path, shape, dtype))
    return np.load(path, mmap_mode="r")


def _allocate_file(path: Path, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    array = open_memmap(path, "w+", dtype, shape)
    if hasattr(os, "posix_fallocate"):
        # Writing to a sparse mapped file on a full disk kills the process instead of raising.
        with path.open("rb+") as file:
            os.posix_fallocate(file.fileno(), 0, path.stat().st_size)
    return array


class LazyMemmap:
    """A stored array that is mapped only during each read, since mapped pages count as memory."""

    def __init__(self, mapped: Any) -> None:
        self.path, self.shape = mapped.filename, mapped.shape

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, indices: Any) -> np.ndarray:
        return np.load(self.path, mmap_mode="r")[indices]
