"""In-place changes that make a copy of a module faster, and almost preserve its outputs."""

from collections import Counter
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_weights

from robvib.nets.layers import hook_layers


def fold_batch_norm(module: nn.Module, x: Tensor) -> None:
    """Merge each batch norm into the convolution before it, found by running `module` on `x`."""
    calls: list[tuple[Any, Any, Any]] = []
    with hook_layers(module, lambda *call: calls.append(call)), torch.no_grad():
        module(x[:2].clone())
    call_counts = Counter(layer for layer, _, _ in calls)
    names = {layer: name for name, layer in module.named_modules()}
    convolutions = {id(output): layer for layer, _, output in calls if type(layer) is nn.Conv2d}
    for norm, inputs, _ in calls:
        if type(norm) is not nn.BatchNorm2d or norm.running_mean is None or not inputs:
            continue
        conv, variance = convolutions.get(id(inputs[0])), norm.running_var
        if (
            conv is not None
            and variance is not None
            and call_counts[conv] == call_counts[norm] == 1
        ):
            norm_values = norm.running_mean, variance, norm.eps, norm.weight, norm.bias
            conv.weight, conv.bias = fuse_conv_bn_weights(conv.weight, conv.bias, *norm_values)
            module.set_submodule(names[norm], nn.Identity())


def convert_to_mixed_precision(module: nn.Module, x: Tensor) -> None:
    """Convert `module` to bfloat16, except the layers that receive the pixels when run on `x`.

    bfloat16 would round away a small change of a pixel, but not its sum over many features.
    """
    layers = [layer for layer in module.modules() if isinstance(layer, nn.Conv2d | nn.Linear)]
    weights = {layer: layer.state_dict() for layer in layers}

    def restore_float32(layer: Any) -> None:
        layer.float().load_state_dict(weights[layer])
        layer.register_forward_hook(lambda _layer, _inputs, output: output.bfloat16())

    def restore_if_input_is_float32(layer: Any, inputs: tuple[Tensor, ...]) -> None:
        if inputs[0].dtype == torch.float32 != layer.weight.dtype:
            restore_float32(layer)

    called_layers: list[nn.Module] = []
    with hook_layers(module, lambda layer, *_: called_layers.append(layer)), torch.no_grad():
        module(x[:1].clone())
    module.bfloat16()
    # Hugging Face's models cast the pixels to the type of this layer's weights.
    restore_float32(next(layer for layer in called_layers if layer in weights))
    with ExitStack() as hooks, torch.no_grad():
        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(restore_if_input_is_float32))
        module(x[:2].clone())
