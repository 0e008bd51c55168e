"""Finds the attacks of one run that another run lacks, or ran with weaker settings."""

from collections import defaultdict
from itertools import product
from typing import Any

from robvib.leaderboards.gates.rows import ModelRow
from robvib.records import AttackRecord, FixedEpsilonRecord
from robvib.records.model_results import ModelResults
from robvib.records.outcomes import select_with_outcomes
from robvib.utils.notation import format_epsilon

# A larger value of these searches longer. Any other setting must be equal to be as strong.
MONOTONIC_SETTINGS = {
    *("effort", "steps", "queries", "searches", "restarts", "n_restarts", "n_queries"),
    *("max_iter", "eot_iter", "num_random_init", "nb_restarts", "binary_search_steps"),
    "max_queries",
}
# The model determines these parameters, or other parameters do.
DERIVED_PARAMETERS = {"calls", "version", "source_key", "step_size", "surrogate"}


def list_weaker_attacks(reference: ModelRow, row: ModelRow, reference_name: str) -> list[str]:
    """Describe each attack on `reference` that has no counterpart on `row` that is as strong.

    A seed is checked against the same seed or, if the other row lacks it, against all seeds.
    """
    shared_seeds = {s.model.seed for s in reference.seeds} & {s.model.seed for s in row.seeds}
    epsilons: dict[tuple[str, str, str], set[float]] = defaultdict(set)
    for expected, actual in product(reference.seeds, row.seeds):
        seeds = {expected.model.seed, actual.model.seed}
        if len(seeds) == 1 or not seeds <= shared_seeds:
            for record in select_with_outcomes(expected.select_records(AttackRecord)):
                if reason := _find_deficit(record, actual, reference_name):
                    is_fixed = isinstance(record, FixedEpsilonRecord)
                    key = record.job.attack, record.job.norm, reason
                    epsilons[key] |= {record.job.eps or 0.0} if is_fixed else set()
    descriptions = []
    for (attack, norm, reason), values in sorted(epsilons.items()):
        listed = ", ".join(map(format_epsilon, sorted(values)))
        descriptions.append(
            f"{attack} {f'at {norm} {listed}' if values else f'in {norm}'} {reason}"
        )
    return descriptions


def _find_deficit(expected: AttackRecord, results: ModelResults, reference_name: str) -> str:
    """Return why `results` lack an attack as strong as `expected`, or an empty string."""
    # Without noise EOT-PGD is PGD, and `bench` omits it.
    if expected.job.attack == "eotpgd" and expected.model.draws and not results.model.draws:
        return ""
    records = [
        record
        for record in results.select_attack_records(expected.job.norm)
        if record.job.attack == expected.job.attack and _is_same_threat(record, expected)
    ]
    # `validity` reports a partial record. As for a rank, a weak attack may be inapplicable.
    is_optional = not expected.details.is_ranking_attack
    if usable := [r for r in records if not r.error or (is_optional and not r.has_failed)]:
        deficits = [_compare_settings(expected, record, reference_name) for record in usable]
        return deficits[-1] if all(deficits) else ""
    if not records:
        return "did not run"
    return "failed" if records[-1].has_failed else "is not applicable"


def _is_same_threat(first: AttackRecord, second: AttackRecord) -> bool:
    """A minimum-norm attack covers every eps, and its grid depends on the model."""
    are_fixed = isinstance(first, FixedEpsilonRecord) and isinstance(second, FixedEpsilonRecord)
    return not are_fixed or first.job.eps == second.job.eps


def _get_settings(record: AttackRecord) -> dict[str, Any]:
    parameters = record.job.parameters
    independent = {name: parameters[name] for name in parameters.keys() - DERIVED_PARAMETERS}
    return independent | (record.details.settings or {})


def _compare_settings(expected: AttackRecord, actual: AttackRecord, reference_name: str) -> str:
    version, expected_version = actual.job.version, expected.job.version
    if _is_smaller(version, expected_version):
        return f"ran in version {version} ({reference_name}: {expected_version})"
    expected_settings, settings = _get_settings(expected), _get_settings(actual)
    deficits = [
        f"{name}={value} ({reference_name}: {expected_value})"
        for name, value in settings.items()
        if value != (expected_value := expected_settings.get(name, value))
        and not (name in MONOTONIC_SETTINGS and _is_smaller(expected_value, value))
    ]
    return f"ran with {', '.join(deficits)}" if deficits else ""


def _is_smaller(first: object, second: object) -> bool:
    return isinstance(first, int | float) and isinstance(second, int | float) and first < second
