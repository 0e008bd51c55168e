"""Runs jobs on this machine, with one worker process for each device."""

import multiprocessing
import threading
from collections import deque
from collections.abc import Generator
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from queue import SimpleQueue

from robvib.pipeline.executors.job import DEADLINE_MESSAGE, Job, execute_job
from robvib.pipeline.executors.worker_setup import initialize_worker
from robvib.utils.errors import format_error
from robvib.utils.runtime import select_device


@dataclass(frozen=True)
class LocalExecutor:
    """A device may be listed several times. With one device, jobs run in this process."""

    devices: list[str | None]

    def __post_init__(self) -> None:
        for device in self.devices:
            select_device(device)

    def run_jobs(self, jobs: list[Job], deadline: float | None) -> Generator[list[str]]:
        """Yield each job's failure messages, in order of completion. `deadline` is a Unix time."""
        if len(self.devices) == 1:
            yield from (execute_job(job, self.devices[0], deadline) for job in jobs)
            return
        queue = _JobQueue(deque(jobs), deadline)
        with ThreadPoolExecutor(len(self.devices)) as threads:
            try:
                for device in self.devices:
                    threads.submit(queue.run_worker, device)
                yield from (queue.results.get() for _ in jobs)
            finally:
                queue.stop_workers()


@dataclass
class _JobQueue:
    """The jobs that the worker threads share. Each thread controls one process."""

    pending: deque[Job]
    deadline: float | None
    results: SimpleQueue[list[str]] = field(default_factory=SimpleQueue)
    _submitted: dict[Future, ProcessPoolExecutor] = field(default_factory=dict)
    # Guards `pending` and `_submitted`, so that no job starts after `stop_workers`.
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def run_worker(self, device: str | None) -> None:
        """Reuses one process for successive jobs, since a new one spends seconds on imports."""
        spawn_context, process = multiprocessing.get_context("spawn"), None
        with ExitStack() as stack:
            while True:
                try:
                    with self._lock:
                        if not self.pending:
                            return
                        job = self.pending.popleft()
                        process = process or stack.enter_context(
                            ProcessPoolExecutor(1, spawn_context, initialize_worker)
                        )
                        future = process.submit(execute_job, job, device, self.deadline)
                        self._submitted[future] = process
                    failures = future.result()
                except BaseException as error:
                    failures = [f"{job.title}: {format_error(error)}"]
                self.results.put(failures)
                # After a failure the process may be dead, or have a sticky CUDA error.
                if set(failures) - {DEADLINE_MESSAGE}:
                    stack.close()
                    process = None

    def stop_workers(self) -> None:
        """Drop the pending jobs, and send SIGTERM to the running ones, which save their state."""
        with self._lock:
            self.pending.clear()
            for future, process in self._submitted.items():
                if not future.done():
                    process.terminate_workers()
