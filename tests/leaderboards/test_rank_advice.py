"""The terminal says how a row gets a rank, and following that advice gives it one."""

import re
from pathlib import Path

import pandas as pd
import pytest

from helpers.leaderboards import load_tables, render_tables
from helpers.record_builder import RecordBuilder
from helpers.synthetic import save_synthetic_data
from robvib.attacks.audit import Audit
from robvib.attacks.scheduling import search

MODEL_SOURCE = """
import torch
from helpers.synthetic import build_linear_model

def build():
    return build_linear_model()

def perturb(model, x, y):
    return torch.rand_like(x)
"""


@pytest.fixture
def bench(run):
    """Runs `bench` with more options, and returns the advice that it prints."""
    Path("model.py").write_text(MODEL_SOURCE)
    save_synthetic_data(Path("blobs.npz"), test=8)

    def bench(options, defense="model.py:build", expected_code=0):
        code, stdout, stderr = run(f"bench --defense {defense} --dataset blobs.npz {options}")
        assert code == expected_code, stderr
        return " ".join("".join(stdout.partition("No rank for")[1:]).split())

    return bench


def get_options(advice):
    return re.search(r"run bench again with `(.+?)`", advice)[1]


def count_unranked(topic="leaderboard"):
    return pd.read_csv(f"results/blobs_{topic}.csv").Rank.isna().sum()


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("--attacks fgsm --eps 0.01,8/255", "--attacks audit --eps 8/255"),
        ("--attacks fgsm,curve --eps 0.012345678", "--attacks audit --eps 0.012345678"),
        ("--attacks pgd --norm L2 --eps 0.1", "--attacks audit --norm L2 --eps 0.1"),
        ("--attacks model.py:perturb", "--attacks curve"),
    ],
)
def test_advised_attack_gives_a_rank(bench, options, expected):
    advised = get_options(bench(options))
    assert (advised, count_unranked()) == (expected, 1)
    # Users either replace their options or append these.
    assert bench(advised) == "" and count_unranked() == 0
    assert bench(f"{options} {advised} --out appended") == ""


def test_advised_effort_gives_a_rank_once_the_search_converges(bench, monkeypatch):
    search_source = search._search_source

    def converge_only_if_extended(*arguments, is_extended, **options):
        scheduler, flags = search_source(*arguments, is_extended=is_extended, **options)
        return scheduler, flags if is_extended else flags | {"unconverged"}

    monkeypatch.setattr(search, "_search_source", converge_only_if_extended)
    advised = get_options(bench("--attacks audit --eps 0.01"))
    assert advised == "--attacks audit --eps 0.01 --set audit.effort=4"
    assert bench(advised) == "" and count_unranked() == 0


def test_same_command_gives_a_rank_after_a_failure(bench, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Audit, "sweep", lambda *_: 1 / 0)
        advice = bench("--attacks audit --eps 0.01", expected_code=1)
    assert "fix the error" in advice and "run the same command again" in advice
    assert bench("--attacks audit --eps 0.01") == "" and count_unranked() == 0


def test_advised_setting_ranks_a_row_with_fewer_membership_attacks(bench):
    common = "--attacks none --metrics membership --arch mlp --epochs 1"
    bench(f"{common} --set membership.rmia=true --set membership.reference_models=2", "baseline")
    advice = bench(common, "vib_m")
    assert advice.startswith("No rank for VIB-M:") and count_unranked("membership") == 1
    assert bench(f"{common} {get_options(advice)}", "vib_m") == ""
    assert count_unranked("membership") == 0


@pytest.mark.parametrize(
    ("attack", "options", "model_flags", "expected"),
    [
        ("autoattack", {"flags": ["masked"]}, [], "`--attacks audit --eps 0.2`"),
        ("audit", {"flags": ["masked", "unconverged"]}, [], "no option gives one, because"),
        ("audit", {"flags": ["survives_unlimited_budget"]}, [], "no option gives one, because"),
        ("audit", {"stopped_at": 8}, [], "run the same command again"),
        ("pgd", {}, ["stateful"], "no option gives one; make the model reset"),
        ("audit", {}, ["batch_dependent"], "no option gives one; make each image"),
        ("audit", {}, ["test_in_training"], "remove the test images"),
        ("audit", {}, ["damaged_record"], "wrote the damaged record"),
    ],
)
def test_each_cause_has_one_line_of_advice(attack, options, model_flags, expected):
    RecordBuilder("ranked").attack("audit", 50)
    RecordBuilder(flags=model_flags).attack(attack, 60, **options)
    text = " ".join(render_tables(load_tables()[0]).split())
    assert text.count("No rank for") == 1 and expected in text.partition("No rank for m: ")[2]
