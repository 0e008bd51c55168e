"""The option `--fail-under`: each worst case at the ranked budget must reach a threshold."""

import math
from collections.abc import Iterable
from pathlib import Path

import pandas as pd

from robvib.leaderboards.analysis.rankings import rank_by_worst_case
from robvib.leaderboards.gates import documents
from robvib.leaderboards.gates.findings import (
    NOTED_FLAGS,
    Finding,
    explain_missing_rank,
    format_threat,
    parse_minimum_percent,
)
from robvib.leaderboards.gates.output_files import publish_document
from robvib.leaderboards.gates.rows import ModelRow, Threat, group_rows
from robvib.leaderboards.tables.model import Row, Table, build_number_cell
from robvib.leaderboards.tables.wording import make_printable
from robvib.records import Record
from robvib.records.flags import UNRANKED_FLAGS, explain_flag
from robvib.records.model_results import group_records
from robvib.utils.errors import GateFailed, RobvibError

STEM = "gate"
FILE_NAMES = (f"{STEM}.json", f"{STEM}.md")
COLUMNS = [
    *("model", "dataset", "norm", "eps", "n", "worst_case", "ci_low", "ci_high", "flags"),
    "verdict",
]


def parse_threshold(fail_under: object) -> float | None:
    return None if fail_under is None else parse_minimum_percent("--fail-under", fail_under)


def require_budget(records: list[Record]) -> None:
    """Raise `RobvibError` unless a row of `records` is ranked at a budget."""
    if not any(row.ranking_threats for row in group_rows(group_records(records, warn=False))):
        raise RobvibError("--fail-under needs a budget; run bench with --eps and the attack audit")


def _check_row(row: ModelRow, threat: Threat | None, threshold: float) -> tuple[list, str]:
    """Return the values of `COLUMNS`, and the message of a failure or else an empty string."""
    estimate, flags = [math.nan] * 3, set[str]()
    verdict, message = "unranked", "It was not attacked at a budget, so it has no worst case."
    if threat:
        leaderboard, is_ranked = row.build_leaderboard([threat]), False
        if ("worst", *threat) in leaderboard.by_attack:
            (ranked,) = rank_by_worst_case(leaderboard, *threat)
            worst, flags, is_ranked = ranked.values["worst"], ranked.flags, bool(ranked.rank)
            estimate = [math.nan if worst.mean is None else worst.mean, *worst.interval]
        subject = f"The worst case at {format_threat(*threat)}"
        if not is_ranked:
            message = f"{subject} has no rank: {explain_missing_rank(flags)}."
        # Rounded, because 57 of 100 images is 56.99999999999999 percent.
        elif round(estimate[0], 9) < threshold:
            verdict, message = (
                "below_threshold",
                f"{subject} is {estimate[0]:g}%, under {threshold:g}%.",
            )
        else:
            verdict, message = "passed", ""
    identity = [row.name, row.data.name, *(threat or ("", math.nan)), row.data.n]
    return [*identity, *estimate, ";".join(sorted(flags)), verdict], message


def _build_table(frame: pd.DataFrame) -> Table:
    rows: list[Row] = [
        {
            "Model": row.model,
            "Threat": format_threat(row.norm, row.eps) if row.norm else "",
            "Images": str(row.n),
            "Worst": build_number_cell(None if math.isnan(row.worst_case) else row.worst_case),
            "95% CI": "" if math.isnan(row.ci_low) else f"{row.ci_low:.2f} to {row.ci_high:.2f}",
            "Verdict": row.verdict.replace("_", " "),
        }
        for row in frame.itertuples()
    ]
    return Table(STEM, "Worst cases against --fail-under", rows)


def _list_notes(frame: pd.DataFrame) -> list[Finding]:
    """The flags that keep a row's rank, but put its value in doubt."""
    notes = (
        Finding(row.model, "flag", f"It has the flag {flag}: {explain_flag(flag)}.")
        for row in frame.itertuples()
        for flag in row.flags.split(";")
        if flag in NOTED_FLAGS - UNRANKED_FLAGS
    )
    return list(dict.fromkeys(notes))


def check_threshold(
    rows: Iterable[ModelRow],
    threshold: float,
    directory: Path,
    threat: Threat | None = None,
    known_failures: Iterable[Finding] = (),
) -> list[Finding]:
    """Log the verdict on `rows`, write it to `directory`, and return its failures.

    Each row is judged at `threat`, or else at its own ranking threats.
    """
    table_rows, failures = [], [*known_failures]
    for row in rows:
        threats: list[Threat | None] = [threat] if threat else [*sorted(row.ranking_threats)]
        for each in threats or [None]:
            values, message = _check_row(row, each, threshold)
            table_rows.append(values)
            failures += [Finding(row.name, values[-1], message)] if message else []
    frame = pd.DataFrame(table_rows, columns=COLUMNS)
    headline = f"Each model needs a ranked worst case of at least {threshold:g}%."
    data = {"fail_under": threshold, "models": documents.list_json_rows(frame)}
    notes = _list_notes(frame)
    document = documents.Document(STEM, headline, failures, notes, _build_table(frame), data)
    publish_document(document, directory)
    return failures


def raise_on_failure(failures: list[Finding], results: pd.DataFrame) -> None:
    if failures:
        raise GateFailed([make_printable(str(each)) for each in failures], results)
