"""The sample entry of `submit --dry-run`, which nobody can submit or quote as a result.

It never runs AutoAttack, which takes minutes for even a few images, and it saves no records.
"""

import logging
from itertools import chain

import pandas as pd

from robvib.evaluators.clean import evaluate_clean_accuracy
from robvib.evaluators.context import EvaluationContext
from robvib.leaderboards.analysis.results import build_results_frame
from robvib.pipeline.context import open_context
from robvib.pipeline.display import format_duration
from robvib.pipeline.plan import Plan
from robvib.pipeline.submission.duration import (
    estimate_autoattack_seconds,
    estimate_corruption_seconds,
)
from robvib.pipeline.submission.eligibility import Benchmark
from robvib.pipeline.submission.entry import Entry, is_unreliable, select_row
from robvib.records.accuracies import compute_accuracies
from robvib.records.flags import EXPLANATIONS
from robvib.records.model_results import group_records
from robvib.utils.errors import RobvibError
from robvib.utils.stopping import handle_stops

log = logging.getLogger("robvib")
SAMPLE_IMAGE_COUNT = 8
ID_PREFIX = "DRY-RUN-"
NOTICE = "DRY RUN: a sample of the format. Do not submit it or quote its numbers."
NOT_MEASURED = "DRY RUN: not measured"
UNRELIABLE_WARNING = (
    "the real entry may be marked unreliable, because gradients are masked or missing, or the "
    "audit did not converge"
)


def require_trained_model(plan: Plan) -> None:
    if (entry := plan.entries[0]).is_trainable:
        raise RobvibError(
            f"--dry-run never trains, and {entry.name} is not a trained model; run `robvib train` "
            "with the same options, which reuses any cached training, and give its checkpoint as "
            "--defense"
        )


def complete_entry(
    entry: Entry, plan: Plan, benchmark: Benchmark, lacks_gradient: bool
) -> tuple[pd.DataFrame, Entry]:
    """Evaluate the sample and log the outcome; return its results and `entry` with their fields."""
    log.info("The model is eligible. Its exported files load, and give the same outputs.")
    with handle_stops(plan.runtime.deadline), open_context(plan, plan.entries[0], 0) as context:
        results = _evaluate_sample(plan, context)
        fields = _build_sample_fields(results, benchmark, lacks_gradient)
        if fields.get("unreliable"):
            log.warning("%s", UNRELIABLE_WARNING)
        log.info("%s", _describe_real_run(context, results, benchmark))
    return results, {"dry_run": NOTICE} | entry | fields


def _evaluate_sample(plan: Plan, context: EvaluationContext) -> pd.DataFrame:
    """Return the rows that `plan` would add to results.csv."""
    log.info("Evaluating a sample of %s images ...", len(plan.test))
    for flag, observation in context.diagnostics.items():
        log.warning("%s (%s)", EXPLANATIONS[flag], observation)
    records = [
        evaluate_clean_accuracy(context),
        *chain(*(evaluator.evaluate(context) for evaluator in plan.attack_evaluators)),
        *(evaluator.evaluate(context) for evaluator in plan.metric_evaluators),
    ]
    for record in (record for record in records if record.error):
        raise RobvibError(f"{record.name} failed: {record.error}")
    return build_results_frame({each: compute_accuracies(each) for each in group_records(records)})


def _build_sample_fields(
    results: pd.DataFrame, benchmark: Benchmark, lacks_gradient: bool
) -> Entry:
    """Each accuracy is a phrase, so that a program that expects a number rejects it."""

    def format_accuracy(attack: str, suffix: str = "") -> str:
        if attack not in set(results.attack):
            return NOT_MEASURED
        row = select_row(results, attack, benchmark)
        return f"DRY RUN: {row.value:.0f}% of {row.n:,} images{suffix}"

    fields: Entry = {"clean_acc": format_accuracy("clean")}
    if benchmark.is_corruptions:
        fields |= dict.fromkeys(["reported", "corruptions_acc"], format_accuracy("corruption"))
        return fields | ({"corruptions_mce": NOT_MEASURED} if benchmark.is_imagenet else {})
    return fields | {
        "reported": format_accuracy("worst", ", under robvib's audit"),
        "autoattack_acc": NOT_MEASURED,
        "unreliable": is_unreliable(select_row(results, "worst", benchmark), lacks_gradient),
    }


def _describe_real_run(
    context: EvaluationContext, results: pd.DataFrame, benchmark: Benchmark
) -> str:
    """Return a sentence on the time that the command takes without `--dry-run`."""
    subject = f"The real run, on {benchmark.image_count:,} images,"
    device = context.runtime.device
    if benchmark.is_corruptions:
        duration = format_duration(estimate_corruption_seconds(context, benchmark))
        is_downloaded = "corruption" in set(results.attack)
        suffix = "" if is_downloaded else " It first downloads the corrupted images, about 3 GB."
        return f"{subject} will take {duration} on {device}.{suffix}"
    row = select_row(results, "worst", benchmark)
    seconds = estimate_autoattack_seconds(context, benchmark, [row.value, row.ci_low, row.ci_high])
    expected, shortest, longest = map(format_duration, seconds)
    return (
        f"{subject} will take {expected} on {device}. AutoAttack's time grows with the robust "
        f"accuracy, so it may be from {shortest} to {longest}."
    )
