"""The classes that a model predicts, from logits of shape (passes, N, classes) and N labels."""

import torch
from torch import Tensor

from robvib.models.margins import compute_correct_rate
from robvib.records.archive import Arrays
from robvib.records.images import ABSTENTION, MAX_MISCLASSIFIED_RATE, NO_CLASS


def find_wrong_classes(logits: Tensor, y: Tensor) -> Tensor:
    """Return each image's most frequent wrong prediction, or `NO_CLASS` if it has none."""
    predictions = logits.argmax(-1).where(logits.amax(-1) > logits.amin(-1), ABSTENTION).cpu()
    is_wrong = predictions != y.cpu()
    vote_counts = ((predictions == predictions[:, None]) & is_wrong).sum(1)
    winners = predictions.gather(0, vote_counts.argmax(0, keepdim=True))[0]
    return winners.where(is_wrong.any(0), NO_CLASS)


def summarize_classes(logits: Tensor, y: Tensor) -> Arrays:
    """Return the arrays "predicted" and "confidence", the mean probability of that class."""
    logits, y = logits.cpu(), y.cpu()
    is_mostly_correct = compute_correct_rate(logits, y) > MAX_MISCLASSIFIED_RATE
    predicted = y.where(is_mostly_correct, find_wrong_classes(logits, y))
    probabilities = logits.double().softmax(-1).mean(0)
    confidence = probabilities.gather(1, predicted.clamp(min=0)[:, None])[:, 0]
    return {
        "predicted": predicted.to(torch.int32).numpy(),
        "confidence": confidence.float().numpy(),
    }
