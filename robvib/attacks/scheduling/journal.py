"""Makes a search resumable, without any code in the schedulers.

A search is deterministic given its seed, and it runs the model only inside *operations*, such as
one batch of descents. To resume, the search runs again from its start, and takes the outputs of
each finished operation from the journal.

Images are too large to store for each operation, and no decision outside an operation depends on
them. So a replayed operation returns zeros in their place, and only the latest value of each
*tracked* image tensor is stored. A replay skips the writes that this value already includes.
"""

import random
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from robvib.utils.passes import get_pass_count
from robvib.utils.seeding import fork_seeded_rng
from robvib.utils.stopping import mark_progress

IMAGE_NDIM = 4


class Journal:
    """The operations of one search. `saved_state` is the `state_dict` of an interrupted one."""

    def __init__(self, saved_state: Mapping[str, Tensor] | None = None) -> None:
        # The model passes of all operations so far, replayed ones included.
        self.pass_count = 0
        # For each operation: its pass count, and its outputs with images reduced to their shape.
        self._entries: list[list[Tensor]] = []
        self._operation_count = self._tracked_count = self._write_count = 0
        self._tracked = WeakValueDictionary[int, Tensor]()
        # Keeps the tracked tensors of the running operation alive while an exception unwinds.
        self._live_images: dict[int, Tensor] = {}
        self._saved_images: dict[int, Tensor] = {}
        self._frozen_state: dict[str, Tensor] | None = None
        self._saved_write_count = 0
        if saved_state:
            self._load_state_dict(saved_state)

    @property
    def is_replaying(self) -> bool:
        return self._operation_count < len(self._entries)

    def run_operation(
        self, compute: Callable[[], Sequence[Tensor]], device: torch.device
    ) -> Sequence[Tensor]:
        """Return the outputs of `compute`, on `device`. It must not change the search's state."""
        # Its own seed makes the random numbers after an operation independent of whether it ran.
        seed = random.getrandbits(64)
        if self.is_replaying:
            passes, *stored = self._entries[self._operation_count]
            outputs: Sequence[Tensor] = [_restore_output(each, device) for each in stored]
        else:
            self._saved_images = {}
            self._live_images.clear()
            self._live_images.update(self._tracked)
            start_pass_count = get_pass_count()
            with fork_seeded_rng(seed):
                outputs = compute()
            passes = torch.tensor(get_pass_count() - start_pass_count)
            self._entries.append([passes, *map(_reduce_output, outputs)])
            mark_progress()
        self._operation_count += 1
        self.pass_count += int(passes)
        return outputs

    def track_images(self, images: Tensor) -> Tensor:
        """Return a tracked copy of `images`, which only `write_images` may change."""
        index = self._tracked_count
        tracked = self._saved_images.get(index, images).to(images.device, copy=True)
        self._tracked[index] = self._live_images[index] = tracked
        self._tracked_count += 1
        return tracked

    def write_images(self, tracked: Tensor, indices: Tensor, images: Tensor) -> None:
        """Set `tracked[indices]`, where `tracked` is from `track_images`."""
        self._write_count += 1
        if self._write_count > self._saved_write_count:
            tracked[indices] = images

    def freeze(self) -> None:
        """Exclude all later operations and changes from `state_dict`."""
        self._frozen_state = self.state_dict()

    def state_dict(self) -> dict[str, Tensor]:
        """Return contiguous CPU tensors that resume after the last finished operation."""
        if self._frozen_state is not None:
            return self._frozen_state
        images = self._saved_images | self._live_images
        tensors = {f"images.{index}": tensor for index, tensor in images.items()}
        for index, entry in enumerate(self._entries):
            tensors |= {f"operation.{index}.{i}": tensor for i, tensor in enumerate(entry)}
        tensors["write_count"] = torch.tensor(max(self._write_count, self._saved_write_count))
        return {name: tensor.to("cpu", copy=True).contiguous() for name, tensor in tensors.items()}

    def _load_state_dict(self, tensors: Mapping[str, Tensor]) -> None:
        entries = defaultdict[int, dict[int, Tensor]](dict)
        for name, tensor in tensors.items():
            match name.split("."):
                case ["images", index]:
                    self._saved_images[int(index)] = tensor
                case ["operation", index, position]:
                    entries[int(index)][int(position)] = tensor
        self._entries = [[entry[i] for i in sorted(entry)] for _, entry in sorted(entries.items())]
        self._saved_write_count = int(tensors["write_count"])


def _reduce_output(output: Tensor) -> Tensor:
    """An empty tensor with one more dimension stores the shape of images."""
    return output.new_empty(0, *output.shape) if output.ndim == IMAGE_NDIM else output.clone()


def _restore_output(stored: Tensor, device: torch.device) -> Tensor:
    if stored.ndim > IMAGE_NDIM:
        return stored.new_zeros(stored.shape[1:], device=device)
    return stored.to(device, copy=True)
