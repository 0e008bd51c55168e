"""Deployed functions in `bench` and on the command line: ranks, versions and failures."""

import copy
from pathlib import Path

import pandas as pd
import pytest
import torch

import robvib
from helpers.synthetic import (
    build_linear_model,
    compute_boundary_distance,
    get_flags,
    get_value,
    make_synthetic_tensors,
)
from robvib.attacks.black_box import surrogate as fitted_surrogate
from robvib.records.model_results import read_records
from robvib.utils.errors import IncompleteRun

EPS = 0.04
DATA = make_synthetic_tensors(40)
SERVE = """
import torch
from helpers.synthetic import build_linear_model

def predict(x):
    return build_linear_model()(torch.from_numpy(x)).argmax(1).numpy()

def load():
    return predict

def twin():
    return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, 4))
"""


class Server:
    def __init__(self):
        self.model, self.query_count, self.failure_count = build_linear_model(), 0, float("inf")

    def predict(self, x):
        if self.query_count > self.failure_count:
            raise ConnectionError("the server is down")
        self.query_count += len(x)
        return self.model(torch.from_numpy(x)).detach().numpy()

    def run_bench(self, **options):
        self.query_count = 0
        options = {"surrogate": copy.deepcopy(self.model), "attacks": "audit"} | options
        return robvib.bench(self.predict, DATA, eps=EPS, **options)

    def compute_accuracy(self):
        distances = compute_boundary_distance(self.model, *DATA, "Linf")
        return pytest.approx(100 * (distances > EPS).float().mean().item())


def test_command_line_gives_a_rank_only_with_a_matching_surrogate(run, synthetic_file, monkeypatch):
    monkeypatch.setattr(fitted_surrogate, "STEPS_PER_ROUND", 1)
    Path("serve.py").write_text(SERVE)
    torch.save(build_linear_model().state_dict(), "twin.pt")
    check = f"check --dataset {synthetic_file} --defense serve.py:load --surrogate serve.py:twin"
    code, out, _ = run(check)
    assert code == 1 and "surrogate_mismatch" in out
    code, out, _ = run(check, "--weights", "twin.pt")
    assert code == 0 and "a rank allows 1%" in out

    bench = (
        f"bench --dataset {synthetic_file} --defense serve.py:predict --model-version 1 "
        f"--eps {EPS} --n-test 20 --max-queries 200 --metrics calibration --attacks audit,fgsm"
    )
    code, out, err = run(bench)
    assert code == 0 and "run bench again with `--surrogate`" in out + err
    code, out, err = run(f"{bench},autoattack --surrogate serve.py:twin --weights twin.pt")
    assert code == 0 and "No rank" not in out + err
    results = pd.read_csv("results/results.csv", keep_default_na=False)
    assert get_flags(results, "worst") == {"surrogate"}
    assert "not_applicable" in get_flags(results, "autoattack")
    assert "not probabilities" in results[results.metric == "ece"].note.item()
    assert "Queries an image" in Path("results/blobs_costs.csv").read_text()


def test_without_a_version_nothing_is_reused_or_merged_but_runs_compare():
    server = Server()
    server.model[1].bias.data[0] += 1
    old_accuracy = get_value(server.run_bench(), "worst")
    server.run_bench(out="old")
    server.model = build_linear_model()
    assert get_value(server.run_bench(), "worst") == server.compute_accuracy() != old_accuracy
    newest_key = read_records([Path("results")])[-1].model.key
    records = [
        record for record in read_records([Path("results")]) if record.model.key == newest_key
    ]
    assert sum(record.passes.get("queries", 0) for record in records) >= 0.95 * server.query_count
    assert robvib.compare("old", "results").passed


def test_a_version_reuses_results_for_the_same_outputs_and_surrogate():
    server = Server()
    server.run_bench(model_version="a")
    full_count = server.query_count
    assert get_value(server.run_bench(model_version="a"), "worst") == server.compute_accuracy()
    assert server.query_count < 70 < full_count / 4
    scaled = build_linear_model()
    scaled[1].weight.data *= 2
    scaled[1].bias.data *= 2
    server.run_bench(model_version="a", surrogate=scaled)
    assert server.query_count > full_count / 2
    # The weights change, and the user forgets to change the version.
    server.model[1].bias.data[0] += 1
    assert get_value(server.run_bench(model_version="a"), "worst") == server.compute_accuracy()


def test_a_failing_function_leaves_a_partial_row_and_the_search_resumes():
    server = Server()
    expected = server.run_bench(model_version="a", attacks="curve", out="complete")
    full_count = server.query_count
    server.failure_count = 0.7 * full_count
    with pytest.raises(IncompleteRun, match="the server is down") as failure:
        server.run_bench(model_version="b", attacks="curve")
    assert "partial" in get_flags(failure.value.results, "curve")
    server.failure_count = float("inf")
    resumed = server.run_bench(model_version="b", attacks="curve")
    assert resumed.value.tolist() == expected.value.tolist()
    assert server.query_count < 0.6 * full_count


def test_an_onnx_path_gets_the_lines_that_serve_it(run):
    code, _, err = run("bench --defense model.onnx --dataset mnist5k")
    lines = err.partition("serve.py: `")[2].partition("`")[0]
    assert code == 1 and "InferenceSession('model.onnx')" in lines
    assert "predict" in compile(lines, "serve.py", "exec").co_names
