"""Tables of training settings, resource usage and accuracy during training."""

from robvib.leaderboards.analysis.leaderboard import Leaderboard
from robvib.leaderboards.analysis.training import collect_histories, compute_resource_usage
from robvib.leaderboards.tables.model import (
    Cell,
    Row,
    Table,
    build_flags_cell,
    build_name_cell,
    build_number_cell,
)
from robvib.records.flags import PARTIAL
from robvib.utils.passes import QUERIES


def _build_setting_cell(setting: str, value: object) -> Cell:
    if setting == "step_size" and not value:
        return Cell("automatic")
    return build_number_cell(value, ".6g") if isinstance(value, float) else Cell(str(value))


def build_settings_table(leaderboard: Leaderboard) -> Table:
    """The settings of each row that robvib trained."""
    rows: list[Row] = []
    for name, (results, *_) in leaderboard.rows.items():
        if results.model.training:
            cells = {s: _build_setting_cell(s, v) for s, v in results.model.settings.items()}
            rows.append({"Method": build_name_cell(leaderboard, name), **cells})
    # Collapsing a single row would leave only a note.
    collapsible = {c for row in rows for c in row} - {"Method"} if len(rows) > 1 else set()
    stem = leaderboard.get_stem("settings")
    return Table(stem, "training settings", rows, collapsible_columns=collapsible)


def _format_fraction(fraction: float) -> str:
    """In percent. Only all or nothing is written as 100% or 0%."""
    return "<1%" if 0 < fraction < 0.01 else ">99%" if 0.99 < fraction < 1 else f"{fraction:.0%}"


def build_cost_table(leaderboard: Leaderboard) -> Table:
    """Each row's seeds, size, time, passes and hardware."""
    rows = []
    for name, seeds in leaderboard.rows.items():
        model, usage = seeds[0].model, compute_resource_usage(seeds)
        row: Row = {"Method": name, "Seeds": build_number_cell(len(seeds), "d")}
        row["Test images"] = build_number_cell(leaderboard.data.n, "d")
        row["Parameters"] = build_number_cell(model.parameters, "d")
        if training := next(filter(None, (results.model.training for results in seeds)), None):
            row |= {
                "Trained parameters": build_number_cell(training["trained_parameters"], "d"),
                "Backbone": str(model.settings.get("arch", "")),
                "Epochs": str(model.settings.get("epochs", "")),
                "Training (s)": build_number_cell(usage.training_seconds, ".1f"),
                "Prerequisites (s)": build_number_cell(usage.prerequisite_seconds, ".1f"),
                "Peak memory (MiB)": build_number_cell(training["peak_bytes"] / 2**20, ".0f"),
            }
        row["Evaluation (s)"] = build_number_cell(usage.evaluation_seconds, ".1f")
        for direction, passes in usage.passes_per_image.items():
            title = "Queries" if direction == QUERIES else f"{direction.title()} passes"
            row[f"{title} an image"] = build_number_cell(passes, ".1f")
        if fractions := usage.precision_fractions.items():
            row["Gradients in"] = ", ".join(
                f"{dtype} {_format_fraction(f)}" for dtype, f in fractions
            )
        row["Hardware"] = "; ".join(usage.hardware)
        is_partial = any(results.is_partial for results in seeds)
        rows.append(row | ({"Flags": build_flags_cell([PARTIAL])} if is_partial else {}))
    return Table(leaderboard.get_stem("costs"), "seeds, epochs, cost and hardware", rows)


def build_history_table(leaderboard: Leaderboard) -> Table:
    """The held-out accuracies after each tracked epoch."""
    rows: list[Row] = [
        {
            "Method": name,
            "Seed": build_number_cell(seed, "d"),
            "Epoch": build_number_cell(number, "d"),
            "Clean": build_number_cell(epoch["clean"]),
            "Threat": epoch["threat"],
            "PGD": build_number_cell(epoch["robust"] if epoch["threat"] else None),
            "Kept": "yes" * epoch["kept"],
        }
        for (name, seed), history in collect_histories(leaderboard).items()
        for number, epoch in enumerate(history, 1)
    ]
    return Table(leaderboard.get_stem("history"), "accuracy (%) during training", rows)
