"""The pairwise tests of one ranking as a matrix, which stands beside its table."""

from collections import defaultdict
from dataclasses import dataclass

from robvib.leaderboards.analysis.comparisons import Comparison, compare_rows
from robvib.leaderboards.analysis.leaderboard import Leaderboard
from robvib.leaderboards.tables.model import build_p_value_cell
from robvib.utils.notation import format_distance, format_epsilon

# With 2 rows the ranking's own p-value says it all, and more than 20 do not fit.
ROW_COUNTS = range(3, 21)


@dataclass(frozen=True)
class MatrixCell:
    is_significant: bool
    description: str


@dataclass(frozen=True)
class SignificanceMatrix:
    title: str
    # Best first.
    names: list[str]
    # In each key, the higher-ranked row is first.
    cells: dict[tuple[str, str], MatrixCell]


def build_matrices(leaderboard: Leaderboard) -> dict[tuple[str, float | None], SignificanceMatrix]:
    """By (norm, eps), where an eps of None stands for the median distance."""
    groups = defaultdict(list)
    for comparison in compare_rows(leaderboard):
        groups[comparison.norm, comparison.eps].append(comparison)
    matrices = {}
    for (norm, eps), group in groups.items():
        names = [*dict.fromkeys(name for comparison in group for name in comparison.names)]
        if len(names) in ROW_COUNTS:
            denominator = leaderboard.get_denominator(norm)
            cells = {each.names: _build_cell(each, denominator) for each in group}
            title = "Median distance" if eps is None else f"Worst case at {format_epsilon(eps)}"
            matrices[norm, eps] = SignificanceMatrix(title, names, cells)
    return matrices


def _build_cell(comparison: Comparison, denominator: int) -> MatrixCell:
    if comparison.eps is None:
        lead = format_distance(comparison.difference, denominator)
    else:
        lead = f"{comparison.difference:.2f} points"
    (first, second), p_value = comparison.names, build_p_value_cell(comparison.p_value).text
    return MatrixCell(comparison.is_significant, f"{first} leads {second} by {lead}; p {p_value}")
