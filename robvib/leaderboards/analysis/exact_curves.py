"""Worst-case curves that give the tables' value at every epsilon, in the fewest steps."""

import math
from dataclasses import replace

import numpy as np

from robvib.leaderboards.analysis import seeds
from robvib.leaderboards.analysis.curves import StepCurve, evaluate_worst_curve
from robvib.leaderboards.analysis.leaderboard import Leaderboard
from robvib.records.curves import SampledRobustnessCurve


def round_to_hundredths(percents: np.ndarray) -> np.ndarray:
    """The integers that the tables' format `.2f` prints. `np.round` differs from it on ties."""
    return np.array([round(100 * round(percent, 2)) for percent in percents.tolist()])


def compute_exact_curve(
    leaderboard: Leaderboard, name: str, norm: str, max_step_count: int
) -> StepCurve | None:
    """The row's worst case, or None unless each seed has each image's perturbation distance.

    A step takes the accuracy at its right end, so dropping steps to stay near `max_step_count` can
    only lower the curve. The epsilons of the tables are always kept.
    """
    seed_curves = leaderboard.curves.get(norm, {}).get(name, [])
    is_sampled = any(isinstance(curve, SampledRobustnessCurve) for curve in seed_curves)
    if not seed_curves or is_sampled or not seeds.is_complete(seed_curves):
        return None
    required = [0.0, *leaderboard.sweeps.get(("worst", norm), [])]
    drops = np.concatenate([required, *(np.asarray(c.distances, float) for c in seed_curves)])
    drops = drops[np.isfinite(drops)]
    epsilons = np.unique(np.r_[np.nextafter(drops, 0), required, drops.max()])
    curve = evaluate_worst_curve(leaderboard, name, norm, epsilons)
    step_ends = np.flatnonzero(np.diff(round_to_hundredths(curve.accuracies), append=-1))
    thinned = step_ends[::-1][:: math.ceil(len(step_ends) / max_step_count)]
    indices = np.union1d(thinned, np.searchsorted(epsilons, required))
    return replace(curve, epsilons=epsilons[indices], accuracies=curve.accuracies[indices])
