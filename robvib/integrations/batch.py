"""Converts a toolkit's batch to robvib's images, and the adversarial examples back."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from robvib.data import Split
from robvib.data.arrays import check_counts, to_labels, to_numpy
from robvib.integrations.options import parse_eps
from robvib.loaders.input_format import InputFormat
from robvib.threat import LINF, LpThreatModel, get_norm
from robvib.utils.errors import RobvibError

HALF_DTYPES = (torch.float16, torch.bfloat16)


class _InputAdapter(nn.Module):
    """Gives `model` the shape of the caller's inputs, and only values that their dtype has."""

    def __init__(self, model: nn.Module, shape: tuple[int, ...], dtype: torch.dtype) -> None:
        super().__init__()
        self.model, self.draws = model, getattr(model, "draws", 1)
        self.shape, self.dtype = shape, dtype

    def forward(self, x: Tensor) -> Tensor:
        if self.dtype in HALF_DTYPES:
            x = x.to(self.dtype).to(x.dtype)
        return self.model(x.reshape(-1, *self.shape))


class NativeBatch:
    """N `inputs` in a toolkit's `input_format`, with their class indices `labels`.

    `eps_scale` is the toolkit's eps for a distance of 1 on robvib's scale. By default it is the
    width of the input range.
    """

    def __init__(
        self, inputs: Tensor, labels: Any, input_format: InputFormat, eps_scale: float | None = None
    ) -> None:
        if not isinstance(inputs, Tensor):
            raise RobvibError(f"expected the inputs as a tensor, got {type(inputs).__name__}")
        if not (2 <= inputs.ndim <= 4 and inputs.numel()):
            raise RobvibError(f"expected a batch of images, got shape {tuple(inputs.shape)}")
        if labels is None or (labels := to_numpy(labels)).dtype.kind not in "buif":
            raise RobvibError("the attack needs the class index of each image as its label")
        self.inputs, self.input_format = inputs.detach(), input_format
        self.eps_scale = eps_scale or _get_range_width(input_format)
        self._images = input_format.to_images(inputs)
        indices, classes = to_labels({"y": labels})
        # Flattened images and those without a channel axis get axes of size 1.
        pixels = self._images.numpy().reshape(len(inputs), *(1, 1, *self._images.shape[1:])[-3:])
        check_counts(pixels, indices["y"], "the batch")
        self.split = Split(pixels, indices["y"], np.arange(len(pixels)))
        self.class_count = len(classes)

    def parse_threat(self, norm: str, eps: Any) -> LpThreatModel:
        """Return the threat model on robvib's scale, for `eps` on the toolkit's."""
        value = parse_eps(eps)
        if get_norm(norm) == LINF and value > self.eps_scale * (1 + 1e-6):
            raise RobvibError(f"Linf eps {eps} exceeds the input range, {self.eps_scale:.6g} wide")
        scaled = value / self.eps_scale
        return LpThreatModel.parse(norm, min(scaled, 1) if get_norm(norm) == LINF else scaled)

    def wrap_module(self, module: nn.Module) -> nn.Module:
        """Adapt `module`, which takes inputs like these, to the images of `split`."""
        inputs = self.inputs
        if inputs.ndim == 4 and inputs.dtype not in HALF_DTYPES:
            return self.input_format.wrap_module(module)
        adapter = _InputAdapter(module, tuple(inputs.shape[1:]), inputs.dtype)
        return self.input_format.wrap_module(adapter)

    def convert_images(self, x_adv: np.ndarray) -> Tensor:
        """Return `x_adv` in the format of `inputs`. An unperturbed input stays exactly equal."""
        images, inputs = torch.from_numpy(x_adv).view(self._images.shape), self.inputs
        is_perturbed = (images != self._images).flatten(1).any(1)
        dtype = inputs.dtype if inputs.is_floating_point() else torch.float32
        outputs = inputs.to("cpu", dtype, copy=True, memory_format=torch.contiguous_format)
        outputs[is_perturbed] = self.input_format.to_inputs(images[is_perturbed]).to(dtype)
        return outputs.to(inputs.device)


def _get_range_width(input_format: InputFormat) -> float:
    widths = input_format.high - input_format.low
    if widths.max() - widths.min() > 1e-6 * widths.max():
        raise RobvibError(
            f"the input range is {widths.min():.6g} wide for some pixels and {widths.max():.6g} "
            "for others, so one eps would be another fraction of each; use the same range for all "
            "pixels, and give the model the normalization as its preprocessing"
        )
    return float(widths.max())
