"""Dataflow tags: facts about how a traced tensor was computed, propagated through each operator."""

from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, Literal

import torch
from torch import Tensor

# ATen operator names, without the trailing underscore of the in-place variants.
MATMUL_OPERATORS = {
    "convolution",
    "_convolution",
    "addmm",
    "mm",
    "bmm",
    "baddbmm",
    "mv",
    "_trilinear",
}
COPIES = {"_to_copy", "clone", "copy", "_unsafe_view"}
# The rounding in `ResizeCrop`. It runs with gradients disabled, but has a backward pass.
QUANTIZE_PIXELS = "quantize_pixels"
# `mul` and `div` are linear only with a constant.
LINEAR = COPIES | {
    *("add", "sub", "rsub", "neg", "mul", "div", "sum", "mean", "cat", "stack", "index"),
    *("index_select", "constant_pad_nd", "upsample_bilinear2d", "upsample_bicubic2d"),
    *("upsample_nearest2d", "_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa"),
    *("roll", "flip", "repeat", "reflection_pad2d"),
    QUANTIZE_PIXELS,
}
# Ensembles average with these. Like linear operators, they preserve a margin's gradient.
AVERAGES = {"_softmax", "_log_softmax", "logsumexp"}
# Substrings of the names of standard nonlinear operators, which do not mask gradients.
STANDARD_NONLINEAR = ("elu", "silu", "softplus", "pool", "_norm", "attention")

type NodeType = Literal["constant", "linear", "layer", "nonlinear"]


@dataclass(frozen=True)
class DataflowTags:
    """`a | b` gives the tags of a tensor that depends on both."""

    depends_on_input: bool = False
    # Created by NumPy or Python, as constants also are.
    is_external: bool = False
    is_after_matmul: bool = False
    is_nonlinear: bool = False
    # Passed through an operator such as `round` or `detach`.
    may_mask_gradients: bool = False
    # Has one row per image, but was computed outside the trace.
    is_untraced: bool = False
    # The rest describe the path since the last layer: the nodes on it that gave a
    # `LogitsCandidate`, and whether a saturating operator or a softmax followed one.
    candidate_nodes: frozenset[int] = frozenset()
    is_saturated: bool = False
    is_probability: bool = False

    def __or__(self, other: DataflowTags) -> DataflowTags:
        return DataflowTags(**{key: value | vars(other)[key] for key, value in vars(self).items()})


def propagate_tags(
    operation: Any,
    name: str,
    inputs: list[tuple[Tensor, DataflowTags]],
    outputs: list[Tensor],
    image_count: int,
    is_first_layer: bool,
) -> tuple[DataflowTags, NodeType]:
    """Return the tags of `outputs` and the node type, for one call of the ATen `operation`."""
    tags = reduce(DataflowTags.__or__, (source for _, source in inputs), DataflowTags())
    if name == "lift_fresh":
        tags = DataflowTags(is_external=True)
    if tags.is_external and not tags.depends_on_input and outputs:
        tags |= DataflowTags(is_untraced=outputs[0].ndim > 1 and len(outputs[0]) == image_count)
    if not (tags.depends_on_input or tags.is_untraced):
        return tags, "constant"
    has_backward = torch.is_grad_enabled() or name == QUANTIZE_PIXELS
    tags |= DataflowTags(may_mask_gradients=name == "detach" or not has_backward)
    if name in MATMUL_OPERATORS:
        return DataflowTags(
            depends_on_input=True,
            is_after_matmul=True,
            is_nonlinear=True,
            may_mask_gradients=tags.may_mask_gradients or tags.is_untraced,
            # A first layer's untraced input is preprocessing, which BPDA can bypass.
            is_untraced=tags.is_untraced and not is_first_layer,
        ), "layer"
    is_variable = [source.depends_on_input for _, source in inputs]
    is_product = (name == "mul" and sum(is_variable) > 1) or (
        name == "div" and any(is_variable[1:])
    )
    is_discrete = bool(outputs) and not outputs[0].is_floating_point()
    if (operation.is_view or name in LINEAR) and not (is_product or is_discrete):
        is_indexed = any(s.depends_on_input and not t.is_floating_point() for t, s in inputs)
        return tags, "nonlinear" if is_indexed else "linear"
    if name in AVERAGES or (name == "log" and tags.is_probability):
        is_probability = name == "_softmax" and bool(tags.candidate_nodes)
        return replace(tags, is_nonlinear=True, is_probability=is_probability), "nonlinear"
    may_mask = not (is_product or any(substring in name for substring in STANDARD_NONLINEAR))
    # In eval mode, batch norm is a linear map of each class's logit.
    is_saturated = bool(tags.candidate_nodes) and "batch_norm" not in name
    tags |= DataflowTags(is_nonlinear=True, may_mask_gradients=may_mask, is_saturated=is_saturated)
    return tags, "nonlinear"
