"""The logit margin (Carlini and Wagner, 2017), which robvib's attacks minimize.

`logits` has shape (N, class_count), and `y` holds N class indices.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

# A class is an outlier if its gap to the top logit is this multiple of the next smaller gap.
OUTLIER_GAP_RATIO = 30


def is_correct(logits: Tensor, y: Tensor) -> Tensor:
    """Return an (N,) mask. A tie goes to the first class, but all-equal logits abstain."""
    return (logits.argmax(-1) == y) & (logits.amax(-1) > logits.amin(-1))


def compute_correct_rate(logits: Tensor, y: Tensor) -> Tensor:
    """Return (N,) fractions of correct passes, from `logits` of shape (passes, N, class_count)."""
    return is_correct(logits, y).float().mean(0)


def is_normalized(outputs: Tensor) -> bool:
    """Return whether each image's `outputs` sum to 1."""
    return bool(((outputs.flatten(1).sum(1) - 1).abs() < 1e-3).all())


def compute_class_margins(logits: Tensor, y: Tensor) -> Tensor:
    """Return the true class's logit minus each logit, with infinity in the true class's column."""
    label = y[:, None]
    return (logits.gather(1, label) - logits).scatter(1, label, math.inf)


def compute_margin(logits: Tensor, y: Tensor) -> Tensor:
    """Return (N,) true logits minus the largest other logit; negative if misclassified."""
    return compute_class_margins(logits, y).amin(1)


def compute_margin_with_tolerance(logits: Tensor, y: Tensor, rounding_error: float) -> Tensor:
    """Return margins that are negative only if no other summation order would change their sign.

    Adds `rounding_error`, in logit units, and half the floating-point spacing of the true logit.
    """
    spacing = torch.finfo(logits.dtype).eps * logits.gather(1, y[:, None])[:, 0].abs()
    return compute_margin(logits, y) + rounding_error + spacing.nan_to_num(0.0, 0.0) / 2


def select_competing_classes(logits: Tensor) -> Tensor | slice:
    """Return an index of the columns except those, such as masked outputs, far below all others.

    A scale or tolerance that included these would depend on values that affect no prediction.
    """
    logits = logits.detach().double().nan_to_num(0.0).clamp(-1e30, 1e30)
    gaps, order = (logits.amax(1, keepdim=True) - logits).mean(0).sort()
    is_jump = (gaps[2:] > OUTLIER_GAP_RATIO * gaps[1:-1]) & (gaps[1:-1] > 0)
    return order[: 2 + int(is_jump.nonzero()[0])] if is_jump.any() else slice(None)


def center_logits(logits: Tensor, classes: Tensor | slice) -> Tensor:
    """Return the columns `classes` in float64, relative to each image's top logit."""
    logits = logits.double().nan_to_num(0.0).clamp(-1e30, 1e30)
    return (logits - logits.amax(-1, keepdim=True))[..., classes]


@torch.enable_grad()
def compute_margin_gradient(model: Callable[[Tensor], Tensor], x: Tensor, y: Tensor) -> Tensor:
    """Return the gradient of `compute_margin` with respect to `x`; non-finite values become 0."""
    x = x.detach().requires_grad_()
    return torch.autograd.grad(compute_margin(model(x), y).sum(), x)[0].nan_to_num(0.0, 0.0, 0.0)
