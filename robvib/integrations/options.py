"""Validators for the options of the attack classes. Each raises `RobvibError`."""

from collections.abc import Callable
from numbers import Integral
from typing import Any

from robvib.attacks.audit import Audit
from robvib.utils.errors import RobvibError
from robvib.utils.notation import parse_epsilon

TARGETED_MESSAGE = "robvib's search is untargeted, so it cannot run a targeted attack"


def accept_value(_value: Any) -> None:
    """The validator of an option whose every value is supported."""


def require_value(expected: Any, message: str) -> Callable[[Any], None]:
    """Return the validator of an option that has one supported value."""

    def check_value(value: Any) -> None:
        if value != expected:
            raise RobvibError(message)

    return check_value


def check_seed(seed: Any) -> None:
    if not (seed is None or isinstance(seed, Integral)):
        raise RobvibError(f"seed must be an integer or None, got {seed!r}")


def check_effort(effort: Any) -> None:
    Audit(effort=effort)


def check_batch_size(batch_size: Any) -> None:
    if not (batch_size is None or (isinstance(batch_size, Integral) and int(batch_size) > 0)):
        raise RobvibError(f"the batch size must be a positive integer, got {batch_size!r}")


def parse_eps(eps: Any) -> float:
    """Parse a number, a fraction such as "8/255", or an array with one element."""
    if hasattr(eps, "reshape"):
        if len(values := eps.reshape(-1)) != 1:
            raise RobvibError(f"eps must be one number, got an array of shape {tuple(eps.shape)}")
        eps = values[0].item()
    # The upper limit of a Linf eps depends on the inputs' range, so `NativeBatch` checks it.
    return parse_epsilon("L2", eps)
