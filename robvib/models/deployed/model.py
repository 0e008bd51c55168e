"""A deployed function as an evaluated model: it decides, and its surrogate gives the gradients."""

import copy
import logging
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from robvib.data import Split
from robvib.models.acceleration.execution import ExecutionConfig
from robvib.models.batched import BatchedModel, NoGradientError
from robvib.models.deployed import agreement, inspection
from robvib.models.deployed.agreement import MAX_LABEL_ERROR, MAX_RELATIVE_ERROR
from robvib.models.deployed.function import DeployedFunction, find_deployed_function
from robvib.models.deployed.outputs import OutputFormat
from robvib.models.eval_mode import use_frozen_eval_mode
from robvib.models.evaluated import EvaluatedModel, open_model, select_example_inputs
from robvib.models.gradients.analysis import UNTRACED
from robvib.models.gradients.sources import GradientSource
from robvib.nets.layers import get_device
from robvib.records.flags import BLACK_BOX_ONLY, LABELS_ONLY, SURROGATE, SURROGATE_MISMATCH
from robvib.threat import LpThreatModel
from robvib.utils.errors import RobvibError
from robvib.utils.seeding import fork_seeded_rng

log = logging.getLogger("robvib")
# The model checks run on this many images. With the inspection, they take up to so many queries.
CHECK_IMAGE_COUNT, STARTUP_QUERIES_PER_IMAGE = 64, 16
UNSCALED_FORMATS = {OutputFormat.LABELS, OutputFormat.CLASS_NAMES, OutputFormat.INTEGER_SCORES}


class QueriedModel(BatchedModel):
    """A `BatchedModel` that spends no query on padding or on measurements."""

    def __init__(self, module: nn.Module, example_inputs: Tensor, example_logits: Tensor) -> None:
        self._example_logits = example_logits
        super().__init__(module, example_inputs, ExecutionConfig(accelerate=False))
        self.example_results = NoGradientError("it is a function without a surrogate")
        self.rounding_error = 0.0

    def _measure_activations(self) -> tuple[Tensor, list[int]]:
        return self._example_logits, [self.example_inputs[0].nbytes]

    def replace_module(self, module: nn.Module, **config_changes: Any) -> BatchedModel:
        return QueriedModel(module, self.example_inputs, self._example_logits)


class DeployedModel(EvaluatedModel):
    """`module` is `function` with any preprocessing, and `surrogate` has the same preprocessing."""

    def __init__(
        self,
        module: nn.Module,
        function: DeployedFunction,
        surrogate: EvaluatedModel | None,
        data: Split,
        device: torch.device,
    ) -> None:
        self.adapted_module, self.function, self.surrogate = module, function, surrogate
        self.device, self._data = device, data
        # Identifies the surrogate in stored results. The caller sets it if there is a cache.
        self.surrogate_key = ""
        self.example_inputs = x = select_example_inputs(data, device)
        self.input_shape = tuple(x.shape[1:])
        with fork_seeded_rng("probe"), torch.no_grad():
            logits = module(x)
            probes = inspection.select_probes(module, x, logits)
            self.is_stochastic, self.is_batch_dependent = inspection.detect_variation(
                module, probes
            )
            if self.is_batch_dependent and function.min_batch_size == 1:
                # Dynamic quantization, for example, takes its scales from the whole batch.
                log.info("the function's outputs depend on its batch, so each call gets one image")
                function.max_batch_size, self.is_batch_dependent = 1, False
                logits = module(x)
        self.class_count, self._example_logits = logits.shape[1], logits
        self.returns_probabilities = function.output_format == OutputFormat.PROBABILITIES
        self.returns_decisions = inspection.has_only_decisions(logits)
        self.returns_votes = self.is_stochastic and self.returns_decisions
        self.reference_model = QueriedModel(module, x, logits)
        self._configure_sampling()
        self.eot_samples = surrogate.eot_samples if surrogate else 1
        self._validate_options()

    def _validate_options(self) -> None:
        if self.surrogate and self.surrogate.class_count != self.class_count:
            raise RobvibError(
                f"the surrogate has {self.surrogate.class_count} outputs, but the function "
                f"{self.class_count}"
            )
        if self.surrogate and not self.best_gradient_source.reference_model.is_differentiable:
            raise RobvibError("the surrogate has no gradient; give the model before quantization")
        if (limit := self.function.deployment.max_queries) <= self._count_reserved_queries(1):
            raise RobvibError(
                f"--max-queries must exceed {self._count_reserved_queries(1)}, which this "
                f"function's checks and verification may take for an image; got {limit}"
            )

    def _count_reserved_queries(self, image_count: int) -> int:
        """Return a bound on the queries that a result for `image_count` images needs unsearched."""
        count = STARTUP_QUERIES_PER_IMAGE * min(image_count, CHECK_IMAGE_COUNT)
        if self.surrogate:
            count += (agreement.BISECTION_STEPS + 1) * min(image_count, agreement.IMAGE_COUNT)
        # For the clean image, and for the adversarial example with one retry.
        passes = self.scoring_passes + self.selection_passes * self.is_stochastic
        return count + 3 * passes * image_count

    def compute_query_limit(self, image_count: int) -> int:
        """Return the total number of queries that one search on `image_count` images may make."""
        total = self.function.deployment.max_queries * image_count
        return total - self._count_reserved_queries(image_count)

    @property
    def has_probabilities(self) -> bool:
        return not self.returns_decisions and self.function.output_format not in UNSCALED_FORMATS

    @cached_property
    def agreement(self) -> agreement.Agreement:
        """Of the surrogate, which must exist."""
        x = self._data[: agreement.IMAGE_COUNT].x.to(self.device)
        with fork_seeded_rng("agreement"):
            surrogate = self.best_gradient_source.reference_model
            return agreement.measure_agreement(self.reference_model, surrogate, x)

    def describe_gradients(self) -> dict[str, str]:
        """Return the flag that every attack's result gets, with its observation."""
        if self.surrogate is None:
            limit = self.function.deployment.max_queries
            return {BLACK_BOX_ONLY: f"up to {limit:,} queries an image"}
        max_error = MAX_LABEL_ERROR if self.returns_decisions else MAX_RELATIVE_ERROR
        flag = SURROGATE if self.agreement.relative_error <= max_error else LABELS_ONLY
        flag = flag if self.agreement.is_sufficient else SURROGATE_MISMATCH
        return {flag: self.agreement.describe(max_error)}

    def has_drifted(self) -> bool:
        if self.is_stochastic or self.is_batch_dependent:
            return False
        logits = self.compute_logits(self.example_inputs[:2])
        return not inspection.are_logits_close(self._example_logits[:2], logits)

    # `DifferentiableModel`: the function's own source has no gradient.

    @cached_property
    def autograd_source(self) -> GradientSource:
        return GradientSource(self.precision_selector, self.example_inputs, UNTRACED, True)

    @property
    def gradient_sources(self) -> list[GradientSource]:
        return self.surrogate.gradient_sources if self.surrogate else []

    @property
    def best_gradient_source(self) -> GradientSource:
        return self.surrogate.best_gradient_source if self.surrogate else self.autograd_source

    @property
    def gradient_error(self) -> Exception | None:
        return (self.surrogate or self.reference_model).gradient_error

    def has_masked_gradients(self, x: Tensor, y: Tensor) -> bool:
        return True

    def select_precision(self, threat: LpThreatModel, float32: bool = False) -> BatchedModel:
        if self.surrogate is None:
            return self.reference_model
        return self.surrogate.select_precision(threat, float32)

    def build_eot_model(self, batched_model: BatchedModel) -> BatchedModel:
        if self.surrogate is None or isinstance(batched_model, QueriedModel):
            return batched_model
        return self.surrogate.build_eot_model(batched_model)

    def build_deterministic_model(self, data: Split) -> EvaluatedModel:
        return self.surrogate.build_deterministic_model(data) if self.surrogate else self

    def disable_optimizations(self, *, keep_tracing: bool) -> EvaluatedModel:
        fallback = copy.copy(self)
        if self.surrogate:
            fallback.surrogate = self.surrogate.disable_optimizations(keep_tracing=keep_tracing)
        return fallback


def open_model_or_function(
    module: nn.Module, data: Split, device: torch.device
) -> AbstractContextManager[EvaluatedModel]:
    """Like `open_model`, but `module` may also contain a `DeployedFunction`."""
    if function := find_deployed_function(module):
        return _open_function(module, function, data, device)
    return open_model(module, data, device)


@contextmanager
def _open_function(
    module: nn.Module, function: DeployedFunction, data: Split, device: torch.device
) -> Iterator[DeployedModel]:
    with ExitStack() as stack:
        surrogate, class_count = None, max(2, int(data.source_labels.max()) + 1)
        if (network := function.deployment.surrogate) is not None:
            # The function may run the same weights, which must then stay on their device.
            network = network if get_device(network) == device else copy.deepcopy(network)
            preprocessed = copy.deepcopy(module, {id(function): network})
            try:
                surrogate = stack.enter_context(open_model(preprocessed, data, device))
            except RobvibError as error:
                raise RobvibError(f"its surrogate: {error}") from error
            class_count = surrogate.class_count
        function.set_classes(class_count)
        stack.enter_context(use_frozen_eval_mode(module, device))
        yield DeployedModel(module, function, surrogate, data, device)
