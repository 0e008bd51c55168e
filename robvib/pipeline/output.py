"""Prepares a plan's output directory, and protects the files in it that robvib did not write."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial

import pandas as pd

from robvib.evaluators import adversarial_examples
from robvib.evaluators.attack import AttackEvaluator
from robvib.evaluators.png_export import export_png_files
from robvib.leaderboards.gates.output_files import remove_all_gate_files
from robvib.leaderboards.publish import check_output_directory, publish_results
from robvib.leaderboards.report_options import ReportOptions
from robvib.pipeline.plan import Plan
from robvib.records.adversarial import ADVERSARIAL_DIRECTORY, list_file_names, read_manifest
from robvib.records.thumbnails import remove_stored_thumbnails
from robvib.utils.files import create_lock, ensure_writable_directory, sanitize_file_name
from robvib.utils.stopping import defer_stop


def prepare_output_directory(
    plan: Plan, extra_files: Iterable[str] = (), *, check_tables: bool = True
) -> Plan:
    """Create the output directory, and return `plan` with attacks that save their files there.

    Raises `RobvibError` if the run's images, its tables or `extra_files` would overwrite a user's
    file. A worker, which writes no tables, passes `check_tables=False`.
    """
    directory, is_requested = plan.output_directory, plan.request.save_adversarial
    manifest, model_names = read_manifest(directory), [entry.name for entry in plan.entries]
    if is_requested and (plan.request.checks or plan.transfer_sources):
        manifest.check_overwritable(list_file_names(directory, model_names, "transfer", plan.norm))
    evaluators = []
    for evaluator in plan.attack_evaluators:
        names = list_file_names(directory, model_names, evaluator.attack.name, evaluator.norm)
        if is_requested:
            manifest.check_overwritable(names)
        # The images that an earlier command saved must stay consistent with the tables.
        saves_images = is_requested or (names and all(map(manifest.is_unmodified, names)))
        evaluator = replace(evaluator, output_directory=directory)
        evaluators.append(enable_image_saving(plan, evaluator) if saves_images else evaluator)
    if check_tables:
        file_names = [*_list_table_names(plan), *extra_files]
        check_output_directory(ensure_writable_directory(directory), file_names)
        remove_all_gate_files(directory)
        _store_thumbnail_option(plan)
    stores_thumbnails = ReportOptions.load(directory).thumbnails
    return replace(plan, attack_evaluators=tuple(evaluators), stores_thumbnails=stores_thumbnails)


def _store_thumbnail_option(plan: Plan) -> None:
    """Workers and later commands read the setting from the output directory."""
    directory, is_enabled = plan.output_directory, plan.request.thumbnails
    if is_enabled is None:
        return
    with create_lock(directory / "results.csv"):
        replace(ReportOptions.load(directory), thumbnails=bool(is_enabled)).save(directory)
        if not is_enabled:
            remove_stored_thumbnails(directory)


def enable_image_saving(plan: Plan, evaluator: AttackEvaluator) -> AttackEvaluator:
    """Return a copy of `evaluator` that writes its adversarial examples to the output directory."""
    directory = plan.output_directory / ADVERSARIAL_DIRECTORY
    save = partial(adversarial_examples.save_batch, directory)
    export = (
        partial(export_png_files, directory) if plan.request.save_adversarial == "png" else None
    )
    return replace(evaluator, adversarial_callback=save, record_callback=export)


def publish_plan_results(plan: Plan, *, with_documents: bool = False) -> pd.DataFrame:
    """Rebuild the tables, log those of the plan's test sets, and return all of results.csv."""
    with defer_stop("until_exit"):
        for test_set_id in dict.fromkeys(map(plan.compute_test_set_id, plan.entries)):
            directory = plan.output_directory
            results = publish_results(directory, test_set_id, with_documents=with_documents)
    return results


def _list_table_names(plan: Plan) -> list[str]:
    topics = ["leaderboard", "distances", "costs", "top5", "images", "classes", "confusions"]
    topics += [evaluator.record_kind for evaluator in plan.metric_evaluators]
    topics += [name for e in plan.attack_evaluators for name in (e.attack.name, "worst")]
    topics += ["evidence", "sources", "transfer"] * plan.request.checks
    prefix = sanitize_file_name(plan.dataset.name)
    return [f"{prefix}_{sanitize_file_name(topic)}.csv" for topic in topics]
