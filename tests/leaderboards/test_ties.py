"""Rows that do not differ significantly are marked, and equal models are rarely told apart."""

import numpy as np
import pytest

import robvib
from helpers.leaderboards import get_rows, get_texts, load_tables, render_tables
from helpers.record_builder import RecordBuilder, read_table
from helpers.synthetic import build_linear_model
from robvib import statistics
from robvib.evaluators.base import Evaluator, Measurement
from robvib.leaderboards.analysis.significance import PairwiseTests, run_pairwise_tests
from robvib.records import Figure


def save_metric(builder, estimate, arrays=None, rank_by=("Score", False)):
    figures = [Figure("score", *estimate, n=builder.data.n, column="Score")]
    builder.save("plugin", {}, figures=figures, arrays=arrays or {}, details={"rank_by": rank_by})


def get_ties(topic):
    return list(get_texts(load_tables()[0], topic, "Tied ranks").values())


def test_ties_are_not_transitive():
    # Five differing images give p = 0.0625, and ten give 0.002.
    for name, count in {"a": 90, "b": 85, "c": 80, "d": 20}.items():
        RecordBuilder(name).attack("audit", count)
    RecordBuilder("unranked").attack("pgd", 88)
    assert get_ties("leaderboard") == ["1 to 2", "1 to 3", "2 to 3", "", ""]


def test_rows_that_share_a_rank_are_tied_whatever_their_p_value():
    p_values = {("a", "b"): 0.001, ("a", "c"): 0.001, ("b", "c"): 0.001}
    assert PairwiseTests({"a": 1, "b": 2, "c": 2}, p_values).tied_ranks == {
        "b": (2, 3),
        "c": (2, 3),
    }


def test_one_small_p_value_among_many_pairs_separates_nothing():
    ranks = {str(rank): rank for rank in range(1, 11)}
    tests = run_pairwise_tests(ranks, lambda *names: 0.01 if names == ("1", "10") else 0.5)
    assert set(tests.tied_ranks.values()) == {(1, 10)}


def test_seed_variance_ties_rows_that_differ_as_single_models():
    for name, counts in {"a": (95, 60), "b": (70, 40)}.items():
        for seed, count in enumerate(counts):
            RecordBuilder(name, seed, key=f"{name}{seed}", recipe=name).attack("audit", count)
    assert get_ties("leaderboard") == ["1 to 2"] * 2


def test_search_slack_ties_distances():
    for name, distance in {"a": 1, "b": 0.99, "c": 0.5}.items():
        RecordBuilder(name).save_curve(np.full(100, distance), search_slack=0.02)
    assert get_ties("leaderboard") == ["1 to 2", "1 to 2", ""]


def test_few_fractional_differences_are_not_significant():
    first = np.r_[0.5, 0.5, 0.5, 0.5, 0.45, np.zeros(995)]
    assert statistics.compute_paired_p_value(first, np.zeros(1000)) == 2 / 2**5


@pytest.mark.parametrize(("has_arrays", "expected"), [(True, ""), (False, "1 to 2")])
def test_plugin_metric_is_paired_if_it_stores_per_image_values(has_arrays, expected):
    for name, count in {"a": 60, "b": 50}.items():
        hits = np.arange(100) < count
        arrays = {"hit": hits, "unrelated": np.arange(100.0)} if has_arrays else {}
        save_metric(RecordBuilder(name), statistics.percent(hits), arrays)
    assert get_ties("plugin") == [expected] * 2


@pytest.mark.parametrize(("seed_count", "expected"), [(1, "1 to 2"), (3, "")])
def test_values_without_intervals_differ_only_over_seeds(seed_count, expected):
    for name, value in {"a": 90, "b": 10}.items():
        for seed in range(seed_count):
            save_metric(RecordBuilder(name, seed), [value + seed])
    assert get_ties("plugin") == [expected] * 2


def test_infinite_value_is_ranked_without_a_test():
    for name, value in {"a": np.inf, "b": 1.0}.items():
        save_metric(RecordBuilder(name), (value, 0, np.inf), {"loss": np.full(100, value)})
    assert get_ties("plugin") == ["1 to 2"] * 2


@pytest.mark.parametrize("overconfidence", [0, 0.1])
def test_equally_calibrated_models_rarely_differ(overconfidence):
    rng, p_values = np.random.default_rng(0), []
    for _ in range(300):
        confidence = rng.beta(5, 1, (2, 300))
        correct = rng.random(300) < confidence - overconfidence
        terms = map(statistics.compute_ece_terms, confidence, correct, strict=True)
        p_values.append(statistics.compute_paired_p_value(*terms))
    assert np.mean(np.array(p_values) < 0.05) <= 0.075


def test_equally_robust_rows_rarely_have_a_sole_winner():
    rng, winner_count = np.random.default_rng(0), 0
    for _ in range(100):
        correct = rng.normal(size=200) + rng.normal(0, 0.5, (6, 200)) > 0
        rows = dict(zip("abcdef", sorted(correct, key=sum, reverse=True), strict=True))
        tests = run_pairwise_tests(
            {name: rank for rank, name in enumerate(rows, 1)},
            lambda a, b, rows=rows: statistics.compute_paired_p_value(rows[a], rows[b]),
        )
        winner_count += min(tests.p_values.values()) < 0.05
    assert winner_count <= 8


def test_fifty_rows_are_all_tested_and_fit_the_terminal():
    for index in range(50):
        RecordBuilder(f"model {index:02}").attack("audit", 100 - 2 * index)
    (tables,) = load_tables()
    rows = list(get_rows(tables, "leaderboard").values())
    # Four differing images give p = 0.125, and six give 0.031.
    assert [rows[i]["Tied ranks"].text for i in (0, 24, 49)] == ["1 to 3", "23 to 27", "48 to 50"]
    assert len(tables.comparisons) == 1225 and len(get_rows(tables, "differences")) == 49
    text = render_tables(tables)
    assert text.count("model 24") == 1 and max(map(len, text.splitlines())) <= 100


def test_long_name_wraps_within_the_terminal():
    name = "checkpoints/" * 10 + "final.safetensors"
    RecordBuilder(name).attack("audit", 50)
    lines = render_tables(load_tables()[0]).splitlines()
    assert max(map(len, lines)) <= 100 and "50.00" in lines[2]
    assert lines[2].split()[1] + lines[3].strip() + lines[4].strip() == name


class MeanConfidence(Evaluator):
    """The mean probability of the
    predicted class.

    Not shown.
    """

    name, rank_by = "confidence", ("Confidence", False)

    def measure(self, context):
        values = context.summarize_predictions(context.test).arrays["confidence"]
        estimate = statistics.estimate_mean(values)
        return Measurement([Figure("confidence", *estimate, len(values), column="Confidence")])


def test_plugin_table_has_its_docstring_direction_and_interval(synthetic_file, monkeypatch):
    monkeypatch.setitem(
        robvib.utils.registry.EVALUATORS.locations, "confidence", f"{__name__}:MeanConfidence"
    )
    robvib.bench(
        build_linear_model(), synthetic_file, attacks="none", metrics="confidence", out="r"
    )
    row = read_table("confidence", "blobs").iloc[0]
    assert row.Notes.startswith("The mean probability of the predicted class. Rows are ranked by")
    assert row["Ranked by"] == "Confidence, higher is better" and " to " in row["Confidence 95% CI"]
