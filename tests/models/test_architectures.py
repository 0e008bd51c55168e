"""Any model that autograd can attack gets a result, whichever optimizations fail on it."""

import logging

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

import robvib
from helpers.architectures import BLOCKS, SHAPE, Apply, build_model, compute_pgd_accuracy
from helpers.synthetic import (
    Wrapped,
    build_linear_model,
    get_flags,
    get_value,
    make_synthetic_tensors,
)
from robvib.models import batched
from robvib.models.acceleration.conversion import MIN_VALUES_FOR_KERNELS
from robvib.records.flags import UNRANKED_FLAGS

KERNEL_THRESHOLD = MIN_VALUES_FOR_KERNELS // torch.Size(SHAPE).numel()
# Around a single image, the example inputs, padding, the custom kernels and the largest batch.
IMAGE_COUNTS = [
    1,
    2,
    16,
    17,
    KERNEL_THRESHOLD - 8,
    KERNEL_THRESHOLD + 8,
    batched.MAX_BATCH_SIZE["cpu"] + 1,
]


@settings(derandomize=True, deadline=None, max_examples=10, database=None)
@given(
    st.lists(st.sampled_from(list(BLOCKS)), min_size=1, max_size=3),
    st.sampled_from(IMAGE_COUNTS),
    st.integers(0, 99),
)
@example(["LSTM"], 1, 0)
@example(["MultiheadAttention", "TransformerEncoderLayer"], 17, 0)
@example(["Conv3d"], KERNEL_THRESHOLD + 8, 0)
@example(["BatchNorm2d"], IMAGE_COUNTS[-1], 0)
def test_attacks_give_ranked_results_on_standard_layers(block_names, image_count, seed):
    model, eps = build_model(block_names, seed), 0.02
    x = torch.rand(image_count, *SHAPE, generator=torch.Generator().manual_seed(seed))
    y = model(x).argmax(1)
    name = f"{'-'.join(block_names)}-{image_count}-{seed}"
    results = robvib.bench(model, (x, y), attacks="fgsm,pgd,audit,curve", eps=eps, out=name)
    assert results.value.notna().all() and not get_flags(results, "worst") & UNRANKED_FLAGS
    pgd_accuracy = compute_pgd_accuracy(model, x, y, eps)
    assert get_value(results, "audit") <= pgd_accuracy + 1e-9
    assert get_value(results, "curve") <= pgd_accuracy + 1


def raise_error(*_):
    raise ValueError("this hook expects a training step")


def add_failing_backward_hook(model):
    model[1].register_full_backward_hook(raise_error)
    return model


def export_module(model, **limits):
    shapes = ({0: torch.export.Dim("batch", **limits)},) if limits else None
    return torch.export.export(
        model, (make_synthetic_tensors(4)[0],), dynamic_shapes=shapes
    ).module()


def multiply_sparse(model):
    weight, bias = model[1].weight.detach().to_sparse(), model[1].bias.detach()
    return Wrapped(nn.Flatten(), after=lambda x: torch.sparse.mm(weight, x.T).T + bias)


def fail_on_converted_copies(model):
    """It passes the checks of a copy, which use at most 16 images."""

    def check_batch(layer, x):
        if layer is not model and len(x) > 16:
            raise IndexError("a buffer has only 16 rows")
        return layer(x)

    return Apply(check_batch, model)


# Each keeps the model's logits, and comes with a part of the message that it should log.
WRAPPERS = {
    "squeeze": (lambda m: Wrapped(m, after=lambda z: z.squeeze().log_softmax(1)), "one image"),
    "checkpoint": (lambda m: Apply(lambda n, x: checkpoint(n, x, use_reentrant=False), m), ""),
    "reentrant checkpoint": (
        lambda m: Apply(lambda n, x: checkpoint(n, x, use_reentrant=True), m),
        "use_reentrant",
    ),
    "backward hook": (add_failing_backward_hook, "expects a training step"),
    "inference weights": (lambda _: torch.inference_mode()(build_linear_model)(), ""),
    "fixed batch size": (export_module, ""),
    "limited batch size": (lambda m: export_module(m, min=3, max=8), ""),
    "sparse weights": (multiply_sparse, ""),
    "late failure": (fail_on_converted_copies, "only 16 rows"),
}


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("name", WRAPPERS)
def test_failed_optimization_is_logged_and_preserves_results(name, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("robvib"), "propagate", True)
    caplog.set_level(logging.INFO, "robvib")
    (wrap, message), data = WRAPPERS[name], make_synthetic_tensors(30)
    options = {"attacks": "fgsm,pgd,audit,curve", "eps": 0.06}
    expected = robvib.bench(build_linear_model(), data, name="unwrapped", **options)
    caplog.clear()
    actual = robvib.bench(wrap(build_linear_model()), data, name="wrapped", **options)
    assert 0 < get_value(expected, "audit") < 100
    for attack in ("audit", "curve"):
        assert get_value(actual, attack) == get_value(expected, attack)
    # Their precision, and PGD's random start, may differ and decide one image.
    for attack in ("fgsm", "pgd"):
        assert get_value(actual, attack) == pytest.approx(get_value(expected, attack), abs=3.4)
    medians = [get_value(results, "curve", "median_distance") for results in (actual, expected)]
    assert medians[0] == pytest.approx(medians[1], rel=0.005)
    assert get_flags(actual, "worst") == get_flags(expected, "worst")
    assert not message or any(
        line.startswith("continuing without") and message in line for line in caplog.messages
    )


def test_missing_gradient_reports_original_error(synthetic_file):
    model = Wrapped(build_linear_model(), before=lambda x: torch.from_numpy(x.numpy()))
    (diagnostics,) = robvib.check(model, synthetic_file).values()
    assert "numpy()" in diagnostics["no_gradient"]
    results = robvib.bench(model, synthetic_file, attacks="pgd", eps=0.1)
    assert "numpy()" in results[results.attack == "pgd"].note.item()
