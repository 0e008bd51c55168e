"""Adapts any model output to one tensor of shape (N, class_count)."""

from collections.abc import Iterator, Mapping
from dataclasses import is_dataclass
from itertools import permutations
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from robvib.models.tracing.bounds import compute_output_bounds
from robvib.utils.errors import RobvibError, format_error

# The keys, indices and attribute names that select one element of a nested output.
OutputPath = tuple[Any, ...]
MAX_FLOAT64_OFFSET = 1e3


class _OutputAdapter(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model, self.training = model, False
        self.draws = getattr(model, "draws", 1)


class _Part(_OutputAdapter):
    def __init__(self, model: nn.Module, route: OutputPath) -> None:
        super().__init__(model)
        self.route = route

    def forward(self, x: Tensor) -> Tensor:
        outputs = self.model(x)
        for key in self.route:
            outputs = _get_children(outputs)[key]
        return outputs


class _OneLogit(_OutputAdapter):
    def forward(self, x: Tensor) -> Tensor:
        return F.pad(self.model(x).reshape(-1, 1), (1, 0))


class _OneProbability(_OutputAdapter):
    def forward(self, x: Tensor) -> Tensor:
        second = self.model(x).reshape(-1, 1)
        return torch.cat([1 - second, second], 1)


class _Flattened(_OutputAdapter):
    def forward(self, x: Tensor) -> Tensor:
        return self.model(x).reshape(len(x), -1).float()


class _Centered(_OutputAdapter):
    """For float64 outputs with an offset, whose differences float32 would round away."""

    def forward(self, x: Tensor) -> Tensor:
        logits = self.model(x).reshape(len(x), -1)
        return (logits - logits.amax(1, keepdim=True)).float()


def call_model(model: nn.Module, x: Tensor) -> Any:
    """Return the outputs for a copy of `x`; any exception becomes a `RobvibError`."""
    try:
        return model(x.clone())
    except Exception as error:
        shape = " x ".join(map(str, x.shape[1:]))
        raise RobvibError(
            f"the model fails on float32 images of shape {shape}: {format_error(error)}"
        ) from error


def wrap_outputs(
    model: nn.Module, outputs: Any, x: Tensor, y: Tensor, class_count: int
) -> nn.Module:
    """Return `model`, wrapped unless its `outputs` for `x` have one column per class.

    The labels `y` and `class_count`, a lower bound, help to tell logits from other outputs.
    """
    if not isinstance(outputs, Tensor):
        path, outputs = _select_logits(outputs, y, class_count)
        model = _Part(model, path)
    class_axes = [size for size in outputs.shape[1:] if size > 1]
    if not (outputs.is_floating_point() or class_axes):
        raise RobvibError(f"the model returns {outputs.dtype} values, not logits")
    if outputs.dtype == torch.float64 and class_axes and outputs.amax().abs() > MAX_FLOAT64_OFFSET:
        model, outputs = _Centered(model), outputs.float()
    if len(class_axes) <= 1 and (outputs.ndim > 2 or not outputs.is_floating_point()):
        model, outputs = _Flattened(model), outputs.flatten(1).float()
    width = _count_columns(outputs, len(x))
    if not width or (width == 1 and class_count > 2):
        raise RobvibError(
            f"the model returns shape {tuple(outputs.shape)} for {len(x)} images; "
            "expected one logit for each class"
        )
    return model if width > 1 else _wrap_single_output(model, outputs, x)


def _get_children(value: Any) -> Mapping[Any, Any]:
    if isinstance(value, Mapping):
        return value
    if isinstance(value, tuple | list):
        return dict(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    if hasattr(value, "logits"):
        return {"logits": value.logits}
    return vars(value) if is_dataclass(value) or isinstance(value, SimpleNamespace) else {}


def iter_tensors(value: Any, path: OutputPath = ()) -> Iterator[tuple[OutputPath, Tensor]]:
    """Yield each tensor in a nested output with its path, or only those under "logits"."""
    if isinstance(value, Tensor):
        yield path, value
        return
    elements = _get_children(value)
    for key in ["logits"] if elements.get("logits") is not None else elements:
        yield from iter_tensors(elements[key], (*path, key))


def _count_columns(tensor: Tensor, image_count: int) -> int:
    """Return the number of values per image, or 0 if `tensor` cannot hold logits."""
    is_valid = tensor.is_floating_point() and tensor.ndim in (1, 2) and len(tensor) == image_count
    return tensor[0].numel() if is_valid else 0


def _select_logits(outputs: Any, y: Tensor, class_count: int) -> tuple[OutputPath, Tensor]:
    elements = dict(iter_tensors(outputs))
    if len(elements) == 1:
        return elements.popitem()
    widths = {path: _count_columns(tensor, len(y)) for path, tensor in elements.items()}
    # One column may be a single logit for two classes.
    widths, min_width = {p: 2 if w == 1 else w for p, w in widths.items()}, max(class_count, 2)
    paths = [path for path in elements if widths[path] >= min_width]
    softmaxes = {p for p, q in permutations(paths, 2) if _is_softmax_of(elements[p], elements[q])}
    paths = [path for path in paths if path not in softmaxes]
    if len(paths) > 1:
        matches = [path for path in paths if widths[path] == min_width]
        # If the labels lack some classes, only accuracy distinguishes logits from features.
        paths = matches or [p for p in paths if (elements[p].argmax(1) == y).float().mean() > 0.5]
    if len(paths) != 1:
        shapes = ", ".join(f"{list(p)} of shape {tuple(t.shape)}" for p, t in elements.items())
        raise RobvibError(
            f"cannot tell which part of the model's {type(outputs).__name__} holds the logits: it "
            f"has {shapes or 'no tensor'}; return only the logits, or a dict with the key 'logits'"
        )
    return paths[0], elements[paths[0]]


def _is_softmax_of(tensor: Tensor, other: Tensor) -> bool:
    is_comparable = tensor.shape == other.shape and tensor.dtype == other.dtype
    return is_comparable and torch.allclose(tensor, other.softmax(-1), atol=1e-6)


def _wrap_single_output(model: nn.Module, outputs: Tensor, x: Tensor) -> nn.Module:
    """Values in [0, 1] on some images prove nothing, so use the bounds of the model's trace."""
    bounds = compute_output_bounds(model, x[:2])
    if bounds and bounds[0] >= -1e-6 and bounds[1] <= 1 + 1e-6:
        return _OneProbability(model)
    # Neither a probability nor its logarithm takes both signs.
    low, high = bounds or (float(outputs.min()), float(outputs.max()))
    if low < 0 < high:
        return _OneLogit(model)
    raise RobvibError(
        "the model returns one number for each image, and robvib cannot tell whether it is a logit "
        "or a probability; return one logit for each class (for a logit z, cat([0 * z, z], 1))"
    )
