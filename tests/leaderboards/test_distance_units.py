"""Distances are written in the units of the budget, except in CSV files."""

import logging
import re

import numpy as np
import pytest

import robvib
from helpers.leaderboards import get_texts, load_tables, render_tables
from helpers.record_builder import RecordBuilder, read_table
from helpers.report_text import read_document
from helpers.synthetic import build_linear_model
from robvib.leaderboards.plots.robustness import build_worst_case_plots
from robvib.leaderboards.renderers.prose import describe_evaluation
from robvib.utils.notation import format_distance


def test_zero_and_infinity_have_no_unit():
    actual = [format_distance(distance, 255) for distance in np.array([0, 0.002083, np.inf])]
    assert actual == ["0", "0.531/255", "inf"]


@pytest.mark.parametrize(
    ("eps", "distance", "expected"),
    [
        (1 / 255, 0.002083, "0.531/255"),
        (0.01, 0.002083, "0.002083"),
        (None, 0.002083, "0.531/255"),
        (None, 0.2, "0.2"),
    ],
)
def test_table_and_plot_use_the_units_of_the_budget(eps, distance, expected):
    builder = RecordBuilder().save_curve(np.full(100, distance), sweep=[])
    if eps:
        builder.attack("audit", 100, eps, headline=True)
    (tables,) = load_tables()
    (plot,) = build_worst_case_plots(tables.leaderboard)
    assert get_texts(tables, "leaderboard", "Median distance") == {"m": expected}
    assert f"{expected} to {expected}" in render_tables(tables)
    assert plot.has_fraction_ticks == ("/" in expected)


def test_documents_have_fractions_and_csv_files_plain_numbers():
    for name, distance in {"a": 0.002083, "b": 0.001}.items():
        builder = RecordBuilder(name).save_curve(np.full(100, distance), sweep=[])
        builder.attack("audit", 100, 1 / 255, headline=True)
    robvib.report("r")
    for name in ("report.md", "report.html", "tables.tex"):
        text = read_document(f"r/{name}")
        assert "0.531/255" in text and "0.276/255" in text
    row = read_table("leaderboard").loc["a"]
    assert row[["Median distance", "Its 95% CI"]].tolist() == ["0.002083", "0.002083 to 0.002083"]
    assert read_table("differences").Lead.tolist() == ["0.00", "0.001083"]


def test_progress_log_uses_the_units_of_the_budget(synthetic_file, caplog):
    with caplog.at_level(logging.INFO, "robvib"):
        robvib.bench(build_linear_model(), synthetic_file, attacks="curve", eps="8/255", n_test=12)
    assert re.search(r"so far [\d.]+/255 \([\d.]+/255 to [\d.]+/255\)", caplog.text)


def test_loaded_model_is_not_described_as_trained():
    RecordBuilder("v1", settings={"image_shape": "3x32x32"}, changed=["image_shape"])
    description = describe_evaluation(load_tables()[0].leaderboard)
    assert "We loaded v1 with image_shape=3x32x32." in description and "trained" not in description
