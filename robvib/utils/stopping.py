"""Stops a command at its deadline, or on SIGINT or SIGTERM, so that it can save its work.

Inside `handle_stops`, a stop is one `StopRequested` exception. A signal raises it immediately,
unless the code is in `defer_stop`. The deadline raises it at the next `check_stop`. It is raised
only once, so the code that handles it can still run the model.
"""

import logging
import signal
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Literal, NoReturn

from robvib.utils.errors import DeadlineExceeded

log = logging.getLogger("robvib")
Deferral = Literal["until_check", "until_exit"]
_DEFAULT_HANDLERS = {signal.SIGINT: signal.default_int_handler, signal.SIGTERM: signal.SIG_DFL}


class StopRequested(BaseException):
    """Not an `Exception`, which would be recorded as a failure of the model."""


@dataclass
class _StopState:
    deadline: float | None
    signals: list[int] = field(default_factory=list)
    deferral: Deferral | None = None
    is_raised: bool = False
    ignores_progress: bool = False
    is_overrun_logged: bool = False

    def handle_signal(self, signal_number: int, _frame: object) -> None:
        if signal_number == signal.SIGINT and signal_number in self.signals:
            raise KeyboardInterrupt
        self.signals.append(signal_number)
        if not self.deferral and not self.is_raised:
            self.raise_stop()

    def raise_stop(self) -> NoReturn:
        self.is_raised = True
        raise StopRequested


_state = ContextVar[_StopState | None]("stop_state", default=None)
# A deadline identifies its command, whose jobs a worker process runs one after another.
_deadlines_with_progress = set[float | None]()


@contextmanager
def handle_stops(deadline: float | None, extra_signals: Iterable[int] = ()) -> Iterator[None]:
    """Stop the block at `deadline`, a Unix time, or on a signal. A nested block does nothing.

    After the block has unwound, the deadline raises `DeadlineExceeded`, and a signal goes to its
    previous handler. A second SIGINT raises `KeyboardInterrupt` immediately. A signal that has a
    custom handler is intercepted only if it is in `extra_signals`.
    """
    if _state.get():
        yield
        return
    state = _StopState(deadline)
    numbers = {n for n, handler in _DEFAULT_HANDLERS.items() if signal.getsignal(n) == handler}
    try:
        with ExitStack() as stack:
            stack.enter_context(_state.set(state))
            if threading.current_thread() is threading.main_thread():
                for number in {*numbers, *extra_signals}:
                    stack.callback(signal.signal, number, signal.getsignal(number))
                    signal.signal(number, state.handle_signal)
            yield
    except StopRequested:
        if not state.signals:
            raise DeadlineExceeded from None
    finally:
        for number in state.signals:
            signal.raise_signal(number)
    if state.signals:
        # The previous handler returned, or this is process 1, which has no default action.
        raise SystemExit(128 + state.signals[0])


@contextmanager
def defer_stop(deferral: Deferral) -> Iterator[None]:
    """Delay a stop until the block's next `check_stop`, or until the block has finished."""
    if (state := _state.get()) is None:
        yield
        return
    outer_deferral, state.deferral = state.deferral, deferral
    try:
        yield
    finally:
        state.deferral = outer_deferral
    if state.signals and not outer_deferral:
        check_stop()


def mark_progress() -> None:
    """Report work that a stop would keep.

    The deadline applies only after this, so that a repeated command always advances.
    """
    if (state := _state.get()) and not state.ignores_progress:
        _deadlines_with_progress.add(state.deadline)


@contextmanager
def ignore_progress() -> Iterator[None]:
    """Disable `mark_progress` in a block whose state is not saved."""
    state = _state.get() or _StopState(None)
    outer_value, state.ignores_progress = state.ignores_progress, True
    try:
        yield
    finally:
        state.ignores_progress = outer_value


def is_stop_due() -> bool:
    """Return whether a stop is pending, whether or not it is deferred."""
    if (state := _state.get()) is None or state.is_raised:
        return False
    if state.signals:
        return True
    if state.deadline is None or time.time() <= state.deadline:
        return False
    if state.deadline not in _deadlines_with_progress and not state.is_overrun_logged:
        state.is_overrun_logged = True
        log.info("--max-minutes has passed; stopping as soon as there is new work to save")
    return state.deadline in _deadlines_with_progress


def check_stop() -> None:
    """Raise `StopRequested` if a stop is due."""
    if (state := _state.get()) and state.deferral != "until_exit" and is_stop_due():
        if signal.SIGINT in state.signals:
            log.info("saving the work so far; press Ctrl-C again to abort")
        state.raise_stop()
