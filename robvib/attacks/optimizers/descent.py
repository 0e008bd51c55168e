"""Projected gradient descent on the logit margin (Madry et al., 2018; Carlini and Wagner, 2017).

Gradients are normalized, so the result does not depend on the scale of the logits. A step changes
its state in place and never synchronizes with the host, so a GPU replays it as one CUDA graph.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from robvib.attacks.optimizers.presets import OptimizerConfig
from robvib.attacks.optimizers.problems import Linearization, NormBallProblem, SearchResult
from robvib.attacks.optimizers.update_rules import AdaptiveUpdate, MomentumUpdate
from robvib.models.batched import BatchedModel
from robvib.models.margins import compute_class_margins
from robvib.threat import broadcast_per_image
from robvib.utils.cuda_graphs import CudaGraphStep

# The target class that stands for whichever classes are nearest at each step.
UNTARGETED = -1
MIN_STEPS_FOR_CUDA_GRAPH = 8


def run_descent(
    model: BatchedModel,
    problem: NormBallProblem,
    start: Tensor,
    optimizer: OptimizerConfig,
    step_count: int,
    target_classes: Tensor | None = None,
    loss_slack: float = 0.0,
    on_start: Callable[[SearchResult], None] = lambda _: None,
) -> SearchResult:
    """Take `step_count` gradient steps on `problem`, from the (N, C, H, W) points `start`.

    `target_classes` (N,) holds class indices or `UNTARGETED`, the default. A later point replaces
    the best one unless its loss exceeds the lowest by more than the fraction `loss_slack`.
    `on_start` receives the result before the first step; each step updates it in place.
    """
    x, y, norm, radius = problem.x, problem.y, problem.norm, problem.radius
    targets = torch.full_like(y, UNTARGETED) if target_classes is None else target_classes
    is_targeted, target_columns = targets[:, None] != UNTARGETED, targets.clamp(min=0)[:, None]
    relu_smoothing_width = model.relu_smoothing_width if optimizer.relu_smoothing_width else None
    compute_step = (
        AdaptiveUpdate(optimizer.magnitude_decay, x)
        if optimizer.magnitude_decay
        else MomentumUpdate(optimizer.momentum, norm, x)
    )

    iterate, best_points, angle = problem.project(start), start.clone(), x.new_zeros(())
    best_losses = x.new_full((len(x),), math.inf)
    class_losses = x.new_full((len(x), model.class_count), math.inf)
    has_gradient = torch.zeros_like(y, dtype=torch.bool)
    # A random temperature for each image makes its restarts end at different classes.
    temperature = optimizer.temperature * 8 ** (torch.rand_like(best_losses[:, None]) - 0.33)

    def evaluate_point(point: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        logits = model(point)
        margins = compute_class_margins(logits, y)
        with torch.no_grad():
            distances = problem.compute_distances(point)
            losses = problem.compute_losses(margins, distances)
            is_better = broadcast_per_image(losses.amin(1) < best_losses * (1 + loss_slack))
            best_points.copy_(point.where(is_better, best_points))
            best_losses.copy_(best_losses.fmin(losses.amin(1)))
            class_losses.copy_(class_losses.fmin(losses))
        return logits, margins, distances

    @torch.enable_grad()
    def linearize_margin(point: Tensor, decay: Tensor) -> Linearization:
        point = point.detach().requires_grad_()
        logits, margins, distances = evaluate_point(point)
        min_margins = untargeted_loss = margins.amin(1, keepdim=True)
        if optimizer.temperature:
            logit_std = logits.detach()[:, model.competing_classes].std(1, keepdim=True)
            weights = (-margins.detach() / (logit_std * (temperature * decay**2 + 1e-4))).softmax(1)
            untargeted_loss = (margins.where(margins.isfinite(), 0) * weights).sum(1, keepdim=True)
        targeted_loss = margins.gather(1, target_columns)
        loss = targeted_loss.where(is_targeted, untargeted_loss).sum()
        gradient = torch.autograd.grad(loss, point)[0].nan_to_num_(0.0, 0.0, 0.0)
        target_margins = targeted_loss.where(is_targeted, min_margins).detach()
        return Linearization(point, distances, gradient, target_margins, min_margins)

    def take_step() -> None:
        point, decay = iterate, (1 + angle.cos()) / 2
        if optimizer.noise_scale:
            noise = optimizer.noise_scale * decay**3 * radius * norm.sample_noise(x)
            point = problem.project(iterate + noise)
        if isinstance(relu_smoothing_width, Tensor):
            relu_smoothing_width.copy_(optimizer.relu_smoothing_width * decay)
        linearization = linearize_margin(point, decay)
        problem.update_radius(linearization, decay)
        magnitude = linearization.gradient.abs().mean((1, 2, 3), keepdim=True)
        has_gradient.logical_or_(magnitude.flatten() > 0)
        direction = linearization.gradient / -magnitude.clamp_min(1e-38)
        step = compute_step(direction, iterate, optimizer.step_size * decay**0.75, radius)
        iterate.copy_(problem.project(iterate + step))
        angle.add_(math.pi / step_count)

    on_start(result := SearchResult(best_points, best_losses, class_losses, has_gradient))
    use_graph = step_count >= MIN_STEPS_FOR_CUDA_GRAPH and model.can_use_cuda_graph
    run_step = CudaGraphStep(take_step, x.device, use_graph)
    for _ in range(step_count):
        run_step()
    with torch.no_grad():
        evaluate_point(iterate)
    return result
