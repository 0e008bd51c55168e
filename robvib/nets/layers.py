"""Inspects a module's layers in execution order."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from robvib.nets.backbones import Shape


@contextmanager
def hook_layers(module: nn.Module, hook: Callable[[nn.Module, Any, Any], None]) -> Iterator[None]:
    """Call `hook(layer, inputs, output)` after each layer. TorchScript has no hooks."""
    with ExitStack() as hooks:
        for layer in module.modules():
            if isinstance(layer, torch.jit.ScriptModule):
                continue
            # A hook on `nn.Sequential` is redundant, and stops it from being split into stages.
            if type(layer).forward is not nn.Sequential.forward:
                hooks.enter_context(layer.register_forward_hook(hook))
        yield


def get_device(module: nn.Module) -> torch.device:
    tensors = (*module.parameters(), *module.buffers())
    return tensors[0].device if tensors else torch.device("cpu")


def list_weight_layers(module: nn.Module, shape: Shape) -> list[str]:
    """Return the names of the convolutions and linear layers that run on an image of `shape`."""
    names = {layer: name for name, layer in module.named_modules()}
    executed: list[nn.Module] = []
    was_training = module.training
    with hook_layers(module, lambda layer, *_: executed.append(layer)), torch.no_grad():
        module.eval()(torch.zeros(2, *shape, device=get_device(module)))
    module.train(was_training)
    layers = dict.fromkeys(executed)
    return [names[layer] for layer in layers if isinstance(layer, nn.Conv2d | nn.Linear)]
