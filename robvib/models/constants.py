"""Lists the scalar constants in a forward pass, which are part of a model's hash."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from robvib.models.optimizations import skip_on_error
from robvib.models.tracing.recorder import record_trace


def iter_scalar_constants(module: nn.Module, x: Tensor, class_count: int) -> Iterator[str]:
    """Yield "operator value" for each scalar argument of a pointwise operator in `module(x)`.

    This finds a threshold or a scale wherever the model stores it. The strings enter stored keys.
    """
    with skip_on_error("a trace in the model's hash"):
        for node in record_trace(module, x, class_count).nodes:
            if torch.Tag.pointwise in node.operation.tags:
                yield from (f"{node.name} {a:.6g}" for a in node.args if type(a) in (int, float))
