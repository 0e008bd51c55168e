"""The measurements for `--checks` (Carlini et al., 2019); `records.checks` interprets them."""

from dataclasses import replace
from typing import Any

from robvib import statistics
from robvib.attacks.audit import Audit
from robvib.evaluators.attack import AttackEvaluator
from robvib.evaluators.base import Evaluator, Measurement
from robvib.evaluators.context import EvaluationContext
from robvib.evaluators.verification import run_verified_attack
from robvib.records import Figure
from robvib.records.record import SANITY_CHECKS_KIND
from robvib.threat import LINF, LpThreatModel

CHECKED_ATTACKS = ("fgsm", "pgd", "noise", "square", "audit")
EFFORT_MULTIPLIERS = (2, 4)
UNBOUNDED_IMAGE_COUNT = 100


def build_extended_audits(audit: AttackEvaluator) -> list[AttackEvaluator]:
    """Return copies of `audit` with more effort, at its ranking threat only."""
    assert audit.ranking_threat is not None
    threat_defaults, effort = audit.attack.threat_defaults, audit.attack.settings.effort
    attacks = [Audit(threat_defaults, effort=factor * effort) for factor in EFFORT_MULTIPLIERS]
    return [replace(audit, attack=attack, threats=[audit.ranking_threat]) for attack in attacks]


class SanityChecks(Evaluator):
    """The accuracy under an unbounded attack."""

    name = SANITY_CHECKS_KIND

    def hash_inputs(self, context: EvaluationContext) -> Any:
        return context.query_parameters or None

    def measure(self, context: EvaluationContext) -> Measurement:
        model, sample = context.model, context.test[:UNBOUNDED_IMAGE_COUNT]
        x, y = sample.x.to(model.device), sample.y.to(model.device)
        clean_rate, threats = model.compute_correct_rate(x, y), [LpThreatModel(LINF, 1.0)]
        (outcome,) = run_verified_attack(model, Audit(), x, y, clean_rate, threats, "unlimited")
        estimate = statistics.percent(outcome.correct_rate.cpu().numpy())
        accuracy = Figure("accuracy_unlimited", *estimate, len(sample), "audit")
        return Measurement([accuracy])
