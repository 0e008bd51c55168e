"""Multinomial logistic regression on fixed features, with a cross-validated L2 penalty."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from robvib.utils.progress import track_progress
from robvib.utils.stopping import check_stop

# In descending order, so that each fit starts from the previous solution.
PENALTIES = tuple(10 ** (exponent / 2) for exponent in range(0, -9, -1))
# For training sets in which no class has a second image to validate on.
FALLBACK_PENALTY = 0.01
FOLD_COUNT = 5
# No further fold is used once this many images have been validated.
SUFFICIENT_VALIDATION_COUNT = 1000
MAX_ITERATIONS, GRADIENT_TOLERANCE = 500, 1e-5
# Limits the memory of the logits, and the time between two checks for a stop.
CHUNK_SIZE = 4096


def fit_linear_head(head: nn.Linear, features: Tensor, y: Tensor, penalty: float | None) -> float:
    """Fit `head` in place to `features` (N, D), which it overwrites, and return the penalty used.

    The loss is the summed cross-entropy plus `penalty / 2` times the squared weights, on features
    that are centered and scaled to a mean squared norm of 1. None selects it by cross-validation.
    """
    mean = features.mean(0)
    # One scale for all features: standardizing each would amplify those that hardly vary.
    scale = float(features.sub_(mean).norm(dim=1).square().mean().sqrt()) or 1.0
    features /= scale
    class_count, all_indices = head.out_features, torch.arange(len(y), device=y.device)
    penalty = penalty or _select_penalty(features, y, class_count)
    regression = _Regression(features, y, class_count, all_indices)
    regression.minimize_loss(penalty)
    with torch.no_grad():
        head.weight.copy_(regression.weight / scale)
        head.bias.copy_(regression.bias - head.weight @ mean)
    return penalty


class _Regression:
    def __init__(self, features: Tensor, y: Tensor, class_count: int, indices: Tensor) -> None:
        self.features, self.y, self.indices = features, y, indices
        self.weight = features.new_zeros(class_count, features.shape[1]).requires_grad_()
        self.bias = features.new_zeros(class_count).requires_grad_()

    def compute_cross_entropy(self, indices: Tensor) -> Tensor:
        check_stop()
        logits = F.linear(self.features[indices], self.weight, self.bias)
        return F.cross_entropy(logits, self.y[indices], reduction="sum")

    def minimize_loss(self, penalty: float) -> None:
        optimizer = torch.optim.LBFGS(
            [self.weight, self.bias],
            max_iter=MAX_ITERATIONS,
            tolerance_grad=GRADIENT_TOLERANCE,
            history_size=10,
            line_search_fn="strong_wolfe",
        )

        def compute_loss() -> Tensor:
            optimizer.zero_grad()
            total = penalty / 2 * self.weight.square().sum() / len(self.indices)
            total.backward()
            for chunk in self.indices.split(CHUNK_SIZE):
                loss = self.compute_cross_entropy(chunk) / len(self.indices)
                loss.backward()
                total = total.detach() + loss.detach()
            return total

        optimizer.step(compute_loss)


def _split_folds(y: Tensor) -> list[Tensor]:
    """Return stratified validation folds. A class's only image is in none, so it is trained on."""
    shuffled = torch.randperm(len(y)).to(y.device)
    order = shuffled[y[shuffled].argsort(stable=True)]
    order = order[y.bincount()[y[order]] > 1]
    folds = [order[start::FOLD_COUNT] for start in range(min(FOLD_COUNT, len(order)))]
    return folds[: math.ceil(SUFFICIENT_VALIDATION_COUNT / len(folds[0]))] if folds else []


def _select_penalty(features: Tensor, y: Tensor, class_count: int) -> float:
    """Lower the penalty for as long as the validation cross-entropy falls."""
    if not (folds := _split_folds(y)):
        return FALLBACK_PENALTY
    indices = torch.arange(len(y), device=y.device)
    regressions = [
        _Regression(features, y, class_count, indices[~torch.isin(indices, fold)]) for fold in folds
    ]
    best_penalty, best_loss = PENALTIES[0], math.inf
    for penalty in track_progress(PENALTIES, "selecting l2_penalty", "value"):
        loss = 0.0
        for regression, fold in zip(regressions, folds, strict=True):
            regression.minimize_loss(penalty)
            with torch.no_grad():
                loss += float(sum(map(regression.compute_cross_entropy, fold.split(CHUNK_SIZE))))
        if loss >= best_loss:
            break
        best_penalty, best_loss = penalty, loss
    return best_penalty
