"""Top-1 and top-5 accuracy on unperturbed images."""

import numpy as np

from robvib import statistics
from robvib.cache.keys import compute_harness_hash
from robvib.cache.results import CachedResult, Payload
from robvib.data import Split
from robvib.data.identity import describe_images
from robvib.data.wordnet import are_wordnet_ids, describe_wordnet_ids
from robvib.evaluators.context import EvaluationContext, concatenate_results
from robvib.evaluators.predictions import summarize_classes
from robvib.evaluators.verification import sample_outcome
from robvib.models.deployed.model import DeployedModel
from robvib.records import Figure, Record
from robvib.records.schema import CleanDetails, Job, MetricDetails, MetricJob
from robvib.utils.progress import track_progress

MIN_TOP5_CLASS_COUNT = 100


def compute_clean_outcome(context: EvaluationContext, chunk: Split) -> CachedResult:
    """Return "correct", "predicted", "confidence" and, for a stochastic model, "safety" arrays."""
    model = context.model
    if not model.is_stochastic:
        result = context.summarize_predictions(chunk)
        arrays = {name: result.arrays[name] for name in ("predicted", "confidence")}
        arrays["correct"] = result.arrays["correct"].astype(np.float16)
        return result._replace(arrays=arrays)

    def compute() -> Payload:
        x, y = chunk.x.to(model.device), chunk.y.to(model.device)
        rng_key = [context.model_info.seed, chunk.fingerprint]
        outcome, logits = sample_outcome(model, x, y, rng_key)
        arrays = {name: outcome.to_arrays()[name] for name in ("correct", "safety")}
        return {}, arrays | summarize_classes(logits, y)

    return context.cache.get_or_compute(["clean", chunk.fingerprint], compute)


def evaluate_clean_accuracy(context: EvaluationContext) -> Record:
    chunks = track_progress(context.test.chunks(), "clean", "chunk")
    result = concatenate_results([compute_clean_outcome(context, chunk) for chunk in chunks])
    usage = result.usage + context.diagnostics_usage
    names = list_class_names(context)
    details = CleanDetails(config_hashes=[compute_harness_hash()], class_names=names)
    arrays = result.arrays | describe_images(context.test)
    return context.build_record("clean", Job(), usage=usage, arrays=arrays, details=details)


def list_class_names(context: EvaluationContext) -> list[str]:
    """Return the names of the model's outputs, or none if the data only numbers its classes."""
    names = context.dataset.class_names or context.dataset.display_names or []
    names = describe_wordnet_ids(names) if names and are_wordnet_ids(names) else names
    return [*names, *context.other_class_names]


def evaluate_top5_accuracy(context: EvaluationContext) -> list[Record]:
    """Return one record, or none for labels, or fewer than `MIN_TOP5_CLASS_COUNT` classes."""
    model = context.model
    has_only_top1 = isinstance(model, DeployedModel) and model.returns_decisions
    if model.class_count < MIN_TOP5_CLASS_COUNT or has_only_top1:
        return []
    # The clean record has the resource usage of this shared forward pass.
    top5 = context.summarize_predictions(context.test).arrays["top5"].astype(bool)
    accuracy = Figure("top5_accuracy", *statistics.percent(top5), len(top5), column="Top-5")
    details = MetricDetails(rank_by=("Top-5", False), config_hashes=[compute_harness_hash()])
    record = context.build_record(
        "top5", MetricJob(), arrays={"top5": top5}, figures=[accuracy], details=details
    )
    return [record]
