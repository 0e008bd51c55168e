"""Disables the TF32 and bfloat16 modes in which PyTorch may run float32 operators."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from robvib.utils.torch_compat import set_onednn_precision, stub_legacy_cudnn_tf32

backends: Any = torch.backends
cudnn, mkldnn = backends.cudnn, backends.mkldnn
# A switch is an object with an `fp32_precision`, which reads as its parent's until it is set.
_PARENTS = [backends, cudnn, mkldnn]
_MATMULS = [backends.cuda.matmul, mkldnn.matmul]
_OPERATORS = [*_MATMULS, cudnn.conv, cudnn.rnn, mkldnn.conv, mkldnn.rnn]


@contextmanager
def use_strict_float32() -> Iterator[None]:
    """Compute float32 in full precision; by default CUDA convolutions keep 10 mantissa bits."""
    parents = _unset_parents()
    operators = {switch: switch.fp32_precision for switch in _OPERATORS}
    # The legacy matmul switch raises on reading unless the new ones are "ieee" or agree with it.
    _update_precisions(dict.fromkeys(_MATMULS, "ieee"))
    legacy_matmul = torch.get_float32_matmul_precision()
    try:
        torch.set_float32_matmul_precision("highest")
        _update_precisions(dict.fromkeys([*_PARENTS, *_OPERATORS], "ieee"))
        with stub_legacy_cudnn_tf32():
            yield
    finally:
        torch.set_float32_matmul_precision(legacy_matmul)
        _unset_parents()
        _update_precisions(operators)
        for switch, precision in parents.items():
            _set_precision(switch, precision)


def _set_precision(switch: Any, precision: str) -> None:
    if switch is mkldnn:
        set_onednn_precision(precision)
    else:
        switch.fp32_precision = precision


def _unset_parents() -> dict[Any, str]:
    """Make every switch read as its own value, and return the parents' previous values."""
    previous = {}
    for switch in _PARENTS:
        previous[switch] = switch.fp32_precision
        _set_precision(switch, "none")
    return previous


def _update_precisions(precisions: dict[Any, str]) -> None:
    """Write only the values that differ, because a written switch stops following its parent."""
    for switch, precision in precisions.items():
        if switch.fp32_precision != precision:
            _set_precision(switch, precision)
