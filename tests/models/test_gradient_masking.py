"""Gradient masking that keeps a model's predictions keeps its accuracy, or removes its rank."""

import warnings
from functools import cache

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torchvision.transforms import Normalize

import robvib
from helpers.masking import HEADS, center_logits, run_untraced
from helpers.robust_net import load_robust_net
from helpers.synthetic import (
    Wrapped,
    build_evaluated_model,
    build_linear_model,
    compute_boundary_distance,
    get_digit_net,
    get_flags,
    get_value,
    load_digits,
    make_synthetic_tensors,
    trace_to_torchscript,
)
from robvib.models.margins import compute_margin_gradient
from robvib.models.tracing.recorder import record_trace
from robvib.records.flags import UNRANKED_FLAGS

EPS = 0.07


def convert_model(model, model_format):
    x = load_digits().test[:4].x
    with warnings.catch_warnings(action="ignore"):
        if model_format == "exported":
            batch = {0: torch.export.Dim.DYNAMIC}
            return torch.export.export(model, (x,), dynamic_shapes=(batch,)).module()
    return (
        model
        if model_format == "eager"
        else trace_to_torchscript(model, x, frozen=model_format == "frozen")
    )


@cache
def compute_unmasked_survivors():
    test = load_digits().test[:60]
    return robvib.audit(get_digit_net(), test.x, test.y, EPS).survived


def assert_same_accuracy_and_rank(model, image_count=60, seed=0):
    test = load_digits().test[:image_count]
    result = robvib.audit(model, test.x, test.y, EPS, seed=seed)
    assert 0.3 < compute_unmasked_survivors().mean() < 0.8
    assert (
        result.survived != compute_unmasked_survivors()[:image_count]
    ).sum() <= image_count // 50
    assert not set(result.flags) & UNRANKED_FLAGS


@settings(derandomize=True, deadline=None, max_examples=15, database=None)
@given(
    st.lists(st.tuples(st.sampled_from(list(HEADS)), st.floats(0.3, 3)), min_size=1, max_size=3),
    st.sampled_from(["eager", "TorchScript", "frozen", "exported"]),
    st.sampled_from([1, 3, 10, 60]),
    st.integers(0, 99),
)
def test_random_head_sequences_preserve_accuracy_and_rank(heads, model_format, image_count, seed):
    model = get_digit_net()
    for name, k in heads:
        model = Wrapped(model, after=lambda z, head=HEADS[name], k=k: head(z, k)).eval()
    assert_same_accuracy_and_rank(convert_model(model, model_format), image_count, seed)


@pytest.mark.parametrize("name", HEADS)
def test_each_head_preserves_accuracy_and_rank(name):
    assert_same_accuracy_and_rank(Wrapped(get_digit_net(), after=lambda z: HEADS[name](z, 2.0)))


def apply_anti_adversary(x):
    """Steps towards the predicted class before it predicts (after Alfarra et al., 2022)."""
    with torch.enable_grad():
        start = x.detach().requires_grad_()
        logits = get_digit_net()(start)
        (gradient,) = torch.autograd.grad(F.cross_entropy(logits, logits.argmax(1)), start)
    return get_digit_net()(x - 0.1 * gradient.sign())


@pytest.mark.parametrize(
    "forward",
    [
        apply_anti_adversary,
        torch.no_grad()(lambda x: get_digit_net()(x)),
        lambda x: get_digit_net()[5:](get_digit_net()[:5](x).detach()),
        lambda x: torch.from_numpy(np.tanh(center_logits(get_digit_net()(x)).detach().numpy())),
        lambda x: 1 / (1 - center_logits(get_digit_net()(x))),
        lambda x: torch.cat([get_digit_net()(chunk) for chunk in x.split(16)]).div(4).tanh(),
    ],
)
def test_other_masking_methods_preserve_accuracy_and_rank(forward):
    assert_same_accuracy_and_rank(Wrapped(torch.nn.Identity(), forward))


def test_single_logit_is_recovered_from_sigmoid():
    model, (x, y) = build_linear_model(2), make_synthetic_tensors(60, classes=2, noise=0.07)
    weight = (model[1].weight[1] - model[1].weight[0]).detach()[:, None]
    offset = (model[1].bias[1] - model[1].bias[0]).item()
    masked_model = Wrapped(
        torch.nn.Flatten(),
        after=lambda x: torch.cat([1 - (p := (100 * (x @ weight + offset)).sigmoid()), p], 1),
    )
    distance = compute_boundary_distance(model, x, y, "Linf")
    eps = distance.sort().values[29:31].mean().item()
    result = robvib.audit(masked_model, x, y, eps)
    assert result.accuracy == 50 and not set(result.flags) & UNRANKED_FLAGS


def test_decision_only_model_is_attacked_and_flagged_as_masked():
    one_hot = Wrapped(build_linear_model(), after=lambda z: HEADS["one-hot"](z, 1))
    model, (x, y) = (
        Wrapped(torch.nn.Identity(), run_untraced(one_hot)),
        make_synthetic_tensors(40, noise=0.05),
    )
    distance = compute_boundary_distance(build_linear_model(), x, y, "Linf")
    at_median = robvib.audit(model, x, y, distance.median().item())
    assert "masked" in at_median.flags and at_median.accuracy < 90
    above_maximum = robvib.audit(model, x, y, 1.3 * distance.max().item())
    assert above_maximum.accuracy == 0 and "masked" not in above_maximum.flags


def test_untraced_ensemble_member_is_flagged_despite_nonzero_gradients():
    masked_model, traced_model = run_untraced(build_linear_model()), build_linear_model()
    model = Wrapped(torch.nn.Identity(), lambda x: traced_model(x) / 10 + masked_model(x))
    assert "masked" in robvib.audit(model, *make_synthetic_tensors(8, noise=0.05), 0.01).flags


@pytest.mark.parametrize(
    "head, is_ranked", [("sawtooth", False), ("softmax", False), ("scale", True)]
)
def test_autoattack_alone_does_not_rank_masked_model(
    head, is_ranked, synthetic_file, limit_square_queries
):
    model = Wrapped(build_linear_model(), after=lambda z: HEADS[head](z, 2.0))
    options = {"eps": 0.01, "n_test": 1}
    results = robvib.bench(model, synthetic_file, attacks="autoattack", **options)
    assert (
        get_value(results, "worst") == 100
        and ("masked" in get_flags(results, "worst")) != is_ranked
    )
    assert pd.read_csv("results/blobs_leaderboard.csv").Rank.notna().all() == is_ranked
    robvib.bench(model, synthetic_file, attacks="audit", **options)
    assert pd.read_csv("results/blobs_leaderboard.csv").Rank.tolist() == [1]


class PermutedOutputs(torch.nn.Sequential):
    """As a pretrained model is, when a directory has its classes in another order."""

    def forward(self, x):
        return super().forward(x)[:, torch.arange(10).roll(1)]


@pytest.mark.parametrize("module_type", [torch.nn.Sequential, PermutedOutputs])
def test_standard_network_has_one_gradient_source_and_needs_one_pass(module_type):
    test, batch_sizes = load_digits().test[:50], []
    net = module_type(load_robust_net()).eval().requires_grad_(False)
    model = build_evaluated_model(net, test.x, test.y)
    assert model.reference_model.has_nonzero_gradients
    net.register_forward_hook(lambda _, inputs, __: batch_sizes.append(len(inputs[0])))
    assert model.gradient_sources == [model.autograd_source] and model.autograd_source.is_trusted
    assert batch_sizes == [12]


MASKS = {
    "rounded": (lambda x: (4 * x).round() / 4, "dead_gradients"),
    "integer": (lambda x: (4 * x + 0.5).long() / 4, "no_gradient"),
    "misleading": (lambda x: 2 * x.detach() - x, "black_box_stronger"),
    "noisy": (lambda x: x + 0.1 * torch.randn_like(x), "random"),
    "numpy noise": (lambda x: x + 0.1 * x.new_tensor(np.random.randn(*x.shape)), "random"),
}


@pytest.mark.parametrize("name", MASKS)
def test_input_masking_is_defeated_and_flagged(name):
    (mask, flag), test = MASKS[name], load_digits().test[:40]
    result = robvib.audit(Wrapped(get_digit_net(), mask), test.x, test.y, 0.3)
    assert result.clean_accuracy > 70 and result.accuracy < 1 and flag in result.flags


@pytest.mark.parametrize("norm", ["Linf", "L2"])
@pytest.mark.parametrize(
    "mask",
    [
        lambda x: (x * 255).round().byte() / 255,
        lambda x: x.mul(255).round_() / 255,
        lambda x: torch.from_numpy(x.detach().numpy()),
        lambda x: 2 * x.detach() - x,
        lambda x: x + 0.0005 * (50_000 * x).sin(),
    ],
)
def test_bpda_defeats_input_masking_on_large_images(mask, norm):
    shape = (3, 24, 24)
    model, (x, y) = (
        build_linear_model(shape=shape),
        make_synthetic_tensors(6, shape=shape, noise=0.03),
    )
    eps = 1.1 * compute_boundary_distance(model, x, y, norm).max().item()
    assert robvib.audit(Wrapped(model, mask), x, y, eps, norm).accuracy == 0


def test_ensemble_is_not_reduced_to_its_last_member():
    def run_ensemble(x):
        members = [
            build_linear_model()(x),
            build_linear_model()(x),
            Wrapped(build_linear_model(), lambda x: x.clamp(0.4, 0.6))(x),
        ]
        return sum(logits.softmax(1) for logits in members) / 3

    x, y = make_synthetic_tensors(40)
    ensemble_model = Wrapped(torch.nn.Identity(), run_ensemble)
    expected = robvib.audit(build_linear_model(), x, y, 0.6, "L2").accuracy
    assert robvib.audit(ensemble_model, x, y, 0.6, "L2").accuracy <= expected + 10 < 50


def test_constant_model_is_unranked(synthetic_file):
    constant_model = Wrapped(torch.nn.Flatten(), after=lambda x: 0 * x[:, :4] + torch.eye(4)[0])
    results = robvib.bench(constant_model, synthetic_file, attacks="audit", eps=0.1, n_test=8)
    assert "survives_unlimited_budget" in get_flags(results, "worst")
    assert pd.read_csv("results/blobs_leaderboard.csv").Rank.isna().all()


@pytest.mark.parametrize(
    ("before", "expected"),
    [
        (Normalize(0.5, 0.25), False),
        (lambda x: x if x.max() < 2 else -x, True),
        (lambda x: x if torch.rand(()) < 2 else -x, True),
    ],
)
def test_trace_detects_branches_on_variable_values_only(before, expected):
    module, x = Wrapped(build_linear_model(), before=before), make_synthetic_tensors(3)[0]
    assert record_trace(module, x, 4).has_branches == expected


def test_a_vote_over_stacked_members_has_the_gradients_of_their_mean_logits():
    model, (x, y) = build_linear_model(), make_synthetic_tensors(12)
    offsets = 0.1 * torch.randn(5, 1, *x.shape[1:], generator=torch.Generator().manual_seed(0))

    def vote(x):
        predictions = model((x + offsets).flatten(0, 1)).argmax(1)
        return F.one_hot(predictions, 4).view(5, len(x), 4).float().mean(0)

    source = build_evaluated_model(Wrapped(torch.nn.Identity(), vote), x, y).best_gradient_source
    actual, expected = (compute_margin_gradient(m, x, y) for m in (source.reference_model, model))
    assert F.cosine_similarity(actual.flatten(1), expected.flatten(1)).median() > 0.99
