"""Plots of calibration, membership inference, layer stability and accuracy during training."""

from collections.abc import Callable, Iterator
from typing import Any

from robvib.leaderboards.analysis import metric_curves, metrics
from robvib.leaderboards.analysis.leaderboard import Leaderboard
from robvib.leaderboards.analysis.training import collect_histories
from robvib.leaderboards.plots.line_plot import ACCURACY_AXIS, ArrayPair, LinePlot

RELIABILITY_AXES = {"xlabel": "confidence", "ylabel": "accuracy"}
STABILITY_AXES = {"xlabel": "layer", "ylabel": "mean cosine"}
ROC_AXES: dict[str, Any] = {"xlabel": "false-positive rate", "ylabel": "true-positive rate"}
ROC_AXES |= {"xscale": "log", "yscale": "log", "xlim": (1e-4, 1), "ylim": (1e-4, 1)}
RELIABILITY_FIELDS = {
    "title": "reliability",
    "axes_options": RELIABILITY_AXES,
    "caption": "Each point is one bin of confidence. A calibrated model lies on the diagonal.",
    "has_diagonal": True,
}
ROC_FIELDS = {
    "title": "membership ROC",
    "axes_options": ROC_AXES,
    "caption": "The strongest attack at each false-positive rate. The markers are the table's "
    "values at 0.1% and 1%. A model that leaks nothing lies on the diagonal.",
    "has_diagonal": True,
    "marked_x": (0.001, 0.01),
}
STABILITY_FIELDS = {"title": "layer stability", "axes_options": STABILITY_AXES}
# By record kind: the function that computes a line, and fields of `LinePlot`.
METRIC_PLOTS: dict[str, tuple[Callable[[list], ArrayPair], dict[str, Any]]] = {
    "calibration": (metric_curves.compute_reliability, RELIABILITY_FIELDS),
    "membership": (metric_curves.compute_membership_roc, ROC_FIELDS),
    "stability": (metric_curves.compute_stability, STABILITY_FIELDS),
}
HISTORY_CAPTION = (
    "Measured on held-out training images with 20 steps of PGD, which is a weak attack. First seed."
)


def build_metric_plots(leaderboard: Leaderboard) -> Iterator[LinePlot]:
    """One plot for each metric in `METRIC_PLOTS` that has per-image records."""
    groups, subject = metrics.group_metric_records(leaderboard), leaderboard.title
    for kind, (compute_line, fields) in METRIC_PLOTS.items():
        lines = {
            name: compute_line(records)
            for name, seeds in groups.get(kind, {}).items()
            if (records := [record for record in seeds.values() if record.arrays])
        }
        if lines:
            stem, flags = leaderboard.get_stem(kind), metrics.collect_metric_flags(groups[kind])
            yield LinePlot(stem, subject, lines=lines, flags=flags, **fields)


def build_history_plots(leaderboard: Leaderboard) -> Iterator[LinePlot]:
    """One plot of each row's first tracked seed, if there is any."""
    histories, first_seeds = collect_histories(leaderboard), dict[str, list]()
    for (name, _), history in histories.items():
        first_seeds.setdefault(name, history)
    lines: dict[str, ArrayPair] = {}
    for name, history in first_seeds.items():
        epochs = list(range(1, len(history) + 1))
        lines[f"{name}, clean"] = epochs, [epoch["clean"] for epoch in history]
        if history[0]["threat"]:
            kept = "".join([f", epoch {n} kept" for n in epochs if history[n - 1]["kept"]][-1:])
            lines[f"{name}, PGD{kept}"] = epochs, [epoch["robust"] for epoch in history]
    if lines:
        last = max(map(len, first_seeds.values()))
        ticks = range(1, last + 1) if last < 10 else range(0, last + 1, -(-last // 25) * 5)
        options: dict[str, Any] = {"xlabel": "epoch", **ACCURACY_AXIS, "xticks": ticks}
        threats = " or ".join(sorted({each[0]["threat"] for each in histories.values()} - {""}))
        caption = HISTORY_CAPTION + f" The budget is {threats}." * bool(threats)
        stem, subject = leaderboard.get_stem("history"), leaderboard.data.name
        yield LinePlot(stem, subject, "during training", lines, {}, options, caption)
