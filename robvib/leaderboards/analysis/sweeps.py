"""Each row's accuracy under one attack, at every epsilon that the attack ran at."""

from itertools import chain
from typing import NamedTuple

from robvib.leaderboards.analysis import seeds
from robvib.leaderboards.analysis.leaderboard import Leaderboard
from robvib.records.accuracies import AccuracyResult
from robvib.records.flags import (
    DIAGNOSTIC_FLAGS,
    INEFFECTIVE_ATTACK_FLAGS,
    UNRANKED_FLAGS,
    WEAKLY_EVALUATED,
)

# A single attack's accuracy is not claimed to be the worst case, so it needs no audit.
SINGLE_ATTACK_FLAGS = seeds.DISQUALIFYING_FLAGS | INEFFECTIVE_ATTACK_FLAGS


class SweepRow(NamedTuple):
    # Over the seeds that were attacked.
    clean: seeds.Aggregate
    by_eps: dict[float, seeds.Aggregate]

    @property
    def flags(self) -> set[str]:
        return {
            flag for value in (self.clean, *self.by_eps.values()) for flag in value.warning_flags
        }


def compute_sweep(leaderboard: Leaderboard, attack: str, norm: str) -> dict[str, SweepRow]:
    """The rows that `attack` ran on in `norm`."""
    rows, epsilons = {}, leaderboard.sweeps[attack, norm]
    for name in leaderboard.rows:
        groups = [leaderboard.get_accuracies(name, attack, norm, eps) for eps in epsilons]
        if attack == "worst":
            groups = [*map(seeds.select_comparable_seeds, groups)]
        if attacked := [accuracy for group in groups for accuracy in group]:
            clean = leaderboard.get_clean(name, seeds.collect_seeds(attacked))
            first, *others = (summarize_accuracy(leaderboard, name, g) for g in (clean, *groups))
            by_eps = dict(zip(epsilons, others, strict=True))
            rows[name] = SweepRow(first, by_eps)
    return rows


def summarize_accuracy(
    leaderboard: Leaderboard, name: str, accuracies: list[AccuracyResult]
) -> seeds.Aggregate:
    """Aggregate the row's `accuracies`, all of one attack and threat, with their warning flags."""
    if not accuracies:
        return seeds.Aggregate()
    first, flags = accuracies[0], seeds.collect_flags(accuracies)
    warning_flags = flags & (UNRANKED_FLAGS if first.attack == "worst" else SINGLE_ATTACK_FLAGS)
    worst = leaderboard.get_accuracies(name, "worst", first.norm, first.eps)
    flags |= seeds.collect_flags(seeds.select_comparable_seeds(worst))
    is_reliable = not warning_flags and not flags & (UNRANKED_FLAGS | DIAGNOSTIC_FLAGS)
    sort_key = seeds.average_accuracies(accuracies)
    return seeds.aggregate_accuracies(
        accuracies, warning_flags=warning_flags, sort_key=sort_key, is_reliable=is_reliable
    )


def find_weak_epsilons(leaderboard: Leaderboard, attack: str, norm: str) -> list[float]:
    """The epsilons of a sweep at which some row had no strong attack."""
    epsilons = leaderboard.sweeps[attack, norm]
    results = {eps: chain(*leaderboard.by_attack[attack, norm, eps].values()) for eps in epsilons}
    return [eps for eps in epsilons if WEAKLY_EVALUATED in seeds.collect_flags(results[eps])]


def compute_curve_gap(leaderboard: Leaderboard, norm: str) -> float:
    """The most points by which a row's audited worst case lies below its curve's accuracy."""
    gaps = [
        curve.value - worst.value
        for eps in leaderboard.sweeps.get(("curve", norm), [])
        for name in leaderboard.rows
        for curve in leaderboard.get_accuracies(name, "curve", norm, eps)
        for worst in leaderboard.get_accuracies(name, "worst", norm, eps, {curve.seed})
        if seeds.is_audited(worst) and worst.image_count == curve.image_count > 0
    ]
    return max(gaps, default=0.0)
