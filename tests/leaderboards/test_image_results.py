"""The per-image table, the class tables and the gallery, against a linear model's known answers."""

import shutil
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import robvib
from helpers.record_builder import RecordBuilder, read_table
from helpers.release_builder import ReleaseBuilder, draw_distances
from helpers.report_text import read_document
from helpers.stopping import stop_at_call
from helpers.synthetic import (
    Wrapped,
    build_linear_model,
    build_stochastic_model,
    compute_boundary_distance,
    get_value,
    make_synthetic_tensors,
)
from robvib.attacks.base import Attack
from robvib.leaderboards.analysis.leaderboard import build_leaderboards
from robvib.leaderboards.plots.examples import collect_examples, collect_figure_examples
from robvib.leaderboards.publish import publish_results
from robvib.records import archive
from robvib.records.accuracies import compute_accuracies
from robvib.records.images import NO_CLASS
from robvib.records.model_results import group_records, read_records
from robvib.records.thumbnails import has_thumbnails
from robvib.utils.errors import DeadlineExceeded

ROOT = Path(__file__).parents[2]


def load_leaderboard(directory):
    all_results = group_records(read_records([Path(directory)]))
    return build_leaderboards({each: compute_accuracies(each) for each in all_results})[0]


def make_sorted_data(count=40, noise=0.2):
    """Grouped by class, so that `bench` shuffles it. The model misclassifies a few images."""
    x, y = make_synthetic_tensors(count, noise=noise)
    return x[y.argsort(stable=True)], y.sort().values


def test_table_and_gallery_match_the_model_over_all_chunks(monkeypatch):
    monkeypatch.setattr(Attack, "get_chunk_size", lambda *_: 16)
    model, (x, y) = build_linear_model(), make_sorted_data()
    results = robvib.bench(model, (x, y), attacks="fgsm,curve", eps=0.02)
    table = pd.read_csv("results/data_images.csv")
    assert table.distance.is_monotonic_increasing and sorted(table["index"]) == [*range(40)]
    probabilities = model(x).softmax(1).detach()[table["index"].tolist()]
    assert table.label.tolist() == y[table["index"].tolist()].tolist()
    assert table.predicted.tolist() == probabilities.argmax(1).tolist()
    np.testing.assert_allclose(table.confidence, probabilities.amax(1), rtol=1e-5)
    exact = compute_boundary_distance(model, x, y, "Linf").clamp(min=0)[table["index"].tolist()]
    np.testing.assert_allclose(table.distance, exact, rtol=0.1)
    is_wrong = table.correct == 0
    assert is_wrong.any() and table.adversarial_class[is_wrong].equals(table.predicted[is_wrong])
    assert (table.adversarial_class != table.label).all()
    assert (table.robust == (table.distance > 0.02)).all()
    assert 100 * table.robust.mean() == pytest.approx(get_value(results, "worst", eps=0.02))
    assert robvib.read_images("results").image_id.tolist() == table.image_id.tolist()

    (row,) = collect_examples(load_leaderboard("results"))
    weakest = table[~is_wrong].head(6)
    assert [example.index for example in row.examples] == weakest["index"].tolist()
    assert [int(e.predicted_class) for e in row.examples] == weakest.adversarial_class.tolist()
    for example in row.examples:
        assert np.array_equal(example.clean[..., 0], (255 * x[example.index, 0]).round())
        change = np.abs(example.adversarial.astype(int) - example.clean).max()
        assert change == pytest.approx(255 * example.distance, abs=0.51)

    classes = pd.read_csv("results/data_classes.csv").iloc[0]
    expected = 100 * table.groupby("label").robust.mean()
    actual = [float(classes[f"Class {label}"].split()[0]) for label in range(4)]
    assert actual == pytest.approx(expected.tolist())
    assert classes["Worst class"] == expected.idxmin()
    counts = table[table.robust == 0].value_counts(["label", "adversarial_class"])
    confusions = pd.read_csv("results/data_confusions.csv", index_col=[1, 2]).Images
    assert confusions.tolist() == counts.head(5).tolist() == counts[confusions.index].tolist()


@pytest.mark.parametrize("function", [robvib.curve, lambda *a: robvib.audit(*a, eps=0.04)])
def test_python_results_describe_their_adversarial_images(function):
    model, (x, y) = build_linear_model(), make_sorted_data(16)
    result = function(model, x, y)
    failed = result.images[result.images.distance < np.inf]
    indices = failed["index"].tolist()
    assert len(failed) > 3 and result.images.adversarial_class.count() == len(failed)
    assert (
        failed.adversarial_class.tolist() == model(result.adversarial).argmax(1)[indices].tolist()
    )
    distances = (result.adversarial - x).flatten(1).abs().amax(1)
    np.testing.assert_allclose(failed.distance, distances[indices], atol=1e-6)


def test_stochastic_model_has_distances_on_its_budgets():
    x, y = make_synthetic_tensors(24)
    robvib.bench(build_stochastic_model(), (x, y), attacks="fgsm", eps="0.04,0.08", seeds=2)
    table = robvib.read_images()
    assert table.seed.value_counts().tolist() == [24, 24]
    assert {0.04, 0.08, np.inf} <= set(table.distance) <= {0, 0.04, 0.08, np.inf}
    assert (table.distance[table.robust <= 0.5] <= 0.08).all()
    assert (table.predicted == table.label).tolist() == (table.correct > 0.5).tolist()
    failed = table[table.distance < np.inf]
    assert failed.adversarial_class.notna().all()
    assert (failed.adversarial_class != failed.label).all()
    (row,) = collect_examples(load_leaderboard("results"))
    assert len(row.examples) == 6 and all(example.clean is not None for example in row.examples)


def test_stopped_run_lists_the_images_that_it_reached_and_then_resumes(monkeypatch):
    model, data = build_linear_model(), make_synthetic_tensors(80)
    options = {"attacks": "pgd", "eps": 0.2, "settings": {"pgd.steps": 5}, "max_minutes": 60}
    with stop_at_call() as counter:
        robvib.bench(model, data, out="whole", **options)
    monkeypatch.setenv("ROBVIB_CACHE", "other-cache")
    with stop_at_call("deadline", counter.count - 10), pytest.raises(DeadlineExceeded):
        robvib.bench(model, data, **options)
    table = robvib.read_images()
    reached = table.dropna(subset="distance")
    assert 40 < len(reached) < 80 and sorted(reached["index"]) == [*range(len(reached))]
    assert reached.adversarial_class.notna().all() and table["flags"].str.contains("partial").all()
    (row,) = collect_examples(load_leaderboard("results"))
    assert "partial" in row.attack_description and all(e.clean is not None for e in row.examples)
    with stop_at_call():
        robvib.bench(model, data, **options)
    pd.testing.assert_frame_equal(robvib.read_images(), robvib.read_images("whole"))


def test_equal_logits_are_an_abstention():
    x, y = make_synthetic_tensors(12)
    model = Wrapped(build_linear_model(), after=lambda z: z * (z.argmax(1, keepdim=True) != 0))
    robvib.bench(model, (x, np.array([*"abcd"])[y]), attacks="none")
    table = robvib.read_images()
    assert set(table.predicted[table.label == "a"]) == {"(abstains)"}
    assert table.distance.isna().tolist() == (table.label != "a").tolist()


def save_outcomes(builder, attack, distances, classes=None, norm="Linf", flags=()):
    distances = np.array(distances, float)
    arrays = {"correct": 1.0 * np.isinf(distances), "distance": distances}
    arrays |= {"adversarial_class": np.array(classes)} if classes else {}
    job = {"attack": attack, "norm": norm, "eps": 0.2, "parameters": {}}
    details = {"label": attack, "phrases": [], "strong": True, "headline": norm == "Linf"}
    builder.save("evasion", job, arrays=arrays, details=details, flags=[*flags])


def save_clean_record(builder, labels, names, **arrays):
    arrays |= {"correct": np.ones(len(labels)), "label": np.array(labels)}
    builder.save("clean", {}, arrays=arrays, details={"class_names": names})


def test_class_comes_from_the_closest_example_and_unknown_values_stay_empty():
    builder, inf = RecordBuilder(n=4, has_clean_record=False), np.inf
    files = np.array(["=cmd|a.png", 'b,"\r\n.png', "@c.png", "d.png"])
    save_clean_record(builder, [0, 0, 0, 0], ["+cat", "dog", "-fox"], file_name=files)
    save_outcomes(builder, "audit", [0.2, 0.1, 0.2], [1, 1, 1], flags=["partial"])
    save_outcomes(builder, "pgd", [0.15, 0.2, inf], [2, 2, NO_CLASS], flags=["partial"])
    save_outcomes(builder, "square", [inf, inf, 0.05], flags=["partial"])
    save_outcomes(builder, "cw", [inf, inf, inf, 0.1], [*[NO_CLASS] * 3, 1], norm="L2")
    publish_results(Path("r"))
    table = pd.read_csv("r/toy_images.csv", dtype=str, keep_default_na=False)
    columns = ["file", "distance", "adversarial_class", "attack", "robust"]
    assert table[table.norm == "Linf"][columns].to_numpy().tolist() == [
        ["'@c.png", "0.05", "", "square", "0.0"],
        ['b,"\r\n.png', "0.1", "dog", "audit", "0.0"],
        ["'=cmd|a.png", "0.15", "'-fox", "pgd", "0.0"],
        ["d.png", "", "", "", ""],
    ]
    assert set(table.label) == {"'+cat"} and set(table["flags"][:4]) == {"partial"}
    assert table[table.norm == "L2"].distance.tolist() == ["0.1", "inf", "inf", "inf"]


def test_many_classes_get_a_short_table_and_a_full_csv_file():
    for seed in range(2):
        builder = RecordBuilder(seed=seed, n=2000, has_clean_record=False)
        save_clean_record(builder, np.arange(2000) % 1000, [f"c{i}" for i in range(1000)])
        builder.attack("audit", 990 + 5 * seed)
    publish_results(Path("r"))
    row = read_table("classes").loc["m"]
    assert row[["Worst class", "Images", "Classes at 0"]].tolist() == ["c995", "2", "5 of 1000"]
    full_row = read_table("all_classes").loc["m"]
    assert (full_row["Class c0"], full_row["Class c990"]) == ("50.0 ± 0.0", "25.0 ± 35.4")


def test_classes_without_a_budget_are_compared_by_median_distance():
    builder = RecordBuilder(n=6, has_clean_record=False)
    save_clean_record(builder, [0, 1] * 3, ["cat", "dog"])
    builder.save_curve([0.5, 0.1, 0.6, 0.2, 0.7, 0.9], sweep=())
    publish_results(Path("r"))
    row = read_table("classes").loc["m"]
    assert row[["Worst class", "Class cat", "Class dog"]].tolist() == ["dog", "0.6", "0.2"]


@pytest.mark.parametrize("name", ["format-1", "format-2"])
def test_earlier_formats_give_the_columns_that_they_hold(name):
    directory = ROOT / "tests/samples" / name
    table, stored = robvib.read_images(directory), pd.read_csv(directory / "results.csv")
    assert table[["file", "predicted", "confidence", "adversarial_class"]].isna().all(axis=None)
    assert not table.duplicated(["method", "norm", "image_id"]).any()
    worst = stored[(stored.attack == "worst") & (stored.metric == "accuracy")]
    actual = 100 * table.groupby(["method", "norm", "eps"]).robust.mean()
    expected = worst.set_index(["method", "norm", "eps"]).value[actual.index]
    assert len(actual) >= 2 and actual.tolist() == pytest.approx(expected.tolist())


def test_earlier_thumbnails_are_not_presented_as_the_weakest():
    with zipfile.ZipFile(ROOT / "leaderboards/ref-vib-mnist/records.zip") as packed:
        packed.extractall(
            "r", [n for n in packed.namelist() if n.startswith("records/ref_vib_m_pgd-")]
        )
    leaderboard = load_leaderboard("r")
    examples = collect_examples(leaderboard)[0].examples
    assert [(e.index, e.clean) for e in examples[:3]] == [(447, None), (659, None), (321, None)]
    row = collect_figure_examples(leaderboard)[0]
    assert [e.index for e in row.examples[:3]] == [0, 1, 2]
    assert row.attack_description.startswith("first successes")


def test_new_records_have_format_3():
    RecordBuilder()
    assert archive.read_versioned_arrays(next(Path("r/records").glob("*.npz")))[0] == 3


def count_thumbnail_records(directory):
    return sum(map(has_thumbnails, read_records([Path(directory)])))


def test_no_thumbnails_removes_them_and_holds_for_later_runs(run, synthetic_file):
    model, options = build_linear_model(), {"attacks": "fgsm", "n_test": 12}
    robvib.bench(model, synthetic_file, eps=0.2, **options)
    shutil.copytree("results", "kept")
    robvib.bench(model, synthetic_file, eps=0.3, thumbnails=False, **options)
    robvib.bench(model, synthetic_file, eps=0.25, **options)
    assert count_thumbnail_records("results") == 0
    assert len(collect_examples(load_leaderboard("results"))[0].examples) == 6
    robvib.bench(model, synthetic_file, eps=0.2, thumbnails=True, **options)
    assert count_thumbnail_records("results") == 1

    assert run("report kept")[0] == 0
    figure, page = Path("kept/figures/blobs_examples.png"), Path("kept/report.html")
    assert figure.exists() and "data:image/" in read_document(page)
    assert run("report kept --no-thumbnails")[0] == 0
    assert not figure.exists() and "data:image/" not in read_document(page)
    assert run("report kept --out copy")[0] == 0
    assert (count_thumbnail_records("kept"), count_thumbnail_records("copy")) == (1, 0)


def test_large_thumbnails_keep_their_aspect_ratio():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3 * 100 * 200, 2)).eval()
    x = torch.rand(8, 3, 100, 200)
    robvib.bench(model, (x, model(x).argmax(1)), attacks="fgsm", eps="0.1,0.2")
    (row,) = collect_examples(load_leaderboard("results"))
    assert [example.adversarial.shape for example in row.examples] == [(80, 160, 3)] * 6
    records = read_records([Path("results")])
    assert sum(len(record.arrays.get("thumbnail_pixels", ())) for record in records) == 6


def render_terminal_with_classes(suffix, caplog):
    builder = ReleaseBuilder(draw_distances()).add_attack()
    builder.records[0].details.class_names[:] = [f"{index}{suffix}" for index in range(4)]
    builder.save("results")
    caplog.set_level("INFO", "robvib.tables")
    publish_results(Path("results"), builder.data.fingerprint)
    return caplog.messages[-1]


def test_terminal_shortens_long_class_names(caplog):
    text = render_terminal_with_classes("x" * 60, caplog)
    assert "x" * 21 not in text and f"{'x' * 20}..." in text
    assert "x" * 60 in Path("results/pets_classes.csv").read_text()


def test_terminal_escapes_control_characters_in_class_names(caplog):
    text = render_terminal_with_classes("\x1b[2J\n", caplog)
    assert "\x1b" not in text and r"Class 0\x1b[2J\n" in text
