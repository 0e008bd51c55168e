"""Two attacks that use no gradient. If either is stronger than PGD, the gradients are masked."""

from typing import Any

import torch
from torch import Tensor

from robvib.attacks.base import Attack, Proposal
from robvib.attacks.black_box.square import add_random_stripes, run_square_search
from robvib.attacks.scheduling.fixed_epsilon_objective import FixedEpsilonObjective
from robvib.models.margins import compute_margin
from robvib.models.protocols import DifferentiableModel
from robvib.settings import Count, Settings
from robvib.threat import LpThreatModel, broadcast_per_image
from robvib.utils.progress import track_progress

# Images with a verified adversarial example leave the search after each round.
QUERIES_PER_ROUND = 50


class _RandomSearch(Attack):
    def describe_parameters(self, parameters: dict[str, Any]) -> list[str]:
        return [f"{parameters['queries']} queries"]

    def search(
        self, model: DifferentiableModel, x: Tensor, y: Tensor, threat: LpThreatModel
    ) -> Proposal:
        objective, total = FixedEpsilonObjective(model, x, y, threat), self.settings.queries
        points = self.create_start_points(objective)
        for offset in track_progress(range(0, total, QUERIES_PER_ROUND), self.name, "round"):
            query_count = min(QUERIES_PER_ROUND, total - offset)

            def run_batch(indices: Tensor, query_count: int = query_count) -> Tensor:
                return self.run_queries(objective, indices, points[indices], query_count)

            if len(indices := objective.active_mask.nonzero()[:, 0]):
                points[indices] = model.reference_model.map_batches(run_batch, indices)
                objective.update_best(indices, points[indices])
        return Proposal(objective.x_adv)

    def create_start_points(self, objective: FixedEpsilonObjective) -> Tensor:
        """Return the initial point of each of the objective's images."""
        return objective.x.clone()

    def run_queries(
        self, objective: FixedEpsilonObjective, indices: Tensor, points: Tensor, query_count: int
    ) -> Tensor:
        """Return the best points after `query_count` more queries for the images `indices`."""
        raise NotImplementedError


class Noise(_RandomSearch):
    """The lowest-margin point among random perturbations of norm eps."""

    name, label = "noise", "Noise"

    class Settings(Settings):
        queries: Count = 100
        """Random points for each image."""

    @torch.no_grad()
    def run_queries(
        self, objective: FixedEpsilonObjective, indices: Tensor, points: Tensor, query_count: int
    ) -> Tensor:
        x, y, threat = objective.x[indices], objective.y[indices], objective.threat
        model, project = objective.model.reference_model, threat.build_projector(x)
        best_margins = compute_margin(model(points), y)
        for _ in range(query_count):
            candidates = project(
                x + threat.eps * threat.norm.get_steepest_direction(torch.randn_like(x))
            )
            margins = compute_margin(model(candidates), y)
            points = candidates.where(broadcast_per_image(margins <= best_margins), points)
            best_margins = best_margins.fmin(margins)
        return points


class Square(_RandomSearch):
    """A random search over squares (after Andriushchenko et al., 2020)."""

    name, label = "square", "Square"

    class Settings(Settings):
        queries: Count = 500
        """Queries for each image."""

    def create_start_points(self, objective: FixedEpsilonObjective) -> Tensor:
        return add_random_stripes(objective.x, objective.radius)

    def run_queries(
        self, objective: FixedEpsilonObjective, indices: Tensor, points: Tensor, query_count: int
    ) -> Tensor:
        model, problem = objective.model.reference_model, objective.create_problem(indices)
        return run_square_search(model, problem, points, query_count).points
