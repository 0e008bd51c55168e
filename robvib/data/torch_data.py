"""Data from Python: a pair of arrays, or a torch `Dataset` or `DataLoader` streamed to a file."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils import data as torch_data

from robvib.data.arrays import check_counts, to_images, to_labels, to_numpy, to_split
from robvib.data.dataset import MAX_CHUNK_VALUES, Split, to_float, to_uint8
from robvib.data.image_file import is_transparent
from robvib.data.samplers import list_loader_indices, make_sequential_loader
from robvib.data.torch_sources import find_source_files
from robvib.utils.errors import RobvibError
from robvib.utils.progress import track_progress
from robvib.utils.seeding import fork_seeded_rng

IMAGE_KEYS = ("pixel_values", "image", "images", "img", "x")
LABEL_KEYS = ("label", "labels", "target", "targets", "y")


class _FileSplit(Split):
    def __reduce__(self) -> tuple:
        """Another worker maps the same file, and so needs no copy of the images."""
        pixels: Any = self.source_pixels
        mapped = _MemmapArguments((pixels.filename, pixels.dtype, "r", 0, pixels.shape))
        return Split, (mapped, self.source_labels, self.ids, self.files, self.source_indices)


class _MemmapArguments(tuple):
    def __reduce__(self) -> tuple:
        return np.memmap, tuple(self)


def is_stream(source: Any) -> bool:
    return isinstance(source, torch_data.Dataset | torch_data.DataLoader)


def read_split(source: Any, directory: Path) -> tuple[Split, list[Any]]:
    """The split in its original order, and the classes. Streams are stored in `directory`."""
    if not is_stream(source):
        if not (isinstance(source, tuple | list) and len(source) == 2):
            raise RobvibError(
                "expected images with their labels, a torch Dataset or a DataLoader, "
                f"not a {type(source).__name__} alone"
            )
        return to_split(*source)
    is_loader = isinstance(source, torch_data.DataLoader)
    # Seeded, so that random transforms and streams give the same images on each run.
    with fork_seeded_rng("loader"):
        source = make_sequential_loader(source) if is_loader else source
        raw, raw_labels = _spool_batches(_iterate_batches(source), directory)
    labels, classes = to_labels({"y": raw_labels})

    def allocate(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
        _append_arrays(directory / "images", (np.zeros(shape[1:], dtype) for _ in range(shape[0])))
        return np.memmap(directory / "images", dtype, "r+", shape=shape)

    images = to_images(raw, "x", allocate, is_from_torch=True)
    (directory / "raw").unlink()
    ids = np.arange(len(images))
    indices = list_loader_indices(source) if is_loader else ids
    # A loader's collate function may drop or add images, which then have no known origin.
    if indices is None or len(indices) != len(ids):
        return _FileSplit(images, labels["y"], ids), classes
    files = find_source_files(source.dataset if is_loader else source, indices)
    return _FileSplit(images, labels["y"], ids, files, indices), classes


def copy_as_float(split: Split, directory: Path) -> np.ndarray:
    """All of its images, to write into. More than one chunk is kept in a file."""
    shape = (len(split), *split.shape)
    if np.prod(shape) <= MAX_CHUNK_VALUES:
        return split.x.numpy()
    _append_arrays(directory / "copy", (x.numpy() for x in split.iterate_images()))
    return np.memmap(directory / "copy", np.float32, "r+", shape=shape)


def _append_arrays(path: Path, arrays: Iterable[np.ndarray]) -> None:
    """By plain writes: on a full disk they raise, where a mapped write kills the process."""
    try:
        with path.open("ab") as file:
            file.writelines(np.ascontiguousarray(array).data for array in arrays)
    except OSError as error:
        raise RobvibError(
            f"cannot write the images to {path.parent}: {error.strerror}; "
            "set TMPDIR to a directory with more free space"
        ) from error


def _spool_batches(
    batches: Iterable[tuple[np.ndarray, ...]], directory: Path
) -> tuple[np.ndarray, ...]:
    """Floats that are 8-bit levels, as `ToTensor` makes them, take a quarter of the space."""
    path, labels = directory / "raw", list[np.ndarray]()
    first, is_8_bit = None, False
    for images, y in batches:
        if first is None:
            first, is_8_bit = images, images.dtype == np.float32
        if (images.shape[1:], images.dtype) != (first.shape[1:], first.dtype):
            raise RobvibError(
                f"the data has {first.dtype} images of shape {first.shape[1:]} and {images.dtype} "
                f"ones of shape {images.shape[1:]}; resize and convert them all alike"
            )
        check_counts(images, y, "a batch")
        if is_8_bit:
            levels = to_uint8(torch.tensor(images))
            is_8_bit = np.array_equal(to_float(levels).numpy(), images)
            if not is_8_bit and labels:
                written = np.memmap(path, np.uint8, "r").reshape(-1, first[0].size)
                path.unlink()
                _append_arrays(path, (to_float(torch.tensor(image)).numpy() for image in written))
        _append_arrays(path, [levels.numpy() if is_8_bit else images])
        labels.append(y)
    if first is None:
        raise RobvibError("the data has no images")
    raw = np.memmap(path, np.uint8 if is_8_bit else first.dtype, "r")
    return raw.reshape(-1, *first.shape[1:]), np.concatenate(labels)


def _iterate_batches(source: Any) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    is_loader = isinstance(source, torch_data.DataLoader)
    items: Iterable[Any] = source
    if not (is_loader or isinstance(source, torch_data.IterableDataset)):
        items = map(source.__getitem__, range(len(source)))
    for item in track_progress(items, "reading images", "batch" if is_loader else "image"):
        images, labels = map(to_numpy, _unpack_item(item))
        if images.dtype.kind not in "buif":
            raise RobvibError(f"the data gives {images.dtype} values as images, not numbers")
        is_batched = is_loader and labels.ndim > 0
        yield (images, labels) if is_batched else (images[None], labels[None])


def _unpack_item(item: Any) -> tuple[Any, Any]:
    elements = item
    if isinstance(item, Mapping):
        present = ([key for key in keys if key in item] for keys in (IMAGE_KEYS, LABEL_KEYS))
        elements = [item[keys[0]] for keys in present if keys]
    if not isinstance(elements, tuple | list) or len(elements) < 2:
        raise RobvibError(
            "each item of the data must be (image, label), or a dict with the keys image and label"
        )
    if isinstance(image := elements[0], Image.Image):
        if image.mode not in ("L", "RGB", "RGBA"):
            raise RobvibError(f"the data has images in mode {image.mode}; convert them to RGB")
        # As an array, the alpha channel would pass for a fourth band.
        if image.mode == "RGBA" and is_transparent(image):
            raise RobvibError("the data has transparent pixels; paste the images on a background")
    return elements[0], elements[1]
