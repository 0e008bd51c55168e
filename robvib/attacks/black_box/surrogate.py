"""Trains a small network on a model's predictions, to supply gradients (Papernot et al., 2017)."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from robvib.data.dataset import compute_chunk_size
from robvib.models.margins import compute_margin_gradient
from robvib.models.protocols import Model
from robvib.threat import LpThreatModel, broadcast_per_image, random_point
from robvib.utils.progress import track_progress

ROUND_COUNT, STEPS_PER_ROUND, BATCH_SIZE, LEARNING_RATE = 12, 60, 64, 0.003
MAX_POOLED_SIDE = 7
# The largest step to a query point, as a multiple of eps.
MAX_STEP_SCALE = 3


def build_surrogate(x: Tensor, class_count: int) -> nn.Module:
    """Return an untrained network for images like `x`."""
    height, width = (min(MAX_POOLED_SIDE, -(-side // 4)) for side in x.shape[2:])
    return nn.Sequential(
        *(nn.Conv2d(x.shape[1], 16, 3, 2, 1), nn.GELU(), nn.Conv2d(16, 32, 3, 2, 1), nn.GELU()),
        *(nn.AdaptiveAvgPool2d((height, width)), nn.Flatten()),
        *(nn.Linear(32 * height * width, 128), nn.GELU(), nn.Linear(128, class_count)),
    ).to(x.device)


def fit_surrogate(
    surrogate: nn.Module,
    model: Model,
    x: Tensor,
    y: Tensor,
    threat: LpThreatModel,
    max_queries: float,
) -> Tensor:
    """Train `surrogate` to imitate `model` near the images `x`, and return its weights as a vector.

    Each round queries `model` at the points that an attack on the current surrogate would choose.
    The rounds share `max_queries`, which may be infinite.
    """
    optimizer = torch.optim.Adam(surrogate.parameters(), LEARNING_RATE)
    allowed_count = max(1, (max_queries - len(x)) / (2 * ROUND_COUNT))
    query_count = int(min(compute_chunk_size(x.shape[1:]) // 2 + 1, allowed_count))
    inputs, labels = x, model.compute_logits(x).argmax(1)
    for _ in track_progress(range(ROUND_COUNT), "fitting a surrogate", "round"):
        indices, other_indices = torch.randint(len(x), (2, query_count), device=x.device)
        scale = broadcast_per_image(MAX_STEP_SCALE * torch.rand(query_count, device=x.device))
        start = random_point(threat.norm, threat.eps, x[indices])
        direction = threat.norm.get_steepest_direction(
            compute_margin_gradient(surrogate, start, y[indices])
        )
        # Interpolating between images reaches other classes, which random steps seldom do.
        interpolated = start.lerp(x[other_indices], scale / MAX_STEP_SCALE)
        queries = torch.cat([(start - scale * threat.eps * direction).clamp(0, 1), interpolated])
        inputs = torch.cat([inputs, queries])
        labels = torch.cat([labels, model.compute_logits(queries).argmax(1)])
        with torch.enable_grad():
            for batch in torch.randint(len(inputs), (STEPS_PER_ROUND, BATCH_SIZE), device=x.device):
                optimizer.zero_grad()
                F.cross_entropy(surrogate(inputs[batch]), labels[batch]).backward()
                optimizer.step()
    return nn.utils.parameters_to_vector(surrogate.parameters()).detach()
