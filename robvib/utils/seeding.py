"""Random streams that are independent of execution order, interruptions and other workers."""

import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from robvib.utils.files import hash_values
from robvib.utils.tensorfile import decode_json, encode_json


@contextmanager
def fork_seeded_rng(*purpose: object) -> Iterator[None]:
    """Seed PyTorch, NumPy and `random` from a hash of `purpose`, and restore them on exit.

    `purpose` is only a seed: its words need not match the code, and changing them changes results.
    """
    seed = int(hash_values(*purpose)[:8], 16)
    gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    python_state, numpy_state = random.getstate(), np.random.get_state()
    with torch.random.fork_rng(gpus, device_type="cuda"):
        for generator in (torch.default_generator, *torch.cuda.default_generators):
            generator.manual_seed(seed)
        random.seed(seed)
        np.random.seed(seed)
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)


def get_rng_states(device: torch.device) -> dict[str, Tensor]:
    """Return the states of the generators that `fork_seeded_rng` seeds for work on `device`."""
    numpy_state = [np.asarray(field).tolist() for field in np.random.get_state()]
    states = {"rng/cpu": torch.get_rng_state(), "rng/numpy": encode_json(numpy_state)}
    states["rng/python"] = encode_json(random.getstate())
    return states | (
        {"rng/cuda": torch.cuda.get_rng_state(device)} if device.type == "cuda" else {}
    )


def set_rng_states(states: Mapping[str, Tensor], device: torch.device) -> None:
    """Restore the result of `get_rng_states`."""
    torch.set_rng_state(states["rng/cpu"])
    np.random.set_state(tuple(decode_json(states["rng/numpy"])))
    version, python_state, gaussian = decode_json(states["rng/python"])
    random.setstate((version, tuple(python_state), gaussian))
    if device.type == "cuda":
        torch.cuda.set_rng_state(states["rng/cuda"], device)
