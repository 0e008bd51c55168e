"""The MINE estimate of mutual information, and the REF-VIB paper's weighting of losses (Eq. 5).

MINE: Belghazi et al., "Mutual Information Neural Estimation", ICML 2018.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from robvib.nets.backbones import Shape, build_dense_layers

CRITIC_BOUND = 10.0
CRITIC_SIDE = 32


class Mine(nn.Module):
    """The Donsker-Varadhan lower bound on I(X; Z), from a discriminator on (x, z) pairs."""

    def __init__(self, shape: Shape, latent: int, width: int = 512) -> None:
        super().__init__()
        self.grid = (min(shape[1], CRITIC_SIDE), min(shape[2], CRITIC_SIDE))
        # One linear layer on (x, z), split in two so that the shuffled pairs reuse both halves.
        self.from_x = nn.Linear(shape[0] * math.prod(self.grid), width)
        self.from_z = nn.Linear(latent, width, bias=False)
        hidden_layers = build_dense_layers(width, width)
        self.score = nn.Sequential(nn.ReLU(), *hidden_layers, nn.Linear(width, 1))

    def forward(self, x: Tensor, z: Tensor) -> Tensor:
        """Return the bound in nats, for images `x` (N, C, H, W) and codes `z` (N, latent)."""
        if x.shape[2:] != self.grid:
            x = F.adaptive_avg_pool2d(x, self.grid)
        x, z = self.from_x(x.flatten(1)), self.from_z(z)
        # Batches are in random order, so a roll by one is a permutation with no fixed point.
        scores = self.score(torch.stack([x + z, x + z.roll(1, 0)])).float()
        joint, marginal = CRITIC_BOUND * torch.tanh(scores / CRITIC_BOUND)
        return joint.mean() - (marginal.logsumexp((0, 1)) - math.log(len(marginal)))

    def compute_minimax_loss(self, x: Tensor, z: Tensor, beta: float) -> Tensor:
        """Minus the bound, for the discriminator. The encoder's gradient is scaled by -`beta`."""
        z = z.float()
        return -self(x, z.detach() - beta * (z - z.detach()))


def compute_weighted_mean(clean: Tensor, adversarial: Tensor, weight: float) -> Tensor:
    """Eq. 5: the mean of m - k `clean` losses and k `adversarial` ones, which have `weight`."""
    total = clean.sum() + weight * adversarial.sum()
    return total / (len(clean) + weight * len(adversarial))
