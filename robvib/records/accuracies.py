"""A model's accuracy for each attack and threat, the worst case, and the flags that they imply."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from robvib import statistics
from robvib.records import outcomes
from robvib.records.flags import (
    CURVE_ONLY,
    NO_SURROGATE_FLAGS,
    PARTIAL,
    WARNING_FLAGS,
    WEAKLY_EVALUATED,
)
from robvib.records.model_results import ModelResults
from robvib.records.record import AttackRecord, FixedEpsilonRecord, MinimumNormRecord
from robvib.utils.registry import ATTACKS

# Both are in percentage points.
NOISE_POINTS = 1.0
PGD_GAP_POINTS = 2.0
PENDING_NOTE = "the run stopped before this was measured"


@dataclass(eq=False)
class AccuracyResult:
    """One model's accuracy under one attack at one threat.

    `correct` has shape (n,), where n is below the test set's size only with the flag `partial`.
    It is None if the attack failed, is not applicable or is pending.
    """

    attack: str
    norm: str
    eps: float
    correct: np.ndarray | None
    flags: set[str] = field(default_factory=set)
    note: str = ""
    is_ranking_threat: bool = False
    seed: int = 0

    @cached_property
    def value(self) -> float:
        """The accuracy in percent, or NaN."""
        return np.nan if self.correct is None else 100 * float(self.correct.mean(dtype=np.float64))

    @property
    def is_applicable(self) -> bool:
        return "not_applicable" not in self.flags

    @property
    def image_count(self) -> int:
        return 0 if self.correct is None else len(self.correct)

    @property
    def is_pending(self) -> bool:
        """Whether the run stopped before there was any outcome."""
        return self.note == PENDING_NOTE

    @property
    def estimate(self) -> statistics.Estimate:
        return (np.nan,) * 3 if self.correct is None else statistics.percent(self.correct)


def _build_pending_accuracy(attack: str, norm: str, eps: float) -> AccuracyResult:
    return AccuracyResult(attack, norm, eps, None, {PARTIAL}, PENDING_NOTE)


def get_noise_tolerance(image_count: int) -> float:
    """Return the accuracy difference that random starts explain: one point, or two images."""
    return max(NOISE_POINTS, 200 / image_count)


def compute_accuracies(
    results: ModelResults, extra_threats: Collection[tuple[str, float]] = ()
) -> list[AccuracyResult]:
    """Return the clean accuracy and then, for each threat, each attack's accuracy and "worst".

    Minimum-norm records are also evaluated at the (norm, eps) pairs in `extra_threats`.
    """
    if results.clean_record is not None:
        clean = AccuracyResult("clean", "", 0.0, results.clean_record.arrays["correct"])
    elif results.is_partial:
        clean = _build_pending_accuracy("clean", "", 0.0)
    else:
        return []
    clean.flags |= results.diagnostic_flags
    tolerance = get_noise_tolerance(results.data.n)

    def get_comparable_value(accuracy: AccuracyResult) -> float:
        """Values on other images, or of unfinished searches, say nothing about an attack."""
        is_unfinished = PARTIAL in accuracy.flags and accuracy.attack != "worst"
        return np.nan if is_unfinished or accuracy.image_count < results.data.n else accuracy.value

    accuracies = [clean]
    lowest: dict[tuple[str, str], float] = {}
    for (norm, eps), records in sorted(_group_by_threat(results, extra_threats).items()):
        by_attack = {
            name: _merge_attack_runs(
                results, [r for r in records if r.job.attack == name], eps, clean
            )
            for name in sorted({record.job.attack for record in records}, key=get_attack_sort_key)
        }
        measured = outcomes.select_with_outcomes(records)
        ranking_records = [record for record in measured if record.details.is_ranking_attack]
        worst = AccuracyResult("worst", norm, eps, None)
        failed = [name for name, accuracy in by_attack.items() if "failed" in accuracy.flags]
        if not any(accuracy.is_applicable for accuracy in by_attack.values()):
            worst.flags, worst.note = {"not_applicable"}, next(iter(by_attack.values())).note
        elif failed and not ranking_records:
            worst.flags, worst.note = {"failed"}, f"{', '.join(failed)} failed"
        elif not measured:
            worst = _build_pending_accuracy("worst", norm, eps)
        else:
            ranking_count = outcomes.count_covered_images(ranking_records)
            worst.correct = _compute_worst_case(results, norm, eps, ranking_count)
        # An attack at any epsilon could still lower the worst case.
        worst.flags |= results.get_partial_flags(results.select_attack_records(norm))
        worst.is_ranking_threat = any(_is_ranked_at(record, eps) for record in records)

        values = {name: get_comparable_value(accuracy) for name, accuracy in by_attack.items()}
        for name, accuracy in by_attack.items():
            if values[name] > lowest.get((name, norm), np.inf) + tolerance:
                accuracy.flags.add("rises_with_eps")
            lowest[name, norm] = np.fmin(values[name], lowest.get((name, norm), np.inf))
        if pgd := by_attack.get("pgd"):
            if values.get("fgsm", np.nan) + tolerance < values["pgd"]:
                pgd.flags.add("one_step_stronger")
            if values["pgd"] - get_comparable_value(worst) > max(PGD_GAP_POINTS, tolerance):
                pgd.flags.add("pgd_overrates")
        # A curve's flags do not affect the worst case if a ranking attack ran at this epsilon.
        is_rankable, curves = _find_ranking_searches(worst, ranking_records)
        sources = by_attack.keys() - curves if is_rankable else by_attack.keys()
        inherited = {flag for name in sources for flag in by_attack[name].flags}
        worst.flags |= inherited - {"failed", "not_applicable"} - _get_cleared_flags(worst, records)
        for accuracy in (*by_attack.values(), worst):
            accuracy.flags |= set(results.model.flags)
            is_rankable, curves = _find_ranking_searches(accuracy, ranking_records)
            if accuracy.is_applicable and not accuracy.is_pending and not is_rankable:
                is_from_curve = curves and accuracy.attack in {*curves, "worst"}
                accuracy.flags.add(CURVE_ONLY if is_from_curve else WEAKLY_EVALUATED)
            accuracies.append(accuracy)
    for accuracy in accuracies:
        accuracy.seed = results.model.seed
    return accuracies


def _find_ranking_searches(
    accuracy: AccuracyResult, ranking_records: list[AttackRecord]
) -> tuple[bool, set[str]]:
    """Of the searches on all images of `accuracy`: whether one had a fixed eps, and the curves."""
    records = [record for record in ranking_records if record.image_count >= accuracy.image_count]
    curves = {record.job.attack for record in records if isinstance(record, MinimumNormRecord)}
    return any(isinstance(record, FixedEpsilonRecord) for record in records), curves


def get_attack_sort_key(attack: str) -> tuple[int, str]:
    """Order built-in attacks as the registry does, then other attacks by name, then "worst"."""
    known = list(ATTACKS.built_in)
    return (known.index(attack) if attack in known else len(known) + (attack == "worst")), attack


def _group_by_threat(
    results: ModelResults, extra_threats: Collection[tuple[str, float]]
) -> dict[tuple[str, float], list[AttackRecord]]:
    """A minimum-norm record appears at several threats, each time with that `correct` array."""
    by_threat: dict[tuple[str, float], list[AttackRecord]] = defaultdict(list)
    for record in results.select_records(FixedEpsilonRecord):
        by_threat[record.job.norm, record.job.eps].append(record)
    threats = [*by_threat, *extra_threats]
    for curve in results.select_records(MinimumNormRecord):
        norm = curve.job.norm
        epsilons = [eps for n, eps in threats if n == norm and curve.details.is_ranking_attack]
        for eps in {*(curve.job.sweep or ()), *epsilons}:
            arrays = {"correct": curve.arrays["distance"] > eps} if curve.image_count else {}
            by_threat[norm, eps].append(replace(curve, arrays=arrays))
    return by_threat


def _is_ranked_at(record: AttackRecord, eps: float) -> bool:
    if isinstance(record, FixedEpsilonRecord):
        return record.details.is_ranking_threat
    return isinstance(record, MinimumNormRecord) and record.details.ranking_eps == eps


def _compute_worst_case(
    results: ModelResults, norm: str, eps: float, ranking_count: int
) -> np.ndarray:
    """An adversarial example for a smaller epsilon is valid for `eps` too."""
    records = outcomes.select_with_outcomes(results.select_attack_records(norm))
    clean = results.clean_record
    if results.model.draws:
        records = [record for record in records if record.is_within(eps)]
        correct = outcomes.compute_worst_outcome([clean, *records] if clean else records)
    else:
        correct = outcomes.compute_min_distances(records) > eps
        correct = clean.arrays["correct"][: len(correct)] * correct if clean else correct
    prefixes = (correct[:count] for count in outcomes.list_image_counts(records, ranking_count))
    return min(prefixes, key=np.mean)


def _get_cleared_flags(worst: AccuracyResult, records: list[AttackRecord]) -> set[str]:
    """Return the warning flags of single attacks that do not affect the worst case."""
    audits = [r for r in records if isinstance(r, FixedEpsilonRecord) and r.details.uses_bpda]
    cleared = {"masked", *NO_SURROGATE_FLAGS} if any(map(outcomes.is_reliable, audits)) else set()
    return cleared | (WARNING_FLAGS - NO_SURROGATE_FLAGS if worst.value == 0 else set())


def _merge_attack_runs(
    results: ModelResults, records: list[AttackRecord], eps: float, clean: AccuracyResult
) -> AccuracyResult:
    """Take the per-image worst case of one attack's runs, so that no run raises the accuracy."""
    attack, norm = records[0].job.attack, records[0].job.norm
    if not (measured := outcomes.select_with_outcomes(records)):
        return AccuracyResult(attack, norm, eps, None, *describe_missing_outcomes(records))
    note = f"worst of {len(measured)} runs" if len(measured) > 1 else ""
    correct = outcomes.compute_worst_outcome(measured)
    flags = outcomes.merge_flags(measured) | results.get_partial_flags(records)
    if attack == "fgsm" and (finished := [record for record in measured if not record.is_partial]):
        # Allow for one image, and for the sampling noise of a stochastic model.
        tolerance = 100 / results.data.n + (NOISE_POINTS if finished[-1].model.draws else 0)
        attacked_accuracy = 100 * finished[-1].details.correct_count_after_attack / results.data.n
        flags |= {"label_leaking"} if attacked_accuracy > clean.value + tolerance else set()
    return AccuracyResult(attack, norm, eps, correct, flags, note)


def describe_missing_outcomes(records: list[AttackRecord]) -> tuple[set[str], str]:
    """Return the flags and the note for runs of one attack, none of which has outcomes."""
    if not (record := next((each for each in reversed(records) if each.error), None)):
        return {PARTIAL}, PENDING_NOTE
    if record.has_failed:
        return {"failed"}, record.error
    return {"not_applicable"}, f"not applicable: {record.error}"
