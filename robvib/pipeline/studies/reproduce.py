"""Runs a named study, and builds its report."""

from collections.abc import Mapping
from dataclasses import replace
from math import ceil
from typing import Any

import pandas as pd

from robvib.leaderboards.publish import EXTERNAL_RESULTS_FILE, table_logger
from robvib.leaderboards.report_manifest import DOCUMENT_NAMES
from robvib.pipeline.executors.job import DEADLINE_MESSAGE, Job, collect_failures
from robvib.pipeline.executors.local import LocalExecutor
from robvib.pipeline.executors.slurm import SlurmExecutor
from robvib.pipeline.output import prepare_output_directory, publish_plan_results
from robvib.pipeline.planner import build_plan
from robvib.pipeline.studies.catalog import build_study_requests, load_paper_results
from robvib.pipeline.studies.jobs import add_assistant_jobs, list_jobs
from robvib.utils.errors import DeadlineExceeded, IncompleteRun, RobvibError
from robvib.utils.files import write_file
from robvib.utils.notation import as_list
from robvib.utils.stopping import handle_stops


def reproduce(
    study: str,
    *,
    dry_run: bool = False,
    device: Any = None,
    slurm: Mapping[str, Any] | None = None,
    workers_per_model: int | None = None,
    **options: Any,
) -> pd.DataFrame:
    """Run the unfinished jobs of `study`, build its report, and return its results.

    `options` are `bench`'s, and override the study's. `device` may list several. `slurm`, even if
    empty, sends the jobs to a cluster with these sbatch options. A dry run returns the jobs.
    By default, `workers_per_model` is 1 on Slurm, and elsewhere enough to use every device.
    """
    if workers_per_model is not None and workers_per_model < 1:
        raise RobvibError(f"--workers-per-model must be positive, not {workers_per_model}")
    devices = as_list(device) or [None]
    bench_requests, stability_requests = build_study_requests(study, options)
    if not (requests := bench_requests + stability_requests):
        raise RobvibError("these options leave the study with no jobs")
    # A cluster's login node need not have the device that its workers have.
    local_device = None if slurm is not None else devices[0]
    plans = [build_plan(replace(request, device=local_device)) for request in requests]
    jobs: list[Job] = []
    for index, plan in enumerate(plans):
        jobs += list_jobs(plan, is_stability=index >= len(bench_requests))
    if dry_run:
        table = pd.DataFrame([(job.title, job.is_done) for job in jobs], columns=["job", "done"])
        lines = [f"{'done' if job.is_done else 'to do':<6} {job.title}" for job in jobs]
        summary = f"{table.done.sum()} of {len(jobs)} jobs are done"
        table_logger.info("%s\n%s", "\n".join(lines), summary)
        return table

    directory, deadline = plans[0].output_directory, plans[0].runtime.deadline
    for plan in plans:
        prepare_output_directory(plan, DOCUMENT_NAMES)
    logs = directory / "slurm"
    executor = LocalExecutor(devices) if slurm is None else SlurmExecutor(devices[0], logs, slurm)
    published = load_paper_results({plan.dataset.name for plan in plans})
    quoted_path = directory / EXTERNAL_RESULTS_FILE
    if study.startswith("ref-vib") and len(published) and not quoted_path.exists():
        write_file(quoted_path, published.to_csv(index=False))
    failures: list[str] = []
    with handle_stops(deadline):
        try:
            # Prerequisites run first, so that no worker idles while another fits a shared network.
            for is_prerequisite in (True, False):
                stage = [j for j in jobs if not j.is_done and j.is_prerequisite == is_prerequisite]
                if stage and DEADLINE_MESSAGE not in failures:
                    default_workers = ceil(len(devices) / len(stage)) if slurm is None else 1
                    stage = add_assistant_jobs(stage, workers_per_model or default_workers)
                    failures += collect_failures(executor.run_jobs(stage, deadline), len(stage))
        finally:
            results = publish_plan_results(plans[0], with_documents=True)
    if errors := [failure for failure in failures if failure != DEADLINE_MESSAGE]:
        raise IncompleteRun(errors, results)
    if failures:
        raise DeadlineExceeded
    return results
