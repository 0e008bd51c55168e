"""Builds leaderboards and their tables from stored records, without writing files."""

from functools import cache
from pathlib import Path

from robvib.leaderboards.analysis.leaderboard import build_leaderboards, sort_results
from robvib.leaderboards.external_results import read_external_results
from robvib.leaderboards.renderers.terminal import render_terminal
from robvib.leaderboards.tables.layout import LeaderboardTables
from robvib.records.accuracies import compute_accuracies
from robvib.records.model_results import group_records, read_records

PUBLISHED = Path(__file__).parents[2] / "leaderboards"


def load_tables(directory="r"):
    """The `LeaderboardTables` of each test set in `directory`, largest first."""
    all_results = sort_results(group_records(read_records([Path(directory)])))
    leaderboards = build_leaderboards({each: compute_accuracies(each) for each in all_results})
    quoted = Path(directory, "quoted.csv")
    externals = read_external_results(quoted) if quoted.exists() else []
    return [LeaderboardTables(leaderboard, externals) for leaderboard in leaderboards]


@cache
def load_published_tables(study):
    return load_tables(PUBLISHED / study)


def get_rows(tables, topic):
    """The cells of the table `<dataset>_<topic>.csv`, by method and column."""
    stem = tables.leaderboard.get_stem(topic)
    return index_rows(next(table for table in tables.all if table.stem == stem))


def index_rows(table):
    rows = [
        dict(zip(table.columns, cells, strict=True))
        for cells in zip(*table.columns.values(), strict=True)
    ]
    return {row["Method"].text: row for row in rows}


def get_texts(tables, topic, column):
    return {name: row[column].text for name, row in get_rows(tables, topic).items()}


def render_tables(tables):
    """The text that `bench` prints."""
    return render_terminal(tables.select_for_terminal(), tables.leaderboard.title)
