"""The result objects of `robvib.audit` and `robvib.curve`."""

from functools import partial

import pytest
import torch

import robvib
from helpers.synthetic import Wrapped, build_linear_model, make_synthetic_tensors
from robvib.records.flags import EXPLANATIONS


class StatefulModel(Wrapped):
    def __init__(self):
        super().__init__(build_linear_model())
        self.register_buffer("running_mean", torch.zeros(()))

    def forward(self, x):
        self.running_mean += x.detach().mean()
        return self.model(x) + 0.01 * self.running_mean * torch.arange(4)


@pytest.mark.parametrize("evaluate", [partial(robvib.audit, eps=0.05), robvib.curve])
def test_flag_explanation_includes_observation_of_model_check(evaluate):
    explanation = evaluate(StatefulModel(), *make_synthetic_tensors(8)).flags["stateful"]
    assert explanation.startswith(f"{EXPLANATIONS['stateful']} (")
    assert "running_mean" in explanation
