"""Progress bars on a terminal, and periodic status lines on any other stderr."""

import io
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from contextvars import ContextVar
from functools import cache
from typing import Any
from weakref import WeakValueDictionary

from tqdm import tqdm

from robvib.utils.passes import get_pass_count
from robvib.utils.stopping import check_stop

STATUS_INTERVAL_SECONDS = 30.0


class _HiddenBar(tqdm):
    """Only counts iterations, for the status line."""

    def display(self, *arguments: Any, **options: Any) -> bool:
        return False


# In creation order, which is from the outermost loop to the innermost.
_hidden_bars = WeakValueDictionary[int, _HiddenBar]()
_is_enabled = ContextVar("shows_progress", default=True)


def show_progress(is_enabled: bool) -> AbstractContextManager:
    """Return a context that turns the bars and the status lines on or off."""
    return _is_enabled.set(is_enabled)


def create_progress_bar(
    total: int | None, label: str, unit: str, items: Iterable | None = None
) -> tqdm:
    """Return a bar for `total` units that appears after one second, unless `label` is empty."""
    label = label if _is_enabled.get() else ""
    if not label or sys.stderr.isatty():
        return tqdm(items, label, total, leave=False, disable=not label, unit=unit, delay=1)
    bar = _HiddenBar(items, label, total, False, io.StringIO(), miniters=1, unit=unit)
    _hidden_bars[id(bar)] = bar
    _start_status_thread()
    return bar


def track_progress[T](items: Iterable[T], label: str, unit: str = "it") -> Iterator[T]:
    """Yield `items` with a progress bar, and check for a stop before each."""
    with create_progress_bar(None, label, unit, items) as bar:
        for item in bar:
            check_stop()
            yield item


@cache
def _start_status_thread() -> None:
    """A thread is needed because one iteration of a search can take minutes."""
    threading.Thread(target=_print_status_lines, daemon=True).start()


def _print_status_lines() -> None:
    start_time = time.monotonic()
    while True:
        time.sleep(STATUS_INTERVAL_SECONDS)
        # Closing a bar disables it.
        bars = [bar for ref in _hidden_bars.valuerefs() if (bar := ref()) is not None]
        if positions := [_format_position(bar) for bar in bars if not bar.disable]:
            elapsed = tqdm.format_interval(time.monotonic() - start_time)
            passes = f" ({count:,} passes so far)" if (count := get_pass_count()) else ""
            sys.stderr.write(f"[{elapsed}] {'; '.join(positions)}{passes}\n")


def _format_position(bar: tqdm) -> str:
    if not bar.total:
        return f"{bar.desc}: {bar.unit} {bar.n + 1:,}"
    return f"{bar.desc}: {bar.unit} {min(bar.n + 1, bar.total):,} of {bar.total:,}"
