"""Signals and the deadline raise one stop, and the previous handlers then take over."""

import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from helpers.stopping import stop_at_call
from robvib.utils.errors import DeadlineExceeded
from robvib.utils.stopping import (
    StopRequested,
    check_stop,
    defer_stop,
    handle_stops,
    ignore_progress,
    mark_progress,
)


@pytest.fixture(autouse=True)
def use_default_sigint_handler():
    with stop_at_call():
        yield


def test_deferred_signal_raises_once_and_restores_the_handlers():
    events = []
    with pytest.raises(KeyboardInterrupt), handle_stops(None), defer_stop("until_check"):
        signal.raise_signal(signal.SIGINT)
        events.append("deferred")
        with pytest.raises(StopRequested):
            check_stop()
        check_stop()
        events.append("saved")
    assert events == ["deferred", "saved"]
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL


@pytest.mark.parametrize("deferral, signal_count", [(None, 1), ("until_exit", 2)])
def test_undeferred_or_second_sigint_raises_immediately(deferral, signal_count):
    with pytest.raises(KeyboardInterrupt), handle_stops(None), defer_stop(deferral):
        for _ in range(signal_count):
            signal.raise_signal(signal.SIGINT)
        signal_count = 0
    assert signal_count


def test_custom_handler_is_not_replaced():
    received = []
    signal.signal(signal.SIGINT, lambda number, _: received.append(number))
    with handle_stops(None):
        signal.raise_signal(signal.SIGINT)
        assert received == [signal.SIGINT]


def test_deadline_waits_for_saved_progress_in_any_thread():
    events = []

    def run_past_deadline():
        with handle_stops(time.time() - 1):
            with ignore_progress():
                mark_progress()
            check_stop()
            events.append("continued")
            mark_progress()
            check_stop()

    with ThreadPoolExecutor(1) as threads, pytest.raises(DeadlineExceeded):
        threads.submit(run_past_deadline).result()
    assert events == ["continued"]
