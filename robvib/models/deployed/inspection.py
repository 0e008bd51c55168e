"""Detects, in few queries, whether a deployed function is random or depends on its batch."""

from collections.abc import Callable

import torch
from torch import Tensor

from robvib.models.margins import center_logits, select_competing_classes

type LogitsFunction = Callable[[Tensor], Tensor]

PROBE_COUNT = 4
BISECTION_STEPS = 12
# A fraction of the logits' range. Kernels that sum in another order differ by less.
ROUNDING_TOLERANCE = 1e-3


def are_logits_close(expected: Tensor, actual: Tensor) -> bool:
    classes = select_competing_classes(expected)
    expected, actual = center_logits(expected, classes), center_logits(actual, classes)
    return bool((expected - actual).abs().max() <= ROUNDING_TOLERANCE * -expected.min())


def has_only_decisions(logits: Tensor) -> bool:
    """Return whether centered `logits` are those of labels, which carry no margin."""
    return len(logits.unique()) <= 2


def select_probes(model: LogitsFunction, x: Tensor, logits: Tensor) -> Tensor:
    """Return a few inputs whose outputs would show noise. `logits` are those of the images `x`."""
    labels = logits.argmax(1)
    indices = (labels != labels.roll(1)).nonzero()[: min(PROBE_COUNT, len(x) // 2), 0]
    if not (has_only_decisions(logits) and len(indices)):
        return x[:PROBE_COUNT]
    # Noise changes a label only near the boundary, which lies between images of two classes.
    inside, outside = x[indices], x.roll(1, 0)[indices]
    for _ in range(BISECTION_STEPS):
        middle = (inside + outside) / 2
        is_inside = model(middle).argmax(1) == labels[indices]
        inside[is_inside], outside[~is_inside] = middle[is_inside], middle[~is_inside]
    return torch.cat([inside, outside])


def detect_variation(model: LogitsFunction, probes: Tensor) -> tuple[bool, bool]:
    """Return whether `model` is stochastic, and whether it is deterministic but batch-dependent."""
    expected = model(probes)
    if not are_logits_close(expected, model(probes)):
        return True, False
    return False, not are_logits_close(expected, torch.cat([model(x) for x in probes.split(1)]))
