"""A line plot that is one column wide, and whose lines stay distinct in grayscale."""

import math
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

lazy from matplotlib.axes import Axes
lazy from matplotlib.figure import Figure
lazy from matplotlib.ticker import MaxNLocator, NullLocator

from robvib.leaderboards.tables.model import INLINE_FLAGS, format_with_flags
from robvib.utils.notation import format_epsilon

# More lines than this are indistinguishable; the tables list every row.
MAX_LINES = 20
# In inches. A fixed layout halves the drawing time.
WIDTH, AXES_HEIGHT, LINE_HEIGHT = 3.2, 1.9, 0.145
LEFT_MARGIN, RIGHT_MARGIN, BOTTOM_MARGIN = 0.5, 0.16, 0.42
# Okabe and Ito's palette without its lightest color, which vanishes in grayscale.
COLORS = ("#0072b2", "#d55e00", "#009e73", "#000000", "#cc79a7", "#e69f00", "#56b4e9")
LINE_STYLES = ("-", "--", "-.", ":")
MARKERS = "os^DvP<X>"
ACCURACY_AXIS: dict[str, Any] = {"ylabel": "accuracy (%)", "ylim": (-2, 102)}
type ArrayPair = tuple[Any, Any]


@dataclass(frozen=True)
class LinePlot:
    # The file name without an extension.
    stem: str
    # The plot is titled "subject: title".
    subject: str
    title: str
    # The x and y values, by line name.
    lines: dict[str, ArrayPair]
    flags: dict[str, set[str]]
    # Keyword arguments of `Axes.set`.
    axes_options: dict[str, Any]
    caption: str = ""
    # The lower and upper confidence bounds, by line name.
    bands: dict[str, ArrayPair] = field(default_factory=dict)
    has_diagonal: bool = False
    is_stepped: bool = False
    # Whether the x ticks are written as 8/255.
    has_fraction_ticks: bool = False
    # Each is drawn as a vertical line.
    ranking_epsilons: Sequence[float] = ()
    # The x values that get a marker on a line with many points. Default: a few, evenly spaced.
    marked_x: Sequence[float] = ()
    # Those of `flags` that the legend shows.
    legend_flags: frozenset[str] = frozenset(INLINE_FLAGS)

    @property
    def labels(self) -> list[str]:
        """The legend's entries. A long name is truncated before its flags are appended."""
        return [
            format_with_flags(
                textwrap.fill(name, 42, max_lines=2),
                self.legend_flags.intersection(self.flags.get(name, ())),
            )
            for name in list(self.lines)[:MAX_LINES]
        ]

    def draw_figure(self) -> Figure:
        labels = ["\n".join(textwrap.wrap(label, 44)) for label in self.labels]
        columns = 2 if max(map(len, labels)) <= 19 else 1
        legend_lines = math.ceil(sum(label.count("\n") + 1 for label in labels) / columns)
        remark = f" (first {MAX_LINES} rows)" * (len(self.lines) > MAX_LINES)
        title = textwrap.wrap(f"{self.subject}: {self.title}{remark}", 46, max_lines=3)
        bottom = BOTTOM_MARGIN + LINE_HEIGHT * legend_lines + 0.08
        height = bottom + AXES_HEIGHT + LINE_HEIGHT * len(title) + 0.08
        # Other tick labels are wider than percentages.
        left = LEFT_MARGIN * (1 if ACCURACY_AXIS.items() <= self.axes_options.items() else 1.35)
        figure = Figure(figsize=(WIDTH, height))
        axes = figure.add_axes(
            (left / WIDTH, bottom / height, 1 - (left + RIGHT_MARGIN) / WIDTH, AXES_HEIGHT / height)
        )
        handles = [self._draw_line(axes, index) for index in range(len(labels))]
        self._format_axes(axes)
        figure.text(0.5, 1 - 0.03 / height, "\n".join(title), ha="center", va="top")
        spacing = {"labelspacing": 0.3, "columnspacing": 1, "handlelength": 3, "borderaxespad": 0}
        figure.legend(
            handles, labels, loc="lower center", ncols=columns, fontsize=7, frameon=False, **spacing
        )
        return figure

    def _draw_line(self, axes: Axes, index: int) -> Any:
        name = list(self.lines)[index]
        (x, y), color = self.lines[name], COLORS[index % len(COLORS)]
        style: dict[str, Any] = {"color": color, "lw": 1.1, "ms": 3.5, "mfc": "white", "mew": 0.8}
        style["ls"] = LINE_STYLES[index % len(LINE_STYLES)]
        style["marker"] = MARKERS[index % len(MARKERS)]
        if len(x) == 1:
            style |= {"ls": "", "ms": 5}
        if name in self.bands and len(x) == 1:
            axes.vlines(x, *self.bands[name], color=color, lw=0.8)
        elif name in self.bands:
            axes.fill_between(x, *self.bands[name], step="pre", color=color, alpha=0.13, lw=0)
        if self.marked_x:
            style["markevery"] = [i for i, value in enumerate(x) if value in self.marked_x]
        elif len(x) > 15:
            style["markevery"] = slice(len(x) // 40 * (index % 5 + 1), None, len(x) // 6)
        return axes.plot(x, y, drawstyle="steps-pre" if self.is_stepped else "default", **style)[0]

    def _format_axes(self, axes: Axes) -> None:
        if self.has_diagonal:
            axes.plot([1e-4, 1], [1e-4, 1], color="gray", ls=":", lw=0.8)
        axes.set(**self.axes_options)
        axes.grid(alpha=0.25, lw=0.5)
        axes.spines[["top", "right"]].set_visible(False)
        left, right = axes.get_xlim()
        for x in (eps for eps in self.ranking_epsilons if left <= eps <= right):
            axes.axvline(x, color="gray", lw=0.8, zorder=1)
            axes.text(x, 80, format_epsilon(x), size=7, color="dimgray", rotation=90, ha="right")
        for axis in (axes.xaxis, axes.yaxis):
            if axis.get_scale() == "log":
                axis.set_minor_locator(NullLocator())
                axis.set_major_formatter("{x:g}")
        if self.has_fraction_ticks:
            levels: Any = MaxNLocator(4, steps=[1, 2, 4, 5, 10]).tick_values(0, 255 * right)
            if axes.get_xscale() == "log":
                levels = [10.0**power for power in range(-6, 3)]
            levels = [level for level in levels if left <= level / 255 <= right]
            levels = levels[:: math.ceil(len(levels) / 5)]
            labels = [f"{level:g}/255" if level else "0" for level in levels]
            axes.set_xticks([level / 255 for level in levels], labels)
