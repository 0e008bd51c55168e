"""The area under accuracy against epsilon, divided by the largest epsilon: a mean accuracy.

It is exact where per-image perturbation distances exist, and otherwise a lower bound.
"""

from collections import defaultdict

import numpy as np

from robvib.leaderboards.analysis.curves import compute_sweep_curves, evaluate_worst_curve
from robvib.leaderboards.analysis.leaderboard import Leaderboard
from robvib.leaderboards.analysis.seeds import (
    Aggregate,
    collect_flags,
    collect_seeds,
    is_complete,
    resolve_partial_seeds,
)
from robvib.records.curves import RobustnessCurve, SampledRobustnessCurve, compute_curves
from robvib.records.flags import PARTIAL, UNRANKED_FLAGS, WEAKLY_EVALUATED


def compute_areas(leaderboard: Leaderboard, attack: str, norm: str) -> dict[str, Aggregate]:
    """Each row's mean accuracy from 0 to the largest epsilon of the sweep."""
    sweep, areas = leaderboard.sweeps[attack, norm], {}
    curves = compute_sweep_curves(leaderboard, norm).get(attack, {})
    # Areas are comparable only over the same epsilons, so a curve that lacks one gets no area.
    required = {sweep[-1], *(eps for curve in curves.values() for eps in curve.epsilons)}
    for name, curve in curves.items():
        if set(curve.epsilons) == required:
            mean = np.average(curve.accuracies[1:], weights=np.diff(curve.epsilons))
            areas[name] = _build_area(float(mean), curve.flags, [curve.image_count])
    return areas | (_compute_exact_areas(leaderboard, attack, norm) if sweep[-1] else {})


def _build_area(mean: float, flags: set[str], image_counts: list[int]) -> Aggregate:
    counts = image_counts if PARTIAL in flags else ()
    return Aggregate(mean, warning_flags=flags & UNRANKED_FLAGS, image_counts=counts)


def _compute_exact_areas(leaderboard: Leaderboard, attack: str, norm: str) -> dict[str, Aggregate]:
    rows: dict[str, list[RobustnessCurve]] = defaultdict(list)
    for results in leaderboard.accuracies:
        for curve in compute_curves(results):
            if (curve.attack, curve.norm) == (attack, norm):
                rows[results.display_name].append(curve)
    if attack == "worst":
        # Unlike `rows`, this includes a seed whose search failed.
        rows = leaderboard.curves.get(norm, {})
    sweep, areas = leaderboard.sweeps[attack, norm], {}
    for name, all_seeds in rows.items():
        curves = resolve_partial_seeds(all_seeds)
        if not is_complete(curves) or any(isinstance(c, SampledRobustnessCurve) for c in curves):
            continue
        distances = [np.asarray(curve.distances, float).clip(max=sweep[-1]) for curve in curves]
        seeds = collect_seeds(curves) if attack == "worst" else None
        groups = [leaderboard.get_accuracies(name, attack, norm, eps, seeds) for eps in sweep]
        flags = collect_flags(accuracy for group in groups for accuracy in group)
        if attack != "worst":
            mean = 100 * np.mean([each.mean() for each in distances]) / sweep[-1]
            flags |= collect_flags(curves)
        elif WEAKLY_EVALUATED in collect_flags(curves):
            continue
        else:
            epsilons = np.unique([0, *np.concatenate(distances), *sweep])
            worst = evaluate_worst_curve(leaderboard, name, norm, epsilons)
            # The accuracy at one distance holds up to the next.
            mean = np.average(worst.accuracies[:-1], weights=np.diff(epsilons))
            flags |= worst.flags
        areas[name] = _build_area(float(mean), flags, [curve.image_count for curve in curves])
    return areas
