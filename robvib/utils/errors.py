"""Exceptions that the command line prints as one line, without a traceback."""

import difflib
import sysconfig
import traceback
from collections.abc import Iterable
from pathlib import Path
from typing import Any

_LIBRARY_PREFIXES = (sysconfig.get_path("stdlib"), f"{Path(__file__).parents[1]}/")


class RobvibError(ValueError):
    """Invalid input or a problem in the environment. The message names the cause."""


class IncompleteRun(RobvibError):
    """Some parts of a run failed. The rest are saved, and `results` has their rows."""

    def __init__(self, failures: list[str], results: Any) -> None:
        suffix = f" (and {len(failures) - 5} more)" if len(failures) > 5 else ""
        super().__init__(f"{'; '.join(failures[:5])}{suffix}")
        self.results = results


class GateFailed(RobvibError):
    """A model is below `fail_under`, or has no rank. The tables are written, as `results` is."""

    def __init__(self, failures: list[str], results: Any) -> None:
        super().__init__(" ".join(failures))
        self.failures, self.results = failures, results


class NotApplicable(RobvibError):
    """An attack does not support this model. It is reported as a flag, not as a failure."""


class AuditWarning(UserWarning):
    """A flag from an attack class of `robvib.integrations`. Its text starts with the flag."""


class QueryFailed(RobvibError):
    """A deployed function raised. As after a stop, the work so far is saved."""


class QueryLimitReached(Exception):
    """The next call of a deployed function would exceed the search's query limit."""


class DeadlineExceeded(Exception):
    """The time limit passed. The work so far is saved, and the same call resumes from there."""


def format_error(error: BaseException) -> str:
    """Return `error` as one short line, with its innermost location in the user's code."""
    text = " ".join(str(error).split())
    if isinstance(error, RobvibError):
        return text
    return f"{type(error).__name__}: {text[:300]}{_format_user_location(error)}"


def _format_user_location(error: BaseException) -> str:
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        file = frame.filename
        is_library = file.startswith(_LIBRARY_PREFIXES) or "-packages" in file
        if file.endswith(".py") and not is_library:
            return f" ({Path(file).name}, line {frame.lineno})"
    return ""


def build_unknown_name_error(category: str, name: str, known: Iterable[str]) -> RobvibError:
    """Return an error that suggests the closest of `known` to `name`, or lists the choices."""
    names = {choice.lower(): choice for choice in known}
    matches = difflib.get_close_matches(name.lower().replace("-", "_"), names, n=1)
    choices = ", ".join([*names.values()][:30]) + ", ..." * (len(names) > 30)
    hint = f"did you mean {names[matches[0]]!r}?" if matches else f"choose from {choices}"
    return RobvibError(f"unknown {category} {name!r}; {hint}")
