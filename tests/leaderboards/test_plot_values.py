"""Each plotted point equals the cell of the table that its plot illustrates."""

import re

import numpy as np
import pytest

from helpers.leaderboards import get_rows, index_rows, load_published_tables, load_tables
from helpers.record_builder import RecordBuilder
from robvib.evaluators.membership.metrics import compute_metrics, select_worst_case
from robvib.leaderboards.plots import metrics, robustness
from robvib.records import Figure
from robvib.utils.notation import format_epsilon

STUDIES = ["ref-vib-mnist", "stf-bnn-fashion-mnist"]
TRAINING = {"trained_on": "x", "hardware": "CPU", "trained_parameters": 1, "peak_bytes": 1}
TRAINING |= {"seconds": 1, "prerequisite_seconds": 0}


def get_drawn_points(plot):
    """What matplotlib is given for each line, as {x: y}."""
    lines = plot.draw_figure().axes[0].lines
    return {name: dict(line.get_xydata()) for name, line in zip(plot.lines, lines, strict=False)}


def get_sweep_cells(row, epsilons):
    columns = {0: "Clean"} | {eps: f"eps={format_epsilon(eps)}" for eps in epsilons}
    return {
        eps: row[column].value.mean for eps, column in columns.items() if row[column].is_numeric
    }


def save_seeds(name="m", **model):
    return [RecordBuilder(name, s, key=f"{name}{s}{model}", recipe=name, **model) for s in range(2)]


def assert_attack_plots_equal_tables(tables):
    plots = list(robustness.build_attack_plots(tables.leaderboard))
    sweeps = {table.stem: (key, index_rows(table)) for key, table in tables.sweeps.items()}
    for plot in plots:
        key, rows = sweeps[plot.stem]
        epsilons = tables.leaderboard.sweeps[key]
        assert not plot.is_stepped
        assert get_drawn_points(plot) == {n: get_sweep_cells(r, epsilons) for n, r in rows.items()}
    return plots


def test_attack_plots_of_published_studies_equal_their_tables():
    fgsm, _ = assert_attack_plots_equal_tables(load_published_tables(STUDIES[0])[0])
    assert fgsm.lines["VIB-M(REF+FGSM)"][1][2:] == pytest.approx([96.4, 96.7, 97.2, 98.1, 98.6])
    assert "VIB-M(REF+FGSM) (rises_with_eps)" in fgsm.labels
    assert len(assert_attack_plots_equal_tables(load_published_tables(STUDIES[1])[1])) == 5


def test_attack_plot_omits_failed_cells_and_averages_seeds():
    for builder, count in zip(save_seeds(), (40, 50), strict=True):
        builder.attack("pgd", count, 0.1).attack("pgd", count + 20, 0.3)
    builder.attack("pgd", 0, error="crashed")
    (plot,) = assert_attack_plots_equal_tables(load_tables()[0])
    assert get_drawn_points(plot) == {"m": {0: 100, 0.1: 45, 0.3: 65}}


@pytest.mark.parametrize(("study", "expected_count"), [(STUDIES[0], 72), (STUDIES[1], 21)])
def test_worst_case_plot_passes_through_its_table(study, expected_count):
    tables, count = load_published_tables(study)[-1], 0
    plot = next(robustness.build_worst_case_plots(tables.leaderboard))
    rows, epsilons = get_rows(tables, "worst"), tables.leaderboard.sweeps["worst", "Linf"]
    for name, points in get_drawn_points(plot).items():
        cells = get_sweep_cells(rows[name], epsilons)
        shared = cells.keys() & points.keys()
        assert {e: points[e] for e in shared} == pytest.approx({e: cells[e] for e in shared})
        count += len(shared)
    assert count == expected_count


def test_worst_case_plot_has_the_accuracy_between_the_columns():
    (plot,) = robustness.build_worst_case_plots(load_published_tables(STUDIES[0])[0].leaderboard)
    x, y = plot.lines["VIB-M(REF)"]
    assert y[np.searchsorted(x, 0.12)] == pytest.approx(69.7)


def assert_roc_equals_table(tables):
    (plot,) = (p for p in metrics.build_metric_plots(tables.leaderboard) if "ROC" in p.title)
    rows = get_rows(tables, "membership")
    for name, points in get_drawn_points(plot).items():
        for rate, column in {0.001: "TPR at 0.1% FPR", 0.01: "TPR at 1% FPR"}.items():
            cell = rows[name][column]
            expected = pytest.approx(cell.value.mean / 100) if cell.is_numeric else None
            assert points.get(rate) == expected


@pytest.mark.parametrize("study", ["stf-bnn-fashion-mnist", "stf-bnn-fashion-mnist/rmia"])
def test_membership_roc_of_published_studies_equals_its_table(study):
    assert_roc_equals_table(load_published_tables(study)[0])


@pytest.mark.parametrize("count", [200, 2000])
def test_membership_roc_equals_its_table_over_seeds_attacks_and_runs(count):
    rng = np.random.default_rng(count)
    for builder in save_seeds():
        for shift in (1.0, 0.2):
            # The second attack has the lower AUC, but the higher rate at few false positives.
            members = {"a": rng.normal(shift, 1, count), "b": rng.normal(0, 4 * shift, count)}
            scores = {name: np.r_[each, rng.normal(size=count)] for name, each in members.items()}
            values = [v for a in scores for v in compute_metrics(a, *np.split(scores[a], 2))]
            figures = select_worst_case(values) + values
            builder.save("membership", {"shift": shift}, figures=figures, arrays=scores)
    assert_roc_equals_table(load_tables()[0])


def test_reliability_diagram_gives_the_ece_of_its_table():
    tables = load_published_tables(STUDIES[1])[0]
    plot, rows = (
        next(metrics.build_metric_plots(tables.leaderboard)),
        get_rows(tables, "calibration"),
    )
    for name, points in get_drawn_points(plot).items():
        (record,) = (r for r in tables.leaderboard.rows[name][0].records if r.kind == "calibration")
        counts, _ = np.histogram(record.arrays["confidence"], 15, (0, 1))
        gaps = [abs(confidence - accuracy) for confidence, accuracy in points.items()]
        # The diagram omits the bins with fewer than 10 images, each of which adds under 1 / n.
        plotted, omitted = counts[counts >= 10] @ gaps, counts[counts < 10].sum()
        ece = rows[name]["ECE"].value.mean / 100 * counts.sum()
        assert plotted - 1e-3 <= ece <= plotted + omitted + 1e-3


def test_stability_plot_equals_its_table():
    (tables,) = load_published_tables("stf-bnn-fashion-mnist/layer-stability")
    (plot,), rows = metrics.build_metric_plots(tables.leaderboard), get_rows(tables, "stability")
    for name, points in get_drawn_points(plot).items():
        cells = {n: rows[name][f"Layer {n}"].value.mean for n in range(1, len(points) + 1)}
        assert len(cells) >= 5 and points == pytest.approx(cells)


def test_tradeoff_plots_equal_the_leaderboard_in_the_units_of_the_budget():
    for beta in (1, 2):
        for builder in save_seeds(settings={"beta": beta}):
            builder.attack("audit", 20 * beta + builder.model.seed, 8 / 255, headline=True)
            builder.save_curve(np.linspace(0.02, 0.03 * beta, 100) + 0.02, sweep=[8 / 255])
    (tables,) = load_tables()
    worst, median = map(get_drawn_points, robustness.build_tradeoff_plots(tables.leaderboard))
    for name, row in get_rows(tables, "leaderboard").items():
        numerator = float(row["Median distance"].mean_text.removesuffix("/255"))
        assert worst[name] == {100: pytest.approx(row["Worst"].value.mean)}
        assert median[name] == {100: pytest.approx(numerator, abs=0.005)}


def test_history_plot_equals_its_table():
    history = [
        {"clean": 90 + n, "robust": 50 - n, "threat": "Linf 0.2", "kept": False} for n in range(3)
    ]
    RecordBuilder(training=TRAINING | {"history": history}, settings={"epochs": 3})
    (tables,) = load_tables()
    (plot,) = metrics.build_history_plots(tables.leaderboard)
    (table,) = (table for table in tables.all if table.stem == "toy_history")
    assert get_drawn_points(plot) == {
        f"m, {label}": {row["Epoch"].value.mean: row[column].value.mean for row in table.rows}
        for label, column in {"clean": "Clean", "PGD": "PGD"}.items()
    }


def test_effort_plot_equals_the_evidence_of_its_check():
    builder = RecordBuilder()
    for effort, count in {1: 50, 2: 47}.items():
        job = {"attack": "audit", "norm": "Linf", "eps": 0.2, "parameters": {"effort": effort}}
        details = {"label": "Audit", "phrases": [], "strong": True, "headline": True}
        is_correct = np.arange(100) < count
        arrays = {"correct": 1.0 * is_correct, "distance": np.where(is_correct, np.inf, 0.2)}
        builder.save("evasion", job, arrays=arrays, details=details)
    fields = {"figures": [Figure("accuracy", 0, n=10)], "details": {"class_names": ["only"]}}
    builder.save("checks", {}, arrays={"label": np.zeros(100, int)}, **fields)
    (tables,) = load_tables()
    (plot,) = robustness.build_effort_plots(tables.leaderboard)
    assert get_drawn_points(plot) == {"m": {1: 50, 2: 47}}
    (evidence,) = (
        r["Evidence"] for r in tables.checks.evidence[0].rows if "effort" in r["Evidence"]
    )
    assert [float(each) for each in re.findall(r"\d+\.\d+", evidence)][:2] == [50, 47]
