"""Augmentation of a whole batch on its device."""

import torch
import torch.nn.functional as F
from torch import Tensor


def augment_batch(x: Tensor, mode: str) -> Tensor:
    """Shift the images `x` (N, C, H, W) at random, as the setting `augment=mode` describes."""
    if mode == "none":
        return x
    count, channels, height, width = x.shape
    padding = 4 if mode == "crop_flip" else 2
    offsets = torch.randint(2 * padding + 1, (2, count, 1), device=x.device)
    rows = offsets[0] + torch.arange(height, device=x.device)
    columns = offsets[1] + torch.arange(width, device=x.device)
    if mode == "crop_flip":
        columns = torch.where(torch.rand(count, 1, device=x.device) < 0.5, columns, columns.flip(1))
    # Crop and mirror are one gather from the padded images.
    indices = (rows[:, :, None] * (width + 2 * padding) + columns[:, None, :]).view(count, 1, -1)
    padded = F.pad(x, [padding] * 4).flatten(2)
    return padded.gather(2, indices.expand(-1, channels, -1)).view_as(x)
