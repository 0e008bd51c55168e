"""Runs jobs on a Slurm cluster, as a submitit job array."""

import signal
import subprocess
import time
from collections.abc import Generator, Mapping
from dataclasses import dataclass
from pathlib import Path
from shutil import which
from typing import Any

lazy import submitit

from robvib.pipeline.executors.job import Job, execute_job
from robvib.pipeline.executors.sbatch import has_gpu_request, parse_sbatch_options
from robvib.utils.errors import RobvibError, format_error
from robvib.utils.stopping import StopRequested

# Ends a job whose time limit is too short to save any work, and so would never finish.
MAX_REQUEUES = 20
# Slurm's default delay between SIGTERM and SIGKILL.
CANCEL_TIMEOUT_SECONDS = 30


class _RequeueFailed(BaseException):
    """Not an `Exception`, which the interrupted code would record as a failure of the model."""


class RequeueableRunner:
    """Wraps `execute_job`: submitit requeues a timed-out callable only if it has `checkpoint`."""

    def checkpoint(self, *arguments: Any) -> Any:
        """Resubmit the same call, which resumes from the cache."""
        return submitit.helpers.DelayedSubmission(self, *arguments)

    def __call__(self, job: Job, device: str | None, deadline: float | None) -> list[str]:
        timeout_signal = signal.Signals[f"SIG{submitit.JobEnvironment.USR_SIG}"]
        submitit_handler: Any = signal.getsignal(timeout_signal)

        def handle_timeout(*arguments: Any) -> None:
            try:
                submitit_handler(*arguments)
            except Exception as error:
                raise _RequeueFailed(format_error(error)) from error

        try:
            signal.signal(timeout_signal, handle_timeout)
            return execute_job(job, device, deadline, (timeout_signal, signal.SIGTERM))
        except _RequeueFailed as error:
            return [f"{job.title}: Slurm stopped it ({error}); run the same command to resume"]


@dataclass(frozen=True)
class SlurmExecutor:
    """`options` are sbatch's. All nodes must share the cache and output directories."""

    device: str | None
    log_directory: Path
    options: Mapping[str, Any]

    def __post_init__(self) -> None:
        if which("sbatch") is None:
            raise RobvibError("--slurm needs Slurm's sbatch, which is not on the PATH")
        parse_sbatch_options(self.options)

    def run_jobs(self, jobs: list[Job], deadline: float | None) -> Generator[list[str]]:
        """Yield each job's failure messages, in the order of `jobs`. `deadline` is a Unix time."""
        executor = submitit.SlurmExecutor(self.log_directory, max_num_timeout=MAX_REQUEUES)
        options = parse_sbatch_options(self.options)
        # Slurm rejects a job with two GPU requests that disagree.
        gpus = {} if self.device == "cpu" or has_gpu_request(options) else {"gpus_per_node": 1}
        try:
            executor.update_parameters(**{"job_name": "robvib", "time": 24 * 60, **gpus} | options)
            arguments = (jobs, [self.device] * len(jobs), [deadline] * len(jobs))
            handles = executor.map_array(RequeueableRunner(), *arguments)
        except (ValueError, submitit.core.utils.FailedJobError) as error:
            raise RobvibError(f"Slurm rejected the jobs: {format_error(error)}") from error
        try:
            for job, handle in zip(jobs, handles, strict=True):
                try:
                    yield handle.result()
                except submitit.core.utils.UncompletedJobError, OSError:
                    hint = f"its log is in {self.log_directory}"
                    yield [f"{job.title}: Slurm job {handle.job_id} died; {hint}"]
        except KeyboardInterrupt, StopRequested, GeneratorExit:
            _cancel_jobs([handle.job_id for handle in handles])
            raise


def _cancel_jobs(job_ids: list[str]) -> None:
    """Cancel the jobs, and wait until the running ones have saved their state and exited."""
    subprocess.run(["scancel", "--quiet", *job_ids], check=False)
    command = ["squeue", "--noheader", "--jobs", ",".join(job_ids)]
    end_time = time.monotonic() + CANCEL_TIMEOUT_SECONDS
    while time.monotonic() < end_time and subprocess.run(command, capture_output=True).stdout:
        time.sleep(1)
