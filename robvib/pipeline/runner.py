"""Runs a plan in this process. Each record is saved as soon as it is computed.

For each seed, every model goes through one stage before any model starts the next: a first block
of images, the ranking attacks, and then the weak attacks and the metrics.
"""

import logging
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from enum import StrEnum
from functools import partial
from itertools import product

import pandas as pd

from robvib.evaluators.attack import AttackEvaluator
from robvib.evaluators.base import Evaluator
from robvib.evaluators.clean import evaluate_clean_accuracy, evaluate_top5_accuracy
from robvib.evaluators.context import EvaluationContext
from robvib.leaderboards.gates.threshold import raise_on_failure
from robvib.loaders.entry import ModelEntry
from robvib.loaders.timm import is_missing_timm_preprocessing
from robvib.pipeline.context import open_context
from robvib.pipeline.display import ProgressDisplay
from robvib.pipeline.gate import check_plan_threshold
from robvib.pipeline.output import prepare_output_directory, publish_plan_results
from robvib.pipeline.plan import ModelRun, Plan
from robvib.pipeline.transfers import run_transfers
from robvib.records import DataInfo, ModelInfo, Record
from robvib.records.flags import EXPLANATIONS
from robvib.utils.errors import IncompleteRun, RobvibError, format_error
from robvib.utils.progress import track_progress
from robvib.utils.stopping import defer_stop, handle_stops

log = logging.getLogger("robvib")


class _Stage(StrEnum):
    FIRST_BLOCK = "first block"
    RANKING = "ranking attacks"
    REMAINING = "weak attacks and metrics"


def run_plan(plan: Plan) -> pd.DataFrame:
    """Evaluate each entry and seed, rebuild the tables, and return the plan's rows of results.csv.

    If a model, attack or metric fails, the others still run, and `IncompleteRun` is raised last.
    """
    plan = prepare_output_directory(plan)
    for entry in plan.entries:
        # Hashing decodes the images, so a damaged file fails before any training or attack.
        _ = plan.get_test_split(entry).fingerprint
    seed_indices, (first, *others) = range(plan.request.seeds), plan.entries
    runner = _Runner(plan, [ModelRun(e, seed) for seed in seed_indices for e in plan.entries])
    with handle_stops(plan.runtime.deadline), runner.stack:
        if sources := plan.transfer_sources:
            diagnose_entries(sources, sources.entries)
        diagnostics = diagnose_entries(plan, others)
        if not first.is_trainable:
            # The first model stays open for its evaluation, since opening is slow on large images.
            context = runner.stack.enter_context(_open_trained_model(plan, first))
            runner.open_contexts[runner.runs[0]] = context
            diagnostics = {first.name: context.diagnostics} | diagnostics
        _log_start(plan, diagnostics)
        try:
            failures = runner.evaluate_all()
            for seed_index in seed_indices:
                failures += run_transfers(plan, seed_index)
        finally:
            # The tables include all saved records, even after an error or a stop.
            results = publish_plan_results(plan)
    if any(entry.variant for entry in plan.entries) and not plan.request.validation:
        log.info("To choose among these settings, add --validation, and leave the test set unseen.")
    names = [entry.name for entry in plan.entries]
    test_set_ids = set(map(plan.compute_test_set_id, plan.entries))
    results = results[results.defense.isin(names) & results.data.isin(test_set_ids)]
    gate_failures = check_plan_threshold(plan, runner.evaluated_models, failures)
    if failures:
        raise IncompleteRun(list(dict.fromkeys(failures)), results)
    raise_on_failure(gate_failures, results := results.reset_index(drop=True))
    return results


def _log_start(plan: Plan, diagnostics: dict[str, dict[str, str]]) -> None:
    dataset, device = plan.dataset, plan.runtime.device
    note = f" ({dataset.note})" if dataset.note else ""
    log.info("%s%s: %s test images, on %s", dataset.name, note, len(plan.test), device)
    for name, observations in diagnostics.items():
        for flag, observation in observations.items():
            log.warning("%s: %s (%s)", name, EXPLANATIONS[flag], observation)


def diagnose_entries(plan: Plan, entries: Iterable[ModelEntry]) -> dict[str, dict[str, str]]:
    """Run the model checks on the trained `entries`; return `{name: {flag: observation}}`."""
    diagnostics = {}
    for entry in entries:
        if not entry.is_trainable:
            with _open_trained_model(plan, entry) as context:
                diagnostics[entry.name] = context.diagnostics
    return diagnostics


@contextmanager
def _open_trained_model(plan: Plan, entry: ModelEntry) -> Iterator[EvaluationContext]:
    """`open_context` for the first seed, with the model's name in any error from opening it."""
    with ExitStack() as stack:
        try:
            context = stack.enter_context(open_context(plan, entry, 0))
        except RobvibError as error:
            raise RobvibError(f"{entry.name}: {error}") from error
        if is_missing_timm_preprocessing(entry):
            log.warning(
                "%s is a timm model; if it was trained with timm's resize, crop and normalization, "
                "--preprocess timm applies them",
                entry.name,
            )
        yield context


def evaluate_entry(plan: Plan, entry: ModelEntry, seed_index: int) -> list[str]:
    """Run the plan's attacks and metrics on one model and seed; return the failure messages."""
    runner = _Runner(plan, [ModelRun(entry, seed_index)], "this job")
    with runner.stack:
        return runner.evaluate_all()


def start_evaluation(plan: Plan, context: EvaluationContext) -> list[AttackEvaluator]:
    """Save the clean accuracy, mark the row as partial, and return the attacks to run."""
    records = [evaluate_clean_accuracy(context), *evaluate_top5_accuracy(context)]
    evaluators = plan.select_attack_evaluators(context.model.is_stochastic)
    with defer_stop("until_exit"):
        for record in records:
            record.save(plan.output_directory)
        for evaluator in evaluators:
            evaluator.save_empty_records(context)
    return evaluators


class _Runner:
    """Evaluates `runs` in stages. One model is open at a time, in `stack`."""

    def __init__(self, plan: Plan, runs: Sequence[ModelRun], scope: str = "this run") -> None:
        self.plan, self.runs, self.stack = plan, runs, ExitStack()
        self.open_contexts: dict[ModelRun, EvaluationContext] = {}
        self.evaluated_models: list[tuple[ModelInfo, DataInfo]] = []
        self._display = ProgressDisplay(plan, runs, scope)
        self._evaluators: dict[ModelRun, list[AttackEvaluator]] = {}
        self._failures: list[str] = []
        self._failed_runs: set[ModelRun] = set()

    def evaluate_all(self) -> list[str]:
        """Return a message for each failure."""
        label = "models" * (len(self.runs) > 1)
        for stage, run in track_progress(self._list_steps(), label, "step"):
            if run in self._failed_runs:
                continue
            try:
                self._run_stage(stage, run)
            except Exception as error:  # A user's model can raise anything.
                self._add_error(run, error)
                self._failed_runs.add(run)
                self._display.remove_run(run)
        self._close_model()
        return list(dict.fromkeys(self._failures))

    def _list_steps(self) -> list[tuple[_Stage, ModelRun]]:
        is_ranking = [e.attack.is_ranking_attack for e in self.plan.attack_evaluators]
        stages = [_Stage.RANKING] * any(is_ranking)
        if not stages or not all(is_ranking) or self.plan.metric_evaluators:
            stages.append(_Stage.REMAINING)
        steps: list[tuple[_Stage, ModelRun]] = []
        for seed_index in dict.fromkeys(run.seed_index for run in self.runs):
            runs = [run for run in self.runs if run.seed_index == seed_index]
            if any(is_ranking) and len(runs) > 1 and not steps:
                # Trained models go first, since a defense has no result until it is trained.
                trained_first = sorted(runs, key=lambda run: run.entry.is_trainable)
                steps += product([_Stage.FIRST_BLOCK], trained_first)
            steps += product(stages, runs)
        return steps

    def _close_model(self) -> None:
        self.open_contexts.clear()
        self.stack.close()

    def _open_model(self, stage: _Stage, run: ModelRun) -> EvaluationContext:
        is_started = run in self._evaluators
        if not is_started or run not in self.open_contexts:
            log.info("%s%s ...", run.title, f": {stage}" if is_started else "")
        if run not in self.open_contexts:
            self._close_model()
            context = self.stack.enter_context(open_context(self.plan, run.entry, run.seed_index))
            self.open_contexts[run] = context
        if not is_started:
            context = self.open_contexts[run]
            self.evaluated_models.append((context.model_info, context.data_info))
            self._evaluators[run] = start_evaluation(self.plan, context)
            self._display.set_attacks(run, self._evaluators[run])
        return self.open_contexts[run]

    def _run_stage(self, stage: _Stage, run: ModelRun) -> None:
        context = self._open_model(stage, run)
        for evaluator in self._evaluators[run]:
            if evaluator.attack.is_ranking_attack == (stage == _Stage.REMAINING):
                continue
            callback = partial(self._display.update_progress, run, evaluator)
            observed = replace(evaluator, progress_callback=callback)
            try:
                if stage == _Stage.FIRST_BLOCK:
                    observed.search_first_block(context)
                else:
                    self._save_records(run, observed.evaluate(context))
            except Exception as error:
                # The ranking stage gets the same error, and records it.
                if stage != _Stage.FIRST_BLOCK:
                    self._add_error(run, error)
            if stage == _Stage.FIRST_BLOCK:
                return
            self._display.finish_attack(run, evaluator)
        if stage == _Stage.REMAINING:
            self._save_records(run, (_measure(e, context) for e in self.plan.metric_evaluators))

    def _save_records(self, run: ModelRun, records: Iterable[Record]) -> None:
        for record in records:
            record.save(self.plan.output_directory)
            if record.has_failed:
                self._failures.append(f"{run.title}: {record.name}: {record.error}")

    def _add_error(self, run: ModelRun, error: Exception) -> None:
        log.debug("%s failed", run.title, exc_info=error)
        self._failures.append(f"{run.title}: {format_error(error)}")


def _measure(evaluator: Evaluator, context: EvaluationContext) -> Record:
    """Return the metric's record, which holds the error if it fails."""
    try:
        return evaluator.evaluate(context)
    except Exception as error:
        log.debug("%s failed", evaluator.name, exc_info=True)
        job = evaluator.build_job()
        return context.build_record(evaluator.record_kind, job, error=format_error(error))
