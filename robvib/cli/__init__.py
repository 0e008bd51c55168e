"""The `robvib` command. It reports each error as one line and an exit code."""

import logging
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

import click
lazy from tqdm import tqdm

from robvib.cli.commands import EXIT_GATE_FAILED, robvib
from robvib.utils.errors import DeadlineExceeded, GateFailed, RobvibError, format_error

EXIT_FAILED = 1
EXIT_USAGE = 2
# EX_TEMPFAIL: run the same command again.
EXIT_DEADLINE = 75
EXIT_INTERRUPTED = 130


class _ConsoleHandler(logging.Handler):
    """Writes tables to stdout and other messages to stderr, without corrupting a progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        with tqdm.external_write_mode():
            # A path that is not UTF-8 contains lone surrogates, which stdout may reject.
            text = self.format(record).encode(errors="backslashreplace").decode()
            click.echo(prefix + text, err=record.name != "robvib.tables")


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    """Run the command in `arguments`, by default `sys.argv[1:]`, and exit."""
    is_debug = bool(os.environ.get("ROBVIB_DEBUG"))
    log, handler = logging.getLogger("robvib"), _ConsoleHandler()
    log.setLevel(logging.DEBUG if is_debug else logging.INFO)
    log.addHandler(handler)
    log.propagate = False
    try:
        exit_code = robvib.main(arguments, prog_name="robvib", standalone_mode=False)
    except click.exceptions.NoArgsIsHelpError as error:
        _exit_with_message(error.format_message(), EXIT_USAGE)
    except click.ClickException as error:
        _exit_with_message(f"Error: {' '.join(error.format_message().split())}", EXIT_USAGE)
    except click.Abort:
        _exit_with_message("Interrupted. Run the same command to resume.", EXIT_INTERRUPTED)
    except DeadlineExceeded:
        _exit_with_message("Stopped at the time limit. The same command resumes.", EXIT_DEADLINE)
    except GateFailed:
        # The verdict has been printed.
        sys.exit(EXIT_GATE_FAILED)
    except Exception as error:
        if is_debug:
            raise
        hint = "" if isinstance(error, RobvibError | OSError) else " (ROBVIB_DEBUG=1 shows where)"
        _exit_with_message(f"Error: {format_error(error)}{hint}", EXIT_FAILED)
    finally:
        log.removeHandler(handler)
    sys.exit(exit_code or 0)


def _exit_with_message(message: str, exit_code: int) -> NoReturn:
    click.echo(message, err=True)
    sys.exit(exit_code)
