"""Accuracy as a step function of epsilon, averaged over a row's seeds.

Between two evaluated epsilons the accuracy is only bounded, so a curve takes its value at the
larger one. Per-image perturbation distances give the worst case at every epsilon.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from robvib import statistics
from robvib.leaderboards.analysis import seeds
from robvib.leaderboards.analysis.leaderboard import Leaderboard
from robvib.records.accuracies import AccuracyResult
from robvib.records.curves import RobustnessCurve, SampledRobustnessCurve
from robvib.records.flags import PARTIAL

# More steps are invisible in a plot, and would let a file grow with the test set.
PLOT_STEP_COUNT, FILE_STEP_COUNT = 1000, 200


@dataclass(frozen=True)
class StepCurve:
    # Ascending, from 0.
    epsilons: np.ndarray
    # `accuracies[i]` holds on (epsilons[i - 1], epsilons[i]].
    accuracies: np.ndarray
    flags: set[str]
    # The fewest images behind any seed's accuracy at any step.
    image_count: int

    def evaluate_at(self, epsilons: np.ndarray) -> np.ndarray:
        """The accuracy at `epsilons`. Beyond the last step, the result is an upper bound."""
        indices = np.searchsorted(self.epsilons, epsilons)
        return self.accuracies[indices.clip(max=len(self.accuracies) - 1)]

    def find_decline(self, fraction: float) -> float:
        """The first epsilon with at most `fraction` of the clean accuracy, or else the last."""
        epsilons = self.epsilons[self.accuracies <= fraction * self.accuracies[0]]
        return float(epsilons[0] if len(epsilons) else self.epsilons[-1])

    def compute_band(self) -> tuple[np.ndarray, np.ndarray]:
        """The lower and upper bounds of the 95% confidence interval at each step."""
        return statistics.compute_percent_intervals(self.accuracies, self.image_count)


def compute_sweep_curves(leaderboard: Leaderboard, norm: str) -> dict[str, dict[str, StepCurve]]:
    """For `worst` and each attack that ran at several epsilons, each row's lower bound."""
    curves: dict[str, dict[str, StepCurve]] = {}
    for (attack, sweep_norm), epsilons in leaderboard.sweeps.items():
        if sweep_norm == norm and len(epsilons) > 1:
            curves[attack] = {
                name: replace(curve, accuracies=np.minimum.accumulate(curve.accuracies))
                for name, curve in _compute_measured_curves(leaderboard, attack, norm).items()
            }
    # An attack's curve can use other seeds or coarser steps, and must still bound the worst case.
    for name, worst in curves.get("worst", {}).items():
        bounds = [row[name].evaluate_at(worst.epsilons) for row in curves.values() if name in row]
        curves["worst"][name] = replace(worst, accuracies=np.min(bounds, 0))
    return curves


def _compute_measured_curves(
    leaderboard: Leaderboard, attack: str, norm: str
) -> dict[str, StepCurve]:
    rows = {
        name: _compute_sweep_curve(leaderboard, name, attack, norm) for name in leaderboard.rows
    }
    return {name: curve for name, curve in rows.items() if curve}


def _compute_sweep_curve(
    leaderboard: Leaderboard, name: str, attack: str, norm: str
) -> StepCurve | None:
    by_eps, flags = {0.0: leaderboard.get_clean(name)}, set[str]()
    for eps in filter(None, leaderboard.sweeps[attack, norm]):
        accuracies = leaderboard.get_accuracies(name, attack, norm, eps)
        flags |= seeds.collect_flags(accuracies) & {PARTIAL}
        if attack == "worst":
            is_strong = any(map(seeds.has_strong_attack, accuracies))
            accuracies = seeds.select_comparable_seeds(accuracies) if is_strong else []
        if accuracies and seeds.is_complete(accuracies):
            by_eps[eps] = accuracies
    if len(by_eps) == 1:
        return None
    if not seeds.is_complete(by_eps[0.0]):
        # A stopped run may lack the clean accuracy, which is at least that at the first epsilon.
        by_eps[0.0] = [*by_eps.values()][1]
    means = np.array([*map(seeds.average_accuracies, by_eps.values())])
    used = [accuracy for group in by_eps.values() for accuracy in group]
    return StepCurve(
        np.array(list(by_eps)), means, flags | seeds.collect_flags(used), _count_images(used)
    )


def _count_images(results: Sequence[seeds.SeedResult]) -> int:
    return min(result.image_count for result in results)


def compute_worst_curves(
    leaderboard: Leaderboard, norm: str, step_count: int = PLOT_STEP_COUNT
) -> dict[str, StepCurve]:
    """Each row's worst case: at about `step_count` of its distances, or else from its sweep."""
    sweep = leaderboard.sweeps.get(("worst", norm), [])
    curves = _compute_measured_curves(leaderboard, "worst", norm) if len(sweep) > 1 else {}
    for name, seed_curves in leaderboard.curves.get(norm, {}).items():
        if seeds.is_complete(seed_curves):
            audited = list(_get_audited_accuracies(leaderboard, name, norm))
            # A plot passes through every value of the table.
            required = sweep if step_count == PLOT_STEP_COUNT else audited
            epsilons = _select_epsilons(seed_curves, required, step_count)
            curves[name] = evaluate_worst_curve(leaderboard, name, norm, epsilons)
    return {name: curves[name] for name in leaderboard.rows if name in curves}


def evaluate_worst_curve(
    leaderboard: Leaderboard, name: str, norm: str, epsilons: np.ndarray
) -> StepCurve:
    """The worst case at `epsilons` (ascending), of a row with distances for every seed."""
    seed_curves = leaderboard.curves[norm][name]
    means = np.mean([_compute_accuracies(curve, epsilons) for curve in seed_curves], 0)
    flags, image_count = seeds.collect_flags(seed_curves), _count_images(seed_curves)
    # The ranking can use more seeds than the curve, which must not exceed it.
    for eps, accuracies in _get_audited_accuracies(leaderboard, name, norm).items():
        bound = seeds.average_accuracies(accuracies)
        means[epsilons >= eps] = np.fmin(means[epsilons >= eps], bound)
        flags |= seeds.collect_flags(accuracies) & seeds.DISQUALIFYING_FLAGS
    return StepCurve(epsilons, np.minimum.accumulate(means), flags, image_count)


def _get_audited_accuracies(
    leaderboard: Leaderboard, name: str, norm: str
) -> dict[float, list[AccuracyResult]]:
    return {
        eps: seeds.select_comparable_seeds(worst)
        for eps in leaderboard.sweeps.get(("worst", norm), [])
        if any(map(seeds.is_audited, worst := leaderboard.get_accuracies(name, "worst", norm, eps)))
    }


def _select_epsilons(
    curves: list[RobustnessCurve], required: list[float], step_count: int
) -> np.ndarray:
    if grids := [curve.epsilons for curve in curves if isinstance(curve, SampledRobustnessCurve)]:
        # Nothing was measured beyond a grid's end.
        epsilons = np.unique(np.concatenate(grids))
        return epsilons[epsilons <= min(grid[-1] for grid in grids)]
    distances = np.sort(np.concatenate([np.asarray(curve.distances, float) for curve in curves]))
    distances = distances[np.isfinite(distances) & (distances > 0)]
    distances = distances[::-1][:: max(1, math.ceil(len(distances) / step_count))]
    # Round up to 6 significant digits, so that the accuracy holds at the printed epsilon.
    unit = 10 ** (np.floor(np.log10(distances)) - 5)
    after = [float(f"{eps:.6g}") for eps in np.ceil(distances / unit) * unit]
    # A point just before each distance keeps the plotted step vertical.
    before = distances * (1 - 1e-6) if step_count == PLOT_STEP_COUNT else []
    return np.unique([0, *before, *after, *required])


def _compute_accuracies(curve: RobustnessCurve, epsilons: np.ndarray) -> np.ndarray:
    if isinstance(curve, SampledRobustnessCurve):
        return 100 * np.array([curve.evaluate_at(eps).mean() for eps in epsilons])
    distances = np.sort(np.asarray(curve.distances, float))
    return 100 * (len(distances) - np.searchsorted(distances, epsilons, "right")) / len(distances)
