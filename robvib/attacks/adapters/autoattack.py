"""AutoAttack (Croce and Hein, 2020), an ensemble of four attacks, run by pyautoattack."""

import logging
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
lazy import pyautoattack

from robvib.attacks.adapters.batches import search_in_batches
from robvib.attacks.base import Attack, Proposal, select_gradient_model
from robvib.models.batched import BatchedModel
from robvib.models.evaluated import EvaluatedModel
from robvib.nets.stochastic import MeanLogits
from robvib.threat import LpThreatModel

LOGGER_NAME = "auto-attack"
WARNING_FLAGS = {
    "zero gradient": "dead_gradients",
    "dynamic defense": "dynamic",
    "probability distribution": "probabilities",
    "randomized defense": "random",
}
# The standard version's passes for a robust image: 1,000 APGD steps, 900 FAB steps with a further
# forward pass each, and Square's 5,000 queries.
ROBUST_IMAGE_GRADIENTS, ROBUST_IMAGE_FORWARDS = 1900, 5900


@contextmanager
def _count_warning_flags(counts: Counter[str]) -> Iterator[None]:
    def record_and_discard(record: logging.LogRecord) -> bool:
        counts.update(flag for text, flag in WARNING_FLAGS.items() if text in record.getMessage())
        return False

    logger = logging.getLogger(LOGGER_NAME)
    # pyautoattack clears the trace function, and with it any debugger or coverage tool.
    trace, level = sys.gettrace(), logger.level
    logger.addFilter(record_and_discard)
    logger.setLevel(logging.WARNING)
    try:
        yield
    finally:
        logger.removeFilter(record_and_discard)
        logger.setLevel(level)
        sys.settrace(trace)


class AutoAttack(Attack):
    """The standard AutoAttack: two APGD stages, FAB and Square. Slow."""

    name, label, toolkit = "autoattack", "AutoAttack", "pyautoattack"
    version, is_ranking_attack = 2, True
    # The reference warns when Square Attack alone succeeds on more than this fraction of images.
    flag_tolerances: ClassVar = {"black_box_stronger": 0.002}

    def get_chunk_size(self, device: torch.device) -> int:
        return 1000 if device.type == "cuda" else 100

    def estimate_pass_count(self) -> int:
        # From 200 passes if the first stage succeeds, to about 9,000 for a robust image.
        return 3000

    def get_parameters(self, model: EvaluatedModel, threat: LpThreatModel) -> dict[str, Any]:
        if model.is_stochastic:
            return {"version": "rand", "calls": model.eot_samples}
        return {"version": "standard" if model.class_count > 3 else "custom"}

    def describe_parameters(self, parameters: dict[str, Any]) -> list[str]:
        return [f"{parameters['version']} version"]

    def search(
        self, model: EvaluatedModel, x: Tensor, y: Tensor, threat: LpThreatModel
    ) -> Proposal:
        # float32 throughout, because this result is compared with published ones.
        batched_model = select_gradient_model(model, threat, float32=True, allow_surrogate=False)
        counts = Counter[str]()

        def run_version(x: Tensor, y: Tensor) -> Tensor:
            if model.is_stochastic:
                return _run_rand_version(model, batched_model, x, y, threat)
            x_adv, predicted = _run_standard_version(batched_model, x, y, threat, counts)
            # Where rounding differs and the reference model is still correct, attack that model.
            disagrees = (predicted != y) & (model.compute_correct_rate(x_adv, y) > 0)
            if disagrees.any():
                x, y, reference = x[disagrees], y[disagrees], model.reference_model
                x_adv[disagrees], _ = _run_standard_version(reference, x, y, threat, Counter())
            return x_adv

        def attack_batch(x: Tensor, y: Tensor) -> Tensor:
            with _count_warning_flags(counts):
                # Its L2 projection can overshoot by more than rounding.
                return threat.build_projector(x)(run_version(x, y))

        label = f"{self.name}, {threat}"
        x_adv = search_in_batches(batched_model, attack_batch, x, y, threat.eps, label, counts)
        flags = frozenset(counts.keys() & WARNING_FLAGS.values())
        return Proposal(x_adv, flags, {flag: counts[flag] for flag in self.flag_tolerances})


def is_dynamic(model: BatchedModel) -> bool:
    """AutoAttack's test of whether `model` calls autograd in its forward pass."""
    _reset_autograd_counts()
    with _count_warning_flags(counts := Counter[str]()):
        logger = logging.getLogger(LOGGER_NAME)
        pyautoattack.checks.check_dynamic(model, model.example_inputs[:2], logger=logger)
    return "dynamic" in counts


def _reset_autograd_counts() -> None:
    """pyautoattack counts a model's autograd calls in a global that it never resets."""
    pyautoattack.checks.funcs.update(dict.fromkeys(pyautoattack.checks.funcs, 0))


def _build_autoattack(module: nn.Module, x: Tensor, threat: LpThreatModel, **options: Any) -> Any:
    _reset_autograd_counts()
    options |= {"norm": threat.norm, "eps": threat.eps, "device": x.device}
    return pyautoattack.AutoAttack(module, **options)


def _run_standard_version(
    batched_model: BatchedModel, x: Tensor, y: Tensor, threat: LpThreatModel, counts: Counter[str]
) -> tuple[Tensor, Tensor]:
    """Return the candidates and their predicted classes. Add Square's successes to `counts`."""
    seed, class_count = int(torch.randint(2**31, ())), batched_model.class_count
    # The targeted DLR loss needs four classes, and the untargeted one three.
    stages = ["apgd-ce", *["apgd-dlr"] * (class_count == 3), "fab-t", "square"]
    options = {} if class_count > 3 else {"version": "custom", "attacks": stages}
    attack = _build_autoattack(batched_model, x, threat, seed=seed, **options)
    attack.apgd_targeted.n_target_classes = attack.fab.n_target_classes = min(9, class_count - 1)
    run_square = attack.square.perturb

    def run_and_count_square(x: Tensor, y: Tensor) -> Tensor:
        x_adv = run_square(x, y)
        counts["black_box_stronger"] += int((batched_model(x_adv).argmax(1) != y).sum())
        return x_adv

    attack.square.perturb = run_and_count_square
    return attack.run_standard_evaluation(x, y, batch_size=len(x))


def _run_rand_version(
    model: EvaluatedModel, batched_model: BatchedModel, x: Tensor, y: Tensor, threat: LpThreatModel
) -> Tensor:
    """Return the highest-loss iterates; the toolkit would stop at the first chance error."""
    averaged = MeanLogits(batched_model, model.eot_samples)
    apgd = _build_autoattack(averaged, x, threat, version="rand").apgd
    # The averaging is inside the model, so that the losses that pick an iterate are averaged too.
    apgd.eot_iter = 1
    best = x
    for apgd.loss in ["ce", "dlr"][: model.class_count - 1]:
        with torch.no_grad():
            best = model.select_stronger_candidate(apgd.perturb(x, y, best_loss=True), best, y)
    return best
