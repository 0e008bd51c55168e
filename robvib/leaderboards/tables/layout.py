"""All tables of one leaderboard, and the selection that each output format shows."""

from robvib.leaderboards.analysis.comparisons import compare_rows
from robvib.leaderboards.analysis.external import compare_with_external
from robvib.leaderboards.analysis.leaderboard import Leaderboard
from robvib.leaderboards.external_results import ExternalResult
from robvib.leaderboards.tables import comparisons, external, rankings, sweeps, training
from robvib.leaderboards.tables.classes import build_class_tables
from robvib.leaderboards.tables.model import Table
from robvib.leaderboards.tables.sanity_checks import CheckTables

MAX_COMPARISONS_IN_PAPER, MAX_QUOTED_ROWS_IN_PAPER = 12, 30
# The sweeps of these attacks are repeated with the audit's accuracy in further columns.
AUDITED_ATTACKS = ("fgsm", "pgd")


def _drop_empty(*tables: Table) -> list[Table]:
    return [table for table in tables if table.rows]


class LeaderboardTables:
    def __init__(self, leaderboard: Leaderboard, externals: list[ExternalResult]) -> None:
        self.leaderboard, self.checks = leaderboard, CheckTables()
        for threat in leaderboard.ranking_threats:
            self.checks.add_threat(leaderboard, *threat)
        self.rankings = [*rankings.build_clean_tables(leaderboard)]
        self.rankings += rankings.build_worst_case_tables(leaderboard, externals)
        distances = [*rankings.build_distance_tables(leaderboard)]
        if not leaderboard.ranking_threats:
            self.rankings, distances = self.rankings + distances, []
        self.metrics = [*rankings.build_metric_tables(leaderboard)]
        self.metrics += self.checks.outcomes + self.checks.accuracies
        self.classes = build_class_tables(leaderboard)
        self._narrow_metrics = self.metrics + self.classes.narrow_by_class
        self.metrics += self.classes.by_class
        # Both by (attack, norm).
        self.sweeps = {k: sweeps.build_sweep_table(leaderboard, *k) for k in leaderboard.sweeps}
        self.audited_sweeps = {
            (attack, norm): sweeps.build_sweep_table(leaderboard, attack, norm, with_audit=True)
            for (attack, norm), epsilons in leaderboard.sweeps.items()
            if attack in AUDITED_ATTACKS and ("audit", norm) in self.sweeps and len(epsilons) > 1
        }
        self.comparisons = compare_rows(leaderboard)
        adjacent, all_pairs = (
            comparisons.build_difference_table(leaderboard, self.comparisons, all_pairs=each)
            for each in (False, True)
        )
        self.differences = _drop_empty(adjacent)
        self.settings = _drop_empty(training.build_settings_table(leaderboard))
        quoted = compare_with_external(leaderboard, externals)
        groups = external.group_by_sweep(quoted)
        self.quoted = [external.build_external_sweep(leaderboard, *k, g) for k, g in groups.items()]
        shown = {e.external for group in groups.values() for row in group.values() for e in row}
        self.supplementary = _drop_empty(
            *self.quoted,
            external.build_external_list(
                leaderboard, [q for q in quoted if q.external not in shown]
            ),
            *self.classes.confusions,
            *(self.checks.evidence + distances + self.differences),
            sweeps.build_area_table(leaderboard),
            *self.settings,
            training.build_cost_table(leaderboard),
        )
        # Too long to read in a document.
        history = training.build_history_table(leaderboard)
        self.csv_only = _drop_empty(sweeps.build_curve_table(leaderboard), history)
        self.csv_only += self.classes.csv_only
        # These replace the shorter tables with the same stem.
        self.csv_only += _drop_empty(all_pairs, external.build_external_list(leaderboard, quoted))

    @property
    def all(self) -> list[Table]:
        """One table for each CSV file."""
        all_sweeps = [*self.audited_sweeps.values(), *self.sweeps.values()]
        tables = self.rankings + self.metrics + all_sweeps + self.supplementary + self.csv_only
        return [*{table.stem: table for table in tables}.values()]

    @property
    def document_sweeps(self) -> dict[tuple[str, str], Table]:
        """An audited sweep replaces the one that it extends, and comes first."""
        remaining = {k: table for k, table in self.sweeps.items() if k not in self.audited_sweeps}
        return self.audited_sweeps | remaining

    def select_for_paper(self) -> list[Table]:
        leaderboard = self.leaderboard
        # A sweep of one epsilon repeats the ranking, and the curve's repeats the worst case.
        selected = [
            table
            for (attack, norm), table in self.document_sweeps.items()
            if len(leaderboard.sweeps[attack, norm]) > 1 or not leaderboard.ranking_threats
            if attack != "curve"
        ]
        differences = [t for t in self.differences if len(t.rows) <= MAX_COMPARISONS_IN_PAPER]
        selected += [table for table in self.quoted if len(table.rows) <= MAX_QUOTED_ROWS_IN_PAPER]
        return self.rankings + self._narrow_metrics + selected + differences + self.settings

    def select_for_terminal(self) -> list[Table]:
        """The worst case replaces the strong attacks. Without those, it would only repeat PGD."""
        strong = self.leaderboard.ranking_attacks
        keys = [key for key, epsilons in self.leaderboard.sweeps.items() if len(epsilons) > 1]
        norms = dict.fromkeys(norm for attack, norm in keys if attack in strong)
        selected = [self.sweeps["worst", norm] for norm in norms]
        selected += [self.sweeps[key] for key in keys if key[0] not in {"worst", *strong}]
        selected += self._narrow_metrics + self.classes.narrow_confusions
        return self.rankings + selected + self.checks.failures
