"""Estimates how far an attack could move a function's margin away from its surrogate's.

A weakness that only the function has is small in most directions, as rounding noise is. Unlike
noise, it is smooth: its gradient can be estimated from random points, and it grows along that.
"""

import math

import torch
from torch import Tensor

from robvib.attacks.optimizers.problems import NormBallProblem
from robvib.models.batched import BatchedModel
from robvib.models.margins import compute_class_margins

SAMPLE_COUNT = 48
# Scores that are not proportional to the surrogate's logits, such as labels, cannot be compared.
MIN_LOGIT_CORRELATION = 0.95


@torch.no_grad()
def estimate_gradient_mismatch(
    function: BatchedModel, surrogate: BatchedModel, problem: NormBallProblem
) -> Tensor:
    """Return (N,) noisy estimates in the surrogate's units, or zeros if there can be none."""
    x, y, norm = problem.x, problem.y, problem.norm

    def move(direction: Tensor) -> Tensor:
        return problem.project(x + problem.radius * norm.get_steepest_direction(direction))

    def compute_logits(points: Tensor) -> Tensor:
        """Return both models' centered logits, of shape (2, samples, N, classes)."""
        logits = torch.stack(
            [m.compute_logits(points.flatten(0, 1)) for m in (function, surrogate)]
        )
        return (logits - logits.mean(-1, keepdim=True)).unflatten(1, points.shape[:2])

    points = torch.stack([move(torch.randn_like(x)) for _ in range(SAMPLE_COUNT)])
    logits = compute_logits(points)
    if (
        not torch.cosine_similarity(logits[0].flatten(), logits[1].flatten(), 0)
        > MIN_LOGIT_CORRELATION
    ):
        return x.new_zeros(len(x))
    scale = logits[1].norm() / logits[0].norm()
    indices, nearest = torch.arange(len(x)), compute_class_margins(logits[1].mean(0), y).argmin(1)

    def compute_errors(logits: Tensor) -> Tensor:
        differences = scale * logits[0] - logits[1]
        return differences[:, indices, y] - differences[:, indices, nearest]

    errors = compute_errors(logits)
    gradient = torch.einsum("sn,snchw->nchw", errors - errors.mean(0), points)
    upper, lower = compute_errors(compute_logits(torch.stack([move(gradient), move(-gradient)])))
    # The expected cosine between this estimate of the gradient and the gradient.
    cosine = math.sqrt(SAMPLE_COUNT / (SAMPLE_COUNT + x[0].numel()))
    return (upper - lower) / (2 * cosine)
