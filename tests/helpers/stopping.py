"""Stops a command at a reproducible moment: its k-th model pass, training step or graph replay."""

import signal
import time
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import torch

from robvib.cli import main
from robvib.models import batched
from robvib.training.trainer import _TrainingStep

COUNTED_METHODS = [
    (batched.BatchedModel, "forward"),
    (_TrainingStep, "run"),
    (torch.cuda.CUDAGraph, "replay"),
]


@contextmanager
def stop_at_call(method=None, call_index=0):
    """Yield a counter of the calls. `method` is "deadline", "SIGINT", "SIGTERM" or None.

    Batches and chunks are small, so that a few images have many moments to stop at.
    """
    counter, clock = SimpleNamespace(count=0), SimpleNamespace(time=time.time)

    def count_calls(function):
        def wrapper(*arguments):
            counter.count += 1
            if counter.count == call_index and method == "deadline":
                clock.time = lambda: float("inf")
            elif counter.count == call_index:
                signal.raise_signal(signal.Signals[method])
            return function(*arguments)

        return wrapper

    with ExitStack() as stack:
        for owner, name in COUNTED_METHODS:
            stack.enter_context(patch.object(owner, name, count_calls(getattr(owner, name))))
        stack.enter_context(patch("robvib.utils.stopping.time", clock))
        stack.enter_context(patch("robvib.attacks.base.MAX_CHUNK_IMAGES", 40))
        stack.enter_context(patch.dict(batched.MAX_BATCH_SIZE, cpu=16, cuda=16))
        # A shell starts background jobs, and so perhaps these tests, with Ctrl-C ignored.
        previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
        stack.callback(signal.signal, signal.SIGINT, previous_handler)
        yield counter


def run_until_call(command, method, call_index):
    with stop_at_call(method, call_index):
        main(command.split())
