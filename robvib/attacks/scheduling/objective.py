"""The interface of an attack objective: everything that differs between the two searches."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import ClassVar

import torch
from torch import Tensor

from robvib.attacks.optimizers.problems import NormBallProblem
from robvib.attacks.scheduling.config import SchedulerConfig
from robvib.attacks.scheduling.state import SearchModels, SearchState
from robvib.attacks.session import SearchProgress, SearchSession
from robvib.models.batched import BatchedModel
from robvib.models.gradients.sources import GradientSource
from robvib.models.protocols import DifferentiableModel
from robvib.threat import LpThreatModel, Norm


class AttackObjective(ABC):
    """Defines the loss, and owns the best points that the evaluated model has verified.

    `x` is (N, C, H, W) and `y` is (N,). In the methods, `indices` selects M of the N images, and
    every other tensor argument or result has one entry for each of those.
    """

    TYPICAL_PASSES_PER_IMAGE: ClassVar[int]
    x_adv: Tensor
    """(N, C, H, W): the best verified point of each image, initially the image itself."""
    active_mask: Tensor
    """(N,): the images that are still being attacked."""
    robust_mask: Tensor
    """(N,): the images without a verified adversarial example."""
    radius: Tensor
    """(N,): the radius at which each image's next descent starts."""
    eps: float
    """A typical radius, which the precision of the search models must resolve."""

    def __init__(
        self,
        model: DifferentiableModel,
        x: Tensor,
        y: Tensor,
        norm: Norm,
        session: SearchSession | None,
    ) -> None:
        self.model, self.x, self.y, self.norm = model, x, y, norm
        self.session, self.indices = session or SearchSession(), torch.arange(len(x)).to(y)
        self.x_adv, self.searched_count = self.session.track_images(x), 0

    @property
    def threat(self) -> LpThreatModel:
        return LpThreatModel(self.norm, self.eps)

    def run_operation(self, compute: Callable[[], Sequence[Tensor]]) -> Sequence[Tensor]:
        """Call `compute` through the journal. Every model pass of a search belongs in one."""
        return self.session.run_operation(compute, self.x.device)

    def _write_examples(self, indices: Tensor, points: Tensor) -> None:
        self.session.write_images(self.x_adv, indices, points)

    def mark_searched(self, image_count: int) -> None:
        """Report that the first `image_count` images have had a short search."""
        self.searched_count = max(self.searched_count, image_count)

    @abstractmethod
    def get_progress(self, expected_pass_count: int) -> SearchProgress: ...

    @abstractmethod
    def create_problem(self, indices: Tensor, clean_margins: Tensor) -> NormBallProblem:
        """Return the problem for one optimizer call. `clean_margins` is (M, classes)."""

    @abstractmethod
    def compute_gaps(self, losses: Tensor, indices: Tensor) -> Tensor:
        """Return how far `losses` must fall to improve the verified results."""

    @abstractmethod
    def verify_points(
        self, indices: Tensor, points: Tensor, precise: BatchedModel, clean_margins: Tensor
    ) -> Tensor:
        """Keep the `points` that improve `x_adv`, and return their losses on `precise`.

        If `precise` is the reference model, the losses are those of `x_adv`.
        `clean_margins` is (M,).
        """

    @abstractmethod
    def copy_progress(self) -> Tensor:
        """Return the baseline for a later `compute_gain`."""

    @abstractmethod
    def compute_gain(self, baseline: Tensor) -> float:
        """Return the decrease in robust accuracy since `baseline`, in images."""

    @abstractmethod
    def select_models(self, source: GradientSource) -> SearchModels:
        """Return the copies of `source` whose precision is sufficient for this objective."""

    @abstractmethod
    def select_margin_models(self, models: SearchModels) -> tuple[BatchedModel, BatchedModel]:
        """Return `fast` and `precise`, with the one that computes the clean margins first."""

    @abstractmethod
    def compute_tolerances(
        self, margin_errors: Tensor, median_margin: float, config: SchedulerConfig
    ) -> tuple[float, float, float]:
        """Return `gap_error`, `loss_slack` and `negligible_gap` of a new `SearchState`.

        `margin_errors` are the absolute errors of the fast model on a sample of clean images.
        """

    @abstractmethod
    def needs_float32(
        self, state: SearchState, indices: Tensor, is_restart: bool, config: SchedulerConfig
    ) -> Tensor:
        """Return a mask of the images on which rounding errors could decide a descent's result."""

    @abstractmethod
    def needs_verification(self, state: SearchState, indices: Tensor) -> Tensor:
        """Return a mask of the images whose best point may improve the verified result."""

    @abstractmethod
    def compute_total_decrease(self, state: SearchState, indices: Tensor) -> Tensor | float:
        """Return the scale of all progress on these images, as a sum of gap decreases."""

    @abstractmethod
    def is_black_box_productive(
        self, gain: float, gaps: Tensor, decreases: Tensor, config: SchedulerConfig
    ) -> bool:
        """Return whether a round of queries with this `gain` justifies another.

        `gaps` and their `decreases` in the round are those of the images without usable gradients.
        """
