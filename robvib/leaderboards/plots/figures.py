"""A leaderboard's figures, each drawn once for the paper and `figures/`."""

import io
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

lazy from matplotlib import rc_context
lazy from matplotlib.figure import Figure

from robvib.leaderboards.analysis.leaderboard import Leaderboard
from robvib.leaderboards.plots import examples, metrics, robustness
from robvib.leaderboards.plots.line_plot import LinePlot

STYLE: Any = {
    "font.size": 8,
    "axes.formatter.limits": (-3, 5),
    "axes.formatter.useoffset": False,
    # Publishers reject Type 3 fonts.
    "pdf.fonttype": 42,
    "text.parse_math": False,
    "text.usetex": False,
    "savefig.bbox": "standard",
}
# Omit versions and dates, so that equal figures give equal files.
METADATA: dict[str, dict] = {"png": {"Software": None}, "pdf": {"CreationDate": None}}


def render_figure(draw: Callable[[], Figure], *extensions: str) -> dict[str, bytes]:
    """Call `draw`, and return the file content for each of `extensions`, `png` or `pdf`."""
    files = {}
    with rc_context(STYLE), warnings.catch_warnings():
        # A glyph that the font lacks is drawn as a box; the tables have the full name.
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently does not support")
        figure = draw()
        for extension in extensions:
            buffer = io.BytesIO()
            figure.savefig(buffer, format=extension, dpi=300, metadata=METADATA[extension])
            files[extension] = buffer.getvalue()
    return files


@dataclass(frozen=True)
class RenderedFigure:
    stem: str
    subject: str
    title: str
    caption: str
    # By file extension.
    files: dict[str, bytes]


def _render_plot(plot: LinePlot) -> RenderedFigure:
    files = render_figure(plot.draw_figure, *METADATA)
    return RenderedFigure(plot.stem, plot.subject, plot.title, plot.caption, files)


def build_other_plots(leaderboard: Leaderboard) -> list[LinePlot]:
    """Every plot but those of the worst case."""
    builders = (
        *(robustness.build_tradeoff_plots, metrics.build_metric_plots),
        *(robustness.build_effort_plots, metrics.build_history_plots),
        robustness.build_attack_plots,
    )
    return [plot for build in builders for plot in build(leaderboard)]


class LeaderboardFigures:
    def __init__(self, leaderboard: Leaderboard) -> None:
        plots = [*robustness.build_worst_case_plots(leaderboard), *build_other_plots(leaderboard)]
        self.all = [*map(_render_plot, plots)]
        self.example_rows = examples.collect_figure_examples(leaderboard)
        if self.example_rows:
            files = render_figure(lambda: examples.draw_examples(self.example_rows), *METADATA)
            stem, title = leaderboard.get_stem("examples"), "adversarial examples"
            self.all.append(RenderedFigure(stem, leaderboard.title, title, examples.CAPTION, files))
