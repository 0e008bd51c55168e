"""Removes a saturating head from a trace, whatever it does to the shape of the logits.

A head such as `sigmoid(logits)[:, :10]` mixes nonlinear operators with slicing, padding and
averaging. Skipping the nonlinear ones alone gives logits in the shape of the model's output.
"""

from collections.abc import Iterator
from typing import NamedTuple

from robvib.models.tracing.tags import STANDARD_NONLINEAR
from robvib.models.tracing.trace import LogitsKey, Node, OperatorTrace, ValueId, iter_values

SATURATING = {"sigmoid", "hardsigmoid", "tanh", "hardtanh", "erf", "exp", "_softmax"}


class _PathCounts(NamedTuple):
    """Maximum counts over all paths from a tensor to the logits candidate."""

    nonlinear_count: int
    layer_count: int


def _is_nonlinear(node: Node) -> bool:
    is_linear_map = "batch_norm" in node.name or "avg_pool" in node.name
    return node.node_type == "nonlinear" and not is_linear_map


def _iter_head_nodes(trace: OperatorTrace, key: LogitsKey) -> Iterator[tuple[int, _PathCounts]]:
    """Yield nonlinear nodes, last first. A head may contain one layer, such as a class mapping."""
    candidate = trace.candidates[key]
    positions = {candidate.storage: _PathCounts(0, 0)}
    for index in range(candidate.node_index, -1, -1):
        node = trace.nodes[index]
        if not (
            successors := [positions[storage] for storage in node.writes if storage in positions]
        ):
            continue
        depth, layer_count = map(max, zip(*successors, strict=True))
        depth += _is_nonlinear(node)
        # A standard activation before a layer belongs to the network.
        is_network = layer_count > 0 and any(
            substring in node.name for substring in STANDARD_NONLINEAR
        )
        layer_count += (node.node_type == "layer") + is_network
        for storage in node.reads:
            previous = positions.get(storage, _PathCounts(0, 0))
            positions[storage] = _PathCounts(max(depth, previous[0]), max(layer_count, previous[1]))
        if _is_nonlinear(node) and layer_count <= 1:
            yield index, _PathCounts(depth, layer_count)


def list_head_depths(trace: OperatorTrace, key: LogitsKey) -> list[int]:
    """Return the numbers of nonlinear nodes that a head before `key` may have, largest first."""
    depths = {
        position.nonlinear_count
        for index, position in _iter_head_nodes(trace, key)
        if trace.nodes[index].name in SATURATING
        or not (position.layer_count or "pool" in trace.nodes[index].name)
    }
    return [depth for depth in sorted(depths, reverse=True) if find_substitutes(trace, key, depth)]


def has_saturating_head(trace: OperatorTrace, key: LogitsKey) -> bool:
    """Return whether an operator in `SATURATING` closely precedes the candidate `key`."""
    return any(trace.nodes[index].name in SATURATING for index, _ in _iter_head_nodes(trace, key))


def find_substitutes(trace: OperatorTrace, key: LogitsKey, depth: int) -> dict[int, ValueId]:
    """Map the index of each nonlinear node within `depth` to its nearest input of the same size.

    A node without such an input, such as a maximum over the classes, still runs.
    """
    head = {i for i, position in _iter_head_nodes(trace, key) if position[0] <= depth}
    ancestors: dict[int, dict[int, ValueId]] = {}
    substitutes = {}
    for index in range(min(head, default=0), max(head, default=-1) + 1):
        node, by_size = trace.nodes[index], dict[int, ValueId]()
        for storage in reversed(node.reads):
            by_size |= ancestors.get(storage, {})
        inputs = [i for i in iter_values(node.args, ValueId) if i in trace.variable_ids]
        by_size |= {trace.shapes[value_id].numel(): value_id for value_id in reversed(inputs)}
        ancestors |= dict.fromkeys(node.writes, {} if node.node_type == "layer" else by_size)
        is_replaceable = index in head and node.results[0] in trace.variable_ids
        if is_replaceable and (size := trace.shapes[node.results[0]].numel()) in by_size:
            substitutes[index] = by_size[size]
    return substitutes
