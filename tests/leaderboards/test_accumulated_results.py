"""Results that accumulate in one directory: stale, flagged or incomparable ones are not ranked."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import robvib
from helpers.synthetic import build_linear_model, get_flags, get_value, make_synthetic_data
from robvib import RobvibError
from robvib.attacks.audit import Audit
from robvib.evaluators.calibration import Calibration
from robvib.leaderboards.external_results import read_external_results

TRAIN, HOLDOUT, TEST = (
    make_synthetic_data(200, seed=1),
    make_synthetic_data(60, seed=2),
    make_synthetic_data(40),
)
SMALL = {"arch": "mlp", "epochs": 5, "eps": 0.3}


def save_data(**splits):
    arrays = {f"{a}_{s}": v for s, xy in splits.items() for a, v in zip("xy", xy, strict=True)}
    np.savez("d.npz", **arrays)
    return "d.npz"


def read_table(name):
    return pd.read_csv(f"results/d_{name}.csv", dtype=str).fillna("").set_index("Method")


def test_model_of_changed_training_images_replaces_the_old_model():
    robvib.bench("baseline", save_data(train=TRAIN, test=TEST), attacks="fgsm", **SMALL)
    mislabeled = save_data(train=(TRAIN[0], (TRAIN[1] + 1) % 4), test=TEST)
    accuracy = get_value(robvib.bench("baseline", mislabeled, attacks="fgsm", **SMALL), "clean")
    assert accuracy < 25 and read_table("leaderboard").Clean.tolist() == [f"{accuracy:.2f}"]


def test_unsuffixed_file_has_the_most_recently_evaluated_test_set():
    for noise in (0.05, 0.5, 0.9, 0.05):
        results = robvib.bench(
            build_linear_model(),
            save_data(test=make_synthetic_data(40, noise=noise)),
            attacks="none",
        )
        assert read_table("leaderboard").Clean.tolist() == [f"{get_value(results, 'clean'):.2f}"]
    robvib.report("results")
    titles = [
        line for line in Path("results/report.md").read_text().split("\n") if line[:3] == "## "
    ][1:]
    assert len(set(titles)) == 3


def test_unsuffixed_leaderboard_uses_the_larger_eps():
    for eps in (0.3, 0.001):
        robvib.bench(build_linear_model(), save_data(test=TEST), attacks="fgsm", eps=eps)
    assert read_table("leaderboard").Worst.tolist() == ["0.00"]
    assert read_table("leaderboard_Linf_0.001").Worst.tolist() == ["100.00"]


def test_later_diagnostic_flag_removes_the_rank_in_every_table():
    robvib.bench(build_linear_model(), save_data(test=TEST), attacks="audit", eps=0.3)
    assert read_table("leaderboard").Rank.tolist() == ["1"]
    overlapping = save_data(train=TEST, holdout=HOLDOUT, test=TEST)
    results = robvib.bench(build_linear_model(), overlapping, attacks="none", metrics="calibration")
    assert results["flags"].str.contains("test_in_training").all()
    for name in ("leaderboard", "calibration"):
        assert read_table(name)[["Rank", "Flags"]].to_numpy().tolist() == [["", "test_in_training"]]


@pytest.mark.parametrize(
    "owner, method, name",
    [(Audit, "sweep", "leaderboard"), (Calibration, "measure", "calibration")],
)
def test_one_failed_seed_removes_the_rank(owner, method, name, monkeypatch):
    options = {"attacks": "fgsm,audit", "metrics": "calibration", "eps": 0.3}
    robvib.bench(build_linear_model(), save_data(test=TEST), **options)
    monkeypatch.setattr(owner, method, lambda *_: 1 / 0)
    with pytest.raises(RobvibError, match=r"seed 1.*ZeroDivision"):
        robvib.bench(build_linear_model(), "d.npz", seeds=2, **options)
    (row,) = read_table(name).to_dict("records")
    assert row["Rank"] == "" and "failed" in row["Flags"] and row["Seeds"] == "2"


def test_ranked_row_uses_only_the_seeds_of_its_worst_case():
    path = save_data(train=TRAIN, test=make_synthetic_data(40, noise=0.5))
    robvib.bench("baseline", path, attacks="fgsm", seeds=3, **SMALL)
    robvib.bench("baseline", path, attacks="audit", **SMALL)
    (row,) = read_table("leaderboard").to_dict("records")
    assert row["Rank"] == row["Seeds"] == "1" and "±" not in str(row)
    assert "±" in read_table("fgsm").Clean.iloc[0]


def test_model_with_fewer_membership_attacks_has_no_rank():
    path = save_data(train=TRAIN, holdout=HOLDOUT, test=TEST)
    options = {"attacks": "none", "metrics": "membership"} | SMALL
    robvib.bench(build_linear_model(), path, name="spared", **options)
    assert read_table("membership").Rank.to_dict() == {"spared": "1"}
    rmia = {"membership.rmia": True, "membership.reference_models": 2}
    robvib.bench("baseline", path, settings=rmia, **options)
    assert read_table("membership").Rank.to_dict() == {"Baseline": "1", "spared": ""}
    assert read_table("membership").Flags["spared"] == "fewer_attacks"


def test_validation_requires_a_model_that_held_out_those_images():
    options = {"attacks": "none", "validation": True}
    path = save_data(train=TRAIN, test=TEST)
    for model in (build_linear_model(), robvib.Baseline(arch="mlp", epochs=1).fit(*TRAIN)):
        with pytest.raises(RobvibError, match="may have trained on them"):
            robvib.bench(model, path, **options)
    defense = robvib.Baseline(arch="mlp", epochs=1).fit(robvib.load_dataset(path))
    assert robvib.bench(defense, path, **options).n.tolist() == [20]
    results = robvib.bench(
        build_linear_model(), save_data(train=TRAIN, holdout=HOLDOUT, test=TEST), **options
    )
    assert results.n.tolist() == [60] and not get_flags(results, "clean")


def test_fitted_defenses_with_the_same_name_are_rejected():
    models = [robvib.Baseline(seed=seed, arch="mlp", epochs=1).fit(*TRAIN) for seed in (0, 1)]
    with pytest.raises(RobvibError, match="tell them apart with --name"):
        robvib.bench(models, save_data(test=TEST), attacks="none")


def test_external_result_matches_no_ambiguous_variant_and_weak_worst_cases_are_skipped():
    path = save_data(train=TRAIN, test=TEST)
    Path("results").mkdir()
    Path("results/quoted.csv").write_text("method,dataset,attack,eps,value\nbaseline,d,clean,0,50")
    for epochs, has_measured in ((1, True), (2, False)):
        robvib.bench("baseline", path, attacks="fgsm", **SMALL | {"epochs": epochs})
        assert bool(read_table("quoted").Measured["baseline"]) == has_measured
    assert {result.attack for result in read_external_results(Path("results/results.csv"))} == {
        "clean",
        "fgsm",
    }
