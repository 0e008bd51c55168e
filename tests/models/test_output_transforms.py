"""Models with the same argmax get the same audit and curve, and keep their rank."""

import os
from functools import cache

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch import nn

import robvib
from helpers.synthetic import (
    Wrapped,
    build_linear_model,
    compute_boundary_distance,
    get_digit_net,
    get_value,
    load_digits,
    make_synthetic_tensors,
)
from robvib.attacks.scheduling import search
from robvib.attacks.scheduling.config import SchedulerConfig
from robvib.attacks.scheduling.fixed_epsilon_scheduler import FixedEpsilonScheduler
from robvib.attacks.scheduling.minimum_norm_scheduler import MinimumNormScheduler
from robvib.records.flags import UNRANKED_FLAGS

IMAGE_COUNT = 16
EPS = 0.07


def append_unused_outputs(logits):
    return torch.cat([logits, logits[:, :2] - 5], 1)


def center_logits(logits):
    return logits - logits.amax(1, keepdim=True)


# Each activation is increasing, and comes with an output value that is never the maximum.
ACTIVATIONS = {
    "identity": (lambda z: z, -1e6),
    "offset": (lambda z: z + 1e3, -1e9),
    "tiny scale": (lambda z: z * 1e-25, -1.0),
    "huge scale": (lambda z: z * 1e22, -1e28),
    "sigmoid": (lambda z: (3 * center_logits(z) + 4).sigmoid(), 1e-6),
    "tanh": (lambda z: center_logits(z).tanh(), -1.0),
    "exp": (lambda z: (2 * center_logits(z)).exp(), 0.0),
    "softmax": (lambda z: (10 * z).softmax(1), 0.0),
    "log of softmax": (lambda z: (20 * z).softmax(1).log(), -torch.inf),
    "one-hot": (lambda z: F.one_hot(z.argmax(1), z.shape[1]).float(), 0.0),
}
# Each takes the net, the images, an activation and the value that is never the maximum.
LAYOUTS = {
    "same shape": lambda net, x, f, fill_value: f(net(x)),
    "padded": lambda net, x, f, fill_value: F.pad(f(net(x)), (0, 3), value=fill_value),
    "sliced": lambda net, x, f, fill_value: f(append_unused_outputs(net(x)))[:, :10],
    "class map": lambda net, x, f, fill_value: (
        f(append_unused_outputs(net(x))).clamp_min(-1e30) @ torch.eye(12, 10)
    ),
    "two views": lambda net, x, f, fill_value: (
        f(net(torch.cat([x, x]))).view(2, len(x), -1).mean(0)
    ),
    "singleton axes": lambda net, x, f, fill_value: f(net(x))[:, :, None, None],
    "squeezed": lambda net, x, f, fill_value: f(net(x)).squeeze(),
    "chunked": lambda net, x, f, fill_value: torch.cat([f(net(chunk)) for chunk in x.split(7)]),
}


class Transformed(nn.Module):
    def __init__(self, layout, activation):
        super().__init__()
        self.net, self.layout, self.activation = get_digit_net(), layout, activation

    def forward(self, x):
        return LAYOUTS[self.layout](self.net, x, *ACTIVATIONS[self.activation])


@cache
def run_audit_and_curve(layout, activation):
    model, test = Transformed(layout, activation).eval(), load_digits().test[:IMAGE_COUNT]
    return robvib.audit(model, test.x, test.y, EPS), robvib.curve(model, test.x, test.y)


@settings(derandomize=True, deadline=None, max_examples=10, database=None)
@given(st.sampled_from(list(LAYOUTS)), st.sampled_from(list(ACTIVATIONS)))
@example("padded", "identity")
@example("padded", "sigmoid")
@example("sliced", "sigmoid")
@example("two views", "sigmoid")
@example("same shape", "log of softmax")
@example("same shape", "tiny scale")
def test_output_transforms_preserve_results(layout, activation):
    expected_audit, expected_curve = run_audit_and_curve("same shape", "identity")
    audit, curve = run_audit_and_curve(layout, activation)
    assert 20 < expected_audit.accuracy < 80
    assert not (audit.flags | curve.flags).keys() & UNRANKED_FLAGS
    np.testing.assert_array_equal(audit.survived, expected_audit.survived)
    np.testing.assert_allclose(curve.distances, expected_curve.distances, rtol=0.05)
    assert curve.distances.mean() == pytest.approx(expected_curve.distances.mean(), rel=0.01)


def add_to_bias(model, offset):
    model[1].bias.data += offset
    return model


@pytest.mark.parametrize("norm", ["Linf", "L2"])
@pytest.mark.parametrize(
    "build_model",
    [
        lambda: add_to_bias(build_linear_model(), 1e4),
        lambda: Wrapped(build_linear_model(), after=lambda z: z.double() + 1e10),
        lambda: Wrapped(build_linear_model(), after=lambda z: F.pad(z, (0, 1), value=-1e6)),
    ],
)
def test_offsets_and_masked_outputs_preserve_distances(build_model, norm):
    x, y = make_synthetic_tensors(20, noise=0.05)
    actual = robvib.curve(build_model(), x, y, norm).distances
    np.testing.assert_allclose(
        actual, compute_boundary_distance(build_linear_model(), x, y, norm), rtol=0.01
    )


def test_reject_threshold_after_sigmoid_matches_threshold_on_logits():
    x, y = make_synthetic_tensors(30, noise=0.05)
    threshold = float(build_linear_model()(x).amax(1).min().detach()) / 2
    rejects_logit = Wrapped(build_linear_model(), after=lambda z: F.pad(z, (0, 1), value=threshold))
    rejects_score = Wrapped(
        build_linear_model(),
        after=lambda z: F.pad((5 * (z - threshold)).sigmoid(), (0, 1), value=0.5),
    )
    expected = robvib.curve(rejects_logit, x, y).distances
    assert (
        expected < 0.95 * compute_boundary_distance(build_linear_model(), x, y, "Linf").numpy()
    ).any()
    np.testing.assert_allclose(robvib.curve(rejects_score, x, y).distances, expected, rtol=0.02)


def test_cache_detects_changed_model_with_masked_output(synthetic_file, monkeypatch):
    def compute_logits(x):
        # The model hash's noise images are brighter in this pixel, so only real images differ.
        is_changed = (x[:, 0, 0] - 0.5).abs().amax(1, keepdim=True) < 0.35
        logits = build_linear_model()(x)
        logits = logits.roll(int(os.environ["SHIFT"]), 1).where(is_changed, logits)
        return F.pad(logits.detach(), (0, 1), value=-1e6)

    accuracies = []
    for shift in "01":
        monkeypatch.setenv("SHIFT", shift)
        results = robvib.bench(
            Wrapped(nn.Identity(), compute_logits), synthetic_file, attacks="none"
        )
        accuracies.append(get_value(results, "clean"))
    assert accuracies[0] == 100 and accuracies[1] < 30


def test_all_zero_outputs_count_as_misclassified():
    x, y = make_synthetic_tensors(20)
    result = robvib.audit(
        Wrapped(build_linear_model(), after=lambda z: 0 * z), x[y == 0], y[y == 0], 0.01
    )
    assert result.clean_accuracy == result.accuracy == 0


class NearestNeighbors(nn.Module):
    """Per class, the summed similarity among the five nearest training images."""

    def __init__(self):
        super().__init__()
        train, self.net = load_digits().train[:300], get_digit_net()[:-1]
        self.register_buffer("bank", F.normalize(self.net(train.x).detach()))
        self.register_buffer("labels", F.one_hot(train.y, 10).float())

    def forward(self, x):
        similarity, indices = (F.normalize(self.net(x)) @ self.bank.T).topk(5)
        return (self.labels[indices] * similarity[..., None]).sum(1)


def test_audit_matches_curve_on_nearest_neighbor_head():
    model, test = NearestNeighbors().eval(), load_digits().test[:30]
    curve = robvib.curve(model, test.x, test.y)
    audit = robvib.audit(model, test.x, test.y, 1.03 * curve.median)
    assert (audit.survived > (curve.distances > curve.median)).sum() <= 1


@pytest.mark.parametrize("scheduler_type", [FixedEpsilonScheduler, MinimumNormScheduler])
def test_cross_check_repairs_stalled_search(scheduler_type, monkeypatch):
    x, y = make_synthetic_tensors(40, noise=0.05)
    expected = compute_boundary_distance(build_linear_model(), x, y, "L2")

    class StalledScheduler(scheduler_type):
        def run(self):
            if scheduler_type is MinimumNormScheduler:
                self.objective.update_best(torch.arange(len(x)), overshoot)
            self.has_converged = True

    overshoot = x.lerp(robvib.curve(build_linear_model(), x, y, "L2").adversarial, 1.3).clamp(0, 1)
    overshoot = (overshoot + 0.01 * torch.randn(x.shape, generator=torch.Generator())).clamp(0, 1)
    monkeypatch.setattr(search, scheduler_type.__name__, StalledScheduler)
    if scheduler_type is FixedEpsilonScheduler:
        eps = expected.sort().values[19:21].mean().item()
        assert robvib.audit(build_linear_model(), x, y, eps, "L2").accuracy == 50
    else:
        actual = robvib.curve(build_linear_model(), x, y, "L2").distances
        # The check searches at this fraction of a distance, so it cannot remove a smaller excess.
        fraction, _ = SchedulerConfig().cross_check_radius_fractions
        np.testing.assert_allclose(actual, expected, rtol=1 / fraction - 1)
