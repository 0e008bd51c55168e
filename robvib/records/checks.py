"""Evaluates sanity checks on a model's records.

The checks are from Carlini et al. (2019), "On Evaluating Adversarial Robustness".
"""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from robvib import statistics
from robvib.records.accuracies import AccuracyResult, get_noise_tolerance
from robvib.records.images import split_by_class
from robvib.records.model_results import ModelResults
from robvib.records.outcomes import compute_worst_outcome
from robvib.records.record import SANITY_CHECKS_KIND, AttackRecord, MetricRecord


class CheckResult(NamedTuple):
    """The result of one check.

    The margin is in percentage points. It is negative if the check failed, and NaN if the check is
    undecided, in which case the last field gives the reason.
    """

    margin: float
    evidence: str
    undecided_reason: str = "not run"


@dataclass(frozen=True)
class SanityCheckAnalysis:
    """One model's results at one threat, with its accuracies keyed by attack name."""

    results: ModelResults
    record: MetricRecord
    accuracies: dict[str, AccuracyResult]

    @classmethod
    def from_results(
        cls, results: ModelResults, accuracies: list[AccuracyResult], norm: str, eps: float
    ) -> SanityCheckAnalysis | None:
        """Return None unless both the checks and the audit finished at this threat."""
        records = [r for r in results.select_records(MetricRecord) if r.kind == SANITY_CHECKS_KIND]
        finished = [record for record in records if not record.error]
        matching = [a for a in accuracies if (a.norm, a.eps) == (norm, eps)]
        by_attack = {a.attack: a for a in matching if a.image_count == results.data.n}
        is_complete = finished and {"audit", "worst"} <= by_attack.keys()
        return cls(results, finished[-1], by_attack) if is_complete else None

    def evaluate_checks(self) -> dict[str, CheckResult]:
        """Return each check's result, keyed by its title in the report."""
        return {
            "Transfer": self._check_weaker("transfer", "transfer attacks leave", "audit"),
            "Convergence": self._check_convergence(),
            "Random noise": self._check_weaker("noise", "random noise leaves"),
            "Black box": self._check_weaker("square", "the square search leaves"),
            "One step": self._check_weaker("fgsm", "FGSM leaves"),
            "Unlimited budget": self._check_unbounded_attack(),
            "Every class": self._check_every_class(),
        }

    @cached_property
    def accuracy_by_effort(self) -> dict[int, float]:
        """The accuracy in percent under all audits up to each `effort`."""
        worst = self.accuracies["worst"]
        records = _select_finished(self.results, "audit", worst.norm, worst.eps)
        efforts = {record: record.job.parameters.get("effort", 1) for record in records}
        return {
            max_effort: _compute_worst_accuracy([r for r in records if efforts[r] <= max_effort])
            for max_effort in sorted(set(efforts.values()))
        }

    @cached_property
    def accuracy_by_class(self) -> dict[str, statistics.Estimate]:
        """The worst-case accuracy in percent for each class name."""
        correct = self.accuracies["worst"].correct
        assert correct is not None
        by_class = split_by_class(self.results, correct)
        return {name: statistics.percent(values) for name, values in by_class.items()}

    def _check_weaker(self, attack: str, description: str, reference: str = "pgd") -> CheckResult:
        """`attack` has less information than the iterative `reference`, so should not beat it."""
        if attack not in self.accuracies:
            return CheckResult(np.nan, f"{attack} did not run")
        reference = reference if reference in self.accuracies else "audit"
        title = "PGD" if reference == "pgd" else "the audit"
        value, expected = self.accuracies[attack].value, self.accuracies[reference].value
        evidence = f"{description} {value:.2f}%, and {title} {expected:.2f}%"
        return CheckResult(value - expected + get_noise_tolerance(self.results.data.n), evidence)

    def _check_convergence(self) -> CheckResult:
        by_effort, tolerance = self.accuracy_by_effort, get_noise_tolerance(self.results.data.n)
        values = list(by_effort.values())
        margin = values[-1] - values[0] + tolerance if len(values) > 1 else np.nan
        steps = (f"{value:.2f}% at effort {effort}" for effort, value in by_effort.items())
        return CheckResult(margin, f"the audit leaves {', '.join(steps)}")

    def _check_unbounded_attack(self) -> CheckResult:
        (metric_value,) = self.record.figures
        value, count = metric_value.value or 0.0, metric_value.n
        # A stochastic model sometimes predicts the label by chance.
        tolerance = get_noise_tolerance(count) if self.results.model.draws else 0.0
        evidence = f"with every pixel free, the audit leaves {value:.2f}% of {count} images"
        return CheckResult(tolerance - value, evidence)

    def _check_every_class(self) -> CheckResult:
        """Fails if the upper bound of a class's accuracy is below half the overall accuracy."""
        overall, by_class = self.accuracies["worst"].value, self.accuracy_by_class
        # The least robust class. Ties go to the lowest upper bound, which has the most images.
        name = min(by_class, key=lambda name: by_class[name][::2])
        value, low, high = by_class[name]
        interval = f"{low:.2f} to {high:.2f}"
        evidence = f"class {name} keeps {value:.2f}% ({interval}), and all {overall:.2f}%"
        margin = min(estimate[2] for estimate in by_class.values()) - overall / 2
        is_undecided = margin >= 0 and value < overall / 2
        return CheckResult(np.nan if is_undecided else margin, evidence, "too few images")


def _compute_worst_accuracy(records: list[AttackRecord]) -> float:
    return 100 * float(compute_worst_outcome(records).mean(dtype=np.float64))


def _select_finished(
    results: ModelResults, attack: str, norm: str, eps: float
) -> list[AttackRecord]:
    records = results.select_attack_records(norm)
    matching = [
        record for record in records if (record.job.attack, record.job.eps) == (attack, eps)
    ]
    return [record for record in matching if not record.error and not record.is_partial]


def compute_transfer_accuracies(
    results: ModelResults, norm: str, eps: float
) -> dict[tuple[str, str], float]:
    """Return the accuracy in percent under transfer from each source model's (key, title)."""
    groups = defaultdict(list)
    for record in _select_finished(results, "transfer", norm, eps):
        parameters = record.job.parameters
        groups[parameters["source_key"], parameters["source"]].append(record)
    return {source: _compute_worst_accuracy(records) for source, records in groups.items()}
