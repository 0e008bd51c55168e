"""One leaderboard's part of the report, which the Markdown, LaTeX and HTML renderers share."""

from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property

from robvib.leaderboards.plots.figures import LeaderboardFigures
from robvib.leaderboards.renderers.prose import describe_evaluation, describe_provenance
from robvib.leaderboards.tables.layout import LeaderboardTables
from robvib.leaderboards.tables.model import Table
from robvib.records.flags import explain_flag


class Section:
    def __init__(self, tables: LeaderboardTables) -> None:
        self.source, self.leaderboard = tables, tables.leaderboard
        self.description = describe_evaluation(self.leaderboard)
        self.provenance = describe_provenance(self.leaderboard)
        self.paper_tables = tables.select_for_paper()
        main_tables = [*tables.rankings, *tables.metrics, *tables.document_sweeps.values()]
        self.tables = [replace(t, notes=[*t.notes, self.provenance]) for t in main_tables]
        self.tables += tables.supplementary

    @cached_property
    def figures(self) -> LeaderboardFigures:
        """Drawing takes seconds, and the HTML page needs none of it."""
        return LeaderboardFigures(self.leaderboard)


def build_legend(tables: Iterable[Table]) -> dict[str, str]:
    """The explanation of each flag in `tables`, sorted by flag."""
    return {flag: explain_flag(flag) for flag in sorted({f for t in tables for f in t.flags})}
