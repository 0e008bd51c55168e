"""The unit of work of an executor."""

from collections.abc import Callable, Generator, Iterable
from contextlib import closing
from dataclasses import dataclass, replace
from functools import lru_cache

from robvib.loaders.entry import ModelEntry
from robvib.pipeline.output import prepare_output_directory
from robvib.pipeline.plan import Plan
from robvib.pipeline.planner import build_plan
from robvib.pipeline.request import Request
from robvib.utils.errors import DeadlineExceeded, format_error
from robvib.utils.progress import create_progress_bar
from robvib.utils.runtime import Runtime, select_device
from robvib.utils.stopping import check_stop, handle_stops

DEADLINE_MESSAGE = "stopped at the time limit"
# Takes a plan, one of its entries and a seed index, and returns failure messages.
Action = Callable[[Plan, ModelEntry, int], list[str]]


@dataclass(frozen=True, eq=False)
class Job:
    """A call of `action`. It is picklable, since each worker rebuilds the plan from `request`."""

    request: Request
    action: Action
    entry_index: int
    seed_index: int
    title: str = ""
    is_done: bool = False
    # Fits a network that other jobs need, so it runs before them.
    is_prerequisite: bool = False


def execute_job(
    job: Job, device: str | None, deadline: float | None, extra_signals: Iterable[int] = ()
) -> list[str]:
    """Run `job` on `device`, and return its failure messages.

    `deadline` and `extra_signals` stop it, as in `handle_stops`.
    """
    try:
        with handle_stops(deadline, extra_signals):
            check_stop()
            plan = _build_worker_plan(job.request)
            runtime = Runtime(select_device(device), plan.runtime.cache_directory, deadline)
            return job.action(
                replace(plan, runtime=runtime), plan.entries[job.entry_index], job.seed_index
            )
    except DeadlineExceeded:
        return [DEADLINE_MESSAGE]
    except Exception as error:
        return [f"{job.title}: {format_error(error)}"]


def collect_failures(outcomes: Generator[list[str]], job_count: int) -> list[str]:
    """Return the messages of an executor's `run_jobs`. The first job to time out stops the rest."""
    failures: list[str] = []
    with closing(outcomes), create_progress_bar(job_count, "jobs", "job") as bar:
        for messages in outcomes:
            failures += messages
            if DEADLINE_MESSAGE in messages:
                break
            bar.update()
    return failures


@lru_cache(maxsize=1)
def _build_worker_plan(request: Request) -> Plan:
    return prepare_output_directory(build_plan(request), check_tables=False)
