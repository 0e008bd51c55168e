"""The tables of `--checks`: outcomes, their evidence and the transfer matrix."""

import math
from dataclasses import dataclass, field

from robvib.leaderboards.analysis import sanity_checks
from robvib.leaderboards.analysis.leaderboard import Leaderboard
from robvib.leaderboards.tables.model import Row, Table, build_name_cell, build_number_cell
from robvib.records.checks import CheckResult
from robvib.utils.notation import format_epsilon

CHECKS_NOTE = (
    "The checks are those of Carlini et al. (2019). A row passes only if all of its seeds do. The "
    "worst case already counts every adversarial example that they found."
)
TRANSFER_NOTE = "Each column is the source model of the adversarial examples."


@dataclass
class CheckTables:
    outcomes: list[Table] = field(default_factory=list)
    accuracies: list[Table] = field(default_factory=list)
    evidence: list[Table] = field(default_factory=list)
    # The rows of `evidence` whose check failed.
    failures: list[Table] = field(default_factory=list)

    def add_threat(self, leaderboard: Leaderboard, norm: str, eps: float) -> None:
        """Add the tables of one threat that have any rows."""

        def build(topic: str, title: str, rows: list[Row], *notes: str) -> list[Table]:
            stem = leaderboard.get_threat_stem(topic, norm, eps)
            title = f"{title} at {norm} eps {format_epsilon(eps)}"
            return [Table(stem, title, rows, list(notes))] if rows else []

        def start_row(name: str) -> Row:
            return {"Method": build_name_cell(leaderboard, name)}

        transfer_rows = [
            start_row(name) | {f"From {s}": build_number_cell(value) for s, value in row.items()}
            for name, row in sanity_checks.compute_transfer_matrix(leaderboard, norm, eps).items()
        ]
        outcome_rows, evidence_rows, failure_rows = [], [], []
        for name, seeds in sanity_checks.group_checks(leaderboard, norm, eps).items():
            outcome_rows.append(start_row(name))
            for check, (outcome, seed) in sanity_checks.select_worst_outcomes(seeds).items():
                outcome_rows[-1][check] = status = _format_status(outcome)
                evidence = outcome.evidence + f" (seed {seed})" * (len(seeds) > 1)
                row = start_row(name) | {"Check": check, "Result": status, "Evidence": evidence}
                evidence_rows.append(row)
                if outcome.margin < 0:
                    failure_rows.append(row)

        self.outcomes += build("checks", "checks", outcome_rows, CHECKS_NOTE)
        self.evidence += build("evidence", "the checks' evidence", evidence_rows)
        self.failures += build("evidence", "the checks' evidence", failure_rows)
        title = "accuracy (%) under transfer"
        self.accuracies += build("sources", title, transfer_rows, TRANSFER_NOTE)


def _format_status(outcome: CheckResult) -> str:
    if math.isnan(outcome.margin):
        return outcome.undecided_reason
    return "passed" if outcome.margin >= 0 else "failed"
