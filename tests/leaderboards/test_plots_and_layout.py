"""Plots, LaTeX and terminal output show the measured values and fit their width."""

import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import robvib
from helpers.record_builder import RecordBuilder, read_table
from robvib import RobvibError, statistics
from robvib.leaderboards.analysis.curves import compute_worst_curves
from robvib.leaderboards.analysis.leaderboard import build_leaderboards
from robvib.leaderboards.plots.examples import collect_figure_examples
from robvib.leaderboards.plots.robustness import build_tradeoff_plots, build_worst_case_plots
from robvib.leaderboards.publish import publish_results
from robvib.leaderboards.renderers.terminal import render_terminal
from robvib.leaderboards.tables.layout import LeaderboardTables
from robvib.records.accuracies import compute_accuracies
from robvib.records.model_results import group_records, read_records
from robvib.utils.notation import parse_number

TRAINING = {"trained_on": "x", "hardware": "CPU", "trained_parameters": 1, "peak_bytes": 1}
TRAINING |= {"seconds": 1, "prerequisite_seconds": 0}


def load_leaderboard():
    all_results = group_records(read_records([Path("r")]))
    (leaderboard,) = build_leaderboards({each: compute_accuracies(each) for each in all_results})
    return leaderboard


def save_curve(builder, distances, ranking_eps=None, flags=(), arrays=None, **details):
    job = {"attack": "curve", "norm": "Linf", "eps": None, "parameters": {}, "sweep": []}
    details |= {"label": "Curve", "phrases": [], "strong": True, "headline": ranking_eps}
    job["sweep"] = [ranking_eps] if ranking_eps else []
    arrays = {"distance": distances, "correct": 1.0 * np.isinf(distances)} | (arrays or {})
    return builder.save(
        "distances", job, arrays=arrays, details=details | {"right_after": 0}, flags=[*flags]
    )


def sample_distances(median, n=100):
    return median * np.random.default_rng(0).lognormal(0, 0.6, n)


def build_variant(beta, seed=0):
    settings = {"beta": beta, "epochs": 1, "lr": 0.001}
    model = {"settings": settings, "changed": ["beta"], "training": TRAINING, "recipe": "r"}
    return RecordBuilder("trades", seed, label="TRADES", key=f"{beta}{seed}", **model)


def test_plotted_curve_is_exact_and_its_csv_is_bounded_and_accurate():
    distances = sample_distances(0.1, 900)
    save_curve(RecordBuilder(n=900), distances, flags=["masked"])
    (plot,) = build_worst_case_plots(load_leaderboard())
    x, y = plot.lines["m"]
    epsilons = np.random.default_rng(1).uniform(0, distances.max(), 300)
    exact = 100 * (distances > epsilons[:, None]).mean(1)
    plotted = y[np.searchsorted(x, epsilons)]
    assert (plotted <= exact + 1e-9).all() and np.isclose(plotted, exact).mean() > 0.98
    assert plot.labels == ["m (masked)"]
    low, high = plot.bands["m"]
    assert (y[500], low[500], high[500]) == pytest.approx(statistics.percent(distances > x[500]))
    publish_results(Path("r"))
    rows = read_table("worst_curves")
    expected = [100 * (distances > parse_number(eps)).mean() for eps in rows.eps]
    assert 100 < len(rows) <= 201 and set(rows.Flags) == {"masked"}
    np.testing.assert_allclose(rows.Worst.astype(float), expected, atol=0.0051)


def test_single_seed_curve_does_not_exceed_the_accuracy_of_all_seeds():
    save_curve(build_variant(1).attack("audit", 100), np.full(100, 0.3))
    build_variant(1, seed=1).attack("audit", 20)
    (curve,) = compute_worst_curves(load_leaderboard(), "Linf").values()
    assert curve.evaluate_at(np.array([0.2, 0.25])).tolist() == [60, 60]


def test_stochastic_model_curve_uses_the_next_grid_value_and_ends_with_the_grid():
    builder = RecordBuilder(draws={"selection": 1, "scoring": 1})
    for eps, fraction in {0.1: 0.9, 0.2: 0.4}.items():
        job = {"attack": "curve", "norm": "Linf", "eps": eps, "parameters": {}}
        details = {"label": "Curve", "phrases": [], "strong": True}
        builder.save("grid", job, arrays={"correct": np.full(100, fraction)}, details=details)
    (plot,) = build_worst_case_plots(load_leaderboard())
    np.testing.assert_allclose(plot.lines["m"], [[0, 0.1, 0.2], [100, 90, 40]])
    assert plot.draw_figure().axes[0].lines[0].get_drawstyle() == "steps-pre"


def test_x_axis_covers_a_steep_curve_and_the_ranking_eps():
    save_curve(
        RecordBuilder().attack("audit", 0, 4 / 255, headline=True),
        sample_distances(0.1 / 255),
        4 / 255,
    )
    (plot,) = build_worst_case_plots(load_leaderboard())
    axes = plot.draw_figure().axes[0]
    assert axes.get_xscale() == "log" and axes.get_xlim()[1] > 4 / 255
    assert [tick.get_text() for tick in axes.get_xticklabels()] == ["0.01/255", "0.1/255", "1/255"]


def test_tradeoff_plot_compares_only_variants_of_one_defense():
    build_variant(1).attack("audit", 30)
    build_variant(6).attack("pgd", 90)
    RecordBuilder("other").attack("audit", 50)
    (plot,) = build_tradeoff_plots(load_leaderboard())
    assert list(plot.lines.values()) == [([100], [30]), ([100], [90])]
    assert plot.labels == ["TRADES [beta=1]", "TRADES [beta=6] (weak)"]


@pytest.mark.parametrize("is_stored", [False, True])
def test_examples_show_the_magnified_perturbation_and_the_classes(is_stored):
    pair = np.full((2, 1, 1, 1, 3), 100, np.uint8)
    pair[1, 0, 0, 0] = 98, 100, 102
    arrays = {"examples": pair, "example_classes": np.array([[3], [5]])}
    arrays |= {"example_changes": np.uint8([[[[9, 8, 7]]]])} if is_stored else {}
    details = {"example_names": [["cat", "dog"]]} if is_stored else {}
    save_curve(RecordBuilder(), sample_distances(0.1), arrays=arrays, **details)
    (example,) = collect_figure_examples(load_leaderboard())[0].examples
    perturbation = np.hsplit(example.pixels, 3)[1][0, :, 0]
    expected = ([9, 8, 7], "cat", "dog") if is_stored else ([1, 128, 255], "3", "5")
    assert (perturbation.tolist(), example.true_class, example.predicted_class) == expected


def save_many_records():
    for beta, seed in np.ndindex(3, 2):
        builder = build_variant(beta, seed)
        for attack, eps in np.ndindex(2, 6):
            builder.attack(("fgsm", "pgd")[attack], 90 - 5 * eps - seed, round(0.2 - 0.03 * eps, 2))
        builder.attack("audit", 30 + 10 * beta + seed, flags=["masked"] * (beta == 2))
        save_curve(builder, np.sort(sample_distances(0.3))[::-1], 0.2)


def test_terminal_output_starts_with_the_ranking_fits_and_warns_once():
    save_many_records()
    leaderboard = load_leaderboard()
    tables = LeaderboardTables(leaderboard, []).select_for_terminal()
    text = render_terminal(tables, leaderboard.title)
    lines = text.splitlines()
    assert lines[1].split()[:4] == ["Rank", "Method", "Clean", "Worst"]
    assert max(map(len, lines)) <= 100
    assert text.count("masked:") == text.count("Weakly evaluated") == text.count("under PGD") == 1
    letter = re.search(r"\[(\w)\] masked:", text)[1]
    assert re.search(rf"beta=2.* ± 0.71 \[{letter}\]", lines[4])


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_latex_article_compiles_fits_and_bolds_no_flagged_value():
    save_many_records()
    RecordBuilder("models/" + "a_long_name/" * 6 + "模型.pt").attack("pgd", 99)
    robvib.report("r")
    for command in ("pdflatex -halt-on-error report", "bibtex report"):
        process = subprocess.run(
            command.split(), cwd="r", check=True, capture_output=True, text=True
        )
        assert not re.search("Overfull|too large|multiply|Warning--", process.stdout)
    latex = Path("r/tables.tex").read_text()
    leaderboard = latex[: latex.index(r"\bottomrule")]
    assert r"\label{tab:toy_leaderboard}" in leaderboard and r"\ell_\infty" in leaderboard
    assert re.findall(r"textbf\{([\d.]+) ", leaderboard)[:1] == [
        read_table("leaderboard").Worst.iloc[0][:5]
    ]
    assert not any("textbf" in line for line in leaderboard.splitlines() if "beta=2" in line)
    assert not re.search(r"textbf\{50.50", latex)
    assert pd.read_csv("r/toy_settings.csv").beta.tolist() == [0, 1, 2]
    assert re.findall(r"\{([a-z]+)\d{4}", Path("r/report.bib").read_text()) == [
        *("madry", "zhang", "goodfellow", "athalye", "andriushchenko")
    ]


def test_figures_follow_the_records_and_untracked_files_are_kept():
    RecordBuilder().attack("pgd", 50, 0.1).attack("pgd", 40)
    Path("r/figures").mkdir()
    Path("r/figures/toy_pgd.pdf").write_text("mine")
    with pytest.raises(RobvibError, match=r"figures/toy_pgd\.pdf"):
        robvib.report("r")
    Path("r/figures/toy_pgd.pdf").rename("r/figures/mine.pdf")
    robvib.report("r")
    assert Path("r/figures/toy_pgd.pdf").read_bytes().startswith(b"%PDF")
    for path in Path("r/records").glob("m-pgd*"):
        path.unlink()
    publish_results(Path("r"))
    assert [path.name for path in Path("r/figures").iterdir()] == ["mine.pdf"]
