"""Lists a study's jobs, and determines from the stored records which of them are done."""

import logging
from collections import defaultdict
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path

from robvib.cache.keys import compute_harness_hash
from robvib.loaders.entry import ModelEntry
from robvib.pipeline.executors.job import Job
from robvib.pipeline.multi_device import attack_unclaimed_chunks
from robvib.pipeline.plan import Plan
from robvib.pipeline.runner import evaluate_entry
from robvib.pipeline.studies.stability import STABILITY, measure_stability
from robvib.records import ModelInfo, Record
from robvib.records.flags import DAMAGED_RECORD
from robvib.records.model_results import group_records, read_records
from robvib.utils.custom_code import is_custom_class

log = logging.getLogger("robvib")


def list_jobs(plan: Plan, is_stability: bool) -> list[Job]:
    """Return one job for each distinct prerequisite network, then one for each entry and seed.

    With `is_stability`, the latter measure layer stability, and do not run attacks and metrics.
    """
    records: dict[tuple[str, int], list[Record]] = defaultdict(list)
    for results in group_records(read_records([plan.output_directory], skip_damaged=True)):
        if results.data.fingerprint == plan.compute_test_set_id(plan.entries[0]):
            records[results.model.defense, results.model.seed] += results.records
    prefix = " ".join(filter(None, [plan.dataset.name, plan.request.arch]))
    action, kind = (measure_stability, STABILITY) if is_stability else (evaluate_entry, "clean")
    prerequisite_jobs: dict[Path, Job] = {}
    jobs = []
    for seed, (index, entry) in product(range(plan.request.seeds), enumerate(plan.entries)):
        is_done = _is_done(plan, entry, kind, records[entry.name, seed])
        title = f"{prefix}: {STABILITY if is_stability else entry.display_name}, seed {seed}"
        jobs.append(Job(plan.request, action, index, seed, title, is_done))
        if is_done or not entry.is_trainable:
            continue
        for prerequisite_index, defense in enumerate(entry.copy_unfitted(seed).prerequisites()):
            path = defense.build_cache_path(plan.get_task(), plan.runtime)
            title = f"{prefix}: fit {defense.name}, seed {defense.seed}, as a reference"
            fit = partial(_fit_prerequisite, index=prerequisite_index)
            job = Job(plan.request, fit, index, seed, title, path.exists(), is_prerequisite=True)
            prerequisite_jobs.setdefault(path, job)
    return [*prerequisite_jobs.values(), *jobs]


def _fit_prerequisite(plan: Plan, entry: ModelEntry, seed_index: int, index: int) -> list[str]:
    entry.copy_unfitted(seed_index).prerequisites()[index].fit_task(plan.get_task(), plan.runtime)
    return []


def _is_done(plan: Plan, entry: ModelEntry, required_kind: str, records: list[Record]) -> bool:
    """Whether `records` have the training and every configuration hash that `plan` asks for."""
    metrics, attacks = plan.metric_evaluators, [e.attack for e in plan.attack_evaluators]
    has_custom_code = any(is_custom_class(type(c)) for c in [entry.model, *metrics, *attacks])
    if not entry.is_trainable or has_custom_code or (metrics and plan.dataset.family is None):
        # Only a run, which the cache makes fast, shows whether a user's code or files changed.
        return False
    if any(DAMAGED_RECORD in record.model.flags for record in records):
        return False
    # The reference network was a user's code, whose external inputs may have changed.
    if any("inputs" in (record.model.training or {}) for record in records):
        return False
    defense, task = entry.copy_unfitted(0), plan.get_task(entry)
    settings, recipe = defense.get_used_settings(), defense.compute_training_hash(task)
    key = settings, recipe, task.train.fingerprint
    records = [r for r in records if _get_training_key(r.model) == key and not r.has_failed]
    if not any(record.kind == required_kind for record in records):
        return False
    expected_hashes = {compute_harness_hash(), *(evaluator.config_hash for evaluator in metrics)}
    for evaluator in plan.select_attack_evaluators(records[0].model.draws is not None):
        expected_hashes |= evaluator.config_hashes
    stored_hashes = {value for record in records for value in record.details.config_hashes}
    # The records of a curve's grid share their hashes, so one finished record is not enough.
    stored_hashes -= {value for r in records if r.is_partial for value in r.details.config_hashes}
    return expected_hashes <= stored_hashes and not plan.request.save_adversarial


def _get_training_key(model: ModelInfo) -> tuple:
    return model.settings, model.recipe, model.training and model.training["trained_on"]


def add_assistant_jobs(jobs: list[Job], workers_per_model: int) -> list[Job]:
    """Append `workers_per_model - 1` jobs that help each evaluation job with its attacks."""
    assistants = [replace(j, action=_assist_evaluation) for j in jobs if j.action is evaluate_entry]
    return jobs + assistants * (workers_per_model - 1)


def _assist_evaluation(plan: Plan, entry: ModelEntry, seed_index: int) -> list[str]:
    try:
        attack_unclaimed_chunks(plan, entry, seed_index)
    except Exception:  # The evaluation job computes the remaining chunks, and reports errors.
        log.debug("assisting %s, seed %d, failed", entry.display_name, seed_index, exc_info=True)
    return []
