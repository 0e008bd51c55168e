"""The interface that every threat model implements."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from torch import Tensor


class ThreatModel(ABC):
    """The set of inputs that an attacker may substitute for a clean image."""

    @property
    @abstractmethod
    def key(self) -> str:
        """The identifier in cache keys. It seeds attacks, so a new spelling changes results."""

    @abstractmethod
    def verify(self, x: Tensor, x_adv: Tensor) -> Tensor:
        """Return N booleans: whether each image of `x_adv` is a valid perturbation of `x`.

        Both are N x C x H x W. The check depends on neither the attack nor the model.
        """

    @abstractmethod
    def is_subset_of(self, other: ThreatModel, image_shape: Sequence[int]) -> bool:
        """Whether `other` permits every perturbation that this threat model permits.

        If so, an adversarial example under this threat model is also one under `other`.
        `image_shape` is (C, H, W). The result is False where inclusion cannot be proved.
        """
