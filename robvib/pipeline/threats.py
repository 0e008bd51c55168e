"""Selects the threat models at which each attack is evaluated."""

from math import prod
from typing import Any

from robvib.attacks.base import Attack, MinimizationAttack
from robvib.evaluators.attack import AttackEvaluator
from robvib.pipeline.plan import Plan
from robvib.threat import L2, LINF, LpThreatModel, get_norm
from robvib.utils.errors import RobvibError
from robvib.utils.notation import as_list

MAX_EPS_COUNT = 100


def parse_threats(norm: str, eps: Any) -> list[LpThreatModel]:
    """Parse `eps`, a number, a list or comma-separated text, into distinct, ascending threats."""
    values = as_list(eps)
    if len(values) > MAX_EPS_COUNT:
        raise RobvibError(f"got {len(values)} values of eps; the limit is {MAX_EPS_COUNT}")
    return sorted({LpThreatModel.parse(norm, value) for value in values})


def select_ranking_threat(
    plan: Plan, norm: str, threats: list[LpThreatModel]
) -> LpThreatModel | None:
    """Return the data set's standard threat, unless `threats` omit it, and else their largest."""
    defaults = plan.dataset.threat_defaults
    if defaults and norm in defaults.standard:
        standard_threat = LpThreatModel(get_norm(norm), defaults.standard[norm])
        if standard_threat in threats or not threats:
            return standard_threat
    return max(threats, default=None)


def build_attack_evaluator(plan: Plan, attack: Attack) -> AttackEvaluator | None:
    """Pair `attack` with the plan's requested threats, or else with the data set's defaults.

    If the attack does not support the norm or has no eps, return None for a default attack, and
    raise `RobvibError` for a requested one.
    """
    norm, defaults = get_norm(attack.norm or plan.norm), plan.dataset.threat_defaults
    threats = plan.requested_threats.get(norm, [])
    if defaults and norm in defaults.standard:
        if not threats:
            is_sweep = attack.sweeps_by_default
            eps_values = defaults.sweep[norm] if is_sweep else [defaults.standard[norm]]
            threats = [LpThreatModel(norm, eps) for eps in eps_values]
    elif not threats and (plan.norm, norm) == (LINF, L2) and plan.requested_threats[LINF]:
        # Approximately the ratio of the standard L2 and Linf eps on both MNIST and CIFAR.
        eps = plan.requested_threats[LINF][-1].eps * prod(plan.test.shape) ** 0.5 / 4
        threats = [LpThreatModel(norm, float(f"{eps:.2g}"))]
    if norm not in attack.norms or not (threats or isinstance(attack, MinimizationAttack)):
        if attack.name not in plan.requested_attacks:
            return None
        if norm not in attack.norms:
            supported = " and ".join(attack.norms)
            raise RobvibError(f"{attack.name} does not support {norm}, only {supported}")
        raise RobvibError(
            f"{plan.dataset.name} has no standard {norm} eps for {attack.name}; give one "
            "with --eps, or use --attacks curve, which needs none"
        )
    ranking_threat = select_ranking_threat(plan, norm, threats)
    if isinstance(attack, MinimizationAttack) and attack.is_ranking_attack:
        # A curve is ranked by its median distance; the audit ranks at a fixed eps.
        ranking_threat = None
    return AttackEvaluator(attack, norm, threats, ranking_threat)
