"""A backbone, an optional bottleneck and a linear head, as named stages for losses to use."""

from collections import OrderedDict
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from robvib.nets.backbones import BACKBONES, Shape, build_dense_layers
from robvib.nets.stochastic import GaussianLatent


class Normalize(nn.Module):
    mean: Tensor
    std: Tensor

    def __init__(self, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor(mean, dtype=torch.float32).view(1, -1, 1, 1))
        self.register_buffer("std", torch.tensor(std, dtype=torch.float32).view(1, -1, 1, 1))

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.mean) / self.std


class Classifier(nn.Sequential):
    encoder: nn.Module
    bottleneck: nn.Module
    decoder: nn.Module
    head: nn.Linear

    def features(self, x: Tensor) -> Tensor:
        """Return the activations of the last hidden layer, shape (N, width)."""
        return self.decoder(self.bottleneck(self.encoder(x)))


def build_classifier(
    arch: str, shape: Shape, classes: int, latent: int | None = None, gaussian: bool = False
) -> Classifier:
    """Build the backbone `arch` for images of `shape` (C, H, W), with `classes` outputs.

    `latent` adds a bottleneck of that dimension, which is stochastic if `gaussian` is set.
    """
    backbone = BACKBONES[arch]
    body = (backbone.build_vib_body if latent else None) or backbone.build_body
    encoder = body(shape)
    if shape[0] > 1:
        # Color images train faster when centered. Grayscale backgrounds stay at zero.
        encoder = nn.Sequential(Normalize([0.5], [0.25]), encoder)
    bottleneck: nn.Module = nn.Identity()
    decoder = nn.Sequential()
    if latent:
        bottleneck = (GaussianLatent if gaussian else nn.Linear)(backbone.width, latent)
        decoder.extend(build_dense_layers(latent, *backbone.vib_hidden, backbone.width))
    head = nn.Linear(backbone.width, classes)
    stages = OrderedDict(encoder=encoder, bottleneck=bottleneck, decoder=decoder, head=head)
    return Classifier(stages)
