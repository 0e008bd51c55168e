"""Verifies an attack's proposals against the threat model and the unmodified float32 model.

Raise `cache.keys.HARNESS_VERSION` when a change here changes any outcome.
"""

import math
from collections.abc import Callable, Generator, Mapping
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass, field, replace
from itertools import chain, repeat

import torch
from torch import Tensor

from robvib.attacks.base import Attack, Proposal
from robvib.evaluators.predictions import find_wrong_classes
from robvib.models.deployed.model import DeployedModel
from robvib.models.evaluated import EvaluatedModel
from robvib.models.margins import compute_correct_rate
from robvib.models.optimizations import log_skipped
from robvib.models.protocols import Model
from robvib.records.archive import Arrays
from robvib.records.images import NO_CLASS
from robvib.threat import LpThreatModel, broadcast_per_image
from robvib.utils.errors import RobvibError
from robvib.utils.seeding import fork_seeded_rng
from robvib.utils.stopping import ignore_progress

# The names of the per-image arrays that `AttackOutcome.to_arrays` may return.
OUTCOME_ARRAYS = {"correct", "safety", "distance", "adversarial_class"}

BOUNDARY_RETRY_SCALE = 1.01
SessionFactory = Callable[[], AbstractContextManager]


@dataclass(frozen=True)
class AttackOutcome:
    """The verified result of an attack on N images under one threat model."""

    x_adv: Tensor
    # (N,): 1 if robust, else 0; for a stochastic model, the fraction of correct forward passes.
    correct_rate: Tensor
    # This includes misclassified images that the perturbation happened to correct.
    correct_count_after_attack: float
    # (N,), on the CPU: the most frequent wrong class for `x_adv`. It is `NO_CLASS` if there is
    # none, and if a deterministic model misclassifies the clean image.
    adversarial_class: Tensor
    # (N,), for a stochastic model: estimated on separate samples, to select among attacks.
    margin_z_score: Tensor | None = None
    # (N,), for a deterministic model: the perturbation distance, or infinity if robust.
    distance: Tensor | None = None
    flags: frozenset[str] = frozenset()
    # The number of images that support each flag in `Attack.flag_tolerances`.
    flag_counts: Mapping[str, int] = field(default_factory=dict)
    # `Proposal.slack`.
    slack: float = 0.0

    def to_arrays(self) -> Arrays:
        """Return the arrays of a record. Fractions of 2 or 8 passes are exact in float16."""
        arrays = {"correct": self.correct_rate.half().cpu().numpy()}
        arrays["adversarial_class"] = self.adversarial_class.int().numpy()
        if self.margin_z_score is not None:
            arrays["safety"] = self.margin_z_score.clamp(-6e4, 6e4).half().cpu().numpy()
        return arrays | ({} if self.distance is None else {"distance": self.distance.numpy()})


def sample_outcome(
    model: Model, x_adv: Tensor, y: Tensor, rng_key: object
) -> tuple[AttackOutcome, Tensor]:
    """Evaluate a stochastic model on random streams, seeded by `rng_key`, that no attack uses.

    The second result is the logits of the scoring passes.
    """
    with fork_seeded_rng("scoring", rng_key):
        logits = model.sample_scoring_logits(x_adv)
    with fork_seeded_rng("selection", rng_key):
        margin_z_score = model.compute_margin_z_score(x_adv, y)
    rate, classes = compute_correct_rate(logits, y), find_wrong_classes(logits, y)
    return AttackOutcome(x_adv, rate, float(rate.sum()), classes, margin_z_score), logits


def select_attacked_images(model: Model, attack: Attack, clean_rate: Tensor) -> Tensor:
    """Return the (N,) mask of the images that `attack` receives."""
    attacks_all = model.is_stochastic or attack.attacks_misclassified
    return torch.ones_like(clean_rate, dtype=torch.bool) if attacks_all else clean_rate > 0


def run_verified_attack(
    model: EvaluatedModel,
    attack: Attack,
    x: Tensor,
    y: Tensor,
    clean_rate: Tensor,
    threats: list[LpThreatModel],
    rng_key: object,
    open_session: SessionFactory = ignore_progress,
) -> Generator[AttackOutcome]:
    """Attack the N images `x`, and yield an outcome for each of `threats`, in order of rising eps.

    Each attempt at the sweep runs in a new `open_session()`. The other parameters, and the errors,
    are those of `verify_proposal`.
    """
    mask = select_attacked_images(model, attack, clean_rate)
    searched_threats = [threat for threat in threats if threat.eps > 0 and mask.any()]
    unperturbed = repeat(Proposal(x[mask]), len(threats) - len(searched_threats))
    searched = _run_with_fallbacks(model, attack, x[mask], y[mask], searched_threats, open_session)
    # After an error in the verification, the session must end now, not at garbage collection.
    with closing(searched):
        for threat, proposal in zip(threats, chain(unperturbed, searched), strict=True):
            yield verify_proposal(model, attack, x, y, clean_rate, threat, rng_key, proposal)


def verify_proposal(
    model: EvaluatedModel,
    attack: Attack,
    x: Tensor,
    y: Tensor,
    clean_rate: Tensor,
    threat: LpThreatModel,
    rng_key: object,
    proposal: Proposal,
) -> AttackOutcome:
    """Return the outcome for the N images `x`, given `proposal` for `select_attacked_images`.

    `clean_rate` is the (N,) correct rate of `x`, and `rng_key` is passed to `sample_outcome`.
    Raises `RobvibError` if the proposal has another shape or violates `threat`.
    """
    x_adv, mask = x.clone(), select_attacked_images(model, attack, clean_rate)
    if proposal.images.shape != x_adv[mask].shape:
        raise RobvibError(f"{attack.name} returned shape {tuple(proposal.images.shape)}")
    x_adv[mask] = proposal.images.detach().to(x)
    if count := int((~threat.verify(x, x_adv)).sum()):
        raise RobvibError(f"{attack.name} returned {count} images outside {threat} or [0, 1]")
    if model.is_stochastic:
        outcome, _ = sample_outcome(model, x_adv, y, rng_key)
    else:
        outcome = _compute_outcome(model, x, x_adv, y, clean_rate, threat)
        # At another batch size, rounding can undo a success that lies on the decision boundary.
        is_undone = (outcome.correct_rate > 0) & (x_adv != x).flatten(1).any(1)
        if math.isinf(threat.eps) and is_undone.any():
            x_adv[is_undone] = x.lerp(x_adv, BOUNDARY_RETRY_SCALE).clamp(0, 1)[is_undone]
            outcome = _compute_outcome(model, x, x_adv, y, clean_rate, threat)
    flags, is_robust = proposal.flags, outcome.correct_rate > 0
    may_be_masked = attack.is_ranking_attack and not attack.handles_gradient_masking
    needs_mask_check = may_be_masked and threat.eps > 0 and is_robust.any()
    if needs_mask_check and model.has_masked_gradients(x[is_robust], y[is_robust]):
        flags |= {"masked"}
    if isinstance(model, DeployedModel):
        flags = flags.union(model.describe_gradients())
    if model.has_drifted():
        flags |= {"stateful"}
    return replace(outcome, flags=flags, flag_counts=proposal.flag_counts, slack=proposal.slack)


def _compute_outcome(
    model: Model, x: Tensor, x_adv: Tensor, y: Tensor, clean_rate: Tensor, threat: LpThreatModel
) -> AttackOutcome:
    """Evaluate a deterministic model, on the perturbed images only."""
    attacked_rate, is_perturbed = clean_rate.float().clone(), (x_adv != x).flatten(1).any(1)
    classes = torch.full((len(x),), NO_CLASS)
    if is_perturbed.any():
        logits, y_perturbed = model.sample_scoring_logits(x_adv[is_perturbed]), y[is_perturbed]
        attacked_rate[is_perturbed] = compute_correct_rate(logits, y_perturbed)
        classes[is_perturbed.cpu()] = find_wrong_classes(logits, y_perturbed)
    # A misclassified image is its own adversarial example, whatever the attack returned.
    x_adv = x_adv.where(broadcast_per_image(clean_rate > 0), x)
    classes[clean_rate.cpu() == 0] = NO_CLASS
    correct_rate = attacked_rate * clean_rate
    distance = threat.norm.compute_norm(x_adv - x).flatten().cpu().double().clamp(max=threat.eps)
    distance = distance.masked_fill(correct_rate.cpu() > 0, math.inf)
    return AttackOutcome(
        x_adv, correct_rate, float(attacked_rate.sum()), classes, distance=distance
    )


def _run_with_fallbacks(
    model: EvaluatedModel,
    attack: Attack,
    x: Tensor,
    y: Tensor,
    threats: list[LpThreatModel],
    open_session: SessionFactory,
) -> Generator[Proposal]:
    """Yield the attack's proposals. After an unexpected error, continue with fewer optimizations.

    An optimization that passed its initial check can still fail on later inputs.
    """
    if not threats:
        return
    # What each fallback disables, and whether it keeps tracing.
    fallbacks = [("padding, low precision, custom kernels and CUDA graphs", True)]
    fallbacks += [("tracing", False)] * attack.handles_gradient_masking
    current_model, completed_count, is_logged = model, 0, False
    errors: list[Exception] = []
    while True:
        try:
            with open_session():
                for proposal in attack.sweep(current_model, x, y, threats[completed_count:]):
                    if errors and not is_logged:
                        log_skipped(fallbacks[len(errors) - 1][0], errors[-1])
                        is_logged = True
                    completed_count += 1
                    yield proposal
            return
        except RobvibError:
            raise
        except Exception as error:
            if len(errors) == len(fallbacks):
                raise
            current_model = model.disable_optimizations(keep_tracing=fallbacks[len(errors)][1])
            errors.append(error)
