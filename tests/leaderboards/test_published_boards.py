"""The tables of the published studies show their uncertainty, and say only what is true."""

import csv
import io
import re

import pytest

from helpers.leaderboards import (
    get_rows,
    get_texts,
    index_rows,
    load_published_tables,
    render_tables,
)
from robvib.leaderboards.renderers.csv_text import render_table_csv
from robvib.leaderboards.renderers.latex_tables import render_floats
from robvib.leaderboards.renderers.markdown import render_markdown_table
from robvib.leaderboards.renderers.prose import describe_evaluation, describe_provenance


@pytest.fixture
def mnist():
    return load_published_tables("ref-vib-mnist")[0]


@pytest.fixture
def fashion():
    return load_published_tables("stf-bnn-fashion-mnist")[0]


@pytest.fixture
def fashion_attacked():
    return load_published_tables("stf-bnn-fashion-mnist")[1]


def render_all_formats(tables, table):
    latex = "\n".join(render_floats(table, "")).replace(r"\%", "%").replace(r"\\", " ")
    latex = latex.replace(r"\allowbreak{}", "")
    texts = render_tables(tables), render_table_csv(table), render_markdown_table(table, ""), latex
    return [" ".join(text.split()) for text in texts]


def test_overlapping_membership_values_are_tied_in_every_format(fashion):
    rows = get_rows(fashion, "membership")
    columns = "Rank", "AUC 95% CI", "Tied ranks"
    assert [rows["STF-BNN"][column].text for column in columns] == ["1", "0.565 to 0.587", "1 to 6"]
    assert [rows["Baseline"][column].text for column in columns] == [
        "5",
        "0.575 to 0.598",
        "1 to 6",
    ]
    assert rows["Deep ensemble"]["Tied ranks"].text == ""
    for text in render_all_formats(fashion, fashion.metrics[1]):
        assert "0.565 to 0.587" in text and "1 to 6" in text and "differ significantly" in text


def test_first_rank_on_half_an_image_is_tied(fashion_attacked):
    first, *others = get_rows(fashion_attacked, "leaderboard").values()
    assert (first["Rank"].text, first["Worst"].text) == ("1", "0.20")
    assert [row["Tied ranks"].text for row in (first, *others)] == ["1 to 7"] * 7


def test_metric_tables_explain_each_column_and_their_own_rule(fashion, fashion_attacked):
    calibration, membership = fashion.metrics
    expected = [
        (fashion, calibration, ["expected calibration error", "negative log-likelihood"]),
        (fashion, calibration, ["Brier is", "OOD AUROC (mnist) is", "by ECE alone, lowest first"]),
        (fashion, membership, ["AUC is", "true-positive rate", "by AUC alone, lowest first"]),
        (fashion, fashion.rankings[0], ["says nothing about robustness", "91.80 to 92.85"]),
        (fashion_attacked, fashion_attacked.metrics[0], ["by Accuracy alone, highest first"]),
    ]
    for tables, table, phrases in expected:
        for text in render_all_formats(tables, table):
            assert [phrase for phrase in phrases if phrase not in text] == []
        assert "Worst" not in " ".join(table.notes)
    assert " ".join(calibration.notes).count("lower is better") == 3


def test_rows_are_in_the_order_that_their_table_states(mnist, fashion, fashion_attacked):
    ranked = [t for each in (mnist, fashion, fashion_attacked) for t in each.all if t.ranked_by]
    assert len(ranked) == 9
    for table in ranked:
        column, direction = table.ranked_by.split(", ")
        values = [row[column].value.mean for row in index_rows(table).values() if row["Rank"].text]
        values = [round(value, 9) for value in values]
        assert values == sorted(values, reverse=direction == "higher is better")


def test_significance_tests_are_compact_and_no_p_value_is_zero(mnist):
    assert get_texts(mnist, "leaderboard", "p vs next")["VIB-M(PGD)"] == "<0.0001"
    assert len(mnist.differences[0].rows) == 2 * 11
    (complete,) = (table for table in mnist.all if table.stem == "mnist_differences")
    p_values = [float(row["p"]) for row in csv.DictReader(io.StringIO(render_table_csv(complete)))]
    assert len(p_values) == 132 and 0 < min(p_values) < 1e-250


def test_quoted_values_stand_beside_ours_in_the_shape_of_the_paper(mnist):
    fgsm, pgd = map(index_rows, mnist.quoted)
    assert len(fgsm) == len(pgd) == 12
    row = pgd["VIB-M(REF+PGD)"]
    epsilons = ("0.05", "0.1", "0.15", "0.2", "0.25", "0.3")
    assert list(row)[:8] == ["Method", "Clean", *(f"eps={eps}" for eps in epsilons)]
    assert (row["eps=0.3"].text, row["Our worst case at 0.3"].text) == ("93.64 / 76.40", "46.90")
    assert row["eps=0.3"].footnote_flags == row["Flags"].flags == ["pgd_overrates"]
    assert {flag for row in fgsm.values() for flag in row["Flags"].flags} == {"rises_with_eps"}
    assert not any(table.stem == "mnist_quoted" for table in mnist.supplementary)
    (complete,) = (table for table in mnist.all if table.stem == "mnist_quoted")
    text = render_table_csv(complete)
    assert len(complete.rows) == 156 and "pgd_overrates" in text and "curve_only" not in text


def test_only_weakly_evaluated_values_above_zero_have_a_warning(mnist):
    table = mnist.sweeps["worst", "Linf"]
    warned = [cell.annotated_text for cell in table.cells if cell.footnote_flags]
    assert sorted(warned) == [f"{v} (weak)" for v in ("1.50", "27.61", "3.74", "72.82", "88.66")]
    assert {cell.csv_text for cell in table.cells if cell.text == "0.00"} == {"0.00"}
    cell = index_rows(table)["Baseline(PGD)"]["eps=0.25"]
    assert (cell.annotated_text, cell.csv_text) == ("71.90†", "71.90 (curve_only)")
    # At eps 0.3, the curve leaves Baseline(PGD+REF) 22.70, and all attacks together 16.50.
    assert table.notes[-1].startswith("†") and "up to 6.20 points lower" in table.notes[-1]


def test_one_thread_is_singular(mnist, fashion):
    for tables in (mnist, fashion):
        texts = describe_evaluation(tables.leaderboard), describe_provenance(tables.leaderboard)
        assert all(re.search(r"1 thread\b", text) and "threads" not in text for text in texts)
        assert set(get_texts(tables, "costs", "Hardware").values()) == {"AMD EPYC, 1 thread"}


def test_terminal_output_fits_100_columns(mnist, fashion, fashion_attacked):
    for tables in (mnist, fashion, fashion_attacked):
        assert max(map(len, render_tables(tables).splitlines())) <= 100
