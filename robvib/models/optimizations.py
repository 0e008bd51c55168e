"""Optional optimizations: one that fails is logged and skipped, and the evaluation continues."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from robvib.utils.errors import DeadlineExceeded, format_error

log = logging.getLogger("robvib")


def log_skipped(optimization: str, cause: BaseException | str) -> None:
    """Log at INFO level that `optimization` is not used, and why."""
    reason = cause if isinstance(cause, str) else format_error(cause)
    log.info("continuing without %s: %s", optimization, reason)


@contextmanager
def skip_on_error(optimization: str) -> Iterator[None]:
    """Log any exception from the block and continue; a user's model can raise any type."""
    try:
        yield
    except torch.OutOfMemoryError, DeadlineExceeded:
        raise
    except Exception as error:
        log_skipped(optimization, error)
