"""The images that a `DataLoader` samples from, which one epoch of it may not cover."""

import copy
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from torch.utils import data as torch_data

DEFAULT_BATCH_SIZE = 32
# A uniform sampler misses an index with probability exp(-25) in this many draws per index.
DRAWS_PER_INDEX = 25


def make_sequential_loader(loader: torch_data.DataLoader) -> torch_data.DataLoader:
    """A loader that yields each image of `loader`'s population once, in the data set's order."""
    # A copy keeps a subclass's own behaviour; a loader refuses a new sampler by assignment.
    sequential = copy.copy(loader)
    vars(sequential).update(drop_last=False, persistent_workers=False, in_order=True)
    if isinstance(loader.dataset, torch_data.IterableDataset):
        return sequential
    attribute = "sampler" if loader.batch_sampler is None else "batch_sampler"
    sampler = getattr(loader, attribute)
    indices = sorted(_get_population(sampler))
    # With batch_size=None, the sampler's items may be single indices or whole batches.
    is_batched = attribute == "batch_sampler" or np.ndim(next(iter(sampler), 0)) > 0
    batch_size = loader.batch_size or DEFAULT_BATCH_SIZE
    batches = torch_data.BatchSampler(indices, batch_size, drop_last=False)
    vars(sequential)[attribute] = batches if is_batched else indices
    return sequential


def list_loader_indices(loader: torch_data.DataLoader) -> np.ndarray | None:
    """The indices that a result of `make_sequential_loader` reads, or None if it reads a stream."""
    if isinstance(loader.dataset, torch_data.IterableDataset):
        return None
    sampler: Any = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    return np.concatenate([np.ravel(item) for item in sampler])


def _get_population(sampler: Any) -> Iterable[int]:
    """Every index that `sampler` can yield, in any epoch and on any rank."""
    # Compared by method, since a subclass that overrides it may index something else.
    match getattr(type(sampler), "__iter__", None):
        case torch_data.BatchSampler.__iter__:
            return _get_population(sampler.sampler)
        case torch_data.RandomSampler.__iter__:
            return range(len(sampler.data_source))
        case torch_data.DistributedSampler.__iter__:
            return range(len(sampler.dataset))
        case torch_data.WeightedRandomSampler.__iter__:
            return sampler.weights.nonzero().flatten().tolist()
    return {index for shard in _iterate_shards(sampler) for index in _draw_until_saturated(shard)}


def _iterate_shards(sampler: Any) -> Iterator[Any]:
    """Other libraries' distributed samplers, such as timm's, copy torch's attribute names."""
    if not {"rank", "num_replicas"} <= getattr(sampler, "__dict__", {}).keys():
        yield sampler
        return
    for rank in range(sampler.num_replicas):
        shard = copy.copy(sampler)
        shard.rank = rank
        yield shard


def _draw_until_saturated(sampler: Iterable[Any]) -> set[int]:
    """The union of epochs, until `DRAWS_PER_INDEX` draws per known index add no new one."""
    population: set[int] = set()
    stale_draw_count = 0
    while stale_draw_count <= DRAWS_PER_INDEX * len(population):
        epoch = [int(index) for item in sampler for index in np.ravel(item)]
        if not epoch:
            break
        stale_draw_count = stale_draw_count + len(epoch) if population.issuperset(epoch) else 0
        population.update(epoch)
    return population
