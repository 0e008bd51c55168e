"""A difference within the curve's search slack decides no rank and no comparison."""

from itertools import combinations
from pathlib import Path

import numpy as np
import pytest

from helpers.record_builder import RecordBuilder, read_table
from robvib.leaderboards.analysis.comparisons import compare_rows
from robvib.leaderboards.analysis.leaderboard import build_leaderboards
from robvib.leaderboards.analysis.rankings import rank_by_median_distance
from robvib.leaderboards.publish import publish_results
from robvib.leaderboards.renderers.latex_tables import render_floats
from robvib.leaderboards.renderers.prose import describe_evaluation
from robvib.leaderboards.tables.explanations import SLACK_NOTE
from robvib.leaderboards.tables.rankings import build_distance_tables
from robvib.records.accuracies import compute_accuracies
from robvib.records.model_results import group_records, read_records


def save_row(name, distances, slack):
    return RecordBuilder(name).save_curve(np.broadcast_to(distances, 100), search_slack=slack)


def load_leaderboard():
    all_results = group_records(read_records([Path("r")]))
    (leaderboard,) = build_leaderboards({each: compute_accuracies(each) for each in all_results})
    return leaderboard


def get_ranks():
    return {row.name: row.rank for row in rank_by_median_distance(load_leaderboard(), "Linf")}


@pytest.mark.parametrize(
    ("slacks", "expected"),
    [
        ((0, 0, 0), [1, 2, 3]),
        ((0.005, 0.005, 0.005), [1, 2, 3]),
        ((0.015, 0, 0), [1, 1, 3]),
        ((0, 0.015, 0.5), [1, 2, 2]),
        ((0.015, 0.015, 0), [1, 1, 1]),
        ((1, 0, 0), [1, 1, 1]),
    ],
)
def test_medians_within_slack_of_larger_share_rank(slacks, expected):
    for name, median, slack in zip("abc", (1, 0.99, 0.98), slacks, strict=True):
        save_row(name, median, slack)
    assert get_ranks() == dict(zip("abc", expected, strict=True))


def test_infinite_median_keeps_its_rank():
    save_row("a", np.inf, 1)
    save_row("b", 5, 0.02)
    assert get_ranks() == {"a": 1, "b": 2}


def test_most_converged_run_sets_slack():
    save_row("a", 1.01, 0.05).save_curve(np.ones(100), search_slack=0.001)
    save_row("b", 0.99, 0)
    assert get_ranks() == {"a": 1, "b": 2}


def test_slack_applies_to_tie_break_but_not_to_audited_accuracy():
    for name, median, correct_count in [("a", 1, 90), ("b", 0.99, 90), ("c", 1, 89)]:
        save_row(name, median, 0.5).attack("audit", correct_count)
    publish_results(Path("r"))
    assert read_table("leaderboard").Rank.to_dict() == {"a": "1", "b": "1", "c": "3"}


@pytest.mark.parametrize(
    ("slack", "expected"),
    # At the midpoint of the medians, 52 images differ without slack, and 4 after a slack of 5%.
    [(0, 2 * 0.5**52), (0.05, 2 * 0.5**4), (0.1, 1)],
)
def test_paired_test_must_hold_after_subtracting_slack(slack, expected):
    save_row("a", [1.01] * 48 + [1.1] * 52, slack)
    save_row("b", [1.0] * 52 + [1.04] * 48, 0)
    (comparison,) = compare_rows(load_leaderboard())
    assert comparison.p_value == pytest.approx(expected, rel=1e-6, abs=0)


def test_outputs_state_slack():
    save_row("a", 1, 0.015)
    save_row("b", 0.99, 0)
    save_row("c", 0.5, 0)
    publish_results(Path("r"))
    assert read_table("worst_curves").Slack.to_dict() == {"a": "0.015", "b": "0", "c": "0"}
    assert "by at most 1.5% (the search slack)" in describe_evaluation(load_leaderboard())
    (table,) = build_distance_tables(load_leaderboard())
    (latex,) = render_floats(table, "toy")
    assert SLACK_NOTE in latex
    assert [rf"\textbf{{{median}}}" in latex for median in (1, 0.99, 0.5)] == [True, True, False]


@pytest.mark.parametrize("seed", range(3))
def test_random_differences_within_slack_decide_nothing(seed):
    rng = np.random.default_rng(seed)
    distances = rng.uniform(0.999, 1.001, 100)
    scales, slacks = np.sort(rng.uniform(1, 1.2, 8))[::-1], rng.uniform(0, 0.04, 8)
    for index, (scale, slack) in enumerate(zip(scales, slacks, strict=True)):
        save_row(str(index), scale * distances, slack)
    ranks = get_ranks()
    significant = {each.names for each in compare_rows(load_leaderboard()) if each.is_significant}
    floors = scales * (1 - slacks)
    for i, j in combinations(range(8), 2):
        if floors[i] <= scales[j]:
            assert ranks[str(i)] == ranks[str(j)]
            assert (str(i), str(j)) not in significant
        if floors[:j].min() > scales[j]:
            assert ranks[str(j)] == j + 1
        if floors[i] > 1.003 * scales[j]:
            assert (str(i), str(j)) in significant
