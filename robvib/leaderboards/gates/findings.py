"""The reasons for a gate's verdict, and the validation of its numeric options."""

from collections.abc import Iterable
from dataclasses import dataclass

from robvib.records.flags import DIAGNOSTIC_FLAGS, UNRANKED_FLAGS, explain_flag
from robvib.utils.errors import RobvibError
from robvib.utils.notation import format_epsilon

# A gate names these flags even if it passes.
NOTED_FLAGS = DIAGNOSTIC_FLAGS | {"no_gradient", "dynamic"}


@dataclass(frozen=True)
class Finding:
    """A failure or a note. `model` is empty if it concerns the whole comparison."""

    model: str
    # A stable identifier for scripts, such as "regression" or "weaker_attack".
    code: str
    message: str

    def __str__(self) -> str:
        return f"{self.model}: {self.message}" if self.model else self.message


def parse_percent(option: str, value: object) -> float:
    """Parse the `value` of `option`: a number from 0 to 100, with or without a percent sign."""
    try:
        if 0 <= (percent := float(str(value).strip().removesuffix("%"))) <= 100:
            return percent
    except ValueError:
        pass
    raise RobvibError(f"{option} must be a number from 0 to 100, not {value!r}")


def parse_minimum_percent(option: str, value: object) -> float:
    """Like `parse_percent`, but refuses what looks like a fraction, which would pass any model."""
    percent = parse_percent(option, value)
    if 0 < percent < 1 and "%" not in str(value):
        raise RobvibError(
            f"{option} is in percent: write {100 * percent:g} for {100 * percent:g}%, or "
            f"{percent:g}% if you mean that"
        )
    return percent


def format_threat(norm: str, eps: float) -> str:
    return f"{norm} {format_epsilon(eps)}"


def explain_missing_rank(flags: Iterable[str]) -> str:
    """Name and explain those of `flags` that remove a rank."""
    explanations = [f"{flag} ({explain_flag(flag)})" for flag in sorted(UNRANKED_FLAGS & {*flags})]
    return "; ".join(explanations) or "neither audit nor autoattack has a result there"
