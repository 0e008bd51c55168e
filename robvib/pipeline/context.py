"""Opens one model of a plan for evaluation: fits it if necessary, and runs the model checks."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from functools import partial

from torch import nn

from robvib.cache.snapshots import BehaviorSnapshot
from robvib.data import Split
from robvib.defenses.base import Defense
from robvib.evaluators.context import EvaluationContext
from robvib.evaluators.diagnostics import run_diagnostics
from robvib.loaders.dispatch import is_checkpoint
from robvib.loaders.entry import ModelEntry
from robvib.loaders.prompts import DEFAULT_TEMPLATE
from robvib.models.classes import check_outputs, count_class_outputs, reorder_outputs
from robvib.models.deployed.function import find_deployed_function
from robvib.models.deployed.model import DeployedModel, open_model_or_function
from robvib.pipeline.plan import Plan
from robvib.records import ModelInfo
from robvib.utils.passes import PASS_COUNTS, QUERIES, ResourceUsage

TRAINING_MODE_OBSERVATION = "dropout or batch norm was in training mode"


@contextmanager
def open_context(plan: Plan, entry: ModelEntry, seed_index: int) -> Iterator[EvaluationContext]:
    """Yield the evaluation context of `entry`, one of `plan.entries`.

    A trainable defense is fitted, or loaded from the cache, with its seed plus `seed_index`. For a
    trained model, `seed_index` seeds only the attacks.
    """
    dataset, test, runtime = plan.get_dataset(entry), plan.get_test_split(entry), plan.runtime
    trained = entry.model
    if entry.is_trainable:
        trained = entry.copy_unfitted(seed_index).fit_task(plan.get_task(entry), runtime)
    defense = trained if isinstance(trained, Defense) else None
    module = trained.module if isinstance(trained, Defense) else trained
    other_classes: list[str] = []
    start_query_count = PASS_COUNTS[QUERIES]
    if function := find_deployed_function(module):
        function.set_classes(dataset.classes, dataset.class_names or dataset.display_names)
    if dataset.class_names:
        names = defense.classes_ if defense else entry.class_names
        # Opened only to count the outputs. More images help to identify the logits in a tuple.
        with open_model_or_function(module, test[:2] if names else test, runtime.device) as model:
            module, count = model.adapted_module, model.class_count
        restrict = plan.request.restrict_classes
        module, other_classes = reorder_outputs(module, count, names, dataset, restrict)
    # A defense that converts a user's module cannot know that module's training images.
    knows_training_set = not defense or bool(defense.training.trained_on)
    has_members = entry.is_trained_on(dataset) and knows_training_set
    in_training_mode = is_in_training_mode(module)

    with open_model_or_function(module, test, runtime.device) as model:
        if not dataset.class_names:
            check_outputs(dataset, count_class_outputs(model.adapted_module, model.class_count))
        snapshot = None
        if cache := runtime.cache_directory:
            snapshot = BehaviorSnapshot.find_or_create(model, dataset.test, cache, entry.name)
            if isinstance(model, DeployedModel) and (surrogate := model.surrogate):
                model.surrogate_key = BehaviorSnapshot.find_or_create(
                    surrogate, dataset.test, cache
                ).key
        info = ModelInfo(
            defense=entry.name,
            label=entry.label,
            seed=seed_index,
            settings=(defense.get_used_settings() if defense else {}) | entry.options,
            key=snapshot.key if snapshot else "",
            parameters=sum(parameter.numel() for parameter in module.parameters()),
            training=asdict(defense.training) if defense else None,
            flags=[],
            draws=model.sampling_config if model.is_stochastic else None,
            changed=[*_list_changed_settings(plan, entry), *_list_changed_options(entry)],
        )
        context = EvaluationContext(model, snapshot, info, dataset, test, runtime, has_members)
        if defense and entry.is_trainable:
            recipe = entry.copy_unfitted(seed_index).compute_training_hash(plan.get_task(entry))
            code = defense.compute_code_hash()
            context.model_info = replace(info, seed=defense.seed, recipe=recipe, code=code)
            context.train_reference_model = partial(_refit_defense, plan, entry)
        context.test_set_id = plan.compute_test_set_id(entry)
        context.other_class_names = other_classes
        context.stores_thumbnails = plan.stores_thumbnails
        is_external = defense is None and (not entry.has_normalization or "mean" in entry.options)
        startup_usage = ResourceUsage({QUERIES: PASS_COUNTS[QUERIES] - start_query_count})
        context.diagnostics = run_diagnostics(context, is_external, entry.may_be_untrained)
        context.diagnostics_usage += startup_usage
        if in_training_mode:
            context.diagnostics["training_mode"] = TRAINING_MODE_OBSERVATION
        yield context


def _refit_defense(plan: Plan, entry: ModelEntry, split: Split, seed_index: int) -> nn.Module:
    defense, task = entry.copy_unfitted(seed_index), replace(plan.get_task(entry), train=split)
    return defense.fit_task(defense.split_holdout(task), plan.runtime).module


def _list_changed_settings(plan: Plan, entry: ModelEntry) -> list[str]:
    """The non-default settings to show in a row's title. A checkpoint's title is its file name."""
    defense = entry.model
    if not isinstance(defense, Defense) or is_checkpoint(entry.name):
        return []
    if plan.dataset.read_train is None:
        return sorted(defense.overrides)
    return copy.copy(defense).list_changed_settings(plan.get_task(entry))


def _list_changed_options(entry: ModelEntry) -> list[str]:
    """The load options to show in a row's title. A factory has no default weights or mean."""
    names = {"preprocess", "image_shape", "classes"}
    if entry.options.get("prompt") != DEFAULT_TEMPLATE:
        names.add("prompt")
    if entry.has_normalization:
        names |= {"mean", "std", "weights"}
    return sorted(names & entry.options.keys())


def is_in_training_mode(module: nn.Module) -> bool:
    return any(layer.training for layer in module.modules() if _has_modes(layer))


def _has_modes(layer: nn.Module) -> bool:
    return any(name in type(layer).__name__ for name in ("Dropout", "BatchNorm"))
