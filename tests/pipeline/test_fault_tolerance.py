"""After a kill, a full disk or a damaged file, no result is lost or wrong, and a rerun ends."""

import errno
import json
import os
import random
import signal
import subprocess
import sys
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import pandas as pd
import pytest
import torch
from torch import nn

import robvib
from helpers import subprocess_targets
from helpers.processes import start_process
from helpers.synthetic import Wrapped, build_linear_model, get_value, save_synthetic_data
from robvib.cli import main
from robvib.records import Record
from robvib.records.archive import DamagedFile
from robvib.training.objective import Objective
from robvib.training.recipe import Task
from robvib.utils.errors import DeadlineExceeded, IncompleteRun
from robvib.utils.runtime import Runtime
from robvib.utils.stopping import handle_stops

COMMAND = (
    "bench --defense ref_vib_m --dataset blobs.npz --epochs 8 --eps 0.02,0.05 --attacks fgsm,pgd"
)


def start_command(command):
    return start_process(main, command.split())


def read_results_csv(directory="results"):
    return Path(directory, "results.csv").read_text()


@pytest.fixture
def expected_csv(run, synthetic_file, monkeypatch, tmp_path_factory):
    """The results.csv of an uninterrupted run with a separate cache."""
    with monkeypatch.context() as patch:
        patch.setenv("ROBVIB_CACHE", str(tmp_path_factory.getbasetemp() / "reference-cache"))
        assert run(COMMAND, "--out", "reference")[0] == 0
    return read_results_csv("reference")


def list_saved_files():
    """Each write replaces a file, and so gives it a new modification time."""
    patterns = ("cache/models/[!.]*", "cache/results/*/[!.]*", "results/records/*.npz")
    versions = set()
    for path in (path for pattern in patterns for path in Path().glob(pattern)):
        # The child removes an unfinished state once its model is saved.
        with suppress(FileNotFoundError):
            versions.add((path, path.stat().st_mtime_ns))
    return versions


def test_rerun_after_twenty_random_kills_gives_same_results(expected_csv, run):
    generator, saved, kills_by_stage = random.Random(0), set(), Counter()
    for _ in range(60):
        if kills_by_stage.total() >= 20 and kills_by_stage["evaluation"]:
            break
        earlier_files, child = list_saved_files(), start_command(COMMAND)
        while child.is_alive() and list_saved_files() <= earlier_files:
            time.sleep(0.002)
        time.sleep(generator.uniform(0, 0.05))
        child.kill()
        child.join()
        assert child.exitcode in (0, -signal.SIGKILL) and list_saved_files() - earlier_files
        records = set(Path("results/records").glob("*.npz"))
        assert records >= saved
        saved = records
        if child.exitcode:
            kills_by_stage["evaluation" if records else "training"] += 1
    assert kills_by_stage.total() >= 20
    assert kills_by_stage["training"] and kills_by_stage["evaluation"]
    exit_code, _, stderr = run(COMMAND)
    assert exit_code == 0 and "Warning" not in stderr and read_results_csv() == expected_csv


def test_rerun_after_sigint_gives_same_results(expected_csv, run):
    child = start_command(COMMAND)
    while child.is_alive() and not list(Path().glob("cache/models/*.unfinished")):
        time.sleep(0.002)
    os.kill(child.pid, signal.SIGINT)
    child.join()
    assert child.exitcode == 130
    assert run(COMMAND)[0] == 0 and read_results_csv() == expected_csv


def test_concurrent_commands_share_cache_and_output_directory(expected_csv):
    children = [start_command(COMMAND.replace("fgsm,pgd", attack)) for attack in ("fgsm", "pgd")]
    for child in children:
        child.join()
    assert [child.exitcode for child in children] == [0, 0] and read_results_csv() == expected_csv


def test_enospc_at_any_write_is_reported_and_recoverable(expected_csv, run, monkeypatch):
    write = Path.write_bytes
    for allowed_writes in (0, 3, 12, 4, 5):
        remaining_writes = iter(range(allowed_writes))

        def write_until_disk_full(path, content, remaining_writes=remaining_writes):
            if next(remaining_writes, None) is None:
                write(path, content[: len(content) // 2])
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            return write(path, content)

        with monkeypatch.context() as patch:
            patch.setattr(Path, "write_bytes", write_until_disk_full)
            exit_code, _, stderr = run(COMMAND)
        assert exit_code == 1 and "No space left" in stderr.splitlines()[-1]
        assert not list(Path().rglob("*.tmp"))
    assert run(COMMAND)[0] == 0 and read_results_csv() == expected_csv


def test_full_tmpfs_is_reported_and_recoverable(expected_csv):
    if subprocess.run("unshare -rm mount -t tmpfs none .", shell=True).returncode:
        pytest.skip("needs a mount namespace")
    command = ["unshare", "-rm", sys.executable, subprocess_targets.__file__, *COMMAND.split()]
    report = json.loads(subprocess.check_output(command).splitlines()[-1])
    assert (
        len(report["errors"]) > 5
        and not report["temporary_files"]
        and report["results_csv"] == expected_csv
    )
    assert [error for error in report["errors"] if "No space left" not in error] == []


@pytest.mark.parametrize(
    "pattern",
    [
        "cache/models/*",
        "cache/results/*/*",
        "cache/images/*",
        "cache/evidence/*/*/*",
        "results/records/*",
    ],
)
def test_truncated_files_are_recomputed(pattern, expected_csv, run, tmp_path_factory):
    (tmp_path_factory.getbasetemp() / "reference-cache").copy("cache")
    run(COMMAND)
    assert any(Path().glob(pattern))
    for path in Path().glob(pattern):
        os.truncate(path, path.stat().st_size // 2)
    if "records" in pattern:
        exit_code, _, stderr = run("report results")
        assert exit_code == 1 and "is damaged" in stderr
    exit_code, _, stderr = run(COMMAND)
    assert exit_code == 0 and read_results_csv() == expected_csv, stderr


def test_bit_flip_in_record_is_harmless_or_reported_with_file_name(synthetic_file):
    robvib.bench(build_linear_model(), synthetic_file, attacks="none")
    (path,) = Path("results/records").glob("*.npz")
    content, original = path.read_bytes(), Record.load(path)
    for offset in range(len(content)):
        for bit in (1, 16, 128):
            path.write_bytes(
                content[:offset] + bytes([content[offset] ^ bit]) + content[offset + 1 :]
            )
            try:
                assert repr(Record.load(path)) == repr(original)
            except DamagedFile as error:
                assert path.name in str(error)


@pytest.mark.parametrize("failure_mode", ["raises", "returns NaN"])
def test_model_failure_gives_no_value_and_stops_no_other_model(failure_mode):
    data, state = save_synthetic_data("blobs.npz"), {"is_fixed": False}
    clean = robvib.load_dataset(data).test.x

    def fail_at_large_eps(x):
        # Only far from every test image, which only the larger eps allows.
        distance = torch.cdist(x.flatten(1).float(), clean.flatten(1), p=torch.inf).amin(1)
        is_far = ((distance > 0.19) & (distance < 0.21))[:, None, None, None]
        if state["is_fixed"] or not is_far.any():
            return x
        if failure_mode == "raises":
            raise RuntimeError("too far")
        return x.masked_fill(is_far, torch.nan)

    models, options = (
        [Wrapped(build_linear_model(), fail_at_large_eps), build_linear_model()],
        {"attacks": "fgsm", "eps": [0.01, 0.2]},
    )
    with pytest.raises(IncompleteRun, match=r"too far|NaN") as error_info:
        robvib.bench(models, data, **options)
    results = error_info.value.results
    assert pd.isna(get_value(results, "fgsm", defense="Wrapped", eps=0.2))
    assert get_value(results, "fgsm", defense="Wrapped", eps=0.01) == 100
    assert get_value(results, "fgsm", defense="Sequential", eps=0.2) == 0
    state["is_fixed"] = True
    assert robvib.bench(models, data, **options).value.notna().all()


class WithBatchNorm(robvib.Defense):
    name = "with_batch_norm"

    def build(self):
        return nn.Sequential(
            nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.Dropout(), nn.Flatten(), nn.Linear(144, 4)
        )


class TwoPhases(robvib.Defense):
    name = "two_phases"

    def train(self, module, trainer, task, prerequisites):
        trainer.run(Objective(module), self.settings)
        module.encoder.requires_grad_(False)
        trainer.run(Objective(module), self.settings.model_copy(update={"optimizer": "sgd"}))


SMALL_BATCHES = {"batch_size": 50, "device": "cpu"}


@pytest.mark.parametrize(
    "defense",
    [
        lambda: TwoPhases(epochs=3, arch="mlp", averaging=0.5, **SMALL_BATCHES),
        lambda: robvib.RefVIBPlus(epochs=3, steps=2, **SMALL_BATCHES),
        lambda: robvib.STFBNN(epochs=2, posterior_epochs=3, **SMALL_BATCHES),
        lambda: WithBatchNorm(epochs=3, optimizer="sgd", augment="shift", **SMALL_BATCHES),
    ],
)
def test_training_stopped_after_every_step_gives_same_weights(defense):
    task = Task.from_dataset(
        robvib.load_dataset(save_synthetic_data("blobs.npz", train=120)), eps=0.05
    )
    expected_weights = defense().fit_task(task, Runtime(torch.device("cpu"))).module.state_dict()
    stop_count = 0
    while True:
        try:
            with handle_stops(deadline=time.time()):
                resumed = defense().fit_task(task, Runtime(torch.device("cpu"), Path("cache")))
            break
        except DeadlineExceeded:
            stop_count += 1
    # Each epoch has two steps.
    assert stop_count >= 6
    assert all(torch.equal(v, expected_weights[k]) for k, v in resumed.module.state_dict().items())
