"""Timeout signals go through submitit's handler, and sbatch options are parsed."""

import os
from pathlib import Path

import pytest
import submitit
from submitit.slurm.slurm import _get_default_parameters, _make_sbatch_string

from robvib import RobvibError
from robvib.pipeline.executors.job import Job
from robvib.pipeline.executors.sbatch import PARSERS, parse_sbatch_options
from robvib.pipeline.executors.slurm import RequeueableRunner, SlurmExecutor
from robvib.pipeline.request import Request
from robvib.pipeline.runner import evaluate_entry
from robvib.records.model_results import read_records

# A model that sends itself Slurm's timeout signal once, during an attack.
MODEL_SOURCE = """
import os, signal, traceback
from pathlib import Path
from helpers.synthetic import Wrapped, build_linear_model

def send_signal(x):
    is_under_attack = any("torchattacks" in frame.filename for frame in traceback.extract_stack())
    if is_under_attack and not Path("signal-sent").exists():
        Path("signal-sent").touch()
        os.kill(os.getpid(), signal.SIGUSR2)
    return x

def build_model():
    return Wrapped(build_linear_model(), send_signal)
"""


@pytest.mark.parametrize("max_requeues", [1, 0])
def test_timeout_requeues_job_and_writes_no_failed_record(
    max_requeues, synthetic_file, monkeypatch
):
    Path("model.py").write_text(MODEL_SOURCE)
    monkeypatch.setenv("PYTHONPATH", f"{Path(__file__).parents[1]}:{os.getenv('PYTHONPATH', '')}")
    request = Request.from_options("model.py:build_model", synthetic_file, attacks="fgsm", eps=0.05)
    executor = submitit.LocalExecutor("logs", max_num_timeout=max_requeues)
    executor.update_parameters(timeout_min=5)
    failures = executor.submit(
        RequeueableRunner(), Job(request, evaluate_entry, 0, 0), "cpu", None
    ).result()
    records = list(read_records([Path("results")]))
    assert Path("signal-sent").exists() and not any(record.error for record in records)
    if max_requeues:
        assert not failures and len(records) == 2
    else:
        assert "timed-out too many times" in failures[0] and len(records) == 1


def test_string_options_give_valid_batch_script():
    options = {"time": "120", "array_parallelism": "2", "use_srun": "false", "exclusive": "true"}
    options |= {"cpus-per-task": "4", "gpus_per_node": "a100:1", "setup": "module load cuda"}
    parsed = parse_sbatch_options(options)
    lines = _make_sbatch_string("work", "logs", map_count=5, **parsed).splitlines()
    flags = ["time=120", "array=0-4%2", "exclusive", "cpus-per-task=4", "gpus-per-node=a100:1"]
    assert parsed["time"] == 120
    assert {*(f"#SBATCH --{flag}" for flag in flags), "module load cuda", "work"} <= set(lines)
    assert "exclusive" not in _make_sbatch_string(
        "", "logs", **parse_sbatch_options({"exclusive": "no"})
    )
    with pytest.raises(RobvibError, match="time=2:00:00: give whole minutes"):
        parse_sbatch_options({"time": "2:00:00"})


def test_every_non_string_submitit_option_has_parser():
    annotations = _make_sbatch_string.__annotations__
    non_string_options = {
        name for name in _get_default_parameters() if annotations[name] not in (str, str | None)
    }
    assert non_string_options - {"map_count"} == PARSERS.keys()


@pytest.mark.parametrize(
    "options, expected",
    [
        ({}, ["--gpus-per-node=1"]),
        ({"gres": "tmpfs:10G"}, ["--gpus-per-node=1"]),
        ({"gres": "gpu:a100:1"}, ["--gres=gpu:a100:1"]),
        ({"gres": "tmpfs:10G,gpu:2"}, ["--gres=tmpfs:10G,gpu:2"]),
        ({"gpus-per-task": "2"}, ["--gpus-per-task=2"]),
        ({"additional_parameters": '{"gpus": "a100:1"}'}, ["--gpus=a100:1"]),
    ],
)
def test_batch_script_has_one_gpu_request(options, expected, monkeypatch):
    # This sbatch saves the script and rejects the job.
    Path("bin").mkdir()
    for name in ("sbatch", "srun"):
        Path("bin", name).write_text('#!/bin/sh\ncp "$1" submitted.sh\nexit 1\n')
        Path("bin", name).chmod(0o755)
    monkeypatch.setenv("PATH", str(Path("bin").resolve()), prepend=os.pathsep)
    job = Job(Request.from_options("baseline", "mnist5k"), evaluate_entry, 0, 0)
    with pytest.raises(RobvibError, match="Slurm rejected the jobs"):
        next(SlurmExecutor(None, Path("logs"), options).run_jobs([job], None))
    lines = Path("submitted.sh").read_text().splitlines()
    flags = [line.removeprefix("#SBATCH ") for line in lines if line.startswith("#SBATCH --g")]
    assert [flag for flag in flags if "gpu" in flag] == expected
