"""`BatchedModel` pads its batches and shrinks them when memory runs out."""

import torch
from torch import nn

from helpers.synthetic import (
    Wrapped,
    build_linear_model,
    make_synthetic_tensors,
)
from robvib.models.batched import BatchedModel


def test_padding_limits_distinct_batch_sizes():
    """The kernel libraries keep a plan for each size, so memory would grow with the test set."""
    sizes, (x, _) = set(), make_synthetic_tensors(512)
    batched_model = BatchedModel(
        Wrapped(build_linear_model(), lambda x: sizes.add(len(x)) or x), x[:2]
    )
    for count in range(1, 513):
        torch.testing.assert_close(batched_model(x[:count]), build_linear_model()(x[:count]))
    assert len(sizes) < 60


def test_batch_size_is_halved_when_out_of_memory():
    def check_size(indices):
        if len(indices) > 40:
            raise torch.OutOfMemoryError
        return indices

    batched_model = BatchedModel(build_linear_model(), make_synthetic_tensors(4)[0])
    assert batched_model.map_batches(check_size, torch.arange(300)).tolist() == list(range(300))
    assert batched_model.batch_size == 32


def test_batch_size_is_limited_by_the_total_size_of_activations():
    x = make_synthetic_tensors(2, shape=(1, 128, 128))[0]
    sizes = [
        BatchedModel(nn.Sequential(*[nn.Identity()] * depth, nn.Flatten()), x).batch_size
        for depth in (1, 200, 2000)
    ]
    assert sizes == [256, 32, 8]
