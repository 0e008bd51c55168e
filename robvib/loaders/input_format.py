"""Maps between robvib's images, N x C x H x W in [0, 1], and the inputs of another toolkit."""

from typing import Any

import torch
from torch import Tensor, nn

from robvib.nets.layers import get_device
from robvib.utils.errors import RobvibError

# Normalizing an image and inverting that can leave the range by this fraction of it.
RANGE_TOLERANCE = 1e-5


class Rescaled(nn.Module):
    """Rescales [0, 1] to [low, high]. No buffer is persistent, so --weights matches `model`."""

    low: Tensor
    high: Tensor

    def __init__(self, model: nn.Module, low: Tensor, high: Tensor) -> None:
        super().__init__()
        self.model, self.draws = model, getattr(model, "draws", 1)
        self.register_buffer("low", low.to(get_device(model)), persistent=False)
        self.register_buffer("high", high.to(get_device(model)), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.model(self.low + x * (self.high - self.low))


class ChannelsLast(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model, self.draws = model, getattr(model, "draws", 1)

    def forward(self, x: Tensor) -> Tensor:
        return self.model(x.movedim(1, -1).contiguous())


class InputFormat:
    """Inputs from `low` to `high`, which are numbers or broadcast against a batch of inputs."""

    def __init__(self, low: Any = 0.0, high: Any = 1.0, is_channels_last: bool = False) -> None:
        self.low, self.high = (torch.as_tensor(v).to("cpu", torch.float32) for v in (low, high))
        self.is_channels_last = is_channels_last

    def wrap_module(self, module: nn.Module) -> nn.Module:
        """Adapt `module`, which takes inputs in this format, to robvib's images."""
        if (self.low != 0).any() or (self.high != 1).any():
            module = Rescaled(module, self.low, self.high)
        return ChannelsLast(module) if self.is_channels_last else module

    def to_images(self, inputs: Tensor) -> Tensor:
        """Return float32 images on the CPU. Raise if `inputs` are outside the range."""
        x = (inputs.detach().to("cpu", torch.float32) - self.low) / (self.high - self.low)
        rounding_error = torch.finfo(inputs.dtype).eps if inputs.is_floating_point() else 0
        if not ((x - 0.5).abs() <= 0.5 + max(RANGE_TOLERANCE, rounding_error)).all():
            raise RobvibError(
                f"the inputs run from {inputs.min():.6g} to {inputs.max():.6g}, outside the "
                f"model's input range, {self.low.min():.6g} to {self.high.max():.6g}"
            )
        return (x.movedim(-1, 1) if self.is_channels_last else x).clamp(0, 1).contiguous()

    def to_inputs(self, images: Tensor) -> Tensor:
        """Return the float32 inputs that a wrapped module receives for `images`."""
        x = images.movedim(1, -1).contiguous() if self.is_channels_last else images
        return (self.low + x * (self.high - self.low)).clamp(self.low, self.high)
