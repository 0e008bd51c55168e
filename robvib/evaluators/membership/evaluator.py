"""Selects equal numbers of members and non-members, and runs each membership attack on them."""

from typing import Any

import numpy as np
import torch
from pydantic import Field

from robvib.data.dataset import MAX_HOLDOUT, get_fixed_permutation
from robvib.evaluators.base import Evaluator, Measurement
from robvib.evaluators.context import EvaluationContext
from robvib.evaluators.membership.art_attacks import run_black_box, run_label_only, run_rule_based
from robvib.evaluators.membership.likelihood import compute_log_odds, run_rmia
from robvib.evaluators.membership.metrics import COLUMNS, compute_metrics, select_worst_case
from robvib.records import Figure
from robvib.settings import Settings

MIN_MEMBER_COUNT = 20
STOCHASTIC_QUERY_COUNT = 8
LABEL_ONLY_START_COUNT = 500


class MembershipSettings(Settings):
    rmia: bool = False
    """Also run RMIA, which fits the defense again as reference models."""
    reference_models: int = Field(4, ge=2, multiple_of=2)
    """Reference models for RMIA; each pair trains on two halves of the pool."""
    label_only: bool = False
    """Also run ART's label-only attack, at about 2,000 queries an image."""
    label_only_images: int = Field(100, ge=2)
    """Members, and as many non-members, for the label-only attack."""


class Membership(Evaluator):
    """Membership inference: ART's attacks, a loss threshold and, on request, RMIA."""

    name, toolkit, rank_by = "membership", "adversarial-robustness-toolbox", ("AUC", True)
    version = 3
    Settings = MembershipSettings

    def hash_inputs(self, context: EvaluationContext) -> Any:
        if not context.has_known_members:
            return None
        train, holdout = context.dataset.train, context.dataset.holdout
        return [train.fingerprint, holdout.fingerprint, not context.train_reference_model]

    def measure(self, context: EvaluationContext) -> Measurement:
        if not context.has_known_members:
            return _build_not_applicable(
                "its training set is unknown; give data with train and holdout parts to declare it"
            )
        settings, train, holdout = self.settings, context.dataset.train, context.dataset.holdout
        # A duplicate of a training image is a member. As a non-member it would understate leakage.
        holdout = holdout[~holdout.is_in(train)]
        count = min(len(train), len(holdout), MAX_HOLDOUT)
        if count < MIN_MEMBER_COUNT:
            reason = f"{count} held-out images are unseen, fewer than {MIN_MEMBER_COUNT}"
            return _build_not_applicable(reason)
        splits = [split[get_fixed_permutation(len(split))[:count]] for split in (train, holdout)]
        is_member = np.arange(2 * count) < count
        # An attacker can average repeated queries, so output noise must not count as privacy.
        query_count = STOCHASTIC_QUERY_COUNT if context.model.is_stochastic else 1
        chunks = [c for split in splits for c in context.log_probabilities(split, query_count)]
        log_p, y = (torch.cat(column) for column in zip(*chunks, strict=True))
        outputs, labels = log_p.numpy(), y.numpy()

        scores = {
            "loss_threshold": compute_log_odds(log_p, y),
            "rule_based": run_rule_based(outputs, labels),
            "black_box_prediction": run_black_box(outputs, labels, is_member, "prediction"),
            "black_box_loss": run_black_box(outputs, labels, is_member, "loss"),
        }
        metric_values = []
        if settings.label_only:
            subsets = [split[: settings.label_only_images] for split in splits]
            x, y = torch.cat([s.x for s in subsets]), torch.cat([s.y for s in subsets])
            starts = context.test.chunks(LABEL_ONLY_START_COUNT)[0].x
            scores["label_only"] = run_label_only(context.model, x, y.numpy(), starts)
        if settings.rmia and context.train_reference_model:
            log_odds, reference_count = scores["loss_threshold"], settings.reference_models
            scores["rmia"] = run_rmia(context, splits, log_odds, reference_count, query_count)
        elif settings.rmia:
            reason = "reference models need a defence that robvib can fit"
            metric_values.append(Figure.not_applicable("mia_auc", reason, attack="rmia"))

        for attack, values in scores.items():
            metric_values += compute_metrics(attack, *np.split(values, 2))
        arrays = {attack: values.astype(np.float32) for attack, values in scores.items()}
        return Measurement(select_worst_case(metric_values) + metric_values, arrays)


def _build_not_applicable(reason: str) -> Measurement:
    return Measurement(
        [Figure.not_applicable(m, reason, attack="worst", column=c) for m, c in COLUMNS.items()]
    )
