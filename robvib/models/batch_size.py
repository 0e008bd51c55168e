"""Runs a model that was exported for a limited range of batch sizes on batches of any size."""

import sys
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, fx, nn

from robvib.utils.torch_compat import map_tree

_batch_size_limit = ContextVar("batch_size_limit", default=sys.maxsize)


def limit_batch_size(limit: int | None) -> AbstractContextManager:
    """Return a context in which no `BatchedModel` has a `batch_size` above `limit`."""
    return _batch_size_limit.set(int(limit or sys.maxsize))


def get_batch_size_limit() -> int:
    return _batch_size_limit.get()


def pad_batch(x: Tensor, size: int) -> Tensor:
    """Return `x` with copies of its first image appended, up to `size` images."""
    if len(x) >= size:
        return x
    return torch.cat([x, x[:1].detach().expand(size - len(x), -1, -1, -1)])


class BatchSizeAdapter(nn.Module):
    def __init__(self, model: nn.Module, min_size: int, max_size: int) -> None:
        super().__init__()
        self.model, self.min_size, self.max_size = model, min_size, max_size

    def forward(self, x: Tensor) -> Any:
        def concatenate(*values: Any) -> Any:
            is_batched = isinstance(values[0], Tensor) and values[0].ndim
            return torch.cat(values)[: len(x)] if is_batched else values[0]

        outputs = [self.model(pad_batch(batch, self.min_size)) for batch in x.split(self.max_size)]
        return map_tree(concatenate, *outputs)


def adapt_batch_size(model: nn.Module) -> nn.Module:
    """Return `model`, in an adapter if a `torch.export` program in it limits the batch size."""
    if any(isinstance(layer, BatchSizeAdapter) for layer in model.modules()):
        return model
    for program in (layer for layer in model.modules() if isinstance(layer, fx.GraphModule)):
        for node in program.graph.find_nodes(op="placeholder")[:1]:
            # Only torch.export leaves an example; its sizes are symbols where they may vary.
            if not isinstance(example := node.meta.get("val"), Tensor):
                continue
            size: Any = example.shape[0]
            if isinstance(size, int):
                return BatchSizeAdapter(model, size, size)
            limits = getattr(program, "range_constraints", {}).get(size.node.expr)
            # A lower limit of 2 is torch.export's default, which it does not enforce.
            if limits and (limits.lower > 2 or limits.upper < sys.maxsize):
                max_size = int(min(limits.upper, sys.maxsize))
                return BatchSizeAdapter(model, int(limits.lower), max_size)
    return model
