"""A PyTorch release without a private name loses only the optimization that needs it."""

import logging
import pkgutil

import pytest
import torch

import robvib
from helpers.synthetic import build_linear_model, make_synthetic_tensors
from robvib.utils import torch_compat
from robvib.utils.kernels import InputGradientKernels


@pytest.fixture
def remove_name(monkeypatch, caplog):
    """Return a function that hides the private names that contain a substring."""
    resolve_name = pkgutil.resolve_name

    def remove(substring):
        def resolve_remaining(name):
            if name.startswith("torch") and substring in name:
                raise AttributeError(name)
            return resolve_name(name)

        monkeypatch.setattr(pkgutil, "resolve_name", resolve_remaining)
        torch_compat._resolve.cache_clear()

    monkeypatch.setattr(logging.getLogger("robvib"), "propagate", True)
    caplog.set_level(logging.INFO, "robvib")
    yield remove
    torch_compat._resolve.cache_clear()


@pytest.mark.parametrize("name", ["_python_dispatch", "_set_fp32_precision_setter"])
def test_audit_keeps_its_accuracy_and_logs_missing_name(name, remove_name, caplog):
    x, y = make_synthetic_tensors(12)
    expected = robvib.audit(build_linear_model(), x, y, 0.06).accuracy
    remove_name(name)
    assert 0 < robvib.audit(build_linear_model(), x, y, 0.06).accuracy == expected < 100
    assert any("continuing without" in line and name in line for line in caplog.messages)


def test_linear_layer_falls_back_to_pytorch_kernel(remove_name, monkeypatch):
    monkeypatch.setattr("robvib.utils.kernels.USE_ONEDNN_LINEAR", True)
    remove_name("_linear_pointwise")
    layer, x = torch.nn.Linear(150, 150), torch.rand(2, 150, requires_grad=True)
    with InputGradientKernels():
        actual = layer(x)
    assert actual.grad_fn.name() == layer(x).grad_fn.name()
