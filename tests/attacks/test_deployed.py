"""Attacks on deployed functions, against known distances, with good, bad and missing surrogates."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

import robvib
from helpers.quantized import build_int8_function
from helpers.robust_net import load_autoattack_survivors, load_robust_net
from helpers.synthetic import (
    Wrapped,
    build_linear_model,
    build_stochastic_model,
    compute_boundary_distance,
    load_digits,
    make_synthetic_tensors,
)
from robvib.attacks.black_box import surrogate as fitted_surrogate
from robvib.records.flags import UNRANKED_FLAGS
from robvib.utils.passes import get_pass_count

EPS = 0.06
X, Y = make_synthetic_tensors(60)


@pytest.fixture
def shorten_surrogate_fitting(monkeypatch):
    monkeypatch.setattr(fitted_surrogate, "STEPS_PER_ROUND", 1)


class Server:
    """Serves `model` on NumPy arrays, and counts the images."""

    def __init__(self, model, returns_labels=False):
        self.model, self.returns_labels, self.query_count = model, returns_labels, 0

    def __call__(self, x):
        self.query_count += len(x)
        scores = self.model(torch.from_numpy(x)).detach().numpy()
        return scores.argmax(1) if self.returns_labels else scores


def shift_bias(model, offset):
    model = copy.deepcopy(model)
    model[1].bias.data += offset * torch.tensor([1, -1, 1, -1])
    return model


@pytest.mark.parametrize("returns_labels", [False, True])
def test_the_function_decides_and_not_its_surrogate(returns_labels):
    twin, (x, y) = build_linear_model(), make_synthetic_tensors(200)
    deployed = shift_bias(twin, 0.08)
    expected, misleading = (compute_boundary_distance(m, x, y, "Linf") for m in (deployed, twin))
    assert ((expected > EPS) & (misleading < EPS)).any()
    assert ((expected < EPS) & (misleading > EPS)).any()
    server = Server(deployed, returns_labels)
    result = robvib.audit(server, x, y, EPS, surrogate=twin)
    assert result.survived.tolist() == (expected > EPS).tolist()
    flag = "labels_only" if returns_labels else "surrogate"
    assert result.flags.keys() == {flag}
    assert "on the function's decision boundary" in result.flags[flag]
    assert result.queries == server.query_count
    curve = robvib.curve(server, x, y, surrogate=twin)
    assert curve.flags.keys() == {flag}
    # The two models may have different nearest classes.
    ratios = curve.distances / expected.numpy()
    assert ratios.min() > 0.999 and np.median(ratios) < 1.002 and ratios.max() < 1.1


def test_an_int8_net_is_audited_as_strongly_as_its_twin_at_a_similar_cost():
    net, test = load_robust_net(), load_digits().test[:30]
    function = build_int8_function(net, load_digits().train[:200].x)
    counts = [get_pass_count()]
    robvib.audit(net, test.x, test.y, 0.3)
    counts.append(get_pass_count())
    result = robvib.audit(function, test.x, test.y, 0.3, surrogate=net)
    assert get_pass_count() - counts[1] < 2 * (counts[1] - counts[0])
    assert result.flags.keys() == {"surrogate"}
    assert 10 < result.survived.sum() <= load_autoattack_survivors("Linf")[:30].sum()
    is_correct = function(result.adversarial.numpy()).argmax(1) == test.y.numpy()
    assert is_correct.tolist() == result.survived.tolist()


def test_near_misses_exploit_rounding_noise():
    twin, directions = build_linear_model(), torch.randn(64, 4, generator=torch.manual_seed(0))

    def predict(x):
        noise = 0.05 * torch.sin(1000 * torch.from_numpy(x).flatten(1) @ directions)
        return (twin(torch.from_numpy(x)) + noise).argmax(1).numpy()

    # Each of these keeps a margin of 0.02 to 0.05 on the surrogate, which the noise can exceed.
    x, y = make_synthetic_tensors(2000)
    distances = compute_boundary_distance(twin, x, y, "Linf")
    is_near = (distances > EPS + 0.0003) & (distances < EPS + 0.0007)
    assert is_near.sum() >= 8
    result = robvib.audit(predict, x[is_near], y[is_near], EPS, surrogate=twin)
    assert result.accuracy <= 25


def add_hidden_weakness(twin):
    """A model that equals `twin` until two pixels move apart from their clean, equal values."""

    class Weakened(nn.Module):
        def forward(self, x):
            return twin(x) + 400 * (x[:, 0, 0, 0] - x[:, 0, 0, 1])[:, None] * torch.arange(4)

    return Weakened()


BAD_PAIRS = {
    "untrained": lambda net: (net, nn.Sequential(nn.Flatten(), nn.Linear(64, 4))),
    "permuted": lambda net: (net, Wrapped(net, after=lambda z: z[:, [1, 0, 2, 3]])),
    "normalized": lambda net: (net, Wrapped(net, before=lambda x: (x - 0.13) / 0.31)),
    "masking": lambda net: (Wrapped(net, before=lambda x: (x > 0.5) * 0.3 + 0.35), net),
    "more robust": lambda net: (add_hidden_weakness(net), net),
}


@pytest.mark.parametrize("name", BAD_PAIRS)
def test_a_surrogate_that_disagrees_gives_no_rank(name, shorten_surrogate_fitting):
    torch.manual_seed(0)
    deployed, twin = BAD_PAIRS[name](build_linear_model())
    x = X[:24].clone()
    x[:, 0, 0, :2] = 0.5
    server = Server(deployed, returns_labels=True)
    result = robvib.audit(server, x, Y[:24], EPS, surrogate=twin, max_queries=60)
    assert result.flags.keys() & UNRANKED_FLAGS == {"surrogate_mismatch"}
    assert server.query_count <= 60 * 24


@pytest.mark.parametrize(
    ("returns_labels", "flag"), [(False, "surrogate_mismatch"), (True, "labels_only")]
)
def test_a_weakness_that_is_small_in_the_surrogates_directions_gives_no_rank(
    returns_labels, flag, shorten_surrogate_fitting
):
    # The surrogate ignores 400 added pixels, on which the function depends slightly.
    x = torch.cat([X[:24].flatten(1), torch.full((24, 400), 0.5)], 1)[:, None, None]
    twin, weights = build_linear_model(), 0.03 * torch.randn(400, 4, generator=torch.manual_seed(0))
    surrogate = Wrapped(twin, before=lambda x: x[..., :64])

    def predict(x):
        x = torch.from_numpy(x)
        scores = surrogate(x) + (x[:, 0, 0, 64:] - 0.5) @ weights
        return scores.argmax(1) if returns_labels else scores

    checked = robvib.check(predict, (x, Y[:24]), surrogate=surrogate)["predict"]
    assert (flag if returns_labels else "surrogate") in checked
    result = robvib.audit(predict, x, Y[:24], 0.02, surrogate=surrogate, max_queries=80)
    assert flag in result.flags.keys() & UNRANKED_FLAGS


def test_labels_give_a_rank_if_the_surrogate_is_exact():
    net = build_linear_model()
    result = robvib.audit(Server(net, returns_labels=True), X, Y, EPS, surrogate=net)
    assert result.flags.keys() == {"surrogate"}


@pytest.mark.parametrize(("returns_labels", "limit"), [(False, 200), (True, 30)])
def test_without_a_surrogate_the_query_limit_holds_and_there_is_no_rank(
    returns_labels, limit, shorten_surrogate_fitting
):
    model = build_linear_model()
    distances, server = (
        compute_boundary_distance(model, X, Y, "Linf"),
        Server(model, returns_labels),
    )
    result = robvib.audit(server, X, Y, EPS, max_queries=limit, effort=2)
    assert result.queries == server.query_count <= limit * len(X)
    assert result.flags.keys() == {"black_box_only"}
    assert result.survived[distances > EPS].all()
    assert returns_labels or not result.survived[distances < 0.7 * EPS].any()


def test_a_curve_without_a_surrogate_has_verified_distances(shorten_surrogate_fitting):
    model, x, y = build_linear_model(), X[:20], Y[:20]
    server = Server(model, returns_labels=True)
    curve = robvib.curve(server, x, y, max_queries=80)
    assert server.query_count <= 80 * len(x) and curve.flags.keys() == {"black_box_only"}
    ratios = curve.distances / compute_boundary_distance(model, x, y, "Linf").numpy()
    assert ratios.min() > 0.999 and np.isfinite(ratios).all()


def test_a_random_function_is_scored_on_new_calls():
    twin, rng = build_linear_model(), np.random.default_rng(0)
    server, distances = Server(twin), compute_boundary_distance(twin, X[:24], Y[:24], "Linf")

    def predict(x):
        return (server(x) + rng.normal(0, 0.03, (len(x), 4))).argmax(1)

    result = robvib.audit(predict, X[:24], Y[:24], EPS, surrogate=twin)
    assert result.flags.keys() == {"random", "surrogate"}
    is_clear = (distances - EPS).abs() > 0.003
    assert result.survived[is_clear].tolist() == (distances > EPS)[is_clear].tolist()


def test_the_query_limit_holds_for_a_random_function(shorten_surrogate_fitting):
    server = Server(build_stochastic_model(), returns_labels=True)
    assert "random" in robvib.audit(server, X[:12], Y[:12], EPS, max_queries=100).flags
    assert server.query_count <= 100 * 12


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"surrogate": build_linear_model(5)}, "the surrogate has 5 outputs, but the function 4"),
        ({"surrogate": Server(None)}, "must be a trained PyTorch model"),
        ({"max_queries": 5}, "--max-queries must exceed 19"),
        ({"max_queries": 0.5}, "positive and whole"),
        ({"weights": "twin.pt"}, "--weights needs a --surrogate"),
    ],
)
def test_invalid_options_get_one_message(options, message):
    with pytest.raises(robvib.RobvibError, match=message):
        robvib.audit(Server(build_linear_model()), X, Y, EPS, **options)


def test_a_module_takes_no_surrogate():
    with pytest.raises(robvib.RobvibError, match="apply only to a function"):
        robvib.audit(build_linear_model(), X, Y, EPS, surrogate=build_linear_model())
