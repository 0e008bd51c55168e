"""The memory that a training step needs, counted in the same way on every device."""

import weakref
from collections.abc import Callable, Iterable
from contextlib import nullcontext

from torch import Tensor

from robvib.utils.torch_compat import hook_operators


def measure_peak_bytes(step: Callable[[], object], existing: Iterable[Tensor]) -> int:
    """Call `step`, and return the peak bytes of `existing` and the tensors that it creates.

    Returns 0 if this PyTorch cannot hook operators.
    """
    sizes: dict[int, int] = {}
    peak = 0

    def track_storages(value: object) -> None:
        nonlocal peak
        if isinstance(value, tuple | list):
            for element in value:
                track_storages(element)
        elif isinstance(value, Tensor) and id(storage := value.untyped_storage()) not in sizes:
            sizes[id(storage)] = storage.nbytes()
            weakref.finalize(storage, sizes.pop, id(storage))
            peak = max(peak, sum(sizes.values()))

    try:
        tracking = hook_operators(lambda _operator, _args, _kwargs, result: track_storages(result))
        track_storages(list(existing))
    except NotImplementedError:
        tracking = nullcontext()
    with tracking:
        step()
    return peak
