"""One model on one test set: the argument of every evaluator."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from robvib.cache.keys import get_installed_version
from robvib.cache.results import CachedResult, Payload, ResultCache
from robvib.cache.snapshots import BehaviorSnapshot
from robvib.data import Dataset, Split
from robvib.evaluators.predictions import summarize_classes
from robvib.models.deployed.model import DeployedModel
from robvib.models.evaluated import EvaluatedModel
from robvib.models.margins import is_correct
from robvib.records import DataInfo, ModelInfo, Record, build_record
from robvib.records.archive import Arrays
from robvib.records.flags import NO_SURROGATE_FLAGS, SURROGATE
from robvib.records.schema import Job
from robvib.utils.passes import BACKWARD_PRECISION_PREFIX, QUERIES, ResourceUsage
from robvib.utils.runtime import Runtime

# A deployed function's checks raise these, but a later run may have another surrogate.
ATTACK_FLAGS = {SURROGATE, *NO_SURROGATE_FLAGS}


@dataclass
class EvaluationContext:
    model: EvaluatedModel
    # None if caching is disabled.
    snapshot: BehaviorSnapshot | None
    model_info: ModelInfo
    dataset: Dataset
    test: Split
    runtime: Runtime
    # Whether the model is known to have trained on `dataset.train` and not on `dataset.holdout`.
    has_known_members: bool = False
    # Trains the same defense on a split with a seed; None if robvib did not train the model.
    train_reference_model: Callable[[Split, int], nn.Module] | None = None
    # The flags that `run_diagnostics` raised, each with its explanation.
    diagnostics: dict[str, str] = field(default_factory=dict)
    # Replaces the hash of `test` where models with different preprocessing are ranked together.
    test_set_id: str = ""
    # Set by `run_diagnostics`, which has no record of its own. The clean record includes it.
    diagnostics_usage: ResourceUsage = field(default_factory=ResourceUsage)
    # The names of the model's outputs that follow those for the classes of `dataset`.
    other_class_names: list[str] = field(default_factory=list)
    # Whether attack records hold pictures of their weakest images.
    stores_thumbnails: bool = True
    # Whether an attack's adversarial batches include the images that it failed on.
    exports_all_images: bool = False

    @property
    def data_info(self) -> DataInfo:
        fingerprint = self.test_set_id or self.test.fingerprint
        return DataInfo(self.dataset.name, fingerprint, len(self.test))

    @property
    def query_parameters(self) -> dict[str, Any]:
        """What an attack on a deployed function depends on, besides the function itself."""
        if not isinstance(model := self.model, DeployedModel):
            return {}
        limit = model.function.deployment.max_queries
        return {"surrogate": model.surrogate_key, "max_queries": limit}

    @property
    def cache(self) -> ResultCache:
        return ResultCache(self.runtime, self.model_info)

    def log_probabilities(self, split: Split, calls: int = 1) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield (N, classes) log-probabilities and N labels for each chunk of `split`.

        The probabilities are the mean of `calls` forward passes.
        """
        for chunk in split.chunks():

            def compute(chunk: Split = chunk) -> Payload:
                return {}, {"log_p": self.model.compute_log_probabilities(chunk.x, calls).numpy()}

            result = self.cache.get_or_compute(["log_p", calls, chunk.fingerprint], compute)
            yield torch.from_numpy(result.arrays["log_p"]), chunk.y

    def summarize_predictions(self, split: Split) -> CachedResult:
        """Return "correct", "predicted", "top5", "confidence", "entropy", "nll" and "brier" arrays.

        Accuracy and the metrics share this forward pass. Its size is independent of the classes.
        """
        results = []
        for chunk in split.chunks():

            def compute(chunk: Split = chunk) -> Payload:
                return {}, _summarize(self.model.compute_logits(chunk.x).cpu(), chunk.y)

            # The task of `log_probabilities`, so that a stochastic model draws the same samples.
            task = ["log_p", 1, chunk.fingerprint]
            results.append(self.cache.get_or_compute(task, compute, "summaries"))
        return concatenate_results(results)

    def build_record(
        self,
        kind: str,
        job: Job | dict[str, Any],
        toolkit: str = "torch",
        usage: ResourceUsage | None = None,
        **fields: Any,
    ) -> Record:
        """Return a record for this model and test set, with `usage` as its time and pass counts.

        `toolkit` is a distribution whose version is stored. `fields` are those of `Record`.
        """
        usage = usage or ResourceUsage()
        keys = [key for key in usage if key.startswith(BACKWARD_PRECISION_PREFIX)]
        if precisions := {key.removeprefix(BACKWARD_PRECISION_PREFIX): usage[key] for key in keys}:
            fields["details"] = copy.replace(fields["details"], gradient_precisions=precisions)
        return build_record(
            kind,
            replace(self.model_info, flags=sorted(self.diagnostics.keys() - ATTACK_FLAGS)),
            self.data_info,
            job,
            seconds=float(usage["seconds"]),
            passes={
                key: usage[key] for key in ("forward", "backward", *[QUERIES] * (QUERIES in usage))
            },
            hardware=self.runtime.hardware,
            versions={name: get_installed_version(name) for name in ("robvib", "torch", toolkit)},
            **fields,
        )


def concatenate_results(results: list[CachedResult]) -> CachedResult:
    """Concatenate the per-image arrays of consecutive chunks, and sum their resource usage."""
    names = results[0].arrays
    arrays = {name: np.concatenate([result.arrays[name] for result in results]) for name in names}
    return CachedResult({}, arrays, sum((result.usage for result in results), ResourceUsage()))


def _summarize(logits: Tensor, y: Tensor) -> Arrays:
    log_p = logits.double().log_softmax(1)
    # The labels of an out-of-distribution dataset may exceed the model's class count.
    p, is_label = log_p.exp(), torch.arange(log_p.shape[1]) == y[:, None]
    # Decisions use `logits`, since `log_softmax` rounds differences below 1e-16 to ties.
    correct, label_logit = is_correct(logits, y), logits.where(is_label, -torch.inf).amax(1)
    values = {
        "entropy": torch.special.entr(p).sum(1),
        "correct": correct,
        "nll": -log_p.where(is_label, -torch.inf).amax(1),
        "brier": (p - is_label.double()).square().sum(1),
        # A tie counts as an error.
        "top5": correct | ((logits >= label_logit[:, None]).sum(1) <= 5),
    }
    arrays = {name: value.float().numpy() for name, value in values.items()}
    return arrays | summarize_classes(logits[None], y)
