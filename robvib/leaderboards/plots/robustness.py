"""Plots of accuracy against epsilon, against the audit's effort, and against clean accuracy."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from robvib.leaderboards.analysis import curves, sanity_checks, sweeps
from robvib.leaderboards.analysis.leaderboard import Leaderboard
from robvib.leaderboards.analysis.tradeoffs import compute_tradeoffs
from robvib.leaderboards.plots.line_plot import ACCURACY_AXIS, LinePlot
from robvib.leaderboards.tables.model import INLINE_FLAGS
from robvib.records.flags import INEFFECTIVE_ATTACK_FLAGS, UNRANKED_FLAGS
from robvib.utils.files import sanitize_file_name
from robvib.utils.notation import NORMS, format_epsilon, select_denominator

NORM_SYMBOLS = {"Linf": "ℓ∞", "L2": "ℓ₂", "L1": "ℓ₁"}  # noqa: RUF001
# If a curve halves within this fraction of the x axis, the axis is logarithmic.
LOG_SCALE_THRESHOLD = 1 / 15
WORST_CASE_CAPTION = (
    "Bands are 95% intervals over images, and a vertical grey line is the ranked budget. Where "
    "only some budgets were attacked, a step shows the accuracy at the next larger one."
)
FLAGS_CAPTION = " A row with a flag after its name may be far too high."
ATTACK_CAPTION = (
    "Markers are the measured values, and the lines only join them. This is one attack, not the "
    "worst case."
)
EFFORT_CAPTION = "Effort is a multiple of the audit's usual search. A flat line has converged."
TRADEOFF_CAPTION = "Each point is one variant, and its bar is the 95% interval."
TEST_SET_CAPTION = " A variant that is chosen on these test images will look too good."


def build_worst_case_plots(leaderboard: Leaderboard) -> Iterator[LinePlot]:
    """For each norm, every row's worst-case curve with its confidence band."""
    evaluated_norms = {*leaderboard.norms, *leaderboard.curves}
    for index, norm in enumerate(NORMS):
        if rows := curves.compute_worst_curves(leaderboard, norm):
            epsilons = [eps for other, eps in leaderboard.ranking_threats if other == norm]
            flags = {name: curve.flags for name, curve in rows.items()}
            options = build_curve_axes(norm, list(rows.values()), epsilons)
            needs_norm = not evaluated_norms.isdisjoint(NORMS[:index])
            yield LinePlot(
                leaderboard.get_stem("worst", f"_{norm}" * needs_norm),
                leaderboard.title,
                "worst case",
                {name: (curve.epsilons, curve.accuracies) for name, curve in rows.items()},
                flags,
                options,
                WORST_CASE_CAPTION
                + FLAGS_CAPTION * any(f & UNRANKED_FLAGS for f in flags.values()),
                {name: curve.compute_band() for name, curve in rows.items()},
                is_stepped=True,
                has_fraction_ticks=leaderboard.get_denominator(norm) != 1,
                ranking_epsilons=epsilons,
            )


def build_curve_axes(
    norm: str, rows: list[curves.StepCurve], epsilons: Iterable[float]
) -> dict[str, Any]:
    """The `axes_options` of a plot of the curves `rows` that marks `epsilons`."""
    return _build_axes_options(norm) | _compute_x_range(rows, epsilons)


def _build_axes_options(norm: str) -> dict[str, Any]:
    return {"xlabel": f"{NORM_SYMBOLS[norm]} budget ε"} | ACCURACY_AXIS


def _compute_x_range(rows: list[curves.StepCurve], epsilons: Iterable[float]) -> dict[str, Any]:
    """Cover `epsilons` and each curve's decline to 2%, without the long tail of a few images."""
    right = 1.05 * max([*(curve.find_decline(0.02) for curve in rows), *epsilons]) or 1.0
    steepest = min(filter(None, (curve.find_decline(0.5) for curve in rows)), default=right)
    if steepest < LOG_SCALE_THRESHOLD * right:
        return {"xscale": "log", "xlim": (steepest / 20, 1.2 * right)}
    return {"xlim": (0, right)}


def build_attack_plots(leaderboard: Leaderboard) -> Iterator[LinePlot]:
    """The cells of each sweep that the worst-case plot does not already show."""
    for (attack, norm), epsilons in leaderboard.sweeps.items():
        shown = {"worst", *(leaderboard.ranking_attacks if norm in leaderboard.curves else ())}
        if attack in shown or len(epsilons) < 2:
            continue
        rows = sweeps.compute_sweep(leaderboard, attack, norm)
        lines = {name: _list_measured_points(row) for name, row in rows.items()}
        flags = {name: row.flags for name, row in rows.items()}
        if lines := {name: (x, y) for name, (x, y) in lines.items() if x.any()}:
            yield LinePlot(
                leaderboard.get_sweep_stem(attack, norm),
                leaderboard.title,
                f"{leaderboard.get_attack_title(attack)} alone, not the worst case",
                lines,
                flags,
                _build_axes_options(norm),
                ATTACK_CAPTION + FLAGS_CAPTION * any(flags.values()),
                has_fraction_ticks=select_denominator(norm, epsilons) != 1,
                marked_x=[0, *epsilons],
                legend_flags=frozenset(INLINE_FLAGS | INEFFECTIVE_ATTACK_FLAGS),
            )


def _list_measured_points(row: sweeps.SweepRow) -> tuple[np.ndarray, np.ndarray]:
    values = {0.0: row.clean} | row.by_eps
    x, y = np.array([(eps, value.mean) for eps, value in values.items()], float).T
    return x[~np.isnan(y)], y[~np.isnan(y)]


def build_effort_plots(leaderboard: Leaderboard) -> Iterator[LinePlot]:
    """For each ranking threat with `--checks`, the audit's accuracy against its effort."""
    for norm, eps in leaderboard.ranking_threats:
        lines, flags = {}, {}
        for name, seeds in sanity_checks.group_checks(leaderboard, norm, eps).items():
            efforts, accuracies, flags[name] = sanity_checks.compute_convergence(seeds)
            lines[name] = efforts, accuracies
        if lines:
            ticks = sorted({effort for efforts, _ in lines.values() for effort in efforts})
            options = {"xlabel": "effort", "xticks": ticks} | ACCURACY_AXIS
            stem = leaderboard.get_threat_stem("effort", norm, eps)
            title = f"the audit at {norm} eps {format_epsilon(eps)}"
            yield LinePlot(stem, leaderboard.title, title, lines, flags, options, EFFORT_CAPTION)


def build_tradeoff_plots(leaderboard: Leaderboard) -> Iterator[LinePlot]:
    """For each defense with several variants, their robustness against their clean accuracy."""
    threats = [*leaderboard.ranking_threats, *((norm, None) for norm in leaderboard.curves)]
    tradeoffs = {threat: compute_tradeoffs(leaderboard, *threat) for threat in threats}
    for defense in dict.fromkeys(results.model.defense for results in leaderboard.accuracies):
        topic = f"tradeoff_{sanitize_file_name(defense)}"
        for norm, eps in threats:
            scale = leaderboard.get_denominator(norm) if eps is None else 1
            if eps is None:
                stem = leaderboard.get_stem(topic, f"_median_{norm}")
                label = f"median {NORM_SYMBOLS[norm]} distance" + f" (in 1/{scale})" * (scale != 1)
            else:
                stem = leaderboard.get_threat_stem(topic, norm, eps)
                label = f"worst case (%) at {NORM_SYMBOLS[norm]} {format_epsilon(eps)}"
            if points := tradeoffs[norm, eps].get(defense):
                yield LinePlot(
                    stem,
                    leaderboard.title,
                    "clean accuracy against robustness",
                    {name: ([p.clean], [scale * p.robustness]) for name, p in points.items()},
                    {name: point.flags for name, point in points.items()},
                    {"xlabel": "clean accuracy (%)", "ylabel": label},
                    TRADEOFF_CAPTION + TEST_SET_CAPTION * (not leaderboard.is_validation),
                    {name: ([scale * p.low], [scale * p.high]) for name, p in points.items()},
                )
