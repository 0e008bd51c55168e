"""Random search that keeps a square-shaped update if it does not raise the margin.

This follows Square Attack (Andriushchenko et al., 2020). Square sizes are sampled instead of
scheduled, so one search can continue from the result of another.
"""

import torch
from torch import Tensor

from robvib.attacks.optimizers.problems import NormBallProblem, SearchResult
from robvib.models.batched import BatchedModel
from robvib.models.margins import compute_class_margins, compute_margin
from robvib.threat import Norm, broadcast_per_image
from robvib.utils.cuda_graphs import CudaGraphStep

MAX_SIDE_FRACTION = 0.4


def add_random_stripes(x: Tensor, radius: Tensor) -> Tensor:
    """Return `x` plus vertical stripes of amplitude `radius` (N,), which CNNs are sensitive to."""
    return x + broadcast_per_image(radius) * torch.randn_like(x[:, :, :1]).sign()


def sample_square_masks(x: Tensor, min_fraction: float, max_fraction: float) -> Tensor:
    """Return (N, 1, H, W) masks whose sides are log-uniform fractions of min(H, W)."""
    count, _, height, width = x.shape
    low, high = (max(1.0, each * min(height, width)) for each in (min_fraction, max_fraction))
    exponent, top, left = torch.rand(3, count, 1, 1, 1, device=x.device)
    side = (low * (high / low) ** exponent).round()
    rows = torch.arange(height, device=x.device)[:, None] - (top * (height - side + 1)).floor()
    columns = torch.arange(width, device=x.device) - (left * (width - side + 1)).floor()
    return ((rows >= 0) & (rows < side)) & ((columns >= 0) & (columns < side))


def sample_square_update(x: Tensor, norm: Norm, max_side_fraction: float) -> Tensor:
    """Return one square-shaped update for each image of `x`, for a ball of radius 1."""
    masks = sample_square_masks(x, 0, max_side_fraction)
    signs = masks * torch.randn(*x.shape[:2], 1, 1, device=x.device).sign()
    return norm.scale_square_update(signs, torch.rand(len(x), 1, 1, 1, device=x.device))


@torch.no_grad()
def run_square_search(
    model: BatchedModel, problem: NormBallProblem, start: Tensor, query_count: int
) -> SearchResult:
    """Try `query_count` updates for each image of `problem`, from the (N, C, H, W) `start`."""
    x, y, norm = problem.x, problem.y, problem.norm
    radius = problem.radius * problem.black_box_scale
    project = norm.build_projector(radius, x)
    points = project(start)
    best_margins = compute_margin(model(points), y)

    def try_update() -> None:
        candidates = project(points + radius * sample_square_update(x, norm, MAX_SIDE_FRACTION))
        margins = compute_margin(model(candidates), y)
        # Ties are accepted, so that the search crosses the plateaus of a quantized model.
        points.copy_(candidates.where(broadcast_per_image(margins <= best_margins), points))
        best_margins.copy_(best_margins.fmin(margins))

    run_query = CudaGraphStep(try_update, x.device, model.can_use_cuda_graph)
    for _ in range(query_count):
        run_query()
    margins = compute_class_margins(model(points), y)
    losses = problem.compute_losses(margins, problem.compute_distances(points))
    return SearchResult(points, losses.amin(1), losses, torch.zeros_like(y, dtype=torch.bool))
