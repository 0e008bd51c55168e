"""The range of a model's output over all inputs, by interval arithmetic on its trace."""

import logging
import math
from typing import Any

from torch import Tensor, nn

from robvib.models.tracing.recorder import record_trace
from robvib.models.tracing.tags import COPIES, MATMUL_OPERATORS
from robvib.models.tracing.trace import OUTPUT, Node, ValueId

log = logging.getLogger("robvib")
# The lower and upper bound; None where they are unknown.
Bounds = tuple[float, float] | None

UNBOUNDED = (-math.inf, math.inf)
FIXED_BOUNDS = {
    **dict.fromkeys(MATMUL_OPERATORS, UNBOUNDED),
    **dict.fromkeys(("sigmoid", "hardsigmoid", "_softmax"), (0.0, 1.0)),
    **dict.fromkeys(("gt", "ge", "lt", "le"), (0.0, 1.0)),
    **dict.fromkeys(("tanh", "erf", "sign"), (-1.0, 1.0)),
    **dict.fromkeys(("_log_softmax", "log_sigmoid_forward"), (-math.inf, 0.0)),
}
# Their results lie among their first argument's values.
RANGE_PRESERVING_OPERATORS = COPIES | {
    "mean",
    "amax",
    "amin",
    "max",
    "min",
    "index",
    "index_select",
    "cat",
    "stack",
}


def compute_output_bounds(module: nn.Module, x: Tensor) -> Bounds:
    """Return bounds on every output value of `module`, which is traced on the batch `x`."""
    try:
        trace = record_trace(module, x, 2)
    except RuntimeError as error:  # Such as tensors in a layout that has no storage.
        log.debug("the output bounds are unknown: %s", error)
        return None
    value_bounds: dict[ValueId, Bounds] = {}

    def get_bounds(value: Any) -> Bounds:
        if isinstance(value, ValueId):
            return value_bounds.get(value)
        if isinstance(value, Tensor) and value.numel():
            return float(value.min()), float(value.max())
        if isinstance(value, list):
            elements = [bounds for bounds in map(get_bounds, value) if bounds]
            return (
                _enclose(*sum(elements, ())) if elements and len(elements) == len(value) else None
            )
        return (value, value) if isinstance(value, int | float) else None

    for node in trace.nodes:
        inputs = [] if node.name in FIXED_BOUNDS else [get_bounds(value) for value in node.args[:3]]
        value_bounds |= dict.fromkeys(node.results, _propagate_bounds(node, *inputs))
    return get_bounds(trace.candidates[OUTPUT].value_id)


def _enclose(*values: float) -> Bounds:
    return min(values), max(values)


def _propagate_bounds(
    node: Node, first: Bounds = None, second: Bounds = None, third: Bounds = None
) -> Bounds:
    """Return the bounds of the results of `node` from those of its first three arguments."""
    name = node.name
    if name in FIXED_BOUNDS or "batch_norm" in name:
        return FIXED_BOUNDS.get(name, UNBOUNDED)
    if first is None or name == "copy":
        return None
    if node.kwargs.get("alpha", 1) != 1 or node.kwargs.get("rounding_mode"):
        return None
    low, high = first
    if node.operation.is_view or name in RANGE_PRESERVING_OPERATORS or "pool" in name:
        return first
    match name, second:
        case "sum", _ if first == UNBOUNDED:
            return first
        case "neg", _:
            return -high, -low
        case "exp", _:
            return 0.0, math.exp(high) if high < 700 else math.inf
        case "reciprocal", _ if low > 0:
            return 1 / high, 1 / low
        case "clamp" | "hardtanh", _:
            floor, ceiling = (second or UNBOUNDED)[0], (third or UNBOUNDED)[1]
            return _enclose(*(min(max(value, floor), ceiling) for value in first))
        case "add", (other_low, other_high):
            return low + other_low, high + other_high
        case "sub", (other_low, other_high):
            return low - other_high, high - other_low
        case "rsub", (other_low, other_high):
            return other_low - high, other_high - low
        case "mul", (other_low, other_high):
            return _enclose(
                *(a * b if a and b else 0.0 for a in first for b in (other_low, other_high))
            )
        case "div", (other_low, other_high) if other_low > 0 and math.isfinite(other_high):
            return _enclose(*(a / b for a in first for b in (other_low, other_high)))
    return None
