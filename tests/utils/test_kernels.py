"""The custom CPU kernels give PyTorch's outputs and input gradients."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from robvib.training.objective import build_cross_entropy_fn, compute_input_gradient
from robvib.utils.kernels import InputGradientKernels


@pytest.fixture(autouse=True)
def enable_onednn_linear(monkeypatch):
    monkeypatch.setattr("robvib.utils.kernels.USE_ONEDNN_LINEAR", True)


def compute_result_and_gradient(function, x):
    x = x.clone().requires_grad_()
    result = function(x)
    weights = torch.randn(result.shape, generator=torch.Generator().manual_seed(0))
    return result, torch.autograd.grad((result * weights).sum(), x)[0]


@pytest.mark.parametrize("seed", range(12))
def test_thin_convolution_matches_pytorch(seed):
    torch.manual_seed(seed)
    channels, kernel = [(1, (5, 5)), (3, (3, 3)), (2, (1, 4))][seed % 3]
    stride = (1 + seed // 4, 1 + seed // 6)
    layer = nn.Conv2d(channels, 7, kernel, stride, (seed % 4, seed % 2), bias=seed < 6)
    x = torch.rand(3, channels, 9, 11)
    expected = compute_result_and_gradient(layer, x)
    with InputGradientKernels():
        actual = compute_result_and_gradient(layer, x)
    assert type(actual[0].grad_fn) is not type(expected[0].grad_fn)
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize(
    ("kernel", "stride", "padding"),
    [(7, 2, 3), (7, 2, 0), (4, 4, 0), (11, 4, 2), ((5, 3), 3, (0, 1)), (4, 5, 1)],
)
def test_strided_convolution_matches_pytorch(kernel, stride, padding):
    torch.manual_seed(0)
    layer, x = nn.Conv2d(3, 7, kernel, stride, padding), torch.rand(2, 3, 18, 21)
    expected = compute_result_and_gradient(layer, x)
    with InputGradientKernels():
        actual = compute_result_and_gradient(layer, x)
    assert "Strided" in actual[0].grad_fn.name()
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("side", "window", "is_replaced"),
    [(8, (2,), True), (8, ((2, 2), 2), True), (7, (2,), False), (8, (2, 1), False)],
)
def test_max_pooling_matches_pytorch_with_ties(dtype, side, window, is_replaced):
    x = torch.randint(3, (4, 5, side, 6)).to(dtype, memory_format=torch.channels_last)
    expected = compute_result_and_gradient(lambda x: F.max_pool2d(x, *window), x)
    with InputGradientKernels():
        actual = compute_result_and_gradient(lambda x: F.max_pool2d(x, *window), x)
    assert (type(actual[0].grad_fn) is not type(expected[0].grad_fn)) == is_replaced
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_first_layer_gets_weight_gradients_after_training_attack():
    net = nn.Sequential(nn.Conv2d(1, 4, 3), nn.Flatten(), nn.Linear(16, 2))
    x, y = torch.rand(6, 1, 4, 4), torch.arange(6) % 2
    with torch.autocast("cpu", torch.bfloat16):
        compute_input_gradient(net, build_cross_entropy_fn(net, y), x)
        build_cross_entropy_fn(net, y)(x).backward()
    assert all(parameter.grad.any() for parameter in net.parameters())


@pytest.mark.parametrize("shape", [(5, 150), (2, 3, 150), (2, 3, 1, 150)])
@pytest.mark.parametrize("bias", [True, False])
def test_wide_linear_layer_matches_pytorch(shape, bias):
    torch.manual_seed(0)
    layer, x = nn.Linear(150, 150, bias), torch.rand(shape[::-1]).permute(*range(len(shape))[::-1])
    expected = compute_result_and_gradient(lambda x: layer(x).relu_().sum(0), x)
    with InputGradientKernels():
        actual = compute_result_and_gradient(lambda x: layer(x).relu_().sum(0), x)
        assert "OneDNNLinear" in layer(x.requires_grad_()).grad_fn.next_functions[0][0].name()
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize(
    ("options", "is_replaced"),
    [
        ({}, True),
        ({"scale": 0.1, "attn_mask": None, "dropout_p": 0.0, "is_causal": False}, True),
        ({"is_causal": True}, False),
        ({"attn_mask": torch.eye(9, dtype=torch.bool)}, False),
    ],
)
def test_bfloat16_attention_matches_pytorch(options, is_replaced):
    def attend(x):
        return F.scaled_dot_product_attention(*x.unbind(), **options)

    x = torch.randn(3, 2, 4, 9, 16, generator=torch.Generator().manual_seed(0)).bfloat16()
    expected = compute_result_and_gradient(attend, x)
    with InputGradientKernels():
        actual = compute_result_and_gradient(attend, x)
    assert (type(actual[0].grad_fn) is not type(expected[0].grad_fn)) == is_replaced
    torch.testing.assert_close(actual, expected, rtol=0.02, atol=0.03)


def test_input_dependent_weight_keeps_its_gradient():
    torch.manual_seed(0)
    x, constant, addmm = (
        torch.rand(150, 150) / 10,
        torch.rand(150, 150),
        torch.ops.aten.addmm.default,
    )
    for function in (
        lambda x: F.linear(x, 2 * x),
        lambda x: addmm(x[0], x, constant),
        lambda x: addmm(constant[0], x, constant),
    ):
        expected = compute_result_and_gradient(function, x)
        with InputGradientKernels():
            torch.testing.assert_close(
                compute_result_and_gradient(function, x), expected, rtol=1e-4, atol=1e-4
            )
