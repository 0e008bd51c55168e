"""The worst-case plots, in which a reader moves the budget to read every row's accuracy."""

import base64
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from robvib.leaderboards.analysis import curves, rankings, seeds, sweeps
from robvib.leaderboards.analysis.exact_curves import compute_exact_curve, round_to_hundredths
from robvib.leaderboards.analysis.leaderboard import Leaderboard
from robvib.leaderboards.plots.line_plot import LinePlot
from robvib.leaderboards.plots.robustness import build_worst_case_plots
from robvib.leaderboards.renderers.page import line_plots
from robvib.leaderboards.tables import model
from robvib.utils.notation import NORMS, format_epsilon

MAX_SLIDER_STOPS = 400
# The slider's stops within each decade of a logarithmic axis.
LOG_MANTISSAS = np.r_[10:20, 20:50:2, 50:100:5] / 10
MARKER_COLOR = "#18202c"


@dataclass(frozen=True)
class Explorer(line_plots.InteractivePlot):
    norm: str
    initial_budget: str
    # The rows that have no rank on some ranking in `norm`.
    unranked_names: set[str]


def build_explorers(
    leaderboard: Leaderboard, row_names: Sequence[str], max_step_count: int
) -> Iterator[Explorer]:
    """One for each norm with a worst-case plot. `max_step_count` applies to each row's curve."""
    by_norm = {n: each for n in NORMS if (each := curves.compute_worst_curves(leaderboard, n))}
    plots = build_worst_case_plots(leaderboard)
    for (norm, plotted), plot in zip(by_norm.items(), plots, strict=True):
        budgets = leaderboard.sweeps.get(("worst", norm), [])
        cells = sweeps.compute_sweep(leaderboard, "worst", norm) if budgets else {}
        names = [name for name in row_names if name in plotted or name in cells]
        legend, rows = [line_plots.build_legend_entry(plot, n, row_names) for n in names], []
        for entry in legend:
            exact = compute_exact_curve(leaderboard, entry.name, norm, max_step_count)
            by_eps = cells[entry.name].by_eps if entry.name in cells else {}
            row = _encode_curve(exact or plotted.get(entry.name), is_exact=bool(exact))
            row["cells"] = [*_encode_cells(leaderboard, entry.name, norm, by_eps)]
            rows.append(row | {"style": entry.build_style(has_markers=not exact)})
        stops = _list_slider_stops(plot, budgets)
        layout = line_plots.build_layout(plot)
        # `report.js` moves the first shape to the budget.
        layout["shapes"].insert(0, line_plots.build_vertical_line(stops[1], MARKER_COLOR, 2))
        data: dict[str, Any] = {
            "rows": rows,
            "layout": layout,
            "stops": [*map(format_epsilon, stops)],
        }
        data |= {"scale": line_plots.get_x_scale(plot), "right": plot.axes_options["xlim"][1]}
        initial = format_epsilon(max(plot.ranking_epsilons, default=stops[len(stops) // 2]))
        unranked = set(names) - _find_ranked_names(leaderboard, norm)
        yield Explorer(plot, legend, data, norm, initial, unranked)


def _find_ranked_names(leaderboard: Leaderboard, norm: str) -> set[str]:
    threats = [threat for threat in leaderboard.ranking_threats if threat[0] == norm]
    groups = [set(rankings.compute_worst_case_ranks(leaderboard, *threat)) for threat in threats]
    return set.intersection(*groups or [set(rankings.compute_rankable_medians(leaderboard, norm))])


def _encode_array(values: Any, dtype: str) -> str:
    return base64.b64encode(np.asarray(values, dtype).tobytes()).decode()


def _encode_curve(curve: curves.StepCurve | None, is_exact: bool) -> dict[str, Any]:
    """The steps' right ends, and their accuracies and bounds in hundredths of a percent."""
    epsilons = curve.epsilons if curve else np.empty(0)
    estimates = (curve.accuracies, *curve.compute_band()) if curve else np.empty((3, 0))
    return {
        "is_exact": is_exact,
        "epsilons": _encode_array(epsilons, "<f8"),
        "estimates": [_encode_array(round_to_hundredths(each), "<u2") for each in estimates],
        "notes": [model.NOTE_MARK]
        if is_exact
        else [f"as at {format_epsilon(e)}" for e in epsilons],
    }


def _encode_cells(
    leaderboard: Leaderboard, name: str, norm: str, by_eps: dict[float, seeds.Aggregate]
) -> Iterator[dict[str, Any]]:
    """The row's cells in the table of worst cases, which take precedence over its curve."""
    for eps, value in by_eps.items():
        if not value.is_empty:
            accuracies = leaderboard.get_accuracies(name, "worst", norm, eps)
            _, low, high = seeds.average_estimates(seeds.select_comparable_seeds(accuracies))
            cell = model.build_number_cell(value)
            remarks = [*sorted(cell.inline_flags), cell.remark, cell.note_mark]
            yield {
                "eps": eps,
                "value": cell.mean_text,
                "interval": model.build_interval_cell(seeds.Aggregate(interval=(low, high))).text,
                "note": " ".join(filter(None, remarks)),
                "is_unreliable": bool(cell.inline_flags),
            }


def _list_slider_stops(plot: LinePlot, budgets: Sequence[float]) -> list[float]:
    """0, round numbers along the x axis in its units, and `budgets`, ascending."""
    scale = line_plots.get_x_scale(plot)
    left, right = scale * np.array(plot.axes_options["xlim"])
    if plot.axes_options.get("xscale") == "log":
        powers = np.arange(math.floor(math.log10(left)), math.log10(right))
        stops = np.outer(10**powers, LOG_MANTISSAS).ravel()
    else:
        steps = np.array([1, 2, 5, 10]) * 10 ** np.floor(np.log10(right / MAX_SLIDER_STOPS))
        stops = np.arange(0, right, steps[steps * MAX_SLIDER_STOPS >= right][0])
    stops = stops[(stops >= left) & (stops <= right)] / scale
    return sorted({round(float(eps), 12) for eps in [0, *stops, *budgets]})
