"""`--fail-under` on `bench` and `report`, and both gates on real runs."""

import json
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch

import robvib
from helpers.release_builder import ReleaseBuilder, save_release
from helpers.report_text import read_document
from helpers.synthetic import (
    build_linear_model,
    get_value,
    make_synthetic_data,
    make_synthetic_tensors,
)
from robvib.utils.errors import GateFailed

# 57 of 100 images are robust.
DISTANCES = np.r_[np.full(57, 0.2), np.full(43, 0.05)]
MODEL_SOURCE = """
import torch

def build():
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, 4)).eval()
    model.load_state_dict(torch.load("weights.pt"))
    return model
"""


def read_verdict(directory="results"):
    return json.loads(Path(directory, "gate.json").read_text(), parse_constant=pytest.fail)


def run_bench(model, data=None, **options):
    options = {"attacks": "audit", "eps": 0.02, "name": "net"} | options
    return robvib.bench(model, data or make_synthetic_tensors(60), **options)


def build_fragile_model():
    """The linear model, with a large weight on a direction that is nearly absent from the data."""
    model, (x, _) = build_linear_model(), make_synthetic_tensors(60)
    directions = torch.linalg.svd(x.flatten(1)).Vh[-4:]
    model[1].weight.data += 300 * directions
    return model


def test_a_release_that_loses_its_robustness_fails_both_gates():
    old = run_bench(build_linear_model(), out="old", fail_under=80)
    assert read_verdict("old")["passed"]
    with pytest.raises(GateFailed, match="is 0%, under 80%") as failure:
        run_bench(build_fragile_model(), out="new", fail_under=80)
    assert get_value(failure.value.results, "clean") == get_value(old, "clean")
    assert Path("new/results.csv").exists() and "failed" in Path("new/gate.md").read_text()
    comparison = robvib.compare("old", "new")
    assert comparison.changes.change.tolist() == pytest.approx([0, -get_value(old, "worst")])
    assert [each.code for each in comparison.failures] == ["regression"]


def test_the_manuals_ci_recipe_passes_a_good_release_and_fails_a_bad_one(run, monkeypatch):
    manual = (Path(__file__).parents[3] / "docs/compare.md").read_text()
    bench, compare, summarize = re.findall(r"^[- ] run: (?:robvib )?(.*)", manual, re.MULTILINE)
    x, y = make_synthetic_data(60)
    np.savez("test.npz", x_test=x, y_test=y)
    for index, (model, expected) in enumerate(
        [(build_linear_model(), 0), (build_fragile_model(), 3)]
    ):
        torch.save(model.state_dict(), "weights.pt")
        Path("model.py").write_text(MODEL_SOURCE)
        if not index:
            assert run(bench.replace("candidate", "baseline"))[0] == 0
        assert (run(bench)[0], run(compare)[0]) == (expected, expected)
        monkeypatch.setenv("GITHUB_STEP_SUMMARY", f"summary{index}.md")
        subprocess.run(summarize, shell=True, check=True)
        assert Path(f"summary{index}.md").read_text().count("robvib: failed") == 2 * index


def test_relabeled_images_are_not_paired():
    x, y = make_synthetic_tensors(60)
    run_bench(build_linear_model(), (x, y), out="old")
    relabeled = torch.cat([(y[:20] + 1) % 4, y[20:]])
    run_bench(build_linear_model(), (x.flip(0), relabeled.flip(0)), out="new")
    comparison = robvib.compare("old", "new")
    assert comparison.passed and set(comparison.changes.n) == {40}


def test_bench_judges_only_its_own_models_at_its_own_budget():
    save_release("results", np.zeros(60), name="other")
    run_bench(build_linear_model(), eps=0.3)
    run_bench(build_linear_model(), eps="0.01,0.02", fail_under="80%")
    assert [(row["model"], row["eps"]) for row in read_verdict()["models"]] == [("net", 0.02)]


@pytest.mark.parametrize("attacks", ["fgsm", "curve", "none"])
def test_a_model_without_a_rank_fails_any_threshold(attacks):
    with pytest.raises(GateFailed, match="no rank"):
        run_bench(build_linear_model(), attacks=attacks, fail_under=0)


def test_a_standard_budget_suffices_and_the_exit_code_is_3(run):
    Path("net.py").write_text(
        "from torch import nn\n"
        "def build(): return nn.Sequential(nn.Flatten(), nn.Linear(784, 10)).eval()\n"
    )
    line = "bench --defense net.py:build --dataset mnist5k --attacks audit --n-test 10"
    code, stdout, _ = run(line, "--fail-under", 50)
    assert code == 3 and "FAILED" in stdout
    assert read_verdict()["models"][0]["verdict"] == "below_threshold"


@pytest.mark.parametrize(
    ("value", "eps", "expected"),
    [(50, (), "needs a budget"), *((v, 0.1, "from 0 to 100") for v in (101, -1, "nan", "", True))],
)
def test_bad_options_are_refused_before_any_work(value, eps, expected):
    with pytest.raises(robvib.RobvibError, match=expected):
        run_bench(build_linear_model(), attacks=None, eps=eps, fail_under=value)
    assert not Path("results").exists()


def test_report_judges_every_row_and_writes_its_files(run):
    ReleaseBuilder(DISTANCES).add_attack().save("results")
    assert run("report results --fail-under 57")[0] == 0
    ReleaseBuilder(DISTANCES, name="stopped").add_attack(stopped_at=20).save("results")
    assert run("report results --fail-under 57.01")[0] == 3
    assert [row["verdict"] for row in read_verdict()["models"]] == ["below_threshold", "unranked"]
    assert "stopped" in read_document("results/report.html")


def test_report_needs_a_budget(run):
    ReleaseBuilder(DISTANCES).add_curve().save("results")
    code, _, stderr = run("report results --fail-under 10")
    assert code == 1 and "needs a budget" in stderr


@pytest.mark.parametrize("command", ["bench", "report"])
def test_new_results_remove_earlier_gate_files_unless_edited(command):
    save_release("old", DISTANCES)
    save_release("new", DISTANCES)
    robvib.report("new", fail_under=50)
    assert robvib.compare("old", "new").passed
    Path("new/comparison.md").write_text("edited")

    def list_gate_files():
        return {
            path.name for stem in ("gate", "comparison") for path in Path("new").glob(f"{stem}.*")
        }

    robvib.report("new")
    assert len(list_gate_files()) == 5
    if command == "bench":
        run_bench(build_fragile_model(), attacks="none", out="new")
    else:
        save_release("later", np.zeros(100))
        robvib.report("new", "later")
    assert list_gate_files() == {"comparison.md"}
    assert Path("new/comparison.md").read_text() == "edited"


def test_minimum_written_as_fraction_is_refused(run):
    save_release("old", DISTANCES)
    save_release("new", DISTANCES)
    for line in ("report new --fail-under 0.9", "compare old new --min-overlap 0.9"):
        code, _, stderr = run(line)
        assert code == 1 and "write 90 for 90%" in stderr
    assert run("report new --fail-under 0.9%")[0] == 0


def test_model_that_fails_to_load_leaves_no_earlier_gate_file(run):
    save_release("results", DISTANCES)
    robvib.report("results", fail_under=50)
    assert run("bench --defense missing.py:build --fail-under 50")[0] == 1
    assert not list(Path("results").glob("gate.*"))


def test_passing_gate_notes_diagnostic_flags():
    save_release("results", DISTANCES, flags=["seen_in_training"])
    robvib.report("results", fail_under=50)
    (note,) = read_verdict()["notes"]
    assert "seen_in_training" in note["message"] and read_verdict()["passed"]
    assert "training set" in Path("results/gate.md").read_text()
