"""Faster CPU kernels for passes that need the gradient of the image, and of no weight.

They give PyTorch's values up to rounding. They save a fifth of the time on a small net, and up to
half on a transformer.
"""

from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from robvib.utils.torch_compat import get_onednn_linear, has_operator_hook

aten = torch.ops.aten
# Channels times kernel elements: beyond this, oneDNN's own backward pass is as fast.
MAX_THIN_INPUTS = 32
MAX_IMAGE_CHANNELS = 4
# A smaller product takes less time than the call does.
MIN_LINEAR_WEIGHTS = 2**14
# Explicit attention stores a score for each pair of tokens.
MAX_ATTENTION_TOKENS = 640
# Without AVX-512, oneDNN's products take up to half as long again as MKL's.
USE_ONEDNN_LINEAR = torch.backends.mkldnn.is_available() and bool(
    torch.cpu.get_capabilities().get("avx512_f")
)


class InputGradientKernels(TorchFunctionMode):
    """A context that runs `_KERNELS`. Each returns None for arguments that it does not support."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kernel, kwargs = _KERNELS.get(func), kwargs or {}
        # Only addmm does not take the input first.
        x = args[func is aten.addmm.default] if kernel and args else None
        # A trace must record the standard operators, which have derivatives.
        if kernel and x is not None and x.requires_grad and x.is_cpu and not has_operator_hook():
            result = kernel(*args, **kwargs)
            if result is not None:
                return result
        return func(*args, **kwargs)


def _to_pair(value: Any) -> tuple:
    values = tuple(value) if isinstance(value, list | tuple) else (value,)
    return values * 2 if len(values) == 1 else values


def _are_constant(weight: Tensor, bias: Tensor | None) -> bool:
    """A weight or bias that was computed may come from the image, and then needs a gradient too."""
    return weight.grad_fn is None and (bias is None or bias.grad_fn is None)


def _run_conv2d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor | None:
    is_2d = x.ndim == weight.ndim == 4 and _to_pair(dilation) == (1, 1) and groups == 1
    if not is_2d or isinstance(padding, str) or not _are_constant(weight, bias):
        return None
    is_thin, (stride_y, stride_x) = weight[0].numel() <= MAX_THIN_INPUTS, _to_pair(stride)
    is_strided = stride_y == stride_x > 1 and weight.shape[1] <= MAX_IMAGE_CHANNELS
    if not (is_thin or is_strided):
        return None
    # Detached, or autocast would keep a copy without a gradient and use that for training too.
    bias = None if bias is None else bias.detach()
    function = _ThinConvolution if is_thin else _StridedConvolution
    return function.apply(x, weight.detach(), bias, (stride_y, stride_x), _to_pair(padding))


def _run_convolution(*args: Any) -> Tensor | None:
    x, weight, bias, stride, padding, dilation, transposed, _, groups = args
    return None if transposed else _run_conv2d(x, weight, bias, stride, padding, dilation, groups)


def _run_max_pool2d(
    x: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Tensor | None:
    window = [_to_pair(value) for value in (kernel_size, stride or kernel_size, padding, dilation)]
    is_halving = window == [(2, 2), (2, 2), (0, 0), (1, 1)] and not return_indices
    if not is_halving or x.shape[-2] % 2 or x.shape[-1] % 2:
        return None
    return _HalvingPool.apply(x) if x.is_contiguous(memory_format=torch.channels_last) else None


def _run_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    is_constant = _are_constant(weight, bias) and (bias is None or bias.ndim == 1)
    is_float32 = x.dtype == weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    is_large = x.ndim > 1 and weight.ndim == 2 and weight.numel() >= MIN_LINEAR_WEIGHTS
    is_supported = USE_ONEDNN_LINEAR and is_constant and is_float32 and is_large
    if not is_supported or not (linear := get_onednn_linear()):
        return None
    # Reshaped outside the function, since a view made inside it could not be changed in place.
    return _OneDNNLinear.apply(x.flatten(0, -2), weight, bias, linear).unflatten(0, x.shape[:-1])


def _run_addmm(bias: Tensor, x: Tensor, transposed: Tensor, **factors: float) -> Tensor | None:
    return None if factors else _run_linear(x, transposed.T, bias)


def _run_attention(*args: Any, **options: Any) -> Tensor | None:
    """In bfloat16, PyTorch's fused attention is three times as slow as oneDNN's matrix products."""
    scale = options.pop("scale", None)
    # A mask, dropout, causality or grouped queries.
    has_options = any(isinstance(v, Tensor) or v for v in (*args[3:], *options.values()))
    if has_options or args[0].dtype != torch.bfloat16 or args[1].shape[-2] > MAX_ATTENTION_TOKENS:
        return None
    query, key, value = args[:3]
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    return ((scale * query) @ key.mT).softmax(-1) @ value


class _OneDNNLinear(torch.autograd.Function):
    """PyTorch gives float32 products to MKL, which leaves AVX-512 unused on AMD CPUs."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, linear: Any) -> Tensor:
        ctx.weight, ctx.linear = weight, linear
        return linear(x, weight, bias, "none", [], "")

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.linear(gradient, ctx.weight.T, None, "none", [], ""), *[None] * 3


class _ThinConvolution(torch.autograd.Function):
    """oneDNN pads an image's one or three channels to 16; a matrix product does not."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, stride: tuple, padding: tuple
    ) -> Tensor:
        ctx.weight, ctx.stride, ctx.padding, ctx.size = weight, stride, padding, x.shape[2:]
        return F.conv2d(x, weight, bias, stride, padding)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        count, _, height, width = gradient.shape
        _, channels, rows, columns = ctx.weight.shape
        kernels = ctx.weight.flatten(1).T.to(gradient.dtype).contiguous()
        patches = kernels @ gradient.permute(0, 2, 3, 1).flatten(0, 2).T
        patches = patches.view(channels, rows, columns, count, height, width)
        (stride_y, stride_x), (top, left) = ctx.stride, ctx.padding
        result = torch.zeros(channels, count, ctx.size[0] + 2 * top, ctx.size[1] + 2 * left)
        for row, column in product(range(rows), range(columns)):
            window = result[:, :, row::stride_y, column::stride_x]
            window[:, :, :height, :width] += patches[:, row, column]
        return F.pad(result, (-left, -left, -top, -top)).transpose(0, 1), *[None] * 4


class _StridedConvolution(_ThinConvolution):
    """An ImageNet model's first layer. As channels, the pixels of one stride fill those 16."""

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (stride, _), (top, left), (rows, columns) = ctx.stride, ctx.padding, ctx.weight.shape[2:]
        padded = F.pad(ctx.weight.to(gradient.dtype), (0, -columns % stride, 0, -rows % stride))
        kernels = F.pixel_unshuffle(padded, stride).transpose(0, 1).flip(2, 3)
        patches = F.conv2d(gradient, kernels, padding=[side - 1 for side in kernels.shape[2:]])
        result = F.pixel_shuffle(patches, stride)
        bottom, right = ctx.size[0] + top - result.shape[2], ctx.size[1] + left - result.shape[3]
        return F.pad(result, (-left, right, -top, bottom)), *[None] * 4


class _HalvingPool(torch.autograd.Function):
    """2 x 2 max pooling without indices, which PyTorch is slow to find. The first of a tie wins."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        differences = []
        for axis in (3, 2):
            first, second = _split_even_odd(x, axis)
            differences.append(second - first)
            x = torch.maximum(first, second)
        ctx.save_for_backward(*differences)
        return x

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        for axis, difference in zip((2, 3), reversed(ctx.saved_tensors), strict=True):
            shape = [size * (1 + (index == axis)) for index, size in enumerate(difference.shape)]
            upsampled = torch.empty(
                shape, dtype=difference.dtype, memory_format=torch.channels_last
            )
            first, second = _split_even_odd(upsampled, axis)
            # ReLU's backward pass is the one selection that is vectorized.
            aten.threshold_backward.grad_input(gradient, difference, 0, grad_input=second)
            torch.sub(gradient, second, out=first)
            gradient = upsampled
        return gradient


def _split_even_odd(x: Tensor, axis: int) -> tuple[Tensor, ...]:
    return x.unflatten(axis, (-1, 2)).unbind(axis + 1)


_KERNELS: dict[Any, Any] = {
    F.conv2d: _run_conv2d,
    aten.convolution.default: _run_convolution,
    F.linear: _run_linear,
    aten.addmm.default: _run_addmm,
    F.max_pool2d: _run_max_pool2d,
    F.scaled_dot_product_attention: _run_attention,
}
