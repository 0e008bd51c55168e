"""Stores the outputs of a frozen encoder for each input, so that no input is encoded twice."""

import hashlib
import logging
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from robvib.utils.errors import RobvibError
from robvib.utils.files import create_lock, hash_bytes
from robvib.utils.progress import create_progress_bar
from robvib.utils.stopping import check_stop, defer_stop, mark_progress
from robvib.utils.tensorfile import read_tensors, write_tensors

log = logging.getLogger("robvib")
# The inputs of one file, which is the most work that a stop can lose.
SHARD_SIZE = 64


def hash_inputs(inputs: Iterable[np.ndarray]) -> list[bytes]:
    """Return a key for each of the contiguous arrays `inputs`."""
    return [hashlib.sha256(values.data).digest()[:16] for values in inputs]


def load_or_encode(
    keys: list[bytes],
    encode: Callable[[np.ndarray], Tensor],
    directory: Path | None,
    label: str,
    unit: str,
) -> Tensor:
    """Return the features, of shape (N, D), of the inputs that `keys` identify.

    `encode` maps at most `SHARD_SIZE` indices of `keys` to their features. `directory` is specific
    to the encoder, and None stores nothing. `label` and `unit` are for the progress bar.
    """
    table = _FeatureTable(keys)
    if directory is None:
        table.encode_missing(encode, None, label, unit)
        return table.features
    with create_lock(directory):
        for path in sorted(directory.glob("*.safetensors")):
            table.read_shard(path)
        table.encode_missing(encode, directory, label, unit)
    return table.features


class _FeatureTable:
    def __init__(self, keys: list[bytes]) -> None:
        self.keys, self.features = keys, torch.empty(0)
        self.missing_indices: dict[bytes, list[int]] = {}
        for index, key in enumerate(keys):
            self.missing_indices.setdefault(key, []).append(index)

    def insert_features(self, keys: list[bytes], features: Tensor) -> None:
        if not len(self.features):
            self.features = torch.empty(len(self.keys), features.shape[1])
        for key, vector in zip(keys, features, strict=True):
            for index in self.missing_indices.pop(key, ()):
                self.features[index] = vector

    def read_shard(self, path: Path) -> None:
        check_stop()
        try:
            tensors, header = read_tensors(path)
        except RobvibError as error:
            log.debug("cache miss: %s", error)
            return
        self.insert_features([*map(bytes.fromhex, header["keys"])], tensors["features"])

    def encode_missing(
        self, encode: Callable[[np.ndarray], Tensor], directory: Path | None, label: str, unit: str
    ) -> None:
        first_indices = np.array([indices[0] for indices in self.missing_indices.values()])
        with create_progress_bar(len(first_indices), label, unit) as bar:
            for start in range(0, len(first_indices), SHARD_SIZE):
                check_stop()
                indices = first_indices[start : start + SHARD_SIZE]
                keys, features = [self.keys[index] for index in indices], encode(indices).cpu()
                self.insert_features(keys, features)
                if directory:
                    path = directory / f"{hash_bytes(b''.join(keys))}.safetensors"
                    with defer_stop("until_exit"):
                        write_tensors(
                            path, {"features": features}, {"keys": [k.hex() for k in keys]}
                        )
                    mark_progress()
                bar.update(len(indices))
