"""Runs one attack on images in memory, as `bench` does, but with no cache and no output files."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch

from robvib.data import Dataset, Split
from robvib.data.torch_data import copy_as_float, is_stream, read_split
from robvib.data.torch_sources import find_class_names
from robvib.defenses.base import Defense
from robvib.evaluators.adversarial_examples import AdversarialBatch
from robvib.evaluators.attack import AttackEvaluator
from robvib.evaluators.clean import evaluate_clean_accuracy
from robvib.evaluators.context import EvaluationContext
from robvib.models.classes import are_names
from robvib.nets.layers import get_device
from robvib.pipeline.context import open_context
from robvib.pipeline.plan import Plan
from robvib.pipeline.planner import build_plan
from robvib.pipeline.request import Request
from robvib.records.flags import EXPLANATIONS
from robvib.records.model_results import ModelResults
from robvib.utils.errors import RobvibError
from robvib.utils.registry import DEFENSES


def build_dataset(source: Any, test: Split, classes: list[Any]) -> Dataset:
    if are_names(classes):
        return Dataset("data", len(classes), test, class_names=classes)
    names = find_class_names(source)
    has_names = names is not None and len(names) >= len(classes)
    return Dataset("data", len(classes), test, display_names=names if has_names else None)


def run_attack(
    model: Any, x: Any, y: Any, attack: str, seed: int, effort: int, **options: Any
) -> tuple[ModelResults, torch.Tensor, dict[str, str]]:
    """Run one attack as `bench` does, but with no cache. `options` are fields of `Request`.

    Returns its records, `x_adv`, and the model checks' observations by flag.
    """
    if is_stream(x) and y is not None:
        raise RobvibError("a Dataset or DataLoader has its own labels; give eps and norm by name")
    options |= {"attacks": attack, "settings": {f"{attack}.effort": effort}}
    # A memory-mapped file stays readable after its directory is deleted.
    with TemporaryDirectory(prefix="robvib-") as directory:
        test, classes = read_split(x if y is None else (x, y), Path(directory))
        plan = plan_single_model(model, build_dataset(x, test, classes), **options)
        examples = ExampleBuffer(copy_as_float(test, Path(directory)))
    with open_context(plan, plan.entries[0], seed) as context:
        results = evaluate_attack(context, plan.attack_evaluators[0], examples.store_batch)
    return results, torch.from_numpy(examples.x_adv), context.diagnostics


def plan_single_model(model: Any, dataset: Dataset, **options: Any) -> Plan:
    """Return a plan without a cache. By default it runs on the GPU that holds the model."""
    is_unfitted = isinstance(model, Defense) and not model.is_fitted
    if is_unfitted or (isinstance(model, str) and model in DEFENSES.locations):
        name = getattr(model, "name", model)
        raise RobvibError(f"{name} is not fitted yet; call fit(x, y) first, or use bench")
    plan = build_plan(Request.from_options(model, dataset, **options), cached=False)
    if len(plan.entries) != 1:
        raise RobvibError(f"expected one model, got {len(plan.entries)}; bench takes several")
    loaded = plan.entries[0].model
    device = get_device(loaded.module if isinstance(loaded, Defense) else loaded)
    if options.get("device") is None and device.type == "cuda":
        return replace(plan, runtime=replace(plan.runtime, device=device))
    return plan


def evaluate_attack(
    context: EvaluationContext,
    evaluator: AttackEvaluator,
    adversarial_callback: Callable[[AdversarialBatch], None],
) -> ModelResults:
    """Return the clean record and the attack's records. The attack's exceptions propagate."""
    evaluator = replace(evaluator, adversarial_callback=adversarial_callback)
    records = [evaluate_clean_accuracy(context)]
    for threat_group in evaluator.list_threat_groups(context):
        records += evaluator.evaluate_group(context, threat_group)
    return ModelResults.from_records(records)


class ExampleBuffer:
    """Overwrites `x_adv`, initially a copy of the N clean images, with adversarial examples."""

    def __init__(self, x_adv: np.ndarray) -> None:
        self.x_adv, self._is_final = x_adv, np.zeros(len(x_adv), bool)

    def store_batch(self, batch: AdversarialBatch) -> None:
        """On a stochastic model's eps grid, keep the first example that fails half the calls."""
        indices = batch.originals.ids
        is_open = ~self._is_final[indices]
        self.x_adv[indices[is_open]] = batch.x_adv[is_open]
        self._is_final[indices] |= batch.correct_rate <= 0.5


def explain_flags(flags: set[str], observations: dict[str, str]) -> dict[str, str]:
    """A flag that a model check raised gets the check's observation, in parentheses."""
    suffixes = {flag: f" ({observation})" for flag, observation in observations.items()}
    return {flag: EXPLANATIONS[flag] + suffixes.get(flag, "") for flag in sorted(flags)}
