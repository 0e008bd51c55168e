"""For each row without a rank, the option or the change that gives it one."""

from collections import defaultdict
from collections.abc import Callable

from robvib.leaderboards.analysis.leaderboard import Leaderboard
from robvib.leaderboards.analysis.metrics import SeedRecords, collect_attacks
from robvib.leaderboards.analysis.rankings import RankingRow
from robvib.leaderboards.tables.wording import join_row_names
from robvib.records.flags import (
    BLACK_BOX_ONLY,
    DAMAGED_RECORD,
    LABELS_ONLY,
    PARTIAL,
    QUERY_LIMIT,
    SURROGATE_MISMATCH,
)
from robvib.records.outcomes import merge_flags
from robvib.utils.notation import format_epsilon, parse_epsilon

EFFORT_FACTOR = 4
# These come first, because no attack gives a rank while one of them applies.
ADVICE_BY_FLAG = {
    "batch_dependent": "no option gives one; make each image's output independent of its batch",
    "stateful": "no option gives one; make the model reset its state at each call",
    "test_in_training": "remove the test images from the training split, and use a new `--out`",
    DAMAGED_RECORD: "run the command that wrote the damaged record again, or delete that file",
    "failed": "fix the error that results.csv gives under `note`, and run the same command again",
    PARTIAL: "run the same command again, and let it finish",
    BLACK_BOX_ONLY: "run bench again with `--surrogate`, the PyTorch model that it was made from",
    SURROGATE_MISMATCH: (
        "run bench again with a `--surrogate` that has the function's weights, preprocessing and "
        "class order; `robvib check` states how well the two agree"
    ),
    LABELS_ONLY: "run bench again with a function that returns its scores",
    QUERY_LIMIT: "run bench again with a higher `--max-queries`",
}
MASKING_FLAGS = {"masked", "survives_unlimited_budget"}
MASKING_ADVICE = (
    "no option gives one, because robvib's search could not circumvent the masked gradients; "
    "evaluate the model without the step that masks them"
)
RMIA_ADVICE = (
    "RMIA needs a defence that robvib trains, so run all rows without it into a new `--out`"
)
# The attacks of `membership` that run only on request, each named like its setting.
OPTIONAL_MEMBERSHIP_ATTACKS = ("label_only", "rmia")


def advise_on_robustness(
    leaderboard: Leaderboard, ranking: list[RankingRow], norm: str, eps: float | None
) -> list[str]:
    """For the ranking by the worst case at `eps`, or by median distance if it is None."""
    attack = "curve" if eps is None else "audit"
    options = f"--attacks {attack}" + f" --norm {norm}" * (norm != "Linf")
    if eps is not None:
        is_exact = parse_epsilon(norm, format_epsilon(eps)) == eps
        options += f" --eps {format_epsilon(eps) if is_exact else eps}"

    def advise(row: RankingRow) -> str:
        records = [
            record
            for results in leaderboard.rows[row.name]
            for record in results.select_attack_records(norm)
            if record.job.attack == attack and eps in (None, record.job.eps) and not record.error
        ]
        can_converge = "unconverged" in row.flags and not MASKING_FLAGS & merge_flags(records)
        if records and can_converge:
            effort = EFFORT_FACTOR * max(r.job.parameters.get("effort", 1) for r in records)
            setting = f"--set {attack}.effort={effort}"
            return f"run bench again with `{options} {setting}`, or more until the search converges"
        if records and MASKING_FLAGS & row.flags:
            return MASKING_ADVICE
        return f"run bench again with `{options}`"

    return _group_advice(ranking, advise)


def advise_on_metric(ranking: list[RankingRow], rows: dict[str, SeedRecords]) -> list[str]:
    """For a metric's ranking, given its records. A missing value has a note with its reason."""
    all_attacks = {a for row in rows.values() for r in row.values() for a in collect_attacks(r)}

    def advise(row: RankingRow) -> str:
        if "fewer_attacks" not in row.flags:
            return ""
        missing = all_attacks - set.intersection(*map(collect_attacks, rows[row.name].values()))
        if "rmia" in missing and not all(results.model.recipe for results in rows[row.name]):
            return RMIA_ADVICE
        names = missing.intersection(OPTIONAL_MEMBERSHIP_ATTACKS)
        settings = "".join(f" --set membership.{name}=true" for name in sorted(names))
        return f"run bench again with `--metrics membership{settings}`"

    return _group_advice(ranking, advise)


def advise_on_flags(ranking: list[RankingRow]) -> list[str]:
    """For a ranking that only the flags of `ADVICE_BY_FLAG` exclude rows from."""
    return _group_advice(ranking, lambda _: "")


def _group_advice(ranking: list[RankingRow], advise: Callable[[RankingRow], str]) -> list[str]:
    names = defaultdict(list)
    for row in ranking:
        if not row.rank:
            by_flag = [text for flag, text in ADVICE_BY_FLAG.items() if flag in row.flags]
            for text in by_flag or filter(None, [advise(row)]):
                names[text].append(row.name)
    return [f"No rank for {join_row_names(group)}: {text}." for text, group in names.items()]
