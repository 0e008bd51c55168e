"""The table of significance tests between a leaderboard's rows."""

from robvib.leaderboards.analysis.comparisons import Comparison
from robvib.leaderboards.analysis.leaderboard import Leaderboard
from robvib.leaderboards.analysis.seeds import Aggregate
from robvib.leaderboards.tables import model
from robvib.leaderboards.tables.model import Row, Table, build_number_cell
from robvib.utils.notation import format_epsilon

# With more rows than this, the CSV file lists only adjacent rows. Every pair is still tested.
MAX_ROWS_FOR_ALL_PAIRS = 20
DIFFERENCES_NOTE = (
    "Lead is the difference in percentage points, or in median distance. The test is paired on the "
    "same images and also counts the variance between seeds, and p has the Benjamini-Hochberg "
    "correction for all pairs of rows. Two seeds of one method often differ as single models, so "
    "comparing methods needs several training seeds of each."
)


def build_difference_table(
    leaderboard: Leaderboard, comparisons: list[Comparison], *, all_pairs: bool
) -> Table:
    """The `comparisons` of adjacent rows or, with `all_pairs` and few rows, all of them."""
    row_count = len({name for each in comparisons for name in each.names})
    all_pairs = all_pairs and row_count <= MAX_ROWS_FOR_ALL_PAIRS
    denominators = {norm: leaderboard.get_denominator(norm) for norm in leaderboard.curves}
    rows: list[Row] = [
        {
            "Threat": f"{each.norm}, median distance"
            if each.eps is None
            else f"{each.norm} {format_epsilon(each.eps)}",
            "Method": model.build_name_cell(leaderboard, each.names[0]),
            "Against": each.names[1],
            "Lead": model.build_distance_cells(Aggregate(each.difference), denominators[each.norm])[
                0
            ]
            if each.eps is None
            else build_number_cell(each.difference),
            "p": model.build_p_value_cell(each.p_value),
            "Differ": "yes" if each.is_significant else "no evidence",
            "Compares": _describe_scope(*each.model_counts),
        }
        for each in comparisons
        if all_pairs or each.is_adjacent
    ]
    title = "does each row differ from the next?"

    return Table(leaderboard.get_stem("differences"), title, rows, [DIFFERENCES_NOTE])


def _describe_scope(first_count: int, second_count: int) -> str:
    if min(first_count, second_count) > 1:
        return f"the methods, over {first_count} and {second_count} training seeds"
    counts = "two" if first_count == second_count else f"{first_count} and {second_count}"
    return f"only these {counts} trained models, not their methods"
