"""The L2 norm: the Euclidean length of a perturbation."""

from collections.abc import Callable

from torch import Tensor

from robvib.threat.norm import Norm, Radius


class L2Norm(Norm):
    order, dual_order = 2, 2

    def get_steepest_direction(self, gradient: Tensor) -> Tensor:
        # Dividing by the largest element first prevents underflow when tiny gradients are squared.
        gradient = gradient / gradient.abs().amax((1, 2, 3), keepdim=True).clamp_min(1e-38)
        return gradient / self.compute_norm(gradient).clamp_min(1e-12)

    def build_projector(self, eps: Radius, x: Tensor) -> Callable[[Tensor], Tensor]:
        def project(candidate: Tensor) -> Tensor:
            delta = candidate.clamp(0, 1) - x
            return (
                x + delta * (eps / self.compute_norm(delta).clamp_min(1e-12)).clamp(max=1)
            ).clamp(0, 1)

        return project
