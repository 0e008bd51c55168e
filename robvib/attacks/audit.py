"""robvib's fixed-epsilon attack. `robvib.attacks.scheduling` describes the search."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from robvib.attacks.base import Attack, Proposal
from robvib.attacks.scheduling.config import SchedulerConfig
from robvib.attacks.scheduling.cost import observe_objective
from robvib.attacks.scheduling.fixed_epsilon_objective import FixedEpsilonObjective
from robvib.attacks.scheduling.search import extend_search, run_search
from robvib.attacks.session import get_session
from robvib.models.protocols import DifferentiableModel
from robvib.settings import Count, Settings
from robvib.threat import LpThreatModel


class EffortSettings(Settings):
    effort: Count = 1
    """A multiplier of the search's model passes. A higher one never raises the result."""


class Audit(Attack):
    """Adaptively scheduled gradient and black-box searches at each eps."""

    name, label, version = "audit", "Audit", 7
    is_ranking_attack = handles_gradient_masking = True
    Settings = EffortSettings
    scheduler_config = SchedulerConfig()

    def describe_parameters(self, parameters: dict[str, Any]) -> list[str]:
        effort = [f"effort {parameters['effort']}"] if parameters["effort"] > 1 else []
        return ["adaptively scheduled gradient and black-box searches", *effort]

    def sweep(
        self, model: DifferentiableModel, x: Tensor, y: Tensor, threats: list[LpThreatModel]
    ) -> Iterator[Proposal]:
        config, effort, session = self.scheduler_config, self.settings.effort, get_session()
        objective = FixedEpsilonObjective(model, x, y, threats[0], session)
        # The extended search uses a copy, so the search at the next eps is that of effort 1.
        extended = (
            objective if effort == 1 else FixedEpsilonObjective(model, x, y, threats[0], session)
        )
        # A resumed sweep yields these again, so they stay referenced for the journal.
        results = []
        for threat in threats:
            start_pass_count = session.pass_count
            objective.set_threat(threat)
            observe_objective(objective)
            flags = run_search(objective, config)
            if extended is not objective:
                extended.set_threat(threat)
                extended.merge_examples(objective)
                extended.mark_searched(len(x))
                observe_objective(extended)
                flags = extend_search(extended, config, flags, effort, start_pass_count)
            results.append(session.track_images(extended.x_adv))
            yield Proposal(results[-1].clone(), frozenset(flags))
