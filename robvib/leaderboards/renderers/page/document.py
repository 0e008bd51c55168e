"""Assembles the report's self-contained page."""

from collections.abc import Collection
from dataclasses import dataclass

lazy from plotly.offline import get_plotlyjs

from robvib.leaderboards.plots.figures import build_other_plots
from robvib.leaderboards.renderers import file_guide
from robvib.leaderboards.renderers.html_environment import get_environment
from robvib.leaderboards.renderers.page.explorer import Explorer, build_explorers
from robvib.leaderboards.renderers.page.gallery import GalleryRow, build_galleries
from robvib.leaderboards.renderers.page.line_plots import InteractivePlot, build_interactive_plot
from robvib.leaderboards.renderers.page.significance_matrix import (
    SignificanceMatrix,
    build_matrices,
)
from robvib.leaderboards.renderers.section import Section, build_legend
from robvib.leaderboards.renderers.summary import Summary
from robvib.leaderboards.tables.model import Table

# Over all worst-case curves of a page. A step takes 19 bytes, beside the 4.7 MB of plotly.js.
MAX_STEP_COUNT = 125_000
MIN_STEPS_PER_CURVE = 200


@dataclass(frozen=True)
class PageSection:
    section: Section
    # Each ranking's table, with the matrices of its tests.
    rankings: list[tuple[Table, list[SignificanceMatrix]]]
    explorers: list[Explorer]
    gallery: list[GalleryRow]
    plots: list[InteractivePlot]
    # The tables of the topics of the same names. `details` has those that no other topic shows.
    classes: list[Table]
    metrics: list[Table]
    published: list[Table]
    details: list[Table]


def _build_section(section: Section, gallery: list[GalleryRow], step_count: int) -> PageSection:
    tables, leaderboard = section.source, section.leaderboard
    ranked = [cell.text for table in tables.rankings[:1] for cell in table.columns["Method"]]
    names = [n for n in dict.fromkeys([*ranked, *leaderboard.rows]) if n in leaderboard.rows]
    matrices = build_matrices(leaderboard)
    # The order of `tables.rankings`. A ranking by clean accuracy has no matrix.
    threats: list[tuple[str, float | None]] = [*leaderboard.ranking_threats]
    threats = threats or [(norm, None) for norm in leaderboard.curves]
    groups = [
        [matrices.pop(key) for key in ((norm, eps), (norm, None)) if key in matrices]
        for norm, eps in threats
    ]
    rankings = [*zip(tables.rankings, groups or [[]] * len(tables.rankings), strict=True)]
    explorers = [*build_explorers(leaderboard, names, step_count)]
    plots = [build_interactive_plot(plot, names) for plot in build_other_plots(leaderboard)]
    gallery = sorted(gallery, key=lambda row: names.index(row.name))
    classes = [*tables.classes.by_class, *tables.classes.confusions]
    metrics = [table for table in tables.metrics if table not in classes]
    # The list of other results can have hundreds of rows, so only the papers' tables are open.
    published = tables.quoted
    shown = {table.stem for table in (*classes, *published, *tables.differences)}
    others = [*tables.document_sweeps.values(), *tables.supplementary]
    details = [table for table in others if table.stem not in shown]
    groups_of_tables = classes, metrics, published, details
    return PageSection(section, rankings, explorers, gallery, plots, *groups_of_tables)


def render_page(sections: list[Section], summary: Summary, file_names: Collection[str]) -> str:
    """The page links only to `file_names`, which are paths relative to its directory."""
    leaderboards = [section.leaderboard for section in sections]
    curve_count = sum(len(rows) for each in leaderboards for rows in each.curves.values())
    step_count = max(MIN_STEPS_PER_CURVE, MAX_STEP_COUNT // max(1, curve_count))
    galleries = zip(sections, build_galleries(leaderboards), strict=True)
    page_sections = [_build_section(section, rows, step_count) for section, rows in galleries]
    has_plots = any(each.explorers or each.plots for each in page_sections)
    template = get_environment().get_template("report.html")
    return template.render(
        page_sections=page_sections,
        summary=summary,
        legend=build_legend(table for section in sections for table in section.tables),
        file_names=file_names,
        main_files=file_guide.describe_main_tables([section.source for section in sections]),
        file_guide=file_guide,
        plotly_bundle=get_plotlyjs() if has_plots else "",
    )
