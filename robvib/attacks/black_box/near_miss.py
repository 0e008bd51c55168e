"""Queries a deployed function around points that its surrogate almost misclassifies.

Each small update changes the function's rounding errors, and some errors favor the attack.
"""

import torch
from torch import Tensor

from robvib.attacks.black_box.square import sample_square_update
from robvib.attacks.optimizers.problems import NormBallProblem
from robvib.models.batched import BatchedModel
from robvib.models.margins import compute_margin, is_correct

MAX_SIDE_FRACTION = 0.2


@torch.no_grad()
def search_near_misses(
    function: BatchedModel,
    surrogate: BatchedModel,
    problem: NormBallProblem,
    start: Tensor,
    query_count: int,
) -> Tensor:
    """Return the best points from `start`, after up to `query_count` queries for each image.

    Labels and rounded scores often tie, and then the margin of `surrogate` decides.
    """
    x, y, points = problem.x, problem.y, problem.project(start)
    logits = function(points)
    margins, indices = compute_margin(logits, y), is_correct(logits, y).nonzero()[:, 0]
    surrogate_margins = compute_margin(surrogate.compute_logits(points), y)
    for _ in range(query_count - 1):
        if not len(indices):
            break
        update = problem.radius * sample_square_update(x, problem.norm, MAX_SIDE_FRACTION)
        candidates = problem.project(points + update)
        changed = indices[(candidates != points)[indices].flatten(1).any(1)]
        if not len(changed):
            continue
        logits = function(candidates[changed])
        new_margins = compute_margin(logits, y[changed])
        is_better = ~is_correct(logits, y[changed]) | (new_margins < margins[changed])
        indices = indices[~torch.isin(indices, changed[~is_correct(logits, y[changed])])]
        if (is_kept := new_margins <= margins[changed]).any():
            kept = changed[is_kept]
            values = compute_margin(surrogate.compute_logits(candidates[kept]), y[kept])
            is_better[is_kept] |= values <= surrogate_margins[kept]
            surrogate_margins[kept] = values.where(is_better[is_kept], surrogate_margins[kept])
        better = changed[is_better]
        points[better], margins[better] = candidates[better], new_margins[is_better]
    return points
