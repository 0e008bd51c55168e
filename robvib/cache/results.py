"""One model's cached results, and the claims that divide their computation among workers."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from filelock import Timeout

from robvib.cache.code_hash import inspect_component
from robvib.cache.external_inputs import has_unchanged_inputs, track_inputs
from robvib.cache.keys import compute_harness_hash
from robvib.cache.resume_state import ResumeState
from robvib.records import ModelInfo
from robvib.records.archive import Arrays, DamagedFile, read_arrays, write_arrays
from robvib.utils.custom_code import is_custom_class
from robvib.utils.errors import QueryFailed
from robvib.utils.files import create_lock, hash_values
from robvib.utils.passes import PASS_COUNTS, ResourceUsage
from robvib.utils.runtime import Runtime
from robvib.utils.seeding import fork_seeded_rng
from robvib.utils.stopping import StopRequested, check_stop, defer_stop, mark_progress

log = logging.getLogger("robvib")
# What a computation returns: JSON-serializable values, and arrays.
Payload = tuple[dict[str, Any], Arrays]
STATE_SUFFIX = ".unfinished"


class CachedResult(NamedTuple):
    values: dict[str, Any]
    arrays: Arrays
    # Of the original computation, so a cache hit reports the same. Empty if caching is disabled.
    usage: ResourceUsage


@dataclass(frozen=True)
class ResultCache:
    """The results of one model and seed. Nothing is stored if there is no cache directory."""

    runtime: Runtime
    model_info: ModelInfo

    def get_or_compute(
        self,
        task: list[Any],
        compute: Callable[[], Payload],
        config: Any = None,
        *,
        component: Any = None,
        required_array: str | None = None,
        resume_state: ResumeState | None = None,
    ) -> CachedResult:
        """Return the stored result if it is valid; otherwise call `compute` and store its result.

        Args:
            task: Names the computation and its images. It is part of the key and also seeds
                `compute`, so a new spelling changes results.
            compute: The computation. It may use this cache itself.
            config: JSON-serializable values that are part of the key but not of the seed.
            component: The attack or metric that `compute` runs, whose inputs are tracked.
            required_array: An entry without this array is computed again.
            resume_state: Is loaded before `compute` runs, and saved if `compute` is stopped.
        """
        if self.runtime.cache_directory is None:
            with fork_seeded_rng(self.model_info.seed, task):
                return CachedResult(*compute(), ResourceUsage())
        path = self._build_path(task, config, component)
        with create_lock(path):
            if result := _read_valid_entry(path, required_array):
                return result
            check_stop()
            compute = fork_seeded_rng(self.model_info.seed, task)(compute)
            if resume_state is None:
                return _compute_entry(path, compute, component, ResumeState())
            resume_state.load(path.with_suffix(STATE_SUFFIX))
            with defer_stop("until_check"):
                return _compute_entry(path, compute, component, resume_state)

    def find_result(self, task: list[Any], config: Any, component: Any) -> CachedResult | None:
        """Return the valid stored result, if any. The arguments are `get_or_compute`'s."""
        return _read_valid_entry(self._build_path(task, config, component), None)

    def _build_path(self, task: list[Any], config: Any, component: Any) -> Path:
        assert self.runtime.cache_directory is not None
        key = self._compute_key(task, config, component)
        return self.runtime.cache_directory / "results" / key[:2] / f"{key}.npz"

    def _compute_key(self, task: list[Any], config: Any, component: Any) -> str:
        if is_custom_class(type(component)):
            config = [config, inspect_component(component).content_hash]
        info, harness = self.model_info, [compute_harness_hash(), self.runtime.precision]
        return hash_values(info.key, info.seed, info.draws, harness, task, config)

    @contextmanager
    def try_claim(self, work_id: list[Any]) -> Iterator[bool]:
        """Yield True and hold the claim on `work_id`, or yield False if another worker holds it.

        It never blocks, unlike an entry's lock. A claim is released when its process ends.
        """
        with ExitStack() as stack:
            is_claimed, info = True, self.model_info
            if self.runtime.cache_directory is not None:
                key = hash_values(info.key, info.seed, self.runtime.precision, work_id)
                lock = create_lock(self.runtime.cache_directory / "claims" / key)
                try:
                    stack.enter_context(lock.acquire(blocking=False))
                except Timeout:
                    is_claimed = False
            yield is_claimed


def _compute_entry(
    path: Path, compute: Callable[[], Payload], component: Any, state: ResumeState
) -> CachedResult:
    """Call `compute`, and write its result to `path`. If it is stopped, write `state` instead."""
    start_time, initial_pass_counts, tracker = time.perf_counter(), PASS_COUNTS.copy(), None

    def get_usage() -> ResourceUsage:
        usage: Any = state.saved_usage + (PASS_COUNTS - initial_pass_counts)
        usage["seconds"] += time.perf_counter() - start_time
        return usage

    state.get_usage = get_usage
    try:
        with track_inputs(component) as tracker:
            tracker.inherited_states |= state.saved_inputs
            values, arrays = compute()
    except StopRequested, QueryFailed:
        with defer_stop("until_exit"):
            state.save(path.with_suffix(STATE_SUFFIX), tracker.states if tracker else None)
        raise
    usage = get_usage()
    write_arrays(path, {"result": values, "cost": usage, "inputs": tracker.states}, arrays)
    path.with_suffix(STATE_SUFFIX).unlink(missing_ok=True)
    if tracker.states is not None:
        mark_progress()
    return CachedResult(values, arrays, usage)


def _read_valid_entry(path: Path, required_array: str | None) -> CachedResult | None:
    try:
        header, arrays = read_arrays(path)
    except DamagedFile as error:  # Also raised for a missing file.
        log.debug("cache miss: %s", error)
        return None
    is_complete = required_array is None or required_array in arrays
    if is_complete and has_unchanged_inputs(header.get("inputs", {})):
        return CachedResult(header["result"], arrays, ResourceUsage(header["cost"]))
    return None
