"""Adapters for ART's membership attacks. `outputs` are (N, classes) log-probabilities."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
lazy from art.attacks.evasion import HopSkipJump
lazy from art.attacks.inference.membership_inference import (
    MembershipInferenceBlackBox,
    MembershipInferenceBlackBoxRuleBased,
)
lazy from sklearn.ensemble import HistGradientBoostingClassifier

from robvib.attacks.adapters.adapter import ToolkitModel
from robvib.evaluators.membership.metrics import build_fold_masks
from robvib.models.art import to_art
from robvib.models.protocols import Model
from robvib.utils.art_config import create_art_config

# About 2,000 queries per image, where ART's defaults take 24,000.
HOP_SKIP_JUMP_SETTINGS = {"max_iter": 15, "max_eval": 400, "init_eval": 40, "verbose": False}
NOISE_START_COUNT = 100


def _build_identity_classifier(outputs: np.ndarray) -> Any:
    """Its inputs are the model's cached outputs, so ART never runs the model a second time."""
    cpu = torch.device("cpu")
    classifier = to_art(ToolkitModel(nn.Identity(), cpu), outputs.shape[1:], outputs.shape[1], cpu)
    classifier.set_params(clip_values=None)
    return classifier


def run_black_box(
    outputs: np.ndarray, y: np.ndarray, is_member: np.ndarray, input_type: str
) -> np.ndarray:
    """Return N scores of a classifier trained on each image's "prediction" or "loss".

    It is cross-fitted, because ART would otherwise score the images that it was trained on.
    """
    outputs = outputs.clip(min=-1e4).astype(np.float32)
    labels = np.eye(outputs.shape[1], dtype=np.float32)[y]
    scores = np.empty(len(y))
    for fold in build_fold_masks(len(y)):
        classifier = _build_identity_classifier(outputs)
        # Without scaling, losses near zero keep the resolution that separates members.
        attack = MembershipInferenceBlackBox(classifier, input_type, "gb", scaler_type=None)
        attack.attack_model = HistGradientBoostingClassifier(
            max_iter=50, max_depth=3, min_samples_leaf=min(20, len(y) // 20)
        )
        members, non_members = ~fold & is_member, ~fold & ~is_member
        attack.fit(outputs[members], labels[members], outputs[non_members], labels[non_members])
        scores[fold] = attack.infer(outputs[fold], labels[fold], probabilities=True).ravel()
    return scores


def run_rule_based(outputs: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return N scores: 1 where the prediction is the label `y`, and otherwise 0."""
    # One-hot, because ART counts the classes by the labels that occur.
    labels = np.eye(outputs.shape[1], dtype=np.float32)[y]
    classifier = _build_identity_classifier(outputs)
    attack = MembershipInferenceBlackBoxRuleBased(classifier)
    return attack.infer(outputs.astype(np.float32), labels).ravel().astype(float)


def run_label_only(model: Model, x: Tensor, y: np.ndarray, start_images: Tensor) -> np.ndarray:
    """Return the N L2 distances of `x` to the decision boundary, as HopSkipJump finds them.

    Each search starts at the nearest image of another class among `start_images`, `x` and noise.
    """
    create_art_config()

    class InitializedHopSkipJump(HopSkipJump):
        # ART's own start is unseeded noise, and a model may assign all noise to one class.
        def _init_sample(self, _x: Any, _y: Any, label: int, _: Any, start: Any, *__: Any) -> Any:
            return start, label

    pool = torch.cat([x, start_images, torch.rand(NOISE_START_COUNT, *x.shape[1:])])
    predicted, labels = model.compute_logits(pool).argmax(1).cpu(), torch.from_numpy(y)
    pairwise = torch.cdist(x.flatten(1), pool.flatten(1))
    start_distances, starts = pairwise.masked_fill(predicted == labels[:, None], torch.inf).min(1)
    is_correct = predicted[: len(x)] == labels
    # Without a start of another class, the distance is the diameter of the unit cube.
    distances = start_distances.clamp(max=x[0].numel() ** 0.5).where(is_correct, 0)
    if (mask := is_correct & start_distances.isfinite()).any():
        # HopSkipJump sends float64.
        module = ToolkitModel(lambda query: model.compute_logits(query.float()).cpu(), x.device)
        classifier = to_art(module, tuple(x.shape[1:]), model.class_count, x.device)
        attack = InitializedHopSkipJump(classifier, **HOP_SKIP_JUMP_SETTINGS)
        x_adv = attack.generate(x[mask].numpy(), x_adv_init=pool[starts[mask]].numpy())
        norms = (torch.from_numpy(x_adv) - x[mask]).flatten(1).norm(dim=1)
        # ART returns the unperturbed image when its search fails.
        distances[mask] = distances[mask].minimum(norms.where(norms > 0, torch.inf))
    return distances.numpy()
