"""The sanity checks of Carlini et al. (2019) at one threat, aggregated over each row's seeds."""

from collections import defaultdict

import numpy as np

from robvib.leaderboards.analysis.leaderboard import Leaderboard
from robvib.leaderboards.analysis.seeds import Aggregate, aggregate_values, collect_flags
from robvib.records.checks import CheckResult, SanityCheckAnalysis, compute_transfer_accuracies


def group_checks(
    leaderboard: Leaderboard, norm: str, eps: float
) -> dict[str, list[SanityCheckAnalysis]]:
    """For each row that was checked at the threat, the checks of each seed."""
    rows = defaultdict(list)
    for results, accuracies in leaderboard.accuracies.items():
        if checks := SanityCheckAnalysis.from_results(results, accuracies, norm, eps):
            rows[results.display_name].append(checks)
    return rows


def select_worst_outcomes(seeds: list[SanityCheckAnalysis]) -> dict[str, tuple[CheckResult, int]]:
    """For each check, the outcome with the smallest margin, and its seed."""
    outcomes: dict[str, list[tuple[CheckResult, int]]] = defaultdict(list)
    for checks in seeds:
        for check, outcome in checks.evaluate_checks().items():
            outcomes[check].append((outcome, checks.results.model.seed))
    # An undecided outcome (NaN) sorts after a failure and before a pass.
    return {
        check: min(pairs, key=lambda pair: np.nan_to_num(pair[0].margin, nan=-1e-9))
        for check, pairs in outcomes.items()
    }


def compute_convergence(
    seeds: list[SanityCheckAnalysis],
) -> tuple[list[int], list[float], set[str]]:
    """The efforts that every seed ran at, the audit's mean accuracy at each, and its flags."""
    efforts = sorted(set.intersection(*({*checks.accuracy_by_effort} for checks in seeds)))
    means = [float(np.mean([each.accuracy_by_effort[e] for each in seeds])) for e in efforts]
    return efforts, means, collect_flags(checks.accuracies["audit"] for checks in seeds)


def compute_transfer_matrix(
    leaderboard: Leaderboard, norm: str, eps: float
) -> dict[str, dict[str, Aggregate]]:
    """Each row's accuracy on the adversarial examples of each source model."""
    names = {results.model.key: results.display_name for results in leaderboard.accuracies}
    values: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for results in leaderboard.accuracies:
        accuracies = compute_transfer_accuracies(results, norm, eps).items()
        latest = {names.get(key, title): accuracy for (key, title), accuracy in accuracies}
        for source, accuracy in latest.items():
            values[results.display_name][source].append(accuracy)
    used = dict.fromkeys(source for row in values.values() for source in row)
    sources = [source for source in dict.fromkeys([*leaderboard.rows, *used]) if source in used]
    return {name: {s: aggregate_values(row[s]) for s in sources} for name, row in values.items()}
