"""The implementation that the attack classes of all toolkits share."""

import sysconfig
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from robvib.attacks.audit import Audit
from robvib.attacks.curve import Curve
from robvib.data import Dataset
from robvib.evaluators.adversarial_examples import AdversarialBatch
from robvib.evaluators.attack import AttackEvaluator
from robvib.integrations import options
from robvib.integrations.analysis_cache import AnalysisCache
from robvib.integrations.batch import NativeBatch
from robvib.models.batch_size import limit_batch_size
from robvib.pipeline.context import TRAINING_MODE_OBSERVATION, is_in_training_mode
from robvib.pipeline.in_memory import ExampleBuffer, evaluate_attack, explain_flags
from robvib.records.accuracies import compute_accuracies
from robvib.records.curves import compute_curves
from robvib.records.model_results import ModelResults
from robvib.threat import LpThreatModel, get_norm
from robvib.utils.errors import AuditWarning, RobvibError, build_unknown_name_error
from robvib.utils.progress import show_progress
from robvib.utils.runtime import select_device

# A warning names the first line outside robvib and the installed toolkits.
_LIBRARY_PREFIXES = (f"{Path(__file__).parents[1]}/", sysconfig.get_path("purelib"))


@dataclass(frozen=True)
class SearchResult:
    # One batch in the caller's format for each requested eps, or one for a minimum-norm search.
    adversarial: list[Tensor]
    records: ModelResults
    # The text of each `AuditWarning`.
    warnings: list[str]


class AttackBase:
    """Validates each assignment, so that no option is ignored, and runs robvib's searches."""

    # Each attribute that can be assigned, with a function that raises on an unsupported value.
    _validators: ClassVar[Mapping[str, Callable[[Any], object]]] = {
        "seed": options.check_seed,
        "effort": options.check_effort,
        "verbose": options.accept_value,
    }
    # False if the toolkit's own attacks and predictions also switch the model to eval mode.
    _warns_of_training_mode: ClassVar[bool] = True

    def _initialize_search(self, seed: int | None, effort: int, verbose: bool) -> None:
        self.seed, self.effort, self.verbose = seed, effort, verbose
        self._analysis_cache = AnalysisCache()

    def __setattr__(self, name: str, value: Any) -> None:
        if validate := self._validators.get(name):
            validate(value)
        # A user's subclass may have attributes of its own.
        elif not name.startswith("_") and type(self).__module__.startswith("robvib."):
            choices = [choice for choice in self._validators if not choice.startswith("_")]
            error = build_unknown_name_error("option", name, choices)
            raise RobvibError(f"{type(self).__name__} cannot honor the {error}")
        super().__setattr__(name, value)

    def _run_search(
        self,
        module: nn.Module,
        batch: NativeBatch,
        norm: str,
        epsilons: Sequence[Any] | None,
        device: torch.device | str | None,
        batch_size: int | None = None,
    ) -> SearchResult:
        """Audit `batch` at `epsilons`, on its own scale, or with None minimize each distance.

        `module` takes inputs like those of `batch`. Each flag is issued as an `AuditWarning`.
        """
        requested = [batch.parse_threat(norm, eps) for eps in epsilons or ()]
        threats, test = sorted(set(requested)), batch.split
        attack = (Curve if epsilons is None else Audit)(effort=self.effort)
        evaluator = AttackEvaluator(attack, get_norm(norm), threats)
        # A minimum-norm search has one buffer, under the key None.
        keys: list[LpThreatModel | None] = [*requested] if requested else [None]
        buffers = {key: ExampleBuffer(test.x.numpy()) for key in keys}

        def store_examples(examples: AdversarialBatch) -> None:
            buffers[examples.threat if threats else None].store_batch(examples)

        dataset, seed = Dataset("data", batch.class_count, test), int(self.seed or 0)
        needs_mode_warning = self._warns_of_training_mode and is_in_training_mode(module)
        with (
            limit_batch_size(batch_size),
            show_progress(bool(self.verbose)),
            self._analysis_cache.open_context(
                batch.wrap_module(module), dataset, select_device(device), seed
            ) as context,
        ):
            # The caller scores on new samples, where a perturbation that failed here may succeed.
            context.exports_all_images = bool(threats) and context.model.is_stochastic
            records = evaluate_attack(context, evaluator, store_examples)

        observations = dict(context.diagnostics)
        if needs_mode_warning:
            observations["training_mode"] = TRAINING_MODE_OBSERVATION
        summaries: Sequence[Any] = compute_curves(records)
        if threats:
            summaries = [each for each in compute_accuracies(records) if each.attack == attack.name]
        flags = set(observations).union(*(summary.flags for summary in summaries))
        messages = [f"{flag}: {text}" for flag, text in explain_flags(flags, observations).items()]
        for message in messages:
            warnings.warn(message, AuditWarning, skip_file_prefixes=_LIBRARY_PREFIXES)
        adversarial = [batch.convert_images(buffers[key].x_adv) for key in keys]
        return SearchResult(adversarial, records, messages)
