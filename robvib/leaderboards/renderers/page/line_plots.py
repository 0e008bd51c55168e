"""A `LinePlot` as traces and a layout for plotly.js. Neither contains a user's text."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from robvib.leaderboards.plots.line_plot import ACCURACY_AXIS, COLORS, LinePlot

# The figures' colors, and more for the screen. 12 colors and 5 dashes repeat after 60 lines.
LINE_COLORS = (*COLORS, "#882255", "#7f7f7f", "#6a3d9a", "#8c510a", "#8a9a1b")
DASHES = ("", "7,3", "2,2", "9,3,2,3", "4,4")
MAX_MARKER_COUNT, MARKER_SIZE = 40, 6
GRID_COLOR, GUIDE_COLOR = "#e8ebf0", "#8a93a3"


@dataclass(frozen=True)
class LegendEntry:
    name: str
    color: str
    # An SVG dash array; empty for a solid line.
    dashes: str
    flags: list[str]

    def build_style(self, has_markers: bool) -> dict[str, Any]:
        """The attributes of a trace that looks like this entry."""
        dash = ",".join(f"{length}px" for length in self.dashes.split(",") if length) or "solid"
        return {
            "mode": "lines+markers" if has_markers else "lines",
            "line": {"color": self.color, "dash": dash, "width": 2},
            "marker": {
                "color": self.color,
                "size": MARKER_SIZE,
                "line": {"width": 0},
                "opacity": 1,
            },
            "hoverinfo": "none",
        }


@dataclass(frozen=True)
class InteractivePlot:
    plot: LinePlot
    legend: list[LegendEntry]
    # What `report.js` reads.
    data: dict[str, Any]


def build_legend_entry(plot: LinePlot, name: str, row_names: Sequence[str]) -> LegendEntry:
    """A row has the style of its index in `row_names`, and so the same one in every plot."""
    index = row_names.index(name) if name in row_names else [*plot.lines].index(name)
    flags = sorted(plot.legend_flags.intersection(plot.flags.get(name, ())))
    color, dashes = LINE_COLORS[index % len(LINE_COLORS)], DASHES[index % len(DASHES)]
    return LegendEntry(name, color, dashes, flags)


def get_x_scale(plot: LinePlot) -> int:
    """The factor from `plot`'s x values to those on the axis."""
    return 255 if plot.has_fraction_ticks else 1


def build_vertical_line(x: float, color: str, width: float) -> dict[str, Any]:
    line = {"color": color, "width": width}
    return {"type": "line", "x0": x, "x1": x, "yref": "paper", "y0": 0, "y1": 1, "line": line}


def build_layout(plot: LinePlot) -> dict[str, Any]:
    scale = get_x_scale(plot)
    xaxis = _build_axis(plot.axes_options, "x", scale)
    yaxis = _build_axis(plot.axes_options, "y", 1)
    if ACCURACY_AXIS.items() <= plot.axes_options.items():
        yaxis["hoverformat"] = ".2f"
    shapes = [build_vertical_line(eps * scale, GUIDE_COLOR, 1) for eps in plot.ranking_epsilons]
    if plot.has_diagonal:
        line = {"color": GUIDE_COLOR, "width": 1, "dash": "dot"}
        shapes.append({"type": "line", "x0": 1e-4, "y0": 1e-4, "x1": 1, "y1": 1, "line": line})
    return {
        "xaxis": xaxis | {"ticksuffix": "/255" * plot.has_fraction_ticks},
        "yaxis": yaxis,
        "shapes": shapes,
        "margin": {"l": 50, "r": 16, "t": 8, "b": 44},
        "font": {"family": "system-ui, sans-serif", "size": 12, "color": "#434c5c"},
        "showlegend": False,
        "hovermode": "closest",
        # Dragging must scroll the page on a phone.
        "dragmode": False,
    }


def _build_axis(options: dict[str, Any], name: str, scale: int) -> dict[str, Any]:
    is_log = options.get(f"{name}scale") == "log"
    axis: dict[str, Any] = {"title": {"text": options[f"{name}label"], "standoff": 8}}
    axis |= {"type": "log" if is_log else "linear", "gridcolor": GRID_COLOR, "zeroline": False}
    axis |= {"fixedrange": True, "automargin": True, "exponentformat": "none"}
    if is_log:
        axis["dtick"] = 1
    if limits := options.get(f"{name}lim"):
        scaled = scale * np.array(limits)
        axis["range"] = (np.log10(scaled) if is_log else scaled).tolist()
    if f"{name}ticks" in options:
        axis["tickvals"] = _convert_to_list(options[f"{name}ticks"], scale)
    return axis


def _convert_to_list(values: Any, scale: float = 1) -> list[float | None]:
    """JSON has no NaN or infinity, and plotly.js leaves a gap at null."""
    scaled = scale * np.asarray(values, float)
    return [float(f"{value:.9g}") if np.isfinite(value) else None for value in scaled]


def _build_traces(plot: LinePlot, legend: list[LegendEntry]) -> Iterator[dict[str, Any]]:
    for index, entry in enumerate(legend):
        x, y = (np.asarray(values, float) for values in plot.lines[entry.name])
        trace = entry.build_style(len(x) <= MAX_MARKER_COUNT)
        trace["meta"] = index
        trace |= {"x": _convert_to_list(x, get_x_scale(plot)), "y": _convert_to_list(y)}
        trace["line"]["shape"] = "vh" if plot.is_stepped else "linear"
        if entry.name in plot.bands:
            low, high = plot.bands[entry.name]
            errors = {"array": _convert_to_list(high - y), "arrayminus": _convert_to_list(y - low)}
            trace["error_y"] = errors | {"symmetric": False, "thickness": 1, "color": entry.color}
        if plot.marked_x:
            trace["mode"] = "lines+markers"
            trace["marker"]["size"] = [MARKER_SIZE * (value in plot.marked_x) for value in x]
        yield trace


def build_interactive_plot(plot: LinePlot, row_names: Sequence[str]) -> InteractivePlot:
    legend = [build_legend_entry(plot, name, row_names) for name in plot.lines]
    data = {"traces": [*_build_traces(plot, legend)], "layout": build_layout(plot)}
    return InteractivePlot(plot, legend, data)
