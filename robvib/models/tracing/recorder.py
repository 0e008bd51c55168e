"""Builds an `OperatorTrace` by observing PyTorch's dispatcher during one forward pass."""

import itertools
import logging
import weakref
from collections import Counter
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from robvib.models.tracing.tags import COPIES, MATMUL_OPERATORS, DataflowTags, propagate_tags
from robvib.models.tracing.trace import (
    OUTPUT,
    LogitsCandidate,
    Node,
    OperatorTrace,
    ValueId,
    iter_values,
    map_values,
)
from robvib.utils.torch_compat import hook_operators, is_mutating

log = logging.getLogger("robvib")


@torch.enable_grad()
def record_trace(module: nn.Module, x: Tensor, class_count: int) -> OperatorTrace:
    """Trace `module` on a copy of `x`. Tensors of N x `class_count` values become candidates."""
    try:
        # Attention and recurrent layers choose differentiable kernels only if `x` needs them.
        return _Recorder(x.detach().requires_grad_().clone(), class_count).record_module(module)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        log.debug("tracing again with requires_grad=False: %s", error)
        return _Recorder(x.detach().clone(), class_count).record_module(module)


class _ExpiringMap[T](dict[int, T]):
    """Keyed by an id or an address. An entry expires when its owner is freed, before any reuse."""

    def __init__(self) -> None:
        self._references: list[weakref.ref] = []

    def add_entry(self, key: int, value: T, owner: object) -> None:
        self[key] = value
        self._references.append(weakref.ref(owner, lambda _: self.pop(key, None)))


class _Recorder:
    def __init__(self, x: Tensor, class_count: int) -> None:
        self.x, self.class_count, self.trace = x, class_count, OperatorTrace()
        self.candidates: list[LogitsCandidate] = []
        self.has_used_rng = False
        # Strong references to all activations would take gigabytes on a large model.
        self.value_ids, self.storage_ids = _ExpiringMap[ValueId](), _ExpiringMap[int]()
        self.storage_counter = itertools.count()
        self._add_values([x])
        # By storage, so that a write through a view applies to the whole tensor.
        self.storage_tags = {self._get_storage_id(x): DataflowTags(depends_on_input=True)}
        # The ids of views that block gradients. Other views of the same storage do not.
        self.detached_views = _ExpiringMap[None]()

    def record_module(self, module: nn.Module) -> OperatorTrace:
        # TorchScript's optimizer would fuse some operators after the first few calls.
        with torch.jit.optimized_execution(False), hook_operators(self._record_call):
            outputs = module(self.x)
        trace = self.trace
        names = [trace.nodes[candidate.node_index].name for candidate in self.candidates]
        remaining_counts = Counter(names)
        for name, candidate in zip(names, self.candidates, strict=True):
            remaining_counts[name] -= 1
            trace.candidates[name, remaining_counts[name]] = candidate
        value_id, tags = self._replace_tensors(outputs), self._get_tags(outputs)
        trace.candidates[OUTPUT] = LogitsCandidate(
            len(trace.nodes) - 1, value_id, outputs.detach(), tags, self._get_storage_id(outputs)
        )
        return trace

    def _record_call(self, operation: Any, args: tuple, kwargs: dict, result: Any) -> None:
        trace, name = self.trace, operation.overloadpacket.__name__.removesuffix("_")
        inputs, outputs = [*iter_values([args, kwargs], Tensor)], [*iter_values(result, Tensor)]
        reads, writes = ([*map(self._get_storage_id, group)] for group in (inputs, outputs))
        image_argument = self._find_image_argument(args) if name in MATMUL_OPERATORS else None
        tagged_inputs = [(tensor, self._get_tags(tensor)) for tensor in inputs]
        tags, node_type = propagate_tags(
            operation, name, tagged_inputs, outputs, len(self.x), image_argument is not None
        )
        self.has_used_rng |= torch.Tag.nondeterministic_seeded in operation.tags
        # Reading a constant is not a branch; torchvision's Normalize checks its std on every call.
        if name in ("_local_scalar_dense", "nonzero"):
            trace.has_branches |= tags.depends_on_input or tags.is_untraced or self.has_used_rng
        # Views of weights and writes to buffers stay outside the trace.
        reads_weight = bool(inputs) and id(inputs[0]) not in self.value_ids
        if not (reads_weight and (operation.is_view or is_mutating(operation))):
            index = len(trace.nodes)
            arguments = self._replace_tensors(args), self._replace_tensors(kwargs)
            ids = self._add_values(outputs)
            if outputs and self._is_candidate(operation, name, inputs, outputs[0], tags):
                tags = replace(tags, candidate_nodes=tags.candidate_nodes | {index})
                values = outputs[0].detach().clone()
                self.candidates.append(LogitsCandidate(index, ids[0], values, tags, writes[0]))
            if tags.depends_on_input:
                pairs = zip(ids, outputs, strict=True)
                trace.variable_ids |= {i for i, tensor in pairs if tensor.is_floating_point()}
            node = Node(operation, name, *arguments, ids, image_argument, node_type, reads, writes)
            trace.nodes.append(node)
        if operation.is_view and reads[0] in self.storage_tags:
            for view in outputs if tags.may_mask_gradients else ():
                self.detached_views.add_entry(id(view), None, view)
            tags = replace(tags, may_mask_gradients=self.storage_tags[reads[0]].may_mask_gradients)
        self.storage_tags.update(dict.fromkeys(writes, tags))

    def _add_values(self, tensors: list[Tensor]) -> list[ValueId]:
        ids = [ValueId(len(self.trace.shapes) + offset) for offset in range(len(tensors))]
        for value_id, tensor in zip(ids, tensors, strict=True):
            self.trace.shapes[value_id] = tensor.shape
            self.value_ids.add_entry(id(tensor), value_id, tensor)
        return ids

    def _get_storage_id(self, tensor: Tensor) -> int:
        # Sparse and oneDNN tensors have no storage, and empty ones have no address.
        has_storage = tensor.layout == torch.strided and tensor.numel()
        owner = tensor.untyped_storage() if has_storage else tensor
        address = owner.data_ptr() if has_storage else id(owner)
        if address not in self.storage_ids:
            self.storage_ids.add_entry(address, next(self.storage_counter), owner)
        return self.storage_ids[address]

    def _get_tags(self, tensor: Tensor) -> DataflowTags:
        tags = self.storage_tags.get(self._get_storage_id(tensor), DataflowTags())
        return replace(tags, may_mask_gradients=True) if id(tensor) in self.detached_views else tags

    def _replace_tensors(self, value: Any) -> Any:
        return map_values(value, Tensor, lambda tensor: self.value_ids.get(id(tensor), tensor))

    def _find_image_argument(self, args: tuple) -> int | None:
        """Return the index of a layer's argument that holds the images, and note preprocessing."""
        for index, value in enumerate(args):
            if isinstance(value, Tensor) and value.ndim > 1 and len(value) == len(self.x):
                tags = self._get_tags(value)
                is_resized = value.ndim == 4 and value.shape[1] == self.x.shape[1]
                is_input = (tags.depends_on_input or tags.is_external) and not tags.is_after_matmul
                if is_input and (is_resized or value.numel() == self.x.numel()):
                    self.trace.has_preprocessing |= (
                        tags.is_nonlinear or tags.may_mask_gradients or tags.is_untraced
                    )
                    return index
        return None

    def _is_candidate(
        self, operation: Any, name: str, inputs: list[Tensor], output: Tensor, tags: DataflowTags
    ) -> bool:
        count, is_view = len(self.x), operation.is_view
        is_variable = tags.depends_on_input and output.is_floating_point()
        if not (is_variable and output.shape[:1] == (count,)):
            return False
        can_be_single_logit = self.class_count == 2 and (
            bool(tags.candidate_nodes) or (tags.is_after_matmul and not is_view)
        )
        if output.numel() not in (count * self.class_count, count * can_be_single_logit):
            return False
        # Whether a copy is made depends on the precision and the memory layout.
        is_copy = (is_view or name in COPIES) and output.numel() == inputs[0].numel()
        return not (is_copy and tags.candidate_nodes) and name != "detach"
