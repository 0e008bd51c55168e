"""The sanity checks of Carlini et al. (2019), on models with known defects."""

from pathlib import Path

import pandas as pd
import pytest
import torch

import robvib
from helpers.report_text import read_document
from helpers.synthetic import Wrapped, build_linear_model, compute_boundary_distance, get_value
from robvib import RobvibError
from robvib.attacks.audit import Audit
from robvib.attacks.base import Proposal
from robvib.attacks.scheduling.config import SchedulerConfig
from robvib.attacks.transfer import Transfer

EPS = 0.06


def build_quantized_model():
    """Its gradients are zero, and its predictions almost equal those of `build_linear_model`."""
    return Wrapped(build_linear_model(), before=lambda x: (255 * x).round() / 255)


def read_table(topic):
    return pd.read_csv(f"results/blobs_{topic}.csv", dtype={"Worst class": str}, index_col="Method")


def test_a_linear_model_passes_and_masked_gradients_fail(synthetic_file, monkeypatch):
    # More rounds find no further adversarial examples of a linear model.
    monkeypatch.setattr(
        Audit, "scheduler_config", SchedulerConfig(short_round_steps=(10,), long_round_steps=20)
    )
    models, names = [build_linear_model(), build_quantized_model()], ["linear", "masked"]
    results = robvib.bench(models, synthetic_file, name=names, eps=EPS, checks=True, attacks="none")
    checks = read_table("checks")
    assert set(checks.loc["linear"]) == {"passed"} and checks.shape == (2, 7)
    assert checks.loc["masked", "Black box"] == "failed"

    test = robvib.load_dataset(synthetic_file).test
    distances = compute_boundary_distance(build_linear_model(), test.x, test.y, "Linf")
    expected = 100 * (distances > EPS).float().mean()
    transfer_accuracy = read_table("sources").loc["masked", "From linear"]
    assert transfer_accuracy == pytest.approx(expected, abs=4) and 10 < expected < 90
    assert get_value(results, "worst", method="masked") <= transfer_accuracy + 0.01
    evidence = read_table("evidence").query("Check == 'Transfer'").Evidence["masked"]
    assert f"{transfer_accuracy:.2f}%" in evidence

    robvib.report("results")
    assert Path("results/figures/blobs_effort.pdf").exists()
    assert "carlini2019" in Path("results/report.bib").read_text()
    assert "square search leaves" in read_document("results/report.html")


def test_the_least_robust_class_is_reported(synthetic_file):
    model = build_linear_model()
    model[1].bias.data[2] -= 4.5
    robvib.bench(model, synthetic_file, eps=0.035, checks=True, attacks="none")
    test = robvib.load_dataset(synthetic_file).test
    is_robust = compute_boundary_distance(model, test.x, test.y, "Linf") > 0.035
    (row,) = read_table("classes").to_dict("records")
    expected = [100 * is_robust[test.y == c].float().mean().item() for c in range(4)]
    assert [row[f"Class {c}"] for c in range(4)] == pytest.approx(expected, abs=0.06)
    assert row["Worst class"] == "2"
    assert read_table("checks").iloc[0][["Every class", "Transfer"]].tolist() == [
        "failed",
        "not run",
    ]


def test_a_transfer_source_is_attacked_once_for_all_models(synthetic_file, monkeypatch):
    searches, search = [], Transfer._attack_source
    monkeypatch.setattr(Transfer, "_attack_source", lambda *a: searches.append(1) or search(*a))
    monkeypatch.setattr(Transfer, "get_chunk_size", lambda *_: 30)
    models = [build_quantized_model(), Wrapped(build_quantized_model(), after=torch.tanh)]
    options = {
        "name": ["a", "b"],
        "eps": 0.2,
        "attacks": "none",
        "transfer_from": build_linear_model(),
    }
    results = robvib.bench(models, synthetic_file, **options)
    assert len(searches) == 2 and set(results.method) == {"a", "b"}
    assert results[results.attack == "worst"].value.tolist() == [0, 0]
    assert read_table("leaderboard").Rank.isna().all()


@pytest.mark.parametrize("option", [{"checks": True}, {"transfer_from": "baseline"}])
def test_sanity_checks_and_transfers_require_eps(option, synthetic_file):
    with pytest.raises(RobvibError, match="needs --eps: blobs has no standard eps"):
        robvib.bench(build_linear_model(), synthetic_file, **option)


def test_a_weak_audit_fails_the_convergence_and_unbounded_attack_checks(
    synthetic_file, monkeypatch
):
    def skip_search_at_effort_one(self, model, x, y, threats):
        return [Proposal(x)] if self.settings.effort == 1 else sweep(self, model, x, y, threats)

    sweep = Audit.sweep
    monkeypatch.setattr(Audit, "sweep", skip_search_at_effort_one)
    robvib.bench(
        build_linear_model(), synthetic_file, eps=0.1, checks=True, attacks="none", n_test=20
    )
    assert set(read_table("checks").iloc[0][["Convergence", "Unlimited budget"]]) == {"failed"}


def test_the_class_check_is_inconclusive_with_few_images(synthetic_file):
    model = build_linear_model()
    model[1].bias.data[2] -= 4.5
    robvib.bench(model, synthetic_file, eps=0.035, checks=True, attacks="none", n_test=12)
    assert read_table("checks").iloc[0]["Every class"] == "too few images"
