"""robvib's minimum-norm attack. `robvib.attacks.scheduling` describes the search."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from robvib.attacks.audit import Audit, EffortSettings
from robvib.attacks.base import MinimizationAttack, Proposal
from robvib.attacks.scheduling.config import SchedulerConfig
from robvib.attacks.scheduling.cost import observe_objective
from robvib.attacks.scheduling.minimum_norm_objective import MinimumNormObjective
from robvib.attacks.scheduling.search import extend_search, run_search
from robvib.attacks.session import get_session
from robvib.data import Split
from robvib.models.evaluated import EvaluatedModel
from robvib.models.protocols import DifferentiableModel
from robvib.threat import LpThreatModel, Norm

# A stochastic model's epsilon grid is at these quantiles of its distances with noise disabled.
GRID_QUANTILES = (0.1, 0.3, 0.45, 0.55, 0.7, 0.9)
GRID_IMAGE_COUNT = 128


class Curve(MinimizationAttack):
    """Each image's minimum perturbation distance, and so the accuracy at every eps."""

    name, label, version = "curve", "Curve", 7
    is_ranking_attack = handles_gradient_masking = True
    Settings = EffortSettings
    scheduler_config = SchedulerConfig()

    def describe_parameters(self, parameters: dict[str, Any]) -> list[str]:
        effort = [f"effort {parameters['effort']}"] if parameters["effort"] > 1 else []
        return ["a minimum-norm search for each image", *effort]

    def minimize_distance(
        self, model: DifferentiableModel, x: Tensor, y: Tensor, norm: Norm
    ) -> Proposal:
        config, session = self.scheduler_config, get_session()
        objective = MinimumNormObjective(model, x, y, norm, session=session)
        observe_objective(objective)
        flags = run_search(objective, config)
        flags = extend_search(objective, config, flags, self.settings.effort, 0)
        return Proposal(
            session.track_images(objective.x_adv), frozenset(flags), slack=objective.slack
        )

    def sweep(
        self, model: EvaluatedModel, x: Tensor, y: Tensor, threats: list[LpThreatModel]
    ) -> Iterator[Proposal]:
        if math.isinf(threats[0].eps):
            return super().sweep(model, x, y, threats)
        audit = Audit(**self.settings.model_dump())
        audit.scheduler_config = self.scheduler_config
        return audit.sweep(model, x, y, threats)

    def select_epsilon_grid(
        self, model: DifferentiableModel, data: Split, norm: Norm
    ) -> list[float]:
        sample = data.chunks(GRID_IMAGE_COUNT)[0]
        deterministic = model.build_deterministic_model(sample)
        x, y = sample.x.to(model.device), sample.y.to(model.device)
        distances = torch.zeros(len(x), device=x.device)
        is_correct = deterministic.compute_logits(x).argmax(1) == y
        if is_correct.any():
            objective = MinimumNormObjective(deterministic, x[is_correct], y[is_correct], norm)
            if not deterministic.is_stochastic:
                run_search(objective, self.scheduler_config)
            # If the noise cannot be disabled, the grid spans the linearized distance.
            factors = 8 ** torch.linspace(-1, 1, len(objective.x), device=x.device)
            estimates = objective.radius * factors
            distances[is_correct] = estimates.where(objective.robust_mask, objective.distances)
        epsilons = distances.quantile(x.new_tensor(GRID_QUANTILES)).tolist()
        epsilons.append(min(1.5 * float(distances.max()), norm.get_max_distance(x)))
        return sorted({float(f"{eps:.3g}") for eps in epsilons if eps > 0})
