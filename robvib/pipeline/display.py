"""Logs the current estimate of a running attack, and the expected time of all remaining attacks."""

import logging
import math
import time
from collections.abc import Sequence
from statistics import fmean

import numpy as np

from robvib import statistics
from robvib.attacks.base import MinimizationAttack
from robvib.evaluators.attack import AttackEvaluator
from robvib.evaluators.attack_progress import AttackProgress
from robvib.pipeline.plan import ModelRun, Plan
from robvib.threat import LpThreatModel
from robvib.utils.notation import format_distance, select_denominator

log = logging.getLogger("robvib")
# The interval between two lines doubles from the first value to the second.
MIN_INTERVAL_SECONDS, MAX_INTERVAL_SECONDS = 10.0, 300.0
# A model gets advice if its attacks need longer than this, or than the second with a known cause.
SLOW_SECONDS, SLOW_WITH_REASON_SECONDS = 600.0, 60.0
# A fixed-eps attack stops at its first success, which takes about this fraction of its passes.
SUCCESS_COST_FRACTION = 0.1
ADVICE = (
    "--n-test N attacks fewer images, and --max-minutes M or Ctrl-C stops with a partial result"
)


class ProgressDisplay:
    """Times are model passes multiplied by each model's measured seconds per pass."""

    def __init__(self, plan: Plan, runs: Sequence[ModelRun], scope: str) -> None:
        """`scope` names `runs` in the log, such as "this run"."""
        self._image_count, self._scope = len(plan.test), scope
        # For each unfinished attack, by `id`: its evaluator, and its remaining passes if measured.
        self._pending: dict[ModelRun, dict[int, tuple[AttackEvaluator, float | None]]] = {}
        for run in runs:
            self.set_attacks(run, plan.select_attack_evaluators(is_stochastic=False))
        evaluators = plan.attack_evaluators
        ranked = [each.ranking_threat for each in evaluators if each.ranking_threat]
        # Distances are written in the units of these.
        self._budgets = ranked or [threat for each in evaluators for threat in each.threats]
        self._seconds_per_pass: dict[str, float] = {}
        # The passes of a ranking attack at one eps, by model.
        self._search_pass_counts: dict[str, float] = {}
        self._distances: dict[tuple[str, str], np.ndarray] = {}
        # The first report of the running search, which follows its setup.
        self._baseline: tuple[tuple, AttackProgress] | None = None
        self._reported_runs: set[ModelRun] = set()
        self._slow_models: set[str] = set()
        self._interval = MIN_INTERVAL_SECONDS
        self._next_time = time.monotonic() + self._interval
        has_other_work = plan.metric_evaluators or any(run.entry.is_trainable for run in runs)
        self._exclusions = ", without training and metrics" if has_other_work else ""

    def set_attacks(self, run: ModelRun, evaluators: list[AttackEvaluator]) -> None:
        self._pending[run] = {id(evaluator): (evaluator, None) for evaluator in evaluators}

    def finish_attack(self, run: ModelRun, evaluator: AttackEvaluator) -> None:
        del self._pending[run][id(evaluator)]

    def remove_run(self, run: ModelRun) -> None:
        del self._pending[run]

    def update_progress(
        self, run: ModelRun, evaluator: AttackEvaluator, progress: AttackProgress
    ) -> None:
        """Log a line for each model's first result of a ranking attack, and then periodically."""
        key = run, id(evaluator), progress.threats
        if self._baseline is None or self._baseline[0] != key:
            self._baseline = key, progress
        if not progress.pass_count or not len(progress.values):
            return
        self._update_costs(run, evaluator, progress, self._baseline[1])
        is_due = time.monotonic() >= self._next_time
        if is_due:
            self._interval = min(2 * self._interval, MAX_INTERVAL_SECONDS)
            self._next_time = time.monotonic() + self._interval
        if is_due or (evaluator.attack.is_ranking_attack and run not in self._reported_runs):
            self._reported_runs.add(run)
            log.info(
                "%s, %s: %s%s of %s images; %s left in %s%s",
                *(run.title, evaluator.attack.name, _format_estimate(progress, self._budgets)),
                *(f"{len(progress.values):,}", f"{self._image_count:,}"),
                format_duration(sum(map(self._estimate_seconds, self._pending))),
                *(self._scope, self._exclusions),
            )
        seconds, name = self._estimate_seconds(run), run.entry.display_name
        limit = SLOW_WITH_REASON_SECONDS if progress.slow_reason else SLOW_SECONDS
        if seconds > limit and name not in self._slow_models:
            self._slow_models.add(name)
            reason = f" ({progress.slow_reason})" if progress.slow_reason else ""
            log.info("%s will be slow%s: %s. %s", name, reason, format_duration(seconds), ADVICE)

    def _update_costs(
        self,
        run: ModelRun,
        evaluator: AttackEvaluator,
        progress: AttackProgress,
        baseline: AttackProgress,
    ) -> None:
        name, seconds, pass_count = run.entry.display_name, progress.seconds, progress.pass_count
        if pass_count > baseline.pass_count and seconds > baseline.seconds:
            seconds, pass_count = seconds - baseline.seconds, pass_count - baseline.pass_count
        self._seconds_per_pass[name] = seconds / pass_count
        if math.isinf(progress.current_threat.eps) and evaluator.attack.is_ranking_attack:
            self._distances[name, evaluator.norm] = progress.values
        per_threat = max(progress.expected_pass_count, progress.pass_count) / len(progress.threats)
        if evaluator.attack.estimate_pass_count() is None:
            self._search_pass_counts[name] = per_threat
        later_count = sum(t > progress.threats[-1] for t in _list_searched_threats(evaluator))
        remaining = per_threat * (len(progress.threats) + later_count) - progress.pass_count
        self._pending[run][id(evaluator)] = evaluator, remaining

    def _estimate_seconds(self, run: ModelRun) -> float:
        """A model that is not measured yet gets the mean of the others."""

        def get_or_average(values: dict[str, float]) -> float:
            return values.get(run.entry.display_name, fmean(values.values() or [0]))

        pass_count = 0.0
        for evaluator, remaining in self._pending[run].values():
            if remaining is None:
                per_threat = (evaluator.attack.estimate_pass_count() or 0) * self._image_count
                weight = sum(self._weigh_threat(run, t) for t in _list_searched_threats(evaluator))
                remaining = (per_threat or get_or_average(self._search_pass_counts)) * (weight or 1)
            pass_count += remaining
        return pass_count * get_or_average(self._seconds_per_pass)

    def _weigh_threat(self, run: ModelRun, threat: LpThreatModel) -> float:
        """Return the fraction of an attack's passes that the model's curve predicts at `threat`."""
        distances = self._distances.get((run.entry.display_name, threat.norm), np.inf)
        return float(np.where(distances > threat.eps, 1, SUCCESS_COST_FRACTION).mean())


def _list_searched_threats(evaluator: AttackEvaluator) -> list[LpThreatModel]:
    return [] if isinstance(evaluator.attack, MinimizationAttack) else evaluator.threats


def _format_estimate(progress: AttackProgress, budgets: list[LpThreatModel]) -> str:
    values, threat = progress.values, progress.current_threat
    if np.isnan(values).any():
        return ""
    if math.isinf(threat.eps):
        estimate = statistics.estimate_median(values)
        epsilons = [budget.eps for budget in budgets if budget.norm == threat.norm]
        denominator = select_denominator(str(threat.norm), epsilons, estimate[0])
        bounds = [format_distance(distance, denominator) for distance in estimate]
        return "median distance so far {} ({} to {}) on ".format(*bounds)
    accuracy, low, high = statistics.percent(values)
    return f"accuracy at {threat} so far {accuracy:.1f}% ({low:.1f} to {high:.1f}) on "


def format_duration(seconds: float) -> str:
    """Return a phrase such as "about 3 min"."""
    if seconds < 90:
        return f"about {math.ceil(seconds)} s"
    if seconds > 48 * 3600:
        return f"about {seconds / (24 * 3600):.0f} days"
    return f"about {seconds / 60:.0f} min" if seconds < 90 * 60 else f"about {seconds / 3600:.1f} h"
