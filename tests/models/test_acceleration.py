"""Converted copies preserve a model's outputs, or are not used."""

import copy
import math
import threading

import torch
from torch import nn

import robvib
from helpers.synthetic import (
    Wrapped,
    build_evaluated_model,
    build_linear_model,
    get_digit_net,
    load_digits,
    make_synthetic_tensors,
    trace_to_torchscript,
)
from robvib.threat import LpThreatModel
from robvib.utils.passes import PASS_COUNTS


def test_conversion_folds_batch_norm_and_preserves_outputs():
    test = load_digits().test[:64]
    select_precision, threat = (
        build_evaluated_model(get_digit_net(), test.x, test.y).select_precision,
        LpThreatModel("Linf", 0.3),
    )
    for batched_model, tolerance in (
        (select_precision(threat, float32=True), 1e-3),
        (select_precision(threat), 0.5),
    ):
        assert not any(isinstance(layer, nn.BatchNorm2d) for layer in batched_model.modules())
        torch.testing.assert_close(
            batched_model(test.x), get_digit_net()(test.x), atol=tolerance, rtol=0
        )


class SharedOutput(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.rest = (
            nn.Conv2d(1, 1, 1),
            nn.BatchNorm2d(1),
            build_linear_model(),
        )
        self.norm.running_var.fill_(0.01)

    def forward(self, x):
        inner = self.conv(x)
        return self.rest(self.norm(inner) - 3 * inner)


def test_folding_that_changes_outputs_is_skipped():
    (x, y), model = make_synthetic_tensors(), SharedOutput().eval()
    batched_model = build_evaluated_model(model, x, y).select_precision(
        LpThreatModel("Linf", 0.3), float32=True
    )
    torch.testing.assert_close(batched_model(x), model(x), atol=1e-3, rtol=0)


def test_models_that_cannot_be_copied_or_hooked_run_unconverted():
    (x, y), locked = make_synthetic_tensors(20), Wrapped(build_linear_model())
    locked.lock = threading.Lock()
    traced = trace_to_torchscript(build_linear_model(), x)
    assert [robvib.audit(model, x, y, 0.2).accuracy for model in (locked, traced)] == [0, 0]


def test_conversions_share_unchanged_weights_and_leave_the_model_intact():
    test, net = load_digits().test[:16], copy.deepcopy(get_digit_net())
    converter = build_evaluated_model(net, test.x, test.y).precision_selector.converter
    float32_copy = converter.convert_model(torch.float32, 1e-3)
    converter.convert_model(torch.bfloat16, 0.5)
    converter.convert_model(torch.float32, 0.5, is_mixed=True)
    assert float32_copy.module[-1].weight.data_ptr() == net[-1].weight.data_ptr()
    torch.testing.assert_close(net.state_dict(), get_digit_net().state_dict(), rtol=0, atol=0)


def test_precision_is_tested_with_the_kernels_of_a_search(monkeypatch):
    monkeypatch.setattr("robvib.models.acceleration.precision.has_native_bfloat16", lambda _: True)

    def add_error(logits):
        is_search = logits.requires_grad and logits.dtype == torch.bfloat16
        return logits + error * is_search * torch.eye(4, dtype=logits.dtype)[0]

    monkeypatch.setattr("robvib.models.acceleration.precision.MAX_LOGIT_ERROR", math.inf)
    monkeypatch.setattr("robvib.models.acceleration.conversion.MIN_GRADIENT_COSINE", -1)
    dtypes = {}
    for error in (0, 5):
        module = Wrapped(build_linear_model(), after=add_error)
        model = build_evaluated_model(module, *make_synthetic_tensors())
        dtypes[error] = model.select_precision(LpThreatModel("Linf", 0.1)).dtype
    assert dtypes == {0: torch.bfloat16, 5: torch.float32}


def test_float32_copy_of_a_large_model_is_tested_on_few_images():
    shape = (3, 224, 224)
    data = make_synthetic_tensors(16, shape=shape)
    model = build_evaluated_model(build_linear_model(shape=shape), *data)
    assert model.reference_model.has_nonzero_gradients
    start_count = PASS_COUNTS["backward"]
    converted = model.select_precision(LpThreatModel("Linf", 1e-4))
    assert converted is not model.reference_model and converted.is_differentiable
    assert PASS_COUNTS["backward"] - start_count == 2 * 4
