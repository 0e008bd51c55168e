"""Converts users' arrays to N x C x H x W images and class indices."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from robvib.data.channels import infer_channel_axis
from robvib.data.dataset import Split, compute_chunk_size
from robvib.utils.errors import RobvibError

MAX_CLASSES = 1000
MAX_SIDE = 1024

Allocate = Callable[[tuple[int, ...], Any], np.ndarray]


def to_numpy(values: Any) -> np.ndarray:
    if isinstance(values, torch.Tensor):
        values = values.detach().cpu()
        return (values.float() if values.is_floating_point() else values).numpy()
    return np.asarray(values)


def check_size(height: int, width: int, name: str) -> None:
    if max(height, width) > MAX_SIDE:
        raise RobvibError(f"{name} is {height} x {width}; the limit is {MAX_SIDE} pixels a side")


def to_images(
    values: Any,
    name: str = "x",
    allocate: Allocate = np.empty,
    *,
    channel_axis: int | None = None,
    is_from_torch: bool = False,
) -> np.ndarray:
    """Convert `values` to N x C x H x W, as uint8 or as float32 in [0, 1].

    It reads one chunk at a time, so `values` may be memory-mapped. `allocate(shape, dtype)` creates
    the output array, and `name` identifies the array in error messages.
    """
    is_from_torch |= isinstance(values, torch.Tensor)
    raw = _move_channels_first(to_numpy(values), name, channel_axis, is_from_torch)
    chunk_size = compute_chunk_size(raw.shape[1:])
    chunks = [slice(start, start + chunk_size) for start in range(0, len(raw), chunk_size)]
    is_8_bit = _is_8_bit(raw, chunks, name)
    # A fourth channel that is white everywhere is opaque alpha. Any other is a spectral band.
    white = 255 if is_8_bit else 1
    if raw.shape[1] == 4 and all((raw[chunk, 3] == white).all() for chunk in chunks):
        raw = raw[:, :3]
    dtype = np.uint8 if is_8_bit else np.float32
    if allocate is np.empty and raw.dtype == dtype:
        return raw
    images = allocate(raw.shape, dtype)
    for chunk in chunks:
        images[chunk] = raw[chunk]
    return images


def _move_channels_first(
    raw: np.ndarray, name: str, channel_axis: int | None, is_from_torch: bool
) -> np.ndarray:
    if raw.dtype.kind not in "buif":
        raise RobvibError(f"{name} holds {raw.dtype} values, not numbers")
    if raw.ndim not in (3, 4) or not raw.size:
        raise RobvibError(
            f"{name} has shape {raw.shape}; expected images as N x H x W, N x H x W x C "
            "or N x C x H x W"
        )
    if raw.ndim == 3:
        raw = raw[:, None]
    else:
        channel_axis = channel_axis or infer_channel_axis(raw.shape, is_from_torch)
        if channel_axis is None:
            raise RobvibError(
                f"cannot tell which axis of {name}, shape {raw.shape}, holds the channels; add "
                "channel_axis=1 or channel_axis=3 to the .npz file, or pass an N x C x H x W tensor"
            )
        raw = np.moveaxis(raw, channel_axis, 1)
    check_size(raw.shape[2], raw.shape[3], f"each image of {name}")
    return raw


def _is_8_bit(raw: np.ndarray, chunks: list[slice], name: str) -> bool:
    low = float(np.min([raw[chunk].min() for chunk in chunks]))
    high = float(np.max([raw[chunk].max() for chunk in chunks]))
    if not np.isfinite([low, high]).all():
        raise RobvibError(f"{name} contains NaN or infinite pixels")
    if low < 0:
        raise RobvibError(
            f"{name} runs from {low:.3g} to {high:.3g}, so it looks normalised; save it in [0, 1] "
            "or 0 to 255, and give the model's normalisation with --mean and --std"
        )
    if raw.dtype.kind in "ui" and high == 1:
        raise RobvibError(
            f"{name} holds only the integers 0 and 1, so 1 may be white or nearly black; "
            "save it as floats in [0, 1]"
        )
    if high <= 1:
        return False
    is_integral = raw.dtype.kind in "ui" or all((raw[chunk] % 1 == 0).all() for chunk in chunks)
    if high > 255 or not is_integral:
        raise RobvibError(
            f"{name} runs from {low:.3g} to {high:.8g}, so its white level is unknown; "
            "scale it to [0, 1]"
        )
    return True


def to_labels(arrays: Mapping[str, Any]) -> tuple[dict[str, np.ndarray], list[Any]]:
    """The class indices (N) for each named array of labels, and the class of each index.

    Text is numbered in sorted order over all arrays together, as torchvision does it.
    """
    raw = {name: to_numpy(values) for name, values in arrays.items()}
    flat = {name: _flatten_labels(values, name) for name, values in raw.items()}
    is_text = {values.dtype.kind == "U" for values in flat.values()}
    if len(is_text) > 1:
        raise RobvibError(f"{' and '.join(arrays)} mix text and numbers")
    if is_text == {True}:
        classes = np.unique(np.concatenate(list(flat.values())))
        flat = {name: np.searchsorted(classes, values) for name, values in flat.items()}
        count = len(classes)
    else:
        widths = [values.shape[1] for values in raw.values() if values.ndim == 2]
        count = max(*(int(values.max()) + 1 for values in flat.values()), *widths, 1)
    if count > MAX_CLASSES:
        raise RobvibError(f"the labels name {count:,} classes; the limit is {MAX_CLASSES:,}")
    return flat, classes.tolist() if is_text == {True} else list(range(count))


def _flatten_labels(raw: np.ndarray, name: str) -> np.ndarray:
    if raw.ndim == 2 and raw.shape[1] == 1:
        raw = raw[:, 0]
    elif raw.ndim == 2 and raw.dtype.kind in "buif":
        if not (np.isin(raw, (0, 1)).all() and (raw.sum(1) == 1).all()):
            raise RobvibError(f"{name} has {raw.shape[1]} columns but is not one-hot")
        return raw.argmax(1)
    if raw.ndim != 1 or not raw.size:
        raise RobvibError(f"{name} has shape {raw.shape}; expected one label for each image")
    if raw.dtype.kind in "SUO":
        raw = np.char.strip(np.char.decode(raw) if raw.dtype.kind == "S" else raw.astype(str))
        if not np.char.isdecimal(raw).all():
            return raw
        raw = raw.astype(float)
    if not (np.isfinite(raw) & (raw >= 0) & (raw % 1 == 0)).all():
        raise RobvibError(f"{name} must hold class names or whole numbers from 0")
    return raw.clip(max=2**31).astype(np.int64) if raw.dtype.kind == "f" else raw.astype(np.int64)


def check_counts(images: np.ndarray, labels: np.ndarray, name: str) -> None:
    if len(images) != len(labels):
        raise RobvibError(f"{name} has {len(images):,} images but {len(labels):,} labels")


def to_split(x: Any, y: Any) -> tuple[Split, list[Any]]:
    """A split of N images `x` and N labels `y` in their original order, and the classes."""
    images, (labels, classes) = to_images(x), to_labels({"y": y})
    check_counts(images, labels["y"], "the data")
    return Split(images, labels["y"], np.arange(len(images))), classes
