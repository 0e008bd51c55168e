"""A stopped run leaves valid partial tables, and resumes to the result of an uninterrupted one."""

import os
import random
import re
import signal
import time
from dataclasses import replace
from itertools import groupby
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import robvib
from helpers.processes import start_process
from helpers.stopping import run_until_call, stop_at_call
from helpers.synthetic import build_linear_model, make_synthetic_tensors
from robvib.attacks.curve import Curve
from robvib.attacks.session import get_session
from robvib.cli import main
from robvib.evaluators.attack_chunk import BLOCK_SIZE
from robvib.pipeline import display
from robvib.records import AttackRecord
from robvib.records.model_results import read_records

MODEL_SOURCE = """
import time, torch
from helpers.synthetic import Wrapped, build_linear_model, build_stochastic_model

def curved():
    return Wrapped(build_linear_model(), before=lambda x: x + 0.02 * torch.sin(30 * x))

def log_call(x):
    time.sleep(0.005)
    with open("calls", "a") as file:
        file.write(".")
    return x

def slow():
    return Wrapped(curved(), before=log_call)

def linear():
    return build_linear_model()

def stochastic():
    return build_stochastic_model(level=0.05)
"""
BENCH = "bench --dataset blobs.npz --max-minutes 60 --defense"
COMMANDS = {
    "audit": f"{BENCH} nets.py:curved --attacks fgsm,audit --eps 0.05,0.07",
    "curve": f"{BENCH} nets.py:curved --attacks curve",
    "toolkit": f"{BENCH} nets.py:curved --attacks pgd --eps 0.06",
    "stochastic": f"{BENCH} nets.py:stochastic --attacks audit --eps 0.06 --n-test 24",
    "training": f"{BENCH} vib_m --arch mlp --epochs 2 --set batch_size=8 --attacks none",
}
EXIT_CODES = {"deadline": 75, "SIGINT": 130, "SIGTERM": -signal.SIGTERM}


@pytest.fixture(autouse=True)
def write_models(synthetic_file):
    Path("nets.py").write_text(MODEL_SOURCE)


@pytest.fixture
def run_counted(run):
    """Runs a command, and returns its exit code, its number of calls and its stderr."""

    def run_counted(command, method=None, call_index=0):
        if method == "SIGTERM":
            child = start_process(run_until_call, command, method, call_index)
            child.join()
            return child.exitcode, None, ""
        with stop_at_call(method, call_index) as counter:
            exit_code, _, stderr = run(command)
        return exit_code, counter.count, stderr

    return run_counted


@pytest.fixture
def run_reference(run_counted, monkeypatch):
    """Runs a command without a stop into `reference`, and returns its number of calls."""

    def run_reference(command):
        with monkeypatch.context() as patch:
            patch.setenv("ROBVIB_CACHE", "reference-cache")
            exit_code, call_count, stderr = run_counted(f"{command} --out reference")
        assert exit_code == 0, stderr
        return call_count

    return run_reference


def read_attack_records(directory="results"):
    records = read_records([Path(directory)])
    return {r.partial_file_name: r for r in records if isinstance(r, AttackRecord)}


def assert_results_equal_reference():
    assert Path("results/results.csv").read_text() == Path("reference/results.csv").read_text()
    # An attack record's name contains the hash of its outcomes.
    names = [{p.name for p in Path(d, "records").glob("*.npz")} for d in ("results", "reference")]
    assert names[0] == names[1] and not list(Path("cache").rglob("*.unfinished"))


def check_partial_results():
    """Return the largest image count of a partial record, after checking it and the tables."""
    final_records, image_counts = read_attack_records("reference"), [0]
    for name, record in read_attack_records().items():
        final, count = final_records[name], record.image_count
        if not record.is_partial:
            assert record.file_name == final.file_name
            continue
        rows = pd.read_csv("results/results.csv").query("attack == @record.name")
        assert rows["flags"].str.contains("partial").all()
        if count:
            assert count % BLOCK_SIZE == 0 or count == record.data.n
            assert count in rows.n.tolist()
            if "distance" in record.arrays and record.name != "curve":
                assert (record.arrays["correct"] >= final.arrays["correct"][:count]).all()
            elif "distance" in record.arrays:
                assert np.isfinite(record.arrays["distance"]).all()
                assert (record.arrays["distance"] >= 0.99 * final.arrays["distance"][:count]).all()
            assert record.arrays["correct"].mean() < 1
        image_counts.append(count)
    return max(image_counts)


@pytest.mark.parametrize("name", COMMANDS)
def test_random_stops_leave_partial_tables_and_resume_exactly(name, run_counted, run_reference):
    command, generator, image_counts = COMMANDS[name], random.Random(name), []
    total_calls = run_reference(command)
    for method in generator.sample(list(EXIT_CODES), 3):
        call_index = generator.randint(total_calls // 5, total_calls // 4)
        exit_code, call_count, stderr = run_counted(command, method, call_index)
        assert exit_code == EXIT_CODES[method], stderr
        # Only the verification of the partial result follows the stop.
        assert call_count is None or call_count < call_index + total_calls / 5
        image_counts.append(check_partial_results())
    assert image_counts == sorted(image_counts) and (image_counts[-1] or name == "training")
    exit_code, call_count, stderr = run_counted(command)
    assert exit_code == 0 and "continuing without" not in stderr
    assert call_count < 0.8 * total_calls
    assert_results_equal_reference()


def test_repeated_command_with_expired_deadline_finishes(run_counted, run_reference):
    command = f"{BENCH} nets.py:linear --attacks audit,pgd --eps 0.06 --n-test 24"
    run_reference(command)
    exit_codes = []
    while 0 not in exit_codes and len(exit_codes) < 60:
        exit_codes.append(run_counted(f"{command} --max-minutes 1e-9")[0])
    assert set(exit_codes[:-1]) == {75} and len(exit_codes) > 5
    assert_results_equal_reference()


def test_damaged_state_restarts_the_chunk(run_counted, run_reference):
    command = COMMANDS["toolkit"]
    total_calls = run_reference(command)
    run_counted(command, "SIGINT", total_calls // 2)
    (path,) = Path("cache").rglob("*.unfinished")
    content = bytearray(path.read_bytes())
    # The header's length is in the first 8 bytes, and the images follow the header.
    start = 8 + int.from_bytes(content[:8], "little")
    content[start + 100 : start + 2000] = bytes(1900)
    path.write_bytes(content)
    exit_code, call_count, _ = run_counted(command)
    assert exit_code == 0 and call_count > 0.8 * total_calls
    assert_results_equal_reference()


def test_resumed_autoattack_keeps_its_flags(run_counted, run_reference, limit_square_queries):
    Path("nets.py").write_text(
        f"{MODEL_SOURCE}\ndef rounded():\n"
        "    return Wrapped(build_linear_model(), before=lambda x: (50 * x).round() / 50)\n"
    )
    command = f"{BENCH} nets.py:rounded --attacks autoattack --eps 0.1 --n-test 17"
    # The last pass of the reference run verifies the result, so every batch is replayed.
    assert run_counted(command, "deadline", run_reference(command) - 4)[0] == 75
    exit_code, call_count, _ = run_counted(command)
    (record,) = read_attack_records().values()
    assert exit_code == 0 and call_count < 100
    assert {"dead_gradients", "black_box_stronger"} <= set(record.flags)
    assert_results_equal_reference()


def test_attacks_run_in_stages_and_the_order_changes_no_result(run_counted, monkeypatch):
    monkeypatch.setattr(display, "MIN_INTERVAL_SECONDS", 0)
    options = "--attacks fgsm,audit,curve --eps 0.06"
    _, _, stderr = run_counted(f"{BENCH} nets.py:curved,nets.py:linear {options}")
    steps = re.findall(r"nets.py:(\w+), seed 0, (\w+):", stderr)
    assert [" ".join(step) for step, _ in groupby(steps)] == [
        *("curved curve", "linear curve"),
        *("curved curve", "curved audit", "linear curve", "linear audit"),
        *("curved fgsm", "linear fgsm"),
    ]
    monkeypatch.setenv("ROBVIB_CACHE", "reference-cache")
    for name in ("linear", "curved"):
        run_counted(f"{BENCH} nets.py:{name} {options} --out reference")
    assert_results_equal_reference()


def test_first_estimate_and_slow_model_advice_are_logged_once(run_counted, monkeypatch):
    monkeypatch.setattr(display, "SLOW_SECONDS", 0)
    monkeypatch.setattr(display, "MIN_INTERVAL_SECONDS", 1000)
    _, _, stderr = run_counted(COMMANDS["curve"])
    pattern = r"so far (\S+) \((\S+) to (\S+)\) on (\d+) of 60 images; about \d+ s left"
    ((median, low, high, image_count),) = re.findall(pattern, stderr)
    (record,) = read_attack_records().values()
    final_median = np.median(record.arrays["distance"][: int(image_count)])
    assert float(low) < float(median) < float(high) and int(image_count) < 60
    assert float(median) == pytest.approx(final_median, rel=0.3)
    assert len(re.findall(r"will be slow.*--n-test", stderr)) == 1


def test_row_is_partial_until_every_ranking_attack_has_finished(run_counted, run_reference):
    curve_calls = run_reference(COMMANDS["curve"])
    run_counted(f"{COMMANDS['curve']},audit --eps 0.06", "SIGINT", curve_calls + 1)
    curve, audit = sorted(read_attack_records().values(), key=lambda record: record.is_partial)
    assert (curve.name, curve.is_partial, audit.is_partial) == ("curve", False, True)
    assert pd.read_csv("results/blobs_leaderboard.csv").Rank.isna().all()


def test_study_job_with_partial_record_is_not_done(run_counted, run):
    command = "reproduce ref-vib-mnist --dataset blobs.npz --defense baseline --seeds 1 --arch mlp"
    command += " --epochs 1 --attacks audit --eps 0.06"
    call_count = run_counted(f"{command} --out reference")[1]
    Path("cache").rename("reference-cache")
    assert run_counted(f"{command} --out results", "SIGINT", call_count - 10)[0] == 130
    assert (
        check_partial_results() and "0 of 1 jobs" in run(command, "--dry-run", "--out=results")[1]
    )


def test_sigterm_stops_worker_processes_and_keeps_their_work(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]), prepend=os.pathsep)
    options = "--attacks audit --set audit.effort=99 --eps 0.06 --device cpu,cpu"
    child = start_process(main, f"{BENCH} nets.py:slow {options}".split())
    while child.is_alive() and not list(Path("cache/claims").glob(".*")):
        time.sleep(0.05)
    call_count = Path("calls").stat().st_size + 200
    while child.is_alive() and Path("calls").stat().st_size < call_count:
        time.sleep(0.01)
    child.terminate()
    child.join(20)
    assert child.exitcode == -signal.SIGTERM and list(Path("cache").rglob("*.unfinished"))
    row = pd.read_csv("results/results.csv").query("attack == 'audit'").squeeze()
    assert "partial" in row["flags"] and row.n == 60 and row.value < 100


def test_curve_gets_the_test_size_and_averages_the_slack_of_its_chunks(monkeypatch):
    minimize_distance, test_sizes = Curve.minimize_distance, []

    def report_slack(attack, model, x, *arguments):
        test_sizes.append(get_session().test_size)
        return replace(minimize_distance(attack, model, x, *arguments), slack=len(x) / 100)

    monkeypatch.setattr(Curve, "minimize_distance", report_slack)
    monkeypatch.setattr("robvib.attacks.base.MAX_CHUNK_IMAGES", 20)
    model, data = build_linear_model(), make_synthetic_tensors(30, noise=0.02)
    assert robvib.curve(model, *data).search_slack == pytest.approx((20 * 0.2 + 10 * 0.1) / 30)
    for image_count in (20, 30, 30):
        robvib.bench(model, data, attacks="curve", n_test=image_count)
    # The first chunk is searched again for the larger test set, and is cached after that.
    assert test_sizes == [30, 30, 20, 30, 30]
