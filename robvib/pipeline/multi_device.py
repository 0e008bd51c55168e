"""Splits the attacks on one model among workers, which claim chunks of images in the cache."""

import logging
from dataclasses import replace
from functools import partial
from itertools import product

import pandas as pd

from robvib.loaders.entry import ModelEntry
from robvib.models.deployed.function import find_deployed_function
from robvib.pipeline.context import open_context
from robvib.pipeline.executors.job import DEADLINE_MESSAGE, Job, collect_failures
from robvib.pipeline.executors.local import LocalExecutor
from robvib.pipeline.output import prepare_output_directory, publish_plan_results
from robvib.pipeline.plan import Plan
from robvib.pipeline.planner import build_plan
from robvib.pipeline.request import Request
from robvib.pipeline.runner import diagnose_entries, run_plan, start_evaluation
from robvib.utils.errors import RobvibError
from robvib.utils.runtime import Runtime, select_device
from robvib.utils.stopping import StopRequested, handle_stops

log = logging.getLogger("robvib")


def run_on_devices(request: Request, devices: list) -> pd.DataFrame:
    """Fill the cache with one worker for each of `devices`, then return `run_plan`'s results.

    `run_plan` computes, on the first device, any chunk that the workers did not finish.
    """
    precisions = {Runtime(select_device(device)).precision for device in devices}
    if len(precisions) > 1:
        raise RobvibError(
            f"--device needs devices of one precision, not {' and '.join(sorted(precisions))}"
        )
    plan = prepare_output_directory(build_plan(replace(request, device=devices[0])))
    for entry in plan.entries:
        if (function := find_deployed_function(entry.model)) and not function.deployment.version:
            raise RobvibError(
                f"several devices share {entry.name}'s results only with --model-version"
            )
    # Checked here, so that an invalid model gives one error, not one from each worker.
    diagnose_entries(plan, plan.entries)
    log.info("distributing the attacks over %s ...", ", ".join(map(str, devices)))
    jobs = [
        Job(plan.request, partial(_attack_all_models, offset=index), 0, 0, f"worker {index + 1}")
        for index in range(len(devices) if plan.attack_evaluators else 0)
    ]
    with handle_stops(deadline := plan.runtime.deadline):
        try:
            failures = collect_failures(LocalExecutor(devices).run_jobs(jobs, deadline), len(jobs))
            if DEADLINE_MESSAGE in failures:
                raise StopRequested
        except StopRequested:
            publish_plan_results(plan)
            raise
        for failure in dict.fromkeys(failures):
            log.warning("%s; %s computes its remaining chunks", failure, devices[0])
        return run_plan(plan)


def attack_unclaimed_chunks(plan: Plan, entry: ModelEntry, seed_index: int) -> None:
    """Cache the plan's attacks on one model and seed, for the chunks that no worker has claimed."""
    with open_context(plan, entry, seed_index) as context:
        for evaluator in start_evaluation(plan, context):
            evaluator.process_unclaimed_chunks(context)


def _attack_all_models(plan: Plan, *_: object, offset: int) -> list[str]:
    """Each worker starts at its own `offset`, so that the workers train different models."""
    pairs = list(product(plan.entries, range(plan.request.seeds)))
    for index in range(offset, offset + len(pairs)):
        attack_unclaimed_chunks(plan, *pairs[index % len(pairs)])
    return []
