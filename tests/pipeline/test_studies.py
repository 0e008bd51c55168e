"""A study gives the same tables with any executor, and after any interruption."""

import os
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import pandas as pd
import pytest

import robvib
from helpers.synthetic import save_synthetic_data
from robvib.pipeline.studies.catalog import build_study_requests, load_paper_results

ROOT = Path(__file__).parents[2]
STUDY_COMMAND = (
    "reproduce ref-vib-mnist --dataset blobs.npz --defense baseline,ref_vib_m --seeds 1 --epochs 6 "
    "--arch mlp --eps 0.05 --attacks fgsm,audit --n-test 20"
)


@pytest.fixture
def expected_csv(run, synthetic_file, monkeypatch, tmp_path_factory):
    with monkeypatch.context() as patch:
        patch.setenv("ROBVIB_CACHE", str(tmp_path_factory.getbasetemp() / "reference-study-cache"))
        assert run(STUDY_COMMAND, "--out", "reference", "--device", "cpu")[0] == 0
    return Path("reference/results.csv").read_text()


def test_default_options_give_full_studies():
    (mnist,), _ = build_study_requests("ref-vib-mnist", {})
    assert mnist.seeds == 5 and len(mnist.defense) == 16 and "vib_m_fgsm" in mnist.defense
    bench_requests, stability_requests = build_study_requests("stf-bnn", {})
    assert [(request.dataset, request.arch) for request in bench_requests] == [
        (data, arch) for data in ("cifar10", "cifar100") for arch in ("vgg19", "wrn28_10")
    ]
    assert [request.dataset for request in stability_requests] == ["cifar10"]
    _, (stability_request,) = build_study_requests(
        "stf-bnn", {"defense": "stability", "settings": {"lr": 1}}
    )
    assert stability_request.settings == {"lr": 1} and stability_request.arch == "mlp"


def test_paper_results_use_builtin_labels():
    paper = load_paper_results({"mnist", "cifar10"})
    labels = {getattr(getattr(robvib, name), "label", None) for name in robvib.__all__}
    assert len(paper) == 4 * 12 * 7 and set(paper.method) <= labels


def test_repeatedly_interrupted_study_gives_same_results(expected_csv, run):
    _, stdout, _ = run(STUDY_COMMAND, "--dry-run")
    assert "as a reference" in stdout.splitlines()[0] and "0 of 3 jobs" in stdout
    exit_codes, minutes = [], 0.0001
    while 0 not in exit_codes and len(exit_codes) < 30:
        exit_codes.append(run(STUDY_COMMAND, "--device", "cpu", "--max-minutes", minutes)[0])
        minutes *= 1.7
    assert (
        set(exit_codes) == {75, 0}
        and Path("results/ref-vib-mnist/results.csv").read_text() == expected_csv
    )
    assert "2 of 2 jobs" in run(STUDY_COMMAND, "--dry-run")[1]
    lines = run(STUDY_COMMAND, "--dry-run", "--set", "beta=0.5")[1].splitlines()
    assert [line for line in lines if line.startswith("to do")] == [
        "to do  blobs mlp: ref_vib_m, seed 0"
    ]


@pytest.mark.parametrize(
    "change",
    [
        lambda patch: {"settings": {}},
        lambda patch: {"save_adversarial": True},
        lambda patch: {"dataset": save_synthetic_data("blobs.npz", train=300)},
        lambda patch: patch.setattr("robvib.attacks.adapters.torchattacks.PGD.version", 99),
        lambda patch: patch.setattr("robvib.cache.keys.HARNESS_VERSION", 99),
        lambda patch: patch.setattr("robvib.cache.keys.get_installed_version", lambda _: "9.9"),
        lambda patch: patch.setattr(robvib.BaselineKD, "version", 99),
        lambda patch: patch.setattr(robvib.Baseline, "version", 99),
    ],
)
def test_job_is_not_done_after_configuration_change(change, synthetic_file, monkeypatch):
    options = {"dataset": synthetic_file, "defense": "baseline_kd", "seeds": 1, "epochs": 1}
    options |= {"arch": "mlp", "eps": 0.05, "attacks": "pgd", "settings": {"pgd.steps": 1}}
    robvib.bench(**options, out="results/ref-vib-mnist")
    assert robvib.reproduce("ref-vib-mnist", dry_run=True, **options).done.all()
    options |= change(monkeypatch) or {}
    assert not robvib.reproduce("ref-vib-mnist", dry_run=True, **options).done.iloc[-1]


@pytest.mark.parametrize("call", [robvib.stability, partial(robvib.reproduce, "stf-bnn")])
def test_misspelled_option_gets_suggestion(call):
    with pytest.raises(robvib.RobvibError, match="did you mean 'seeds'"):
        call(seed=2)


KILLED_DEFENSE_SOURCE = """
import os, signal, robvib

class Killed(robvib.Baseline):
    name = label = "killed"

    def build(self):
        os.kill(os.getpid(), signal.SIGKILL)
"""


def test_workers_give_same_results_when_one_is_killed(expected_csv, run):
    Path("killed.py").write_text(KILLED_DEFENSE_SOURCE)
    command = STUDY_COMMAND.replace("--defense ", "--defense killed.py:Killed,")
    exit_code, _, stderr = run(command, "--device", "cpu,cpu", "--out", "workers")
    assert exit_code == 1 and "seed 0: BrokenProcessPool" in stderr
    assert Path("workers/results.csv").read_text() == expected_csv


def test_failed_job_does_not_affect_other_jobs(run, synthetic_file):
    exit_code, _, stderr = run(
        STUDY_COMMAND, "--set", "ref_vib_m.lr=1e30", "--set", "ref_vib_m.optimizer=sgd"
    )
    assert exit_code == 1 and "diverged" in stderr
    assert set(pd.read_csv("results/ref-vib-mnist/results.csv").defense) == {"baseline"}


def test_reduced_stf_bnn_study_writes_all_tables(run, synthetic_file):
    command = (
        "reproduce stf-bnn --dataset blobs.npz --seeds 1 --epochs 1 --eps 0.3 --n-test 8 --out s"
    )
    command += " --attacks fgsm --metrics calibration --set members=2 --set draws=4"
    assert run(command)[0] == 0
    assert len(pd.read_csv("s/blobs_calibration.csv")) == 7
    assert Path("s/blobs_stability.csv").exists() and Path("s/report.html").exists()


@pytest.mark.skipif(
    not (shutil.which("sbatch") and Path("/usr/sbin/slurmd").exists() and os.geteuid() == 0),
    reason="needs root, slurm-wlm and munge",
)
def test_slurm_gives_same_results(expected_csv):
    command = [ROOT / "scripts/local-slurm", sys.executable, "-m", "robvib", *STUDY_COMMAND.split()]
    subprocess.run(
        [*command, "--device", "cpu", "--sbatch", "time=5", "--out", "s"], check=True, timeout=240
    )
    assert (
        Path("s/results.csv").read_text() == expected_csv
        and len(list(Path("s/slurm").glob("*.out"))) == 3
    )


def test_worker_startup_error_fails_its_jobs(run, synthetic_file, monkeypatch):
    def raise_os_error(*_):
        raise OSError("no semaphores")

    monkeypatch.setattr("robvib.pipeline.executors.local.ProcessPoolExecutor", raise_os_error)
    exit_code, _, stderr = run(STUDY_COMMAND, "--device", "cpu,cpu")
    assert exit_code == 1 and "ref_vib_m, seed 0: OSError: no semaphores" in stderr
