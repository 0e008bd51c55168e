"""Converts the return value of a deployed function to logits that make the same decisions."""

from collections.abc import Mapping, Sequence
from enum import StrEnum
from typing import Any

import numpy as np
import torch

from robvib.utils.errors import RobvibError

# Rounded or float16 probabilities do not sum to exactly 1.
PROBABILITY_SUM_TOLERANCE = 0.02


class OutputFormat(StrEnum):
    LOGITS = "logits"
    PROBABILITIES = "probabilities"
    # Quantized, with an unknown scale.
    INTEGER_SCORES = "integer scores"
    BINARY_LOGIT = "a binary logit"
    BINARY_PROBABILITY = "a binary probability"
    LABELS = "labels"
    CLASS_NAMES = "class names"


def extract_array(outputs: Any, image_count: int) -> np.ndarray:
    """Return a copy of the array in `outputs`, with shape (image_count, columns)."""
    if isinstance(outputs, Mapping):
        outputs = [outputs["logits"]] if "logits" in outputs else list(outputs.values())
    # A list of one array is a runtime's list of outputs; a longer one may hold each image's row.
    if isinstance(outputs, list | tuple) and outputs:
        if len(outputs) == 1:
            outputs = outputs[0]
        elif any(np.ndim(each) > 1 and len(each) == image_count > 1 for each in outputs):
            raise RobvibError(
                f"the function returns {len(outputs)} arrays; return only the scores or the labels"
            )
    if isinstance(outputs, torch.Tensor):
        outputs = (outputs.double() if outputs.is_floating_point() else outputs).numpy(force=True)
    array = np.array(outputs)
    if array.dtype.kind == "O" and all(isinstance(value, str) for value in array.flat):
        array = array.astype(str)
    if array.dtype.kind not in "biufSUT":
        raise RobvibError(
            f"the function returns a {type(outputs).__name__}; expected scores or labels"
        )
    # `squeeze()` also removes a batch axis of size 1.
    shape = (1, *array.shape) if image_count == 1 else array.shape
    if shape[:1] != (image_count,) or not array.size or sum(size > 1 for size in shape[1:]) > 1:
        raise RobvibError(
            f"the function returns shape {array.shape} for {image_count} images; expected one "
            "label, or one score for each class, for each image"
        )
    return array.reshape(image_count, -1)


def detect_format(array: np.ndarray, class_names: Sequence[str]) -> OutputFormat:
    """Return the format of `array`, a result of `extract_array` for data with `class_names`."""
    if array.dtype.kind in "SUT":
        if array.shape[1] > 1 or not np.isin(array.astype(str), class_names).any():
            raise RobvibError(
                f"the function returns text such as {str(array.astype(str)[0, 0])!r}; expected one "
                f"of the data's class names, such as {class_names[0]!r}, or an index for each image"
            )
        return OutputFormat.CLASS_NAMES
    values, is_float = _require_finite(array), array.dtype.kind == "f"
    if array.shape[1] > 1:
        if (values >= 0).all() and (abs(values.sum(1) - 1) < PROBABILITY_SUM_TOLERANCE).all():
            return OutputFormat.PROBABILITIES
        return OutputFormat.LOGITS if is_float else OutputFormat.INTEGER_SCORES
    # The label -1 rejects an image, unless the labels are -1 and 1. Wider 8-bit values are scores.
    is_index = values.min() >= -(0 in values) and (array.itemsize > 1 or values.max() <= 1)
    if len(class_names) > 2 or (is_index and not is_float):
        return OutputFormat.LABELS
    if values.min() >= 0 and values.max() <= 1:
        return OutputFormat.BINARY_PROBABILITY
    # Neither a probability nor its logarithm takes both signs.
    if values.min() < 0 < values.max():
        return OutputFormat.BINARY_LOGIT
    raise RobvibError(
        f"the function returns one number from {values.min():g} to {values.max():g} for each "
        "image, which may be a logit or a scaled probability; return one score for each class"
    )


def convert_to_logits(
    array: np.ndarray, output_format: OutputFormat, class_names: Sequence[str]
) -> torch.Tensor:
    """Return (N, classes) float32 logits. A label that is no class gives equal ones: abstention."""
    values = array.astype(str) if array.dtype.kind in "SUT" else _require_finite(array)
    match output_format:
        case OutputFormat.CLASS_NAMES:
            values = _compute_log(values == np.array(class_names))
        case OutputFormat.LABELS:
            if (values != values.round()).any():
                raise RobvibError(
                    f"the function returns one fractional number for each image; expected a label, "
                    f"or one score for each of the {len(class_names)} classes"
                )
            values = _compute_log(values == np.arange(len(class_names)))
        case OutputFormat.BINARY_LOGIT:
            values = np.hstack([np.zeros_like(values), values])
        case OutputFormat.BINARY_PROBABILITY:
            values = _compute_log(np.hstack([1 - values, values]))
        case OutputFormat.PROBABILITIES:
            values = _compute_log(values)
    # Centered in float64, so that rounding to float32 keeps the largest score the largest.
    return torch.from_numpy(values - values.max(1, keepdims=True)).float()


def _require_finite(array: np.ndarray) -> np.ndarray:
    """Return `array` in float64. Minus infinity is a valid log-probability."""
    values = array.astype(np.float64)
    if not (values < np.inf).all():
        raise RobvibError("the function returns NaN or infinite scores")
    return values.clip(min=-1e30)


def _compute_log(probabilities: np.ndarray) -> np.ndarray:
    if (probabilities < 0).any():
        raise RobvibError(
            "the function's first scores were probabilities, but a later one is outside [0, 1]; "
            "return one logit for each class"
        )
    return np.log(probabilities.astype(np.float64) + np.finfo(np.float32).tiny)
