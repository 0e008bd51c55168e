"""A DataLoader gives each image that its sampler can draw, once and in the data set's order."""

import pytest
import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SubsetRandomSampler,
    TensorDataset,
    WeightedRandomSampler,
)

from helpers.synthetic import make_synthetic_tensors
from robvib.data.torch_data import read_split

X, Y = make_synthetic_tensors(40)
DATASET = TensorDataset(X, Y)
ALL, SUBSET = list(range(40)), list(range(10, 30))
WEIGHTED = WeightedRandomSampler(torch.logspace(-9, 0, 40), 40)


class SubsetReplacementSampler:
    def __iter__(self):
        return iter(torch.randint(10, 30, (5,)))


class StridedSampler(DistributedSampler):
    def __iter__(self):
        return iter(SUBSET[self.rank :: self.num_replicas])


class Stream(IterableDataset):
    def __iter__(self):
        return zip(X, Y, strict=True)


@pytest.mark.parametrize(
    "options, expected_indices",
    [
        ({"batch_size": 16, "sampler": WEIGHTED, "drop_last": True}, ALL),
        ({"sampler": WeightedRandomSampler([0] * 10 + [1] * 20 + [0] * 10, 8)}, SUBSET),
        ({"sampler": RandomSampler(DATASET, replacement=True)}, ALL),
        ({"sampler": RandomSampler(DATASET, num_samples=5)}, ALL),
        ({"batch_size": 16, "sampler": SubsetRandomSampler(SUBSET), "drop_last": True}, SUBSET),
        ({"sampler": DistributedSampler(DATASET, 3, 1, drop_last=True)}, ALL),
        ({"sampler": StridedSampler(DATASET, 3, 1)}, SUBSET),
        ({"sampler": SubsetReplacementSampler()}, SUBSET),
        ({"sampler": iter(SUBSET)}, SUBSET),
        ({"batch_sampler": BatchSampler(SUBSET, 16, drop_last=True)}, SUBSET),
        ({"batch_sampler": BatchSampler(WEIGHTED, 16, drop_last=False)}, ALL),
        ({"batch_sampler": [[3, 1], [1, 2]]}, [1, 2, 3]),
        ({"batch_size": None, "sampler": WEIGHTED}, ALL),
        ({"batch_size": None, "sampler": BatchSampler(WEIGHTED, 16, drop_last=True)}, ALL),
    ],
)
def test_loader_gives_the_population_of_its_sampler(options, expected_indices, tmp_path):
    split, _ = read_split(DataLoader(DATASET, **options), tmp_path)
    assert torch.equal(split.x, X[expected_indices]) and torch.equal(split.y, Y[expected_indices])


def test_drop_last_does_not_truncate_an_iterable_dataset(tmp_path):
    loader = DataLoader(Stream(), 16, drop_last=True)
    assert torch.equal(read_split(loader, tmp_path)[0].x, X)
    assert len(list(loader)) == 2
