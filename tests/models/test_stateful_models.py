"""A model that keeps state between calls is not stochastic, and gets no rank."""

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import robvib
from helpers.synthetic import (
    Wrapped,
    build_linear_model,
    build_stochastic_model,
    get_flags,
    get_value,
    make_synthetic_tensors,
)

EPS = 0.07


class StoredQueries(nn.Module):
    """A query near an earlier one gets that one's logits, so a repeated query shows no state."""

    def __init__(self):
        super().__init__()
        self.net, self.history = build_linear_model(), []

    def forward(self, x):
        logits = self.net(x)
        for queries, earlier_logits in self.history:
            distances, indices = torch.cdist(x.flatten(1), queries).min(1)
            logits = earlier_logits[indices].where(distances[:, None] < 0.8, logits)
        self.history.append((x.detach().flatten(1), logits.detach()))
        return logits


class RunningMean(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = build_linear_model()
        self.register_buffer("potential", torch.zeros(4))

    def forward(self, x):
        logits = self.net(x) + self.potential
        self.potential += logits.detach()[0]
        return logits


def build_closure_state():
    previous_logits = 0

    def add_previous(logits):
        nonlocal previous_logits
        result, previous_logits = logits + previous_logits, logits.detach()[0]
        return result

    return Wrapped(build_linear_model(), after=add_previous)


@pytest.mark.parametrize(
    "build_model, state_name",
    [
        (StoredQueries, "history"),
        (RunningMean, "potential"),
        (build_closure_state, "previous_logits"),
    ],
)
def test_stateful_model_is_reported_reset_and_unranked(build_model, state_name):
    model, (x, y) = build_model().eval(), make_synthetic_tensors(30)
    (diagnostics,) = robvib.check(model, (x, y)).values()
    assert state_name in diagnostics["stateful"] and "random" not in diagnostics
    results = robvib.bench(
        [build_linear_model(), model],
        (x, y),
        name=["stateless", "stateful"],
        attacks="audit",
        eps=EPS,
    )
    expected = get_value(results, "worst", defense="stateless")
    assert 0 < expected < 100 and get_value(results, "worst", defense="stateful") == expected
    ranks = pd.read_csv("results/data_leaderboard.csv").set_index("Method").Rank
    assert ranks["stateless"] == 1 and np.isnan(ranks["stateful"])
    torch.testing.assert_close(model(x), build_linear_model()(x))


class CallCounter(nn.Module):
    def __init__(self, net, call_limit=np.inf):
        super().__init__()
        self.net, self.call_limit, self.call_count = net, call_limit, 0

    def forward(self, x):
        self.call_count += 1
        self.last_output = self.net(x).detach()
        return self.net(x) * (1 if self.call_count < self.call_limit else 2)


def build_model_with_generator():
    generator = np.random.default_rng(0)
    return Wrapped(
        build_linear_model(), lambda x: x + x.new_tensor(generator.normal(0, 0.05, x.shape))
    )


@pytest.mark.parametrize(
    "build_net, expected",
    [
        (build_linear_model, set()),
        (build_stochastic_model, {"random"}),
        (build_model_with_generator, {"random"}),
    ],
)
def test_counters_and_generators_are_not_state(build_net, expected):
    (diagnostics,) = robvib.check(CallCounter(build_net()), make_synthetic_tensors(30)).values()
    assert diagnostics.keys() == expected


def test_state_that_takes_effect_only_after_many_calls_is_flagged():
    model = CallCounter(build_linear_model(), call_limit=200)
    results = robvib.bench(model, make_synthetic_tensors(30), attacks="square", eps=EPS)
    assert "stateful" in get_flags(results, "worst")


def test_audit_flags_model_in_training_mode():
    model = nn.Sequential(nn.Dropout(0.5), build_linear_model()).eval()
    assert not robvib.audit(model, *make_synthetic_tensors(8), 0.2).flags
    model[0].train()
    assert "training_mode" in robvib.audit(model, *make_synthetic_tensors(8), 0.2).flags
