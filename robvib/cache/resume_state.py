"""The saved state of a computation that was stopped before its result could be cached."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from torch import Tensor

from robvib.cache.external_inputs import InputStates, has_unchanged_inputs
from robvib.utils.errors import RobvibError
from robvib.utils.passes import ResourceUsage
from robvib.utils.tensorfile import compute_checksum, read_tensors, write_tensors

log = logging.getLogger("robvib")


@dataclass
class ResumeState:
    """The computation reads `saved_tensors` and sets `get_tensors`. The cache does the rest."""

    saved_tensors: dict[str, Tensor] = field(default_factory=dict)
    get_tensors: Callable[[], dict[str, Tensor]] = dict
    # The usage and the external inputs of the earlier attempts.
    saved_usage: ResourceUsage = field(default_factory=ResourceUsage)
    saved_inputs: InputStates = field(default_factory=dict)
    # The usage so far, including `saved_usage`.
    get_usage: Callable[[], ResourceUsage] = ResourceUsage

    def load(self, path: Path) -> None:
        """Read the state at `path`, unless it is missing or damaged, or its inputs have changed."""
        try:
            tensors, header = read_tensors(path)
            is_intact = header["checksum"] == compute_checksum(tensors, header)
        except (RobvibError, KeyError, ValueError) as error:
            log.debug("no state to resume from: %s", error)
            return
        if is_intact and has_unchanged_inputs(header["inputs"]):
            self.saved_tensors, self.saved_inputs = tensors, header["inputs"]
            self.saved_usage = ResourceUsage(header["cost"])

    def save(self, path: Path, inputs: InputStates | None) -> None:
        """Write the current state to `path`, if there is one and `inputs` could be tracked."""
        if inputs is not None and (tensors := self.get_tensors()):
            header = {"cost": self.get_usage(), "inputs": inputs}
            write_tensors(path, tensors, header | {"checksum": compute_checksum(tensors, header)})
