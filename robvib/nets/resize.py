"""A differentiable version of an image processor's 8-bit resize and center crop."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# Pillow rounds a tie up. The excess over 0.5 keeps float32 errors from deciding a tie.
ROUNDING_OFFSET = 0.501


def _round_to_8_bits(x: Tensor) -> Tensor:
    return (255 * x + ROUNDING_OFFSET).floor_().clamp_(0, 255) / 255


def _save_input(ctx: Any, inputs: tuple[Tensor], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _mask_saturated(ctx: Any, gradient: Tensor) -> Tensor:
    return gradient * ((ctx.saved_tensors[0] - 0.5).abs() < 0.5 + 1 / 255)


# One operator with the straight-through gradient, so that a trace has no gradient to recover.
_quantize_pixels = torch.library.custom_op(
    "robvib::quantize_pixels", _round_to_8_bits, mutates_args=()
)
_quantize_pixels.register_autograd(_mask_saturated, setup_context=_save_input)


class ResizeCrop(nn.Module):
    """Maps images in [0, 1] to `shape` (C, H, W). Images of that height and width keep their size.

    `size` is the shorter side after the resize, or both sides. `rounds_offset` places the crop as
    torchvision does, and otherwise as transformers does.
    """

    def __init__(
        self,
        size: int | Sequence[int],
        shape: Sequence[int],
        interpolation: str,
        rounds_offset: bool = False,
    ) -> None:
        super().__init__()
        self.size, self.shape, self.rounds_offset = size, tuple(shape), rounds_offset
        self.mode = "bicubic" if interpolation == "bicubic" else "bilinear"

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[2:] != self.shape[1:]:
            height, width = self._compute_size(*x.shape[2:])
            to_offset: Callable[[float], int] = round if self.rounds_offset else int
            top = to_offset((height - self.shape[1]) / 2)
            left = to_offset((width - self.shape[2]) / 2)
            resized = self._resize(x.float(), x.shape[2], width)
            resized = F.pad(resized, (-left, left + self.shape[2] - width))
            resized = self._resize(resized, height, resized.shape[3])
            x = F.pad(resized, (0, 0, -top, top + self.shape[1] - height)).to(x.dtype)
        return x.expand(-1, self.shape[0], -1, -1)

    def _compute_size(self, height: int, width: int) -> Sequence[int]:
        if not isinstance(self.size, int):
            return self.size
        return [self.size * side // min(height, width) for side in (height, width)]

    def _resize(self, x: Tensor, height: int, width: int) -> Tensor:
        """Processors round after each axis. Without that, CLIP's logits on CIFAR are off by 2."""
        if x.shape[2:] == (height, width):
            # Rounding pixels that are already on the grid would erase any small perturbation.
            return x
        x = F.interpolate(x, (height, width), mode=self.mode, antialias=True)
        if torch.compiler.is_exporting():
            # An exported model must run without robvib's operator.
            return x.clamp(0, 1) + (_round_to_8_bits(x) - x.clamp(0, 1)).detach()
        return _quantize_pixels(x)
