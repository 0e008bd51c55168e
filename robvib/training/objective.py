"""Training objectives, which the loop calls on each batch, and the attack that they share."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from robvib.threat import compute_step_size, get_norm, random_point
from robvib.training.recipe import AdversarialRecipe
from robvib.utils.kernels import InputGradientKernels

# Maps a batch of images to the loss that an attack maximizes.
LossFunction = Callable[[Tensor], Tensor]


class Batch(NamedTuple):
    """Images `x` (N, C, H, W), labels `y` (N,) and their indices `rows` in the training set.

    `elapsed` is the fraction of the training steps that are complete, as a scalar.
    """

    x: Tensor
    y: Tensor
    rows: Tensor
    elapsed: Tensor


class Objective(nn.Module):
    """Cross-entropy; subclasses override `forward`. Unfrozen parameters are trained."""

    # Whether the loss allows channels-last memory and CUDA graphs: fixed shapes, no `.item()`.
    static = False

    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net: Any = net

    def get_parameter_groups(self, lr: float) -> list[dict[str, Any]]:
        """Return the optimizer's parameter groups, for the peak learning rate `lr`."""
        return [{"params": [p for p in self.parameters() if p.requires_grad], "lr": lr}]

    def forward(self, batch: Batch) -> Tensor:
        return F.cross_entropy(self.net(batch.x), batch.y)


class StaticObjective(Objective):
    static = True


def compute_gradient(loss_fn: LossFunction, x: Tensor) -> Tensor:
    """Return the gradient of `loss_fn(x).sum()` with respect to `x`."""
    x = x.detach().requires_grad_()
    return torch.autograd.grad(loss_fn(x).sum(), x)[0]


def compute_input_gradient(net: nn.Module, loss_fn: LossFunction, x: Tensor) -> Tensor:
    """`compute_gradient` in eval mode, so that `net` neither uses nor updates batch statistics."""
    was_training = net.training
    net.eval()
    with InputGradientKernels() if x.is_cpu else nullcontext():
        gradient = compute_gradient(loss_fn, x)
    net.train(was_training)
    return gradient


def compute_ramp(recipe: AdversarialRecipe, elapsed: Tensor) -> Tensor | float:
    """Return the factor, from 0 to 1, that scales `eps` at the training fraction `elapsed`."""
    return (elapsed / recipe.ramp).clamp(max=1) if recipe.ramp else 1.0


def run_pgd(
    net: nn.Module,
    loss_fn: LossFunction,
    x: Tensor,
    recipe: AdversarialRecipe,
    elapsed: Tensor,
    start: Callable[[str, float | Tensor, Tensor], Tensor] = random_point,
) -> Tensor:
    """Maximize `loss_fn` near `x` by PGD (Madry et al., 2018), which is FGSM for one step.

    `recipe` gives the norm, epsilon and steps, and `start(norm, eps, x)` the random start.
    Returns adversarial examples with the shape of `x`.
    """
    scale = compute_ramp(recipe, elapsed)
    eps = recipe.eps * scale
    step = (recipe.step_size or compute_step_size(recipe.eps, recipe.steps)) * scale
    norm = get_norm(recipe.norm)
    project = norm.build_projector(eps, x)
    x_adv = start(recipe.norm, eps, x) if recipe.random_start else x
    for _ in range(recipe.steps):
        x_adv = project(
            x_adv + step * norm.get_steepest_direction(compute_input_gradient(net, loss_fn, x_adv))
        )
    return x_adv


def build_cross_entropy_fn(net: nn.Module, y: Tensor) -> LossFunction:
    """Return a function from images to the summed cross-entropy of `net` for labels `y`."""
    return lambda x: F.cross_entropy(net(x), y, reduction="sum")


def compute_kl_divergence(logits: Tensor, other_logits: Tensor) -> Tensor:
    """Return KL(softmax(logits) || softmax(other_logits)), shape (N,)."""
    log_p, log_q = logits.float().log_softmax(1), other_logits.float().log_softmax(1)
    return (log_p.exp() * (log_p - log_q)).sum(1)
