"""The unverified progress of a search on one gradient source, and the models that it runs on."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from robvib.models.batched import BatchedModel


class SearchModels(NamedTuple):
    """One gradient source at several precisions."""

    fast: BatchedModel
    """The default for descents; it may run in low precision."""
    precise: BatchedModel
    """Strict float32: it locates boundaries, and serves the images that `fast` cannot resolve."""
    get_smoothed: Callable[[BatchedModel], BatchedModel | None] = lambda _: None
    """Returns one of these models with smoothed ReLU gradients, or None if it has none."""
    float32: BatchedModel | None = None
    """A faster float32 copy that replaces `precise` in descents, but not in boundary searches."""


@dataclass
class SearchState:
    """Tensors for N images, and error bounds. Only the `SearchExecutor` that created it writes."""

    clean_margins: Tensor
    """(N, classes): the margins without a perturbation."""
    target_classes: Tensor
    """(N, columns): `UNTARGETED`, and then the image's target classes, easiest first."""
    pair_losses: Tensor
    """(N, columns): the lowest loss so far for each of `target_classes`."""
    best_points: Tensor
    """(N, C, H, W)."""
    best_losses: Tensor
    """(N,): the losses at `best_points`; verification corrects them."""
    has_gradient: Tensor
    """(N,): whether any descent had a nonzero gradient."""
    mean_margin_error: float
    """The mean rounding error in a margin of `SearchModels.fast`."""
    gap_error: float
    """The rounding error in a gap of `SearchModels.fast`."""
    loss_slack: float
    """The `loss_slack` of descents on `SearchModels.fast`."""
    negligible_gap: float
    """A change in a gap that is too small to justify another round."""
