"""Clean accuracy against robustness, for the rows that are variants of one defense."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from robvib.leaderboards.analysis import seeds
from robvib.leaderboards.analysis.curves import compute_worst_curves
from robvib.leaderboards.analysis.leaderboard import Leaderboard


class TradeoffPoint(NamedTuple):
    clean: float
    # A worst-case accuracy or a median distance, and its 95% confidence interval.
    robustness: float
    low: float
    high: float
    flags: set[str]


def compute_tradeoffs(
    leaderboard: Leaderboard, norm: str, eps: float | None
) -> dict[str, dict[str, TradeoffPoint]]:
    """For each defense with several variants, their worst cases at `eps`, or else their medians."""
    rows: Mapping[str, Sequence[seeds.SeedResult]] = leaderboard.curves.get(norm, {})
    curves = compute_worst_curves(leaderboard, norm) if eps is None else {}
    if eps is not None:
        worst_cases = leaderboard.by_attack["worst", norm, eps].items()
        rows = {name: seeds.select_comparable_seeds(worst) for name, worst in worst_cases}
    points: dict[str, dict[str, TradeoffPoint]] = defaultdict(dict)
    for name, (results, *_) in leaderboard.rows.items():
        value, low, high = seeds.average_estimates(rows.get(name, []))
        clean = leaderboard.get_clean(name, seeds.collect_seeds(rows.get(name, [])))
        if np.isfinite(value) and clean and seeds.is_complete(clean):
            flags = curves[name].flags if name in curves else seeds.collect_flags(rows[name])
            point = TradeoffPoint(seeds.average_accuracies(clean), value, low, high, flags)
            points[results.model.defense][name] = point
    return {defense: variants for defense, variants in points.items() if len(variants) > 1}
