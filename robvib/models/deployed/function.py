"""Calls a deployed function in batches of a size that it accepts, and counts the queries."""

import re
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor, nn

from robvib.models.batch_size import pad_batch
from robvib.models.deployed.outputs import (
    OutputFormat,
    convert_to_logits,
    detect_format,
    extract_array,
)
from robvib.utils.errors import QueryFailed, RobvibError, format_error
from robvib.utils.passes import PASS_COUNTS, QUERIES, check_query_limit

# The length of Square Attack in AutoAttack.
DEFAULT_MAX_QUERIES = 5000
# No runtime is built for exactly this batch size, so one that accepts it accepts a range.
TEST_BATCH_SIZE = 3
MAX_BATCH_SIZE = 512
COMMON_FIXED_BATCH_SIZES = (1, 2, 4, 8, 16, 32, 64, 128, 256)


@dataclass(frozen=True)
class Deployment:
    """A function from a float32 (N, C, H, W) array to scores or labels, and its options."""

    function: Callable[[np.ndarray], Any]
    # A PyTorch model that takes the same inputs, and supplies the gradients.
    surrogate: nn.Module | None = None
    # The user's identifier of the function's weights; None if stored results must not be reused.
    version: str | None = None
    # For each image, on average, in one search.
    max_queries: int = DEFAULT_MAX_QUERIES
    # Replaces a missing `version`, for the duration of one command.
    instance_id: str = field(default_factory=lambda: uuid.uuid4().hex)


class DeployedFunction(nn.Module):
    """Maps images to logits through `deployment.function`. The surrogate is not a submodule."""

    def __init__(self, deployment: Deployment) -> None:
        super().__init__()
        self.deployment, self.training = deployment, False
        # One for each label. `set_classes` replaces them.
        self.class_names: Sequence[str] = ()
        # These are detected in the first call.
        self.output_format: OutputFormat | None = None
        self.min_batch_size, self.max_batch_size = 1, MAX_BATCH_SIZE
        self._largest_batch_size = 0

    def set_classes(self, class_count: int, names: Sequence[str] | None = None) -> None:
        """Declare at least `class_count` classes. Those without `names` are called by index."""
        names = names or self.class_names
        self.class_names = [*names, *map(str, range(len(names), class_count))]
        self.output_format = None

    def forward(self, x: Tensor) -> Tensor:
        if not self._largest_batch_size:
            self._detect_batch_size(x)
        arrays, start = [], 0
        while start < len(x):
            batch = x[start : start + self.max_batch_size]
            try:
                arrays.append(self._call(pad_batch(batch, self.min_batch_size))[: len(batch)])
                start += len(batch)
            except QueryFailed:
                # A runtime may have a largest batch size, or too little memory.
                if len(batch) <= self._largest_batch_size:
                    raise
                self.max_batch_size = max(self._largest_batch_size, len(batch) // 2)
        array = np.concatenate(arrays)
        self.output_format = self.output_format or detect_format(array, self.class_names)
        return convert_to_logits(array, self.output_format, self.class_names).to(x.device)

    def _call(self, x: Tensor) -> np.ndarray:
        check_query_limit(len(x))
        # A copy, since the function may write to it.
        images = np.array(x.numpy(force=True), np.float32, order="C")
        try:
            outputs = self.deployment.function(images)
        except Exception as error:
            raise QueryFailed(
                f"the function fails on a float32 NumPy array of shape {tuple(x.shape)}: "
                f"{format_error(error)}"
            ) from error
        PASS_COUNTS[QUERIES] += len(x)
        array = extract_array(outputs, len(x))
        self._largest_batch_size = max(self._largest_batch_size, len(x))
        return array

    def _detect_batch_size(self, x: Tensor) -> None:
        """If the function accepts only one batch size, make that the smallest and the largest."""
        try:
            self._call(pad_batch(x[:1], TEST_BATCH_SIZE))
        except QueryFailed as error:
            # A runtime's message usually states the size that it expects.
            stated_sizes = map(int, re.findall(r"\d+", str(error.__cause__)))
            for size in sorted({*COMMON_FIXED_BATCH_SIZES, *stated_sizes}):
                if 0 < size <= MAX_BATCH_SIZE and self._accepts_batch(pad_batch(x[:1], size)):
                    self.min_batch_size = self.max_batch_size = size
                    return
            raise

    def _accepts_batch(self, x: Tensor) -> bool:
        try:
            self._call(x)
        except RobvibError:
            return False
        return True


def find_deployed_function(module: object) -> DeployedFunction | None:
    """Return the function inside `module`, whose other layers preprocess or reorder classes."""
    layers = module.modules() if isinstance(module, nn.Module) else ()
    return next((layer for layer in layers if isinstance(layer, DeployedFunction)), None)
