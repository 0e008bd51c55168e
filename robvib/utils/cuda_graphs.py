"""Repeat a step as one CUDA graph: small models spend their time launching kernels."""

import logging
import warnings
from collections import Counter
from collections.abc import Callable
from functools import cache
from typing import ClassVar

import torch

from robvib.utils.passes import PASS_COUNTS
from robvib.utils.stopping import check_stop, defer_stop


@cache
def _get_side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


class CudaGraphStep:
    """Calls `step`, or replays it as a graph if `enabled` on a CUDA `device`.

    `step` must keep its state in tensors that it updates in place.
    """

    WARM_UP_CALLS = 2
    # Each graph reuses the memory of the one before, so only the newest may be replayed.
    _latest_graphs: ClassVar[dict[torch.device, torch.cuda.CUDAGraph]] = {}

    def __init__(self, step: Callable[[], None], device: torch.device, enabled: bool) -> None:
        self.step = step
        self.device = device
        self.enabled = enabled and device.type == "cuda"
        self.call_count = 0
        self.graph: torch.cuda.CUDAGraph | None = None
        self.pass_counts = Counter[str]()

    def __call__(self) -> None:
        if not self.enabled:
            return self.step()
        # A replay runs no Python, and so not the model's own check.
        check_stop()
        if self.graph is None or self.graph is not self._latest_graphs[self.device]:
            with defer_stop("until_exit"):
                self._warm_up_or_capture()
        if self.graph is not None:
            self.graph.replay()
            PASS_COUNTS.update(self.pass_counts)

    def _warm_up_or_capture(self) -> None:
        main, side = torch.cuda.current_stream(self.device), _get_side_stream(self.device)
        side.wait_stream(main)
        with torch.cuda.stream(side):
            self.call_count += 1
            if self.call_count <= self.WARM_UP_CALLS:
                self.step()
            else:
                previous = self._latest_graphs.get(self.device)
                graph, before = torch.cuda.CUDAGraph(), PASS_COUNTS.copy()
                graph.capture_begin(previous.pool() if previous else None)
                try:
                    self.step()
                finally:
                    graph.capture_end()
                # Capturing runs nothing, and replaying runs no Python.
                self.pass_counts = PASS_COUNTS - before
                PASS_COUNTS.subtract(self.pass_counts)
                self.graph = self._latest_graphs[self.device] = graph
        main.wait_stream(side)


def can_capture_graph(step: Callable[[], object], device: torch.device) -> bool:
    """Run `step` and return whether it avoids synchronizing with the GPU, as `.item()` does."""
    if device.type != "cuda":
        return False
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # It announces itself as a prototype.
        torch.cuda.set_sync_debug_mode("error")
    try:
        step()
    except RuntimeError as error:
        logging.getLogger("robvib").debug("a CUDA graph cannot capture this step: %s", error)
        return False
    finally:
        torch.cuda.set_sync_debug_mode(before)
    return True
