"""The steps of `robvib submit`."""

import logging
import re
from pathlib import Path
from typing import Any

import torch

from robvib.data.corruptions import needs_download
from robvib.models.evaluated import open_model
from robvib.models.export import export_model
from robvib.pipeline.context import open_context
from robvib.pipeline.output import prepare_output_directory
from robvib.pipeline.plan import Plan
from robvib.pipeline.planner import build_plan
from robvib.pipeline.request import Request
from robvib.pipeline.runner import run_plan
from robvib.pipeline.submission import dry_run as sample
from robvib.pipeline.submission import eligibility
from robvib.pipeline.submission.eligibility import Benchmark
from robvib.pipeline.submission.entry import Entry, build_accuracy_fields, render_issue
from robvib.pipeline.submission.files import SubmissionFiles
from robvib.utils.errors import RobvibError
from robvib.utils.files import ensure_writable_directory, sanitize_file_name
from robvib.utils.stopping import handle_stops

log = logging.getLogger("robvib")


def submit(
    defense: Any,
    dataset: Any,
    *,
    entry_id: str | None = None,
    threat: str = "Linf",
    dry_run: bool = False,
    title: str = "",
    authors: str = "",
    link: str = "",
    venue: str = "Unpublished",
    architecture: str = "",
    additional_data: bool = False,
    **options: Any,
) -> Path:
    """Evaluate one model on the full test set, write its entry, and return the entry's path.

    `threat` is Linf, L2 or corruptions. `entry_id` names the files, and defaults to the model's
    label. `title` to `additional_data` are fields of the entry. `options` are `bench`'s.
    `dry_run` checks the model and its export, and writes a marked sample from `n_test` images.
    """
    benchmark = Benchmark.select(dataset, threat)
    if entry_id is not None and not re.fullmatch(r"[A-Za-z0-9][\w.-]*", entry_id):
        raise RobvibError(f"--id {entry_id!r} must be a file name such as Author2027Title")
    plan = _build_submission_plan(defense, dataset, benchmark, options, dry_run)
    preprocessing = (
        eligibility.get_preprocessing_name(plan.dataset) if benchmark.is_imagenet else None
    )
    entry_id = sample.ID_PREFIX * dry_run + (entry_id or sanitize_file_name(plan.entries[0].label))
    if dry_run:
        sample.require_trained_model(plan)
        ensure_writable_directory(plan.output_directory)
    else:
        prepare_output_directory(plan)
    # The checks and the export precede the evaluation, so that an unsupported model fails early.
    log.info("Checking and exporting %s ...", plan.entries[0].label)
    with handle_stops(plan.runtime.deadline), open_context(plan, plan.entries[0], 0) as context:
        lacks_gradient = eligibility.check_model(context)
        info, module = context.model_info, context.model.adapted_module
    with open_model(module, plan.dataset.test, torch.device("cpu")) as model:
        model_files = export_model(module, model.example_inputs)
    files = SubmissionFiles(plan.output_directory, benchmark, entry_id, dry_run)
    files.check_overwritable(model_files)

    entry: Entry = {
        "link": link,
        "name": title or entry_id,
        "authors": authors,
        "additional_data": additional_data,
        "number_forward_passes": info.settings.get("members", 1),
        "dataset": benchmark.dataset,
        "venue": venue,
        "architecture": architecture or info.settings.get("arch", type(module).__name__),
        "eps": benchmark.eps,
    }
    if dry_run:
        results, entry = sample.complete_entry(entry, plan, benchmark, lacks_gradient)
    else:
        results = run_plan(plan)
        results = results[results.model == info.key]
        entry |= build_accuracy_fields(results, benchmark, lacks_gradient)
    issue = render_issue(entry, entry_id, benchmark, preprocessing)
    files.write_entry(entry, issue, model_files, results)
    return files.entry_path


def _build_submission_plan(
    defense: Any, dataset: Any, benchmark: Benchmark, options: dict[str, Any], is_dry_run: bool
) -> Plan:
    # RobustBench's images are the first of ImageNet's test set, and all of any other.
    full_count = benchmark.image_count if benchmark.is_imagenet else None
    options = {"n_test": sample.SAMPLE_IMAGE_COUNT if is_dry_run else full_count} | options
    if not benchmark.is_corruptions:
        attacks = "audit" if is_dry_run else "audit,autoattack"
        options |= {"attacks": attacks, "norm": benchmark.threat, "eps": benchmark.eps}
    else:
        is_skipped = is_dry_run and needs_download(benchmark.dataset)
        options |= {"attacks": "none", "metrics": () if is_skipped else "corruption"}
    plan = build_plan(Request.from_options(defense, dataset, **options))
    eligibility.check_plan(plan)
    benchmark.check_image_count(len(plan.dataset.test[:full_count] if is_dry_run else plan.test))
    return plan
