"""Starts child processes in the test's directory and environment."""

import multiprocessing
import os
import signal
from pathlib import Path

# Children start with the libraries loaded, so a signal interrupts robvib and not an import.
PROCESS_CONTEXT = multiprocessing.get_context("forkserver")
PROCESS_CONTEXT.set_forkserver_preload(
    ["robvib.api", "robvib.cli", "torch._dynamo", "torchattacks"]
)


def start_process(target, *arguments):
    child = PROCESS_CONTEXT.Process(
        target=_run_target, args=(str(Path.cwd()), dict(os.environ), target, arguments)
    )
    child.start()
    return child


def _run_target(directory, environment, target, arguments):
    # A shell starts background jobs, and so perhaps these tests, with Ctrl-C ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    os.chdir(directory)
    os.environ.update(environment)
    target(*arguments)
