"""Adversarial examples generated on a source model and evaluated on another."""

from typing import Any

import torch
from torch import Tensor

from robvib.attacks.base import Attack, Proposal
from robvib.attacks.optimizers.descent import run_descent
from robvib.attacks.optimizers.presets import OptimizerConfig
from robvib.attacks.scheduling.fixed_epsilon_objective import FixedEpsilonObjective
from robvib.models.margins import compute_class_margins
from robvib.models.protocols import DifferentiableModel, Model
from robvib.records import ModelInfo
from robvib.threat import LpThreatModel
from robvib.utils.errors import NotApplicable
from robvib.utils.seeding import fork_seeded_rng

STEP_COUNT = 30
# Momentum and noise reduce overfitting to the source model (Dong et al., 2018).
OPTIMIZER = OptimizerConfig(0.5, momentum=0.9, noise_scale=0.5, temperature=0.5)


class Transfer(Attack):
    """Continues past the source's decision boundary, since points near it rarely transfer."""

    name, label = "transfer", "Transfer"
    # Every model then receives the same images, whichever it classifies correctly.
    attacks_misclassified = True

    def __init__(self, source: DifferentiableModel, info: ModelInfo, display_name: str) -> None:
        """`info` describes the `source` model, and `display_name` is its name in tables."""
        super().__init__()
        self.source, self.source_key, self.source_name = source, info.key, display_name
        # The last chunk and its adversarial examples, cached for the next evaluated model.
        self._x: Tensor | None = None
        self._x_adv: dict[LpThreatModel, Tensor] = {}

    def get_parameters(self, model: Model, threat: LpThreatModel) -> dict[str, Any]:
        return {"source": self.source_name, "source_key": self.source_key, "steps": STEP_COUNT}

    def describe_parameters(self, parameters: dict[str, Any]) -> list[str]:
        return [f"{parameters['steps']} steps with momentum on each other model"]

    def search(self, model: Model, x: Tensor, y: Tensor, threat: LpThreatModel) -> Proposal:
        if x.shape[1:] != self.source.input_shape:
            raise NotApplicable(f"{self.source_name} takes images of another size")
        if self._x is None or not torch.equal(self._x, x):
            self._x, self._x_adv = x, {}
        if threat not in self._x_adv:
            with fork_seeded_rng("transfer", threat.eps):
                self._x_adv[threat] = self._attack_source(x, y, threat)
        return Proposal(self._x_adv[threat])

    def _attack_source(self, x: Tensor, y: Tensor, threat: LpThreatModel) -> Tensor:
        model = self.source.best_gradient_source.select_precision(threat)
        if not model.is_differentiable:
            raise NotApplicable(f"{self.source_name} gives no gradient")
        model = self.source.build_eot_model(model)
        objective = FixedEpsilonObjective(self.source, x, y, threat)

        def attack_batch(indices: Tensor) -> Tensor:
            clean_margins = compute_class_margins(model.compute_logits(x[indices]), y[indices])
            problem = objective.create_problem(indices, clean_margins)
            return run_descent(model, problem, x[indices], OPTIMIZER, STEP_COUNT).points

        indices = torch.arange(len(x), device=x.device)
        return model.map_batches(attack_batch, indices, label=f"transfer from {self.source_name}")
