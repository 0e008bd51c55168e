"""A stopped run's rows state their images, have no rank, and never improve on a finished record."""

import logging
import shutil
from pathlib import Path

import numpy as np
import pytest

import robvib
from helpers.record_builder import RecordBuilder, read_table
from helpers.report_text import read_document
from robvib import statistics
from robvib.leaderboards.publish import publish_results
from robvib.records import Figure
from robvib.records.accuracies import compute_accuracies
from robvib.records.curves import compute_curves
from robvib.records.model_results import group_records, read_records

DRAWS = {"draws": 1, "selection": 4, "scoring": 4}


def publish():
    """Return the rows of `results.csv` by method, seed, attack and eps, which is 0 for a median."""
    return publish_results(Path("r")).set_index(["method", "seed", "attack", "eps"]).sort_index()


def read_leaderboard(*columns, table="leaderboard"):
    return {name: row.tolist() for name, row in read_table(table)[[*columns]].iterrows()}


def save_grid_point(builder, eps, correct, flags=("partial",)):
    job = {"attack": "curve", "version": 1, "norm": "Linf", "eps": eps, "parameters": {}}
    details = {"label": "Curve", "phrases": [], "strong": True}
    arrays = {"correct": np.array(correct, float), "safety": np.array(correct, float) - 0.5}
    arrays = arrays if len(correct) else {}
    builder.save("grid", job, details=details, arrays=arrays, flags=[*flags])


def build_stochastic(n):
    builder = RecordBuilder(n=n, draws=DRAWS, has_clean_record=False)
    return builder.save("clean", {}, arrays={"correct": np.ones(n), "safety": np.ones(n)})


def test_partial_audit_has_interval_of_its_images_and_no_rank():
    RecordBuilder("stopped").attack("audit", 48, stopped_at=64)
    RecordBuilder("a").attack("audit", 50)
    RecordBuilder("b").attack("audit", 10)
    worst = publish().loc["stopped", 0, "worst", 0.2]
    assert (worst.n, worst.value, worst["flags"]) == (64, 75, "partial")
    # The Wilson interval of 48 in 64.
    assert (worst.ci_low, worst.ci_high) == pytest.approx((63.18, 83.99), abs=0.01)
    assert read_leaderboard("Rank", "Worst", "Images", "Audit", "Flags") == {
        "a": ["1", "50.00", "100", "50.00", ""],
        "b": ["2", "10.00", "100", "10.00", ""],
        "stopped": ["", "75.00", "64", "75.00 (partial, n=64)", "partial"],
    }
    assert read_leaderboard("Against", table="differences") == {"a": ["b"]}


def test_finished_curve_keeps_its_images_and_gains_partial_examples():
    # The curve breaks images 100 to 199 at eps 0.2, and the audit images 60 to 63.
    builder = RecordBuilder(n=200).save_curve([0.5] * 100 + [0.1] * 100)
    builder.attack("audit", 60, stopped_at=64).attack("fgsm", 0, stopped_at=0)
    rows = publish().loc["m", 0]
    columns = ["n", "value", "flags"]
    assert rows.loc[("worst", 0.2), columns].tolist() == [200, 48, "curve_only;partial"]
    assert rows.loc[("audit", 0.2), columns].tolist() == [64, 93.75, "partial"]
    assert rows.loc[("curve", 0), columns].tolist() == [200, 0.3, ""]
    assert rows.loc[("worst", 0), columns].tolist() == [200, 0.15, "partial"]
    assert rows.loc[("fgsm", 0.2), ["n", "flags"]].tolist() == [0, "partial"]
    assert np.isnan(rows.loc["fgsm", 0.2].value)
    assert read_leaderboard("Rank", "FGSM") == {"m": ["", "not run (partial)"]}


@pytest.mark.parametrize(
    ("fgsm_count", "expected"),
    [(90, [20, 25, "partial"]), (10, [100, 5, "partial;weakly_evaluated"])],
)
def test_weak_attack_on_more_images_never_raises_worst_case(fgsm_count, expected):
    RecordBuilder().attack("fgsm", fgsm_count).attack("audit", 5, stopped_at=20)
    assert publish().loc[("m", 0, "worst", 0.2), ["n", "value", "flags"]].tolist() == expected


def test_median_uses_only_images_that_curve_reached():
    RecordBuilder().attack("fgsm", 100).save_curve(
        [0.01, 0.02, 0.03, 0.04, 0.05], flags=["partial"]
    )
    assert publish().loc[("m", 0, "worst", 0), ["n", "value"]].tolist() == [5, 0.03]
    assert read_leaderboard("Rank", "Images", table="distances") == {"m": ["", "5"]}
    first_step = read_table("worst_curves").iloc[0]
    assert first_step[["Worst", "Low", "Images"]].tolist() == ["100.00", "56.55", "5"]


def test_pending_weak_attack_removes_rank_until_it_ends():
    builder = RecordBuilder().attack("audit", 50).attack("fgsm", 0, stopped_at=0)
    publish()
    assert read_leaderboard("Rank", "Worst", "Flags") == {"m": ["", "50.00", "partial"]}
    builder.attack("fgsm", 0, error="no gradient", flags=["not_applicable"])
    builder.attack("fgsm", 0, stopped_at=0)
    publish()
    assert read_leaderboard("Rank", "FGSM", "Flags") == {"m": ["1", "n/a", ""]}


def test_later_run_with_other_settings_ends_partial_state_and_keeps_examples():
    builder = RecordBuilder().attack("audit", 90).attack("audit", 30, steps=400, stopped_at=40)
    assert publish().loc[("m", 0, "worst", 0.2), ["value", "flags"]].tolist() == [80, "partial"]
    builder.attack("audit", 0, steps=5, error="crashed")
    assert publish().loc["m", 0, "worst", 0.2]["flags"] == "partial"
    builder.attack("audit", 95, steps=10)
    assert publish().loc[("m", 0, "worst", 0.2), ["value", "flags"]].tolist() == [80, ""]


def test_partial_audit_does_not_clear_warning_flag():
    builder = RecordBuilder().attack("audit", 50, flags=["masked"], unmasks=True)
    builder.attack("audit", 50, steps=400, stopped_at=64, unmasks=True)
    assert publish().loc["m", 0, "worst", 0.2]["flags"] == "masked;partial"


def test_unequal_image_counts_raise_no_flag_about_attacks():
    builder = RecordBuilder().attack("audit", 0, 0.1).attack("fgsm", 50)
    builder.attack("pgd", 50, 0.1).attack("pgd", 50, stopped_at=20)
    assert publish().loc["m", 0, "pgd", 0.2]["flags"] == "partial;weakly_evaluated"


@pytest.mark.parametrize(
    ("stopped_at", "expected"),
    [(0, ["40.00", "100", "1"]), (50, ["30.00 ± 14.14", "50 to 100", "2"])],
)
def test_one_partial_seed_removes_rank(stopped_at, expected):
    RecordBuilder(seed=0).attack("audit", 40).save_curve(np.ones(100))
    RecordBuilder(seed=1).attack("audit", 10, stopped_at=stopped_at)
    assert publish().loc["m", 0, "worst", 0.2]["flags"] == ""
    columns = "Rank", "Flags", "Worst", "Images", "Seeds"
    assert read_leaderboard(*columns) == {"m": ["", "partial", *expected]}
    assert read_leaderboard("Rank", "Flags", table="distances") == {"m": ["", "partial"]}
    assert "partial" in read_table("worst").loc["m", "eps=0.2"]


def test_grid_median_uses_images_that_every_point_covers():
    builder = build_stochastic(8).save_curve([], flags=["partial"])
    save_grid_point(builder, 0.1, [1] * 8)
    save_grid_point(builder, 0.3, [0] * 4)
    save_grid_point(builder, 0.5, [])
    columns = ["n", "value", "flags"]
    # On all 8 images the accuracy would reach 50% only at 0.3.
    assert publish().loc[("m", 0, "worst", 0), columns].tolist() == [4, 0.2, "partial"]
    for eps, correct in [(0.1, 1), (0.3, 0), (0.5, 0)]:
        save_grid_point(builder, eps, [correct] * 8, flags=())
    assert publish().loc[("m", 0, "worst", 0), columns].tolist() == [8, 0.2, ""]


def test_grid_without_clean_record_has_median():
    builder = RecordBuilder(n=8, draws=DRAWS, has_clean_record=False)
    save_grid_point(builder, 0.1, [1, 1, 1, 0])
    save_grid_point(builder, 0.3, [1, 0, 0, 0])
    assert publish().loc[("m", 0, "worst", 0), ["n", "value"]].tolist() == [4, 0.2]
    assert read_table("worst_curves").Worst.tolist() == ["75.00", "75.00", "25.00"]


def test_sanity_checks_ignore_partial_runs():
    builder = RecordBuilder().attack("audit", 50).attack("fgsm", 0, stopped_at=8)
    builder.attack("audit", 50, steps=400, stopped_at=8)
    fields = {"figures": [Figure("accuracy", 0, n=10)], "details": {"class_names": ["only"]}}
    builder.save("checks", {}, arrays={"label": np.zeros(100, int)}, **fields)
    publish()
    assert read_table("checks").loc["m", "One step"] == "not run"
    assert read_table("classes").loc["m", "Class only"] == "42.0 (partial)"


def test_every_output_shows_partial_rows(caplog):
    RecordBuilder("done").attack("audit", 50).attack("pgd", 70, 0.1).attack("pgd", 60)
    stopped = RecordBuilder("stopped", has_clean_record=False).attack("audit", 48, stopped_at=64)
    stopped.attack("pgd", 9, 0.1, stopped_at=32).attack("pgd", 0, stopped_at=0)
    stopped.save_curve(np.linspace(0.1, 1, 64), flags=["partial"])
    pending = RecordBuilder("pending", has_clean_record=False).save_curve([], flags=["partial"])
    pending.attack("audit", 0, stopped_at=0)
    with caplog.at_level(logging.INFO, "robvib.tables"):
        frame = publish_results(Path("r"), "toy100")
    assert frame[frame.method == "pending"].n.eq(0).all()
    robvib.report("r")
    assert read_leaderboard("Clean", "Worst", "Images")["pending"] == [
        *("not run (partial)", "not run", "0")
    ]
    texts = {
        name: read_document(f"r/{name}") for name in ("report.md", "report.html", "tables.tex")
    }
    for name, text in (texts | {"terminal": caplog.text}).items():
        assert "Images" in text and "n=64" in text and "not run" in text, name
        assert "failed" not in text and "nan" not in text.split(), name
    assert "was unfinished for pending and stopped," in texts["report.md"]


@pytest.mark.parametrize("seed", range(3))
def test_random_stops_give_upper_bounds_and_no_rank(seed):
    rng = np.random.default_rng(seed)
    for _ in range(8):
        shutil.rmtree("r", ignore_errors=True)
        builder, distances = RecordBuilder(n=40), rng.uniform(0, 0.4, 40)
        counts = {name: int(rng.choice([0, 8, 24, 40])) for name in ("curve", "audit", "fgsm")}
        builder.save_curve(distances[: counts["curve"]], flags=["partial"] * (counts["curve"] < 40))
        best = np.where(np.arange(40) < counts["curve"], distances, np.inf)
        for attack in ("audit", "fgsm"):
            correct_count, count = rng.integers(41), counts[attack]
            builder.attack(attack, correct_count, stopped_at=count if count < 40 else None)
            best[correct_count:count] = best[correct_count:count].clip(max=0.2)
        (results,) = group_records(read_records([Path("r")]))
        accuracies = {a.attack: a for a in compute_accuracies(results) if a.eps == 0.2}
        worst, curve = accuracies.pop("worst"), compute_curves(results)[-1]
        assert ("partial" in worst.flags) == (min(counts.values()) < 40)
        assert {name: a.image_count for name, a in accuracies.items()} == counts
        assert worst.image_count >= max(counts["curve"], counts["audit"])
        if worst.image_count:
            assert worst.estimate == statistics.percent(best[: worst.image_count] > 0.2)
            assert all(worst.value <= a.value for a in accuracies.values() if a.image_count == 40)
        assert curve.image_count == counts["curve"]
        if curve.image_count:
            assert curve.median[0] == np.median(best[: counts["curve"]])
