"""The accuracy fields of an entry, and the answers to RobustBench's issue form."""

import json
from typing import Any

import pandas as pd

from robvib.pipeline.submission.corruptions import compute_mce
from robvib.pipeline.submission.eligibility import Benchmark, check_flags
from robvib.utils.notation import parse_number

# The fields of the JSON file. As in RobustBench's files, an accuracy is a string, in percent.
type Entry = dict[str, Any]

# Flags that suggest that an adaptive attack would give a lower accuracy.
UNRELIABLE_FLAGS = {"black_box_stronger", "masked", "survives_unlimited_budget", "unconverged"}


def select_row(results: pd.DataFrame, attack: str, benchmark: Benchmark) -> pd.Series:
    """Return the accuracy under `attack` from one model's rows of results.csv."""
    rows = results[(results.attack == attack) & (results.metric == "accuracy")]
    if attack in ("autoattack", "worst"):
        is_at_eps = (rows.eps - parse_number(benchmark.eps or 0)).abs() < 1e-9
        rows = rows[(rows.norm == benchmark.threat) & is_at_eps]
    return rows.iloc[0]


def is_unreliable(worst_case: pd.Series, lacks_gradient: bool) -> bool:
    """Raises `RobvibError` if an attack has flagged the row `worst_case` as ineligible."""
    flags = set(worst_case["flags"].split(";"))
    check_flags(flags)
    return lacks_gradient or bool(flags & UNRELIABLE_FLAGS)


def build_accuracy_fields(
    results: pd.DataFrame, benchmark: Benchmark, lacks_gradient: bool
) -> Entry:
    """`results` are the model's rows of results.csv, and must cover the whole test set."""

    def format_accuracy(attack: str) -> str:
        row = select_row(results, attack, benchmark)
        benchmark.check_image_count(row.n)
        return f"{row.value:.2f}"

    fields: Entry = {"clean_acc": format_accuracy("clean")}
    if benchmark.is_corruptions:
        fields |= dict.fromkeys(["reported", "corruptions_acc"], format_accuracy("corruption"))
        if benchmark.is_imagenet:
            fields["corruptions_mce"] = f"{compute_mce(results):.2f}"
        return fields
    autoattack, worst = format_accuracy("autoattack"), format_accuracy("worst")
    fields |= {"reported": worst, "autoattack_acc": autoattack}
    fields["unreliable"] = is_unreliable(select_row(results, "worst", benchmark), lacks_gradient)
    # RobustBench ranks by `external` where a stronger attack than AutoAttack is known.
    external = {"external": worst, "footnote": "Worst case of AutoAttack and robvib's audit."}
    return fields | (external if worst != autoattack else {})


def _describe_method(entry: Entry, benchmark: Benchmark) -> str:
    if benchmark.is_corruptions:
        return "15 corruptions at 5 severities"
    method = "AutoAttack, standard version"
    if "external" in entry:
        method += f" ({entry['autoattack_acc']}%), then robvib's audit"
    return method + "; robvib marks this accuracy as unreliable" * entry["unreliable"]


def render_issue(
    entry: Entry, entry_id: str, benchmark: Benchmark, preprocessing: str | None
) -> str:
    """The answers to RobustBench's "New Model(s)" issue form."""
    # A dry run's accuracies are phrases, which have their own unit.
    unit = "" if "dry_run" in entry else "%"
    answers = {
        "Paper Title": entry["name"],
        "Paper URL": entry["link"],
        "Paper authors": entry["authors"],
        "Architecture": entry["architecture"],
        "Dataset": entry["dataset"],
        "Threat Model": "Common Corruptions" if benchmark.is_corruptions else benchmark.threat,
        "eps": entry["eps"] or "N/A",
        "Clean accuracy": entry["clean_acc"] + unit,
        "Robust accuracy": entry["reported"] + unit,
        "Additional data": json.dumps(entry["additional_data"]),
        "Evaluation method": entry.get("dry_run") or _describe_method(entry, benchmark),
        "Checkpoint and code": "(add a link to weights.safetensors and model.py)",
    }
    answers |= {"Preprocessing": preprocessing} if preprocessing else {}
    lines = [f"- **{question}**: {answer}\n" for question, answer in answers.items()]
    return f"# [New Model] {entry_id}\n\n{''.join(lines)}"
