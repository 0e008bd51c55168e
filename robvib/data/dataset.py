"""The `Split` and `Dataset` types that every data source returns."""

import hashlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from robvib.data.sources import SourceFiles
from robvib.records.record import VALIDATION_SUFFIX
from robvib.utils.errors import RobvibError
lazy from robvib.data.preprocessing import Preprocessing

MAX_HOLDOUT = 5000
MAX_CHUNK_IMAGES = 1000
MAX_CHUNK_VALUES = 2**24


def get_fixed_permutation(count: int) -> np.ndarray:
    # RandomState's stream is frozen across NumPy versions; Generator's is not.
    return np.random.RandomState(0).permutation(count)


def compute_chunk_size(shape: tuple[int, ...]) -> int:
    """The image count of a chunk. It depends only on `shape`, not on the machine."""
    return max(1, min(MAX_CHUNK_IMAGES, MAX_CHUNK_VALUES // int(np.prod(shape))))


def to_float(pixels: Tensor) -> Tensor:
    return pixels / 255 if pixels.dtype == torch.uint8 else pixels


def to_uint8(pixels: Tensor) -> Tensor:
    return pixels if pixels.dtype == torch.uint8 else (pixels * 255).round().to(torch.uint8)


class Images(Protocol):
    """An N x C x H x W array, or an object that reads the indexed images on demand."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __len__(self) -> int: ...

    def __getitem__(self, indices: Any, /) -> np.ndarray: ...


@dataclass(frozen=True, eq=False)
class Split:
    """A subset of a source, which may be memory-mapped. `ids` are its indices in the source."""

    source_pixels: Images  # N x C x H x W; uint8, or float32 in [0, 1]
    source_labels: np.ndarray
    ids: np.ndarray
    # The source's image files, if it has any.
    files: SourceFiles | None = None
    # If the source is a sampler's subset: the index of each of its images in the user's data set.
    source_indices: np.ndarray | None = None

    @classmethod
    def of(cls, pixels: Images, labels: np.ndarray) -> Split:
        """All of `pixels` (N x C x H x W, uint8 or float32 in [0, 1]) with their N `labels`.

        A source that is grouped by class gets one fixed shuffle, so any prefix is a fair sample.
        """
        count, label_changes = len(labels), np.count_nonzero(np.diff(labels))
        _, class_sizes = np.unique(labels, return_counts=True)
        expected_changes = count - np.square(class_sizes).sum() / count
        is_grouped = label_changes < max(len(class_sizes), expected_changes / 2)
        ids = get_fixed_permutation(count) if is_grouped else np.arange(count)
        return cls(pixels, labels.astype(np.int64), ids)

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, indices: slice | np.ndarray) -> Split:
        return replace(self, ids=self.ids[indices])

    @property
    def shape(self) -> tuple[int, ...]:
        return self.source_pixels.shape[1:]

    @property
    def pixels(self) -> Tensor:
        return torch.from_numpy(np.ascontiguousarray(self.source_pixels[self.ids]))

    @property
    def x(self) -> Tensor:
        """All images, as N x C x H x W float32 in [0, 1]."""
        return to_float(self.pixels)

    @property
    def y(self) -> Tensor:
        return torch.from_numpy(self.source_labels[self.ids])

    def chunks(self, max_size: int = MAX_CHUNK_IMAGES) -> list[Split]:
        size = min(max_size, compute_chunk_size(self.shape))
        return [self[start : start + size] for start in range(0, len(self), size)]

    def iterate_images(self) -> Iterator[Tensor]:
        return (chunk.x for chunk in self.chunks())

    @cached_property
    def fingerprint(self) -> str:
        """Equal for equal images and labels in equal order, however they are stored."""
        content = hashlib.sha256(repr(self.shape).encode() + self.y.numpy().tobytes())
        for chunk in self.chunks():
            pixels = chunk.pixels
            if pixels.dtype != torch.uint8:
                levels = to_uint8(pixels)
                pixels = levels if torch.equal(to_float(levels), pixels) else pixels
            content.update(pixels.numpy().data)
        return content.hexdigest()[:24]

    @cached_property
    def image_keys(self) -> np.ndarray:
        """A hash of each image's 8-bit pixels."""
        images = (image for chunk in self.chunks() for image in to_uint8(chunk.pixels).numpy())
        return np.array([hashlib.sha256(image.data).digest() for image in images], "S16")

    def is_in(self, other: Split) -> np.ndarray:
        """For each image, whether `other` has one that is the same in 8 bits."""
        return np.isin(self.image_keys, other.image_keys)

    def hold_out(self) -> tuple[Split, Split]:
        """A training split, and a fixed random holdout split of 10% (at most 5,000 images)."""
        order, count = get_fixed_permutation(len(self)), min(len(self) // 10, MAX_HOLDOUT)
        return self[order[count:]], self[order[:count]]


@dataclass(frozen=True)
class ThreatDefaults:
    """The standard epsilon, the epsilon sweep and the PGD step size in a data set's literature."""

    standard: dict[str, float]
    sweep: dict[str, tuple[float, ...]]
    pgd_step: float


@dataclass(frozen=True, eq=False)
class Dataset:
    name: str
    classes: int
    test: Split
    # Called on first use: a trained model needs only the test split.
    read_train: Callable[[], Split] | None = field(default=None, repr=False)
    # Given by users: from the training pool, yet never trained on.
    declared_holdout: Split | None = None
    family: str | None = None
    threat_defaults: ThreatDefaults | None = None
    ood_dataset: str | None = None
    note: str = ""
    # Where the labels were text: the class name of each index.
    class_names: list[str] | None = None
    # The resize and crop of image files; None if they have their stored size.
    preprocessing: Preprocessing | None = None
    # Where the labels were numbers: a name for each, shown but never matched with a model's.
    display_names: list[str] | None = None

    @property
    def labels(self) -> list[Any]:
        return self.class_names or list(range(self.classes))

    @cached_property
    def _train_and_holdout(self) -> tuple[Split, Split]:
        if self.read_train is None:
            raise RobvibError(f"{self.name} has no training split (x_train and y_train, or train/)")
        pool = self.read_train()
        return pool.hold_out() if self.declared_holdout is None else (pool, self.declared_holdout)

    @property
    def train(self) -> Split:
        return self._train_and_holdout[0]

    @property
    def holdout(self) -> Split:
        """Validation images, and the non-members of membership inference."""
        return self._train_and_holdout[1]

    def for_validation(self) -> Dataset:
        """The same training images, with the held-out ones as the test split, to tune settings."""
        train, holdout = self._train_and_holdout
        name = self.name + VALIDATION_SUFFIX
        return replace(
            self, name=name, test=holdout, read_train=lambda: train, declared_holdout=holdout
        )
