"""The self-contained HTML page of a comparison."""

import math
from dataclasses import dataclass

import numpy as np
import pandas as pd
lazy from plotly.offline import get_plotlyjs

from robvib.leaderboards.analysis.curves import StepCurve
from robvib.leaderboards.gates.changes import MEDIAN_DISTANCE, PairedSamples
from robvib.leaderboards.gates.comparison import Comparison
from robvib.leaderboards.gates.documents import Document
from robvib.leaderboards.plots.line_plot import LinePlot
from robvib.leaderboards.plots.robustness import build_curve_axes
from robvib.leaderboards.renderers.html_environment import get_environment
from robvib.leaderboards.renderers.page.line_plots import InteractivePlot, build_interactive_plot
from robvib.leaderboards.tables.wording import make_printable
from robvib.utils.notation import select_denominator

CURVE_STEP_COUNT = 200


@dataclass(frozen=True)
class IntervalBar:
    """Positions in percent of the bar's width, with no change at 50."""

    verdict: str
    low: float
    value: float
    high: float
    limit: float


def _build_bars(frame: pd.DataFrame) -> list[IntervalBar]:
    """All accuracies share one scale, and so do the distances in each norm."""
    values = frame[["ci_low", "change", "ci_high"]].assign(limit=-frame.allowed_loss).astype(float)
    extents = values.abs().replace(math.inf, 0).max(axis=1)
    scales = extents.groupby(frame.norm.where(frame.metric == MEDIAN_DISTANCE, "")).transform("max")
    positions = (50 + 46 * values.div(scales.replace(0, 1), axis=0)).clip(0, 100).round(2)
    return [IntervalBar(v, *row) for v, row in zip(frame.verdict, positions.values, strict=True)]


def _build_curve_plot(samples: PairedSamples, changes: pd.DataFrame) -> InteractivePlot:
    """Both worst-case curves on the paired images, at quantiles of their distances."""
    title, norm = samples.pair.title, samples.metric.norm
    budgets = changes.eps[(changes.model == title) & (changes.norm == norm)].dropna().tolist()
    sides = {"OLD": samples.old, "NEW": samples.new}
    distances = np.concatenate([[0], samples.old.outcomes, samples.new.outcomes])
    fractions = np.linspace(0, 1, CURVE_STEP_COUNT)
    quantiles = np.quantile(distances[np.isfinite(distances)], fractions, method="higher")
    epsilons, curves = np.union1d(quantiles, budgets), {}
    for name, sample in sides.items():
        accuracies = [
            [curve.evaluate_at(eps).mean() for eps in epsilons] for curve in sample.curves
        ]
        curves[name] = StepCurve(
            epsilons, 100 * np.mean(accuracies, 0), sample.flags, len(sample.outcomes)
        )
    plot = LinePlot(
        *(f"curve_{norm}", title, f"worst case against the {norm} budget"),
        {name: (epsilons, curve.accuracies) for name, curve in curves.items()},
        {name: curve.flags for name, curve in curves.items()},
        build_curve_axes(norm, [*curves.values()], budgets),
        "On the paired images." + " A grey line is a compared budget." * bool(budgets),
        is_stepped=True,
        has_fraction_ticks=select_denominator(norm, budgets, samples.old.value) != 1,
        ranking_epsilons=budgets,
    )
    return build_interactive_plot(plot, [*sides])


def render_page(comparison: Comparison, document: Document) -> str:
    plots = [_build_curve_plot(each, comparison.changes) for each in comparison.distance_samples]
    return (
        get_environment()
        .get_template("comparison.html")
        .render(
            document=document,
            bars=_build_bars(comparison.changes),
            plots=plots,
            plotly_bundle=get_plotlyjs() if plots else "",
            make_printable=make_printable,
        )
    )
