"""One forward pass as a list of ATen operator calls, which can be replayed on other inputs."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from robvib.models.tracing.tags import DataflowTags, NodeType
from robvib.utils.torch_compat import is_mutating


class ValueId(int):
    """Identifies a tensor in a trace. 0 is the model's input."""


class Node(NamedTuple):
    """One operator call. In `args` and `kwargs`, a `ValueId` replaces each traced tensor."""

    operation: Any
    name: str
    args: tuple
    kwargs: dict[str, Any]
    results: list[ValueId]
    # For a first layer, the index in `args` of the images.
    image_argument: int | None
    node_type: NodeType
    # The storage ids of its inputs and results, which also show writes through a view.
    reads: list[int]
    writes: list[int]


class LogitsCandidate(NamedTuple):
    """A tensor with one value for each image and class, or one logit for two classes."""

    node_index: int
    value_id: ValueId
    values: Tensor
    tags: DataflowTags
    storage: int


# Identifies a candidate across traces: its operator's name, and the number of later candidates from
# that operator. It counts from the end, because earlier nodes may depend on the batch size.
type LogitsKey = tuple[str, int]
OUTPUT: LogitsKey = ("output", 0)


@dataclass
class OperatorTrace:
    """Built by `recorder.record_trace`."""

    nodes: list[Node] = field(default_factory=list)
    # In execution order; `OUTPUT` is last.
    candidates: dict[LogitsKey, LogitsCandidate] = field(default_factory=dict)
    shapes: dict[ValueId, torch.Size] = field(default_factory=dict)
    # The floating-point values that depend on the input.
    variable_ids: set[ValueId] = field(default_factory=lambda: {ValueId(0)})
    # Whether anything but a linear map precedes a first layer.
    has_preprocessing: bool = False
    # Whether Python read a value that can change between calls, and so may have branched on it.
    has_branches: bool = False

    @cached_property
    def _required_nodes(self) -> list[tuple[int, Node]]:
        """Without the `detach` calls by which autograd saves results for its backward pass."""
        used_ids = set(iter_values([[node.args, node.kwargs] for node in self.nodes], ValueId))
        used_ids |= {candidate.value_id for candidate in self.candidates.values()}
        return [
            (index, node)
            for index, node in enumerate(self.nodes)
            if node.name != "detach" or node.results[0] in used_ids
        ]

    @cached_property
    def _expired_ids(self) -> dict[int, list[ValueId]]:
        """For each node index, the values that no later node reads. Candidates never expire."""
        last_uses = {
            value_id: index
            for index, node in self._required_nodes
            for value_id in iter_values([node.args, node.kwargs, node.results], ValueId)
        }
        expired: dict[int, list[ValueId]] = {}
        for value_id in last_uses.keys() - {c.value_id for c in self.candidates.values()}:
            expired.setdefault(last_uses[value_id], []).append(value_id)
        return expired

    def replay(
        self,
        x: Tensor,
        keys: list[LogitsKey],
        run_node: Callable[[Node, list, dict], Any],
        substitutes: Mapping[int, ValueId],
    ) -> list[Tensor]:
        """Return the candidates `keys` for `x`, which must have the recorded input's shape.

        `run_node(node, args, kwargs)` executes each node, except that a node whose index is in
        `substitutes` returns that earlier value.
        """
        requested = [self.candidates[key] for key in keys]
        values, outputs = {ValueId(0): x.clone()}, []

        def resolve_ids(value: Any) -> Any:
            return map_values(value, ValueId, values.__getitem__)

        last_index = max(candidate.node_index for candidate in requested)
        for index, node in self._required_nodes:
            if index > last_index:
                break
            if index in substitutes:
                value = values[substitutes[index]].reshape(self.shapes[node.results[0]])
                result = _skip_node(node, value, resolve_ids(node.args))
            else:
                result = run_node(node, resolve_ids(node.args), resolve_ids(node.kwargs))
            # Without gradients, an RNN kernel omits its last result, the backward workspace.
            values.update(zip(node.results, iter_values(result, Tensor), strict=False))
            # Copied, because a later node may change them in place.
            outputs += [resolve_ids(c.value_id).clone() for c in requested if c.node_index == index]
            for value_id in self._expired_ids.get(index, ()):
                if value_id not in substitutes.values():
                    values.pop(value_id, None)
        return outputs or [resolve_ids(candidate.value_id) for candidate in requested]


def _skip_node(node: Node, value: Tensor, args: list) -> Tensor:
    if node.name == "_softmax":
        # Unlike its input, this is monotonic in the probability that a threshold is compared with.
        return value.log_softmax(args[1])
    return args[0].copy_(value) if is_mutating(node.operation) else value.clone()


def iter_values[T](value: Any, value_type: type[T]) -> Iterator[T]:
    """Yield the instances of `value_type` in nested lists, tuples and dicts."""
    if isinstance(value, value_type):
        yield value
    elif isinstance(value, list | tuple | dict):
        for element in value.values() if isinstance(value, dict) else value:
            yield from iter_values(element, value_type)


def map_values(value: Any, value_type: type, function: Callable[[Any], Any]) -> Any:
    """Apply `function` to nested instances of `value_type`; far faster than `tree_map`."""
    if isinstance(value, value_type):
        return function(value)
    if isinstance(value, list | tuple):
        return [map_values(element, value_type, function) for element in value]
    if isinstance(value, dict):
        return {key: map_values(element, value_type, function) for key, element in value.items()}
    return value
