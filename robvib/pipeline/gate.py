"""Applies `--fail-under` to the models that a plan evaluated."""

from pathlib import Path

from robvib.leaderboards.gates import threshold
from robvib.leaderboards.gates.findings import Finding
from robvib.leaderboards.gates.output_files import remove_gate_files
from robvib.leaderboards.gates.rows import ModelRow, Threat, group_rows
from robvib.pipeline.plan import Plan
from robvib.pipeline.request import Request
from robvib.pipeline.threats import select_ranking_threat
from robvib.records import DataInfo, ModelInfo
from robvib.records.damage import flag_affected_records
from robvib.records.model_results import get_config_key, group_records, scan_records
from robvib.utils.errors import RobvibError


def remove_previous_gate(request: Request) -> None:
    """Call this first, so that a model that fails to load leaves no earlier "passed"."""
    if request.fail_under is not None:
        remove_gate_files(Path(request.out).expanduser(), threshold.FILE_NAMES)


def select_gate_threat(plan: Plan) -> Threat:
    """Return the threat that the plan ranks at. Raises `RobvibError` if it has no budget."""
    threat = select_ranking_threat(plan, plan.norm, plan.requested_threats[plan.norm])
    if threat is None:
        raise RobvibError(
            f"--fail-under needs a budget: {plan.dataset.name} has no standard {plan.norm} eps, "
            "so give one with --eps"
        )
    return plan.norm, threat.eps


def check_plan_threshold(
    plan: Plan, evaluated: list[tuple[ModelInfo, DataInfo]], errors: list[str]
) -> list[Finding]:
    """Publish the verdict on the `evaluated` models, and return its failures.

    `errors` are the messages of the parts of the run that failed.
    """
    if (percent := threshold.parse_threshold(plan.request.fail_under)) is None:
        return []
    directory = plan.output_directory
    records = flag_affected_records(*scan_records([directory]))
    rows = group_rows(group_records(records, warn=False))
    selected: dict[ModelRow, None] = {}
    failures = [Finding("", "run_failed", error) for error in dict.fromkeys(errors)]
    for model, data in evaluated:
        identity = get_config_key(model), data
        matches = [row for row in rows if (get_config_key(row.model), row.data) == identity]
        if row := next((row for row in matches if model.key in row.model_keys), None):
            selected[row] = None
        else:
            message = "Another model of this name has superseded its results."
            failures.append(Finding(model.label, "superseded", message))
    return threshold.check_threshold(
        selected, percent, directory, select_gate_threat(plan), failures
    )
