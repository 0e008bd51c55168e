"""Interrupting the audit and the curve at any model call, and resuming them from the journal."""

import math
import random

import pytest
import torch
from safetensors.torch import load, save
from torch import nn

from helpers.masking import run_untraced
from helpers.synthetic import Wrapped, build_evaluated_model, build_stochastic_model
from robvib.attacks.audit import Audit
from robvib.attacks.black_box import surrogate
from robvib.attacks.curve import Curve
from robvib.attacks.scheduling.config import SchedulerConfig
from robvib.attacks.session import SearchSession
from robvib.models import batched
from robvib.models.margins import is_correct
from robvib.threat import LpThreatModel
from robvib.utils.seeding import fork_seeded_rng
from robvib.utils.stopping import StopRequested

IMAGE_COUNT, BLOCK_SIZE = 24, 8
# Few steps keep the tests fast.
CONFIG = SchedulerConfig(
    block_values=BLOCK_SIZE * 36,
    short_round_steps=(3, 4),
    long_round_steps=6,
    max_long_rounds=2,
    eot_round_steps=(2, 2),
    cross_check_queries=20,
)
MODELS = {
    "plain": lambda module: module,
    "stochastic": lambda module: build_stochastic_model(module, 0.01),
    "quantized": lambda module: Wrapped(module, lambda x: (x * 64).round() / 64),
    "untraced": lambda module: Wrapped(nn.Identity(), run_untraced(module)),
}


class InterruptibleSweep:
    """An attack on a random ReLU network, which stops at a given model call."""

    def __init__(self, monkeypatch, attack_class, model_name="plain", effort=1):
        with fork_seeded_rng("model"):
            self.x = torch.rand(IMAGE_COUNT, 1, 6, 6)
            layers = nn.Linear(36, 32), nn.ReLU(), nn.Linear(32, 12)
            self.module = nn.Sequential(nn.Flatten(), *layers).requires_grad_(False)
        self.module[-1].bias -= self.module(self.x).mean(0)
        self.y = self.module(self.x).argmax(1)
        self.model = build_evaluated_model(MODELS[model_name](self.module), self.x, self.y)
        self.attack = attack_class(effort=effort)
        self.attack.scheduler_config = CONFIG
        epsilons = [math.inf] if attack_class is Curve else [0.005, 0.02]
        self.threats = [LpThreatModel("Linf", eps) for eps in epsilons]
        monkeypatch.setattr(surrogate, "ROUND_COUNT", 1)
        monkeypatch.setattr(batched, "check_stop", self._count_call)

    def _count_call(self):
        self.call_count += 1
        if self.call_count == self.stop_call:
            raise StopRequested

    def run(self, session, stop_call=None):
        """Return each proposal's images and flags, or None after a stop."""
        self.call_count, self.stop_call = 0, stop_call
        try:
            with session, fork_seeded_rng("attack"):
                proposals = self.attack.sweep(self.model, self.x, self.y, self.threats)
                return [(each.images.tolist(), each.flags, each.slack) for each in proposals]
        except StopRequested:
            return None


@pytest.mark.parametrize(
    "attack_class, model_name, effort",
    [(Audit, name, 1) for name in MODELS]
    + [(Curve, name, 1) for name in MODELS if name != "stochastic"]
    + [(Audit, "plain", 2), (Curve, "plain", 2)],
)
def test_repeatedly_stopped_search_ends_with_the_uninterrupted_result(
    monkeypatch, attack_class, model_name, effort
):
    sweep = InterruptibleSweep(monkeypatch, attack_class, model_name, effort)
    # The first run also analyzes the model.
    sweep.run(SearchSession())
    expected, call_count = sweep.run(SearchSession()), sweep.call_count
    generator, state, actual, stop_count = random.Random(0), None, None, -1
    while actual is None:
        session = SearchSession(saved_state=state)
        actual = sweep.run(session, generator.randint(1, call_count // 3))
        state, stop_count = load(save(session.state_dict())), stop_count + 1
    assert actual == expected and stop_count >= 3
    assert sweep.run(SearchSession(saved_state=state)) == expected
    # A replay calls the model only to check the copies that it builds.
    assert sweep.call_count < call_count / 20


@pytest.mark.parametrize("attack_class", [Audit, Curve])
def test_progress_covers_whole_blocks_and_only_improves(monkeypatch, attack_class):
    sweep, reports = InterruptibleSweep(monkeypatch, attack_class), []
    sweep.threats = sweep.threats[-1:]

    def record_progress(progress):
        is_adversarial = ~is_correct(sweep.module(progress.images), sweep.y)
        assert torch.equal(is_adversarial, progress.distances.isfinite())
        reports.append((progress.searched_count, progress.distances.clone()))

    sweep.run(SearchSession(on_progress=record_progress))
    counts, distances = zip(*reports, strict=True)
    assert sorted(set(counts)) == list(range(0, IMAGE_COUNT + 1, BLOCK_SIZE))
    assert list(counts) == sorted(counts) and distances[-1].isfinite().any()
    assert (torch.stack(distances[1:]) <= torch.stack(distances[:-1])).all()


def test_stop_inside_a_descent_keeps_its_adversarial_examples(monkeypatch):
    sweep, batch_starts = InterruptibleSweep(monkeypatch, Audit), []
    sweep.threats = [LpThreatModel("Linf", 0.2)]
    for _ in range(2):
        batch_starts.clear()
        sweep.run(SearchSession(on_progress=lambda _: batch_starts.append(sweep.call_count)))
    # The third call is the last step of the first block's descent.
    session = SearchSession()
    assert sweep.run(session, batch_starts[0] + 3) is None
    is_adversarial = ~is_correct(sweep.module(session.progress.images), sweep.y)
    assert is_adversarial.tolist() == [True] * BLOCK_SIZE + [False] * (IMAGE_COUNT - BLOCK_SIZE)
