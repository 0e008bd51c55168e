"""Names the three files of a results directory that a reader opens."""

import shlex
from pathlib import Path

from robvib.leaderboards.report_manifest import PAGE_NAME
from robvib.leaderboards.tables.layout import LeaderboardTables
from robvib.utils.manifest import FIGURES_DIRECTORY

# This name sorts before the tables' names.
GUIDE_NAME = "00-start-here.txt"
OTHER_FILES_NOTE = (
    "The other CSV files hold the other tables, and results.csv has every number in one table. "
    "Keep records/, because robvib rebuilds all of these files from it."
)
PAPER_NOTE = "For a paper, robvib report writes Markdown, LaTeX, BibTeX and PDF figures here."


def describe_main_tables(all_tables: list[LeaderboardTables]) -> dict[str, str]:
    """By file name, what each leaderboard's main table and its table of images hold."""
    descriptions: dict[str, str] = {}
    for tables in all_tables:
        descriptions |= {f"{table.stem}.csv": "the ranking" for table in tables.all[:1]}
        descriptions[f"{tables.leaderboard.get_stem('images')}.csv"] = "each image, weakest first"
    return descriptions


def render_file_guide(all_tables: list[LeaderboardTables]) -> str:
    """The content of `GUIDE_NAME`."""
    files = {PAGE_NAME: "the summary, tables, curves and weakest images"}
    files |= describe_main_tables(all_tables)
    lines = [f"  {name:{max(map(len, files))}}  {text}" for name, text in files.items()]
    return "\n".join(["Open these files:", "", *lines, "", OTHER_FILES_NOTE, PAPER_NOTE, ""])


def format_hint(directory: Path, all_tables: list[LeaderboardTables], has_documents: bool) -> str:
    """A command's last lines, which end with the page."""
    paper = f"see report.tex and {FIGURES_DIRECTORY}/ in {directory}"
    if not has_documents:
        paper = f"run: robvib report {shlex.quote(str(directory))}"
    files = describe_main_tables(all_tables).items()
    lines = [f"{description.capitalize()}: {directory / name}" for name, description in files]
    return "\n".join([f"For a paper, {paper}", *lines, f"Open {directory / PAGE_NAME}"])
