"""Membership scores from the probability of the true label: its log-odds, and online RMIA.

RMIA (Zarifzadeh et al., 2024) divides that probability by its mean over reference models. The
paper's score, the fraction of a population with a lower ratio, is monotonic in the ratio and so
has the same ROC curve.
"""

import numpy as np
import torch
from torch import Tensor

from robvib.data import Split
from robvib.evaluators.context import EvaluationContext
from robvib.models.evaluated import open_model

# Separates the seeds of reference models from those of evaluated models.
REFERENCE_SEED_OFFSET = 1_000_000


def compute_log_odds(log_p: Tensor, y: Tensor) -> np.ndarray:
    """Return the N log-odds of the labels `y` under the (N, classes) log-probabilities `log_p`.

    They order images as the negative loss does, but confident predictions do not round to ties.
    """
    label = y[:, None]
    return (log_p.gather(1, label)[:, 0] - log_p.scatter(1, label, -torch.inf).logsumexp(1)).numpy()


def run_rmia(
    context: EvaluationContext,
    splits: list[Split],
    log_odds: np.ndarray,
    reference_count: int,
    query_count: int,
) -> np.ndarray:
    """Return the log of RMIA's ratio for the images of `splits`, given the model's `log_odds`.

    Trains `reference_count` models, and averages `query_count` forward passes of each.
    """
    assert context.train_reference_model is not None
    pool = _concatenate_splits(context.dataset.train, context.dataset.holdout)
    reference_log_p = []
    for index in range(reference_count):
        # Complementary halves put every image, member or not, in exactly half of the models.
        order = np.random.RandomState(index // 2).permutation(len(pool))
        half = np.array_split(order, 2)[index % 2]
        module = context.train_reference_model(pool[half], REFERENCE_SEED_OFFSET + index)
        with open_model(module, splits[0], context.model.device) as reference:
            chunk_log_odds = [
                compute_log_odds(reference.compute_log_probabilities(chunk.x, query_count), chunk.y)
                for split in splits
                for chunk in split.chunks()
            ]
        reference_log_p.append(_apply_temperature(np.concatenate(chunk_log_odds)))
    log_mean = np.logaddexp.reduce(reference_log_p, 0) - np.log(reference_count)
    return _apply_temperature(log_odds) - log_mean


def _apply_temperature(log_odds: np.ndarray) -> np.ndarray:
    """Return log-probabilities at temperature 2. At temperature 1 most would round to 0."""
    return -np.logaddexp(0, -log_odds / 2)


def _concatenate_splits(first: Split, second: Split) -> Split:
    if first.source_pixels is second.source_pixels:
        return Split(first.source_pixels, first.source_labels, np.r_[first.ids, second.ids])
    pixels, labels = torch.cat([first.x, second.x]), torch.cat([first.y, second.y])
    return Split(pixels.numpy(), labels.numpy(), np.arange(len(labels)))
