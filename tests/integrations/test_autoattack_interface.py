"""A script for the original AutoAttack package runs after a change of its import."""

import random
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import robvib
from helpers.synthetic import (
    Wrapped,
    build_linear_model,
    build_stochastic_model,
    compute_boundary_distance,
    make_synthetic_tensors,
)
from robvib import RobvibError
from robvib.attacks import audit
from robvib.integrations import AuditWarning
from robvib.integrations.autoattack import AuditAttack as AutoAttack
from robvib.models.evaluated import EvaluatedModel

pytestmark = pytest.mark.filterwarnings("error::robvib.integrations.AuditWarning")
X, Y = make_synthetic_tensors(40)
EPS = 0.06
EXPECTED_SURVIVORS = compute_boundary_distance(build_linear_model(), X, Y, "Linf") > EPS


# No image survives this eps, so a search ends after a few steps.
LARGE_EPS = 0.2


def attack_images(model, x=X, y=Y, eps=EPS, **options):
    return AutoAttack(model, eps=eps, verbose=False).run_standard_evaluation(x, y, **options)


def test_documented_usage_equals_the_direct_call_and_logs_its_result(capsys):
    model = build_linear_model()
    adversary = AutoAttack(model, "L2", 0.4, 3, True, [], "standard", False, "cpu", "log.txt")
    x_adv, y_adv = adversary.run_standard_evaluation(X, Y, bs=250, return_labels=True)
    expected = robvib.audit(model, X, Y, 0.4, "L2", seed=3)
    assert torch.equal(x_adv, expected.adversarial) and 0 < expected.accuracy < 100
    assert torch.equal(y_adv, adversary.get_logits(x_adv).argmax(1))
    output = capsys.readouterr().out
    assert output == Path("log.txt").read_text() and "autoattack" not in output.lower()
    assert output.endswith(f"robust accuracy: {expected.accuracy:.2f}%\n")
    assert 100 * adversary.clean_accuracy(x_adv, Y, bs=7) == pytest.approx(expected.accuracy)


def test_assigned_options_take_effect(capsys, monkeypatch):
    efforts, model = [], build_linear_model()
    monkeypatch.setattr(audit, "extend_search", lambda *values: efforts.append(values[3]) or set())
    adversary = AutoAttack(build_linear_model(3))
    adversary.model, adversary.norm, adversary.epsilon = model, "L1", 8
    adversary.seed, adversary.verbose, adversary.effort = 5, False, 2
    expected = robvib.audit(model, X[:4], Y[:4], 8, "L1", seed=5, effort=2).adversarial
    assert torch.equal(adversary.run_standard_evaluation(X[:4], Y[:4]), expected)
    assert not capsys.readouterr().out and not torch.equal(expected, X[:4]) and efforts == [2, 2]


@pytest.mark.parametrize(
    "statement, message",
    [
        ("AutoAttack(model, version='plus')", "version must be"),
        ("AutoAttack(model, attacks_to_run=['apgd-ce'])", "attacks_to_run"),
        ("AutoAttack(model, is_tf_model=True)", "PyTorch"),
        ("AutoAttack(model, norm='L0')", "unknown norm"),
        ("AutoAttack(model, eps=8)", "exceeds the pixel range"),
        ("AutoAttack(None)", "model must"),
        ("adversary.attacks_to_run = ['apgd-ce', 'fab']", "attacks_to_run"),
        ("adversary.apgd.n_restarts = 2", "effort"),
        ("adversary.eps = 0.1", "option 'eps'"),
        ("adversary.seed = 0.5", "integer"),
        ("adversary.set_version('rand')", "version must be"),
        ("adversary.run_standard_evaluation(X, Y, state_path='state.json')", "state_path"),
        ("adversary.run_standard_evaluation(X, Y, bs=0)", "batch size"),
        ("adversary.run_standard_evaluation(2 * X - 1, Y)", "outside the model's input range"),
        ("adversary.run_standard_evaluation(X * torch.nan, Y)", "outside"),
        ("adversary.run_standard_evaluation(X, Y[:3])", "40 images but 3 labels"),
        ("adversary.run_standard_evaluation(X, Y + 5)", "4 outputs"),
        ("adversary.run_standard_evaluation_individual(X, Y)", "run_standard_evaluation instead"),
    ],
)
def test_unsupported_usage_is_refused(statement, message):
    model = build_linear_model()
    with pytest.raises(RobvibError, match=message):
        exec(statement, globals() | {"model": model, "adversary": AutoAttack(model)})


def test_bs_limits_the_images_in_a_model_pass():
    sizes = []
    model = Wrapped(build_linear_model(), before=lambda x: sizes.append(len(x)) or x)
    x_adv = attack_images(model, bs=17)
    assert max(sizes) == 17
    assert torch.equal(model(x_adv).argmax(1) == Y, EXPECTED_SURVIVORS)


def build_model_with_batch_norm():
    return nn.Sequential(nn.BatchNorm2d(1, eps=1e-12), nn.Dropout(), *build_linear_model())


@pytest.mark.parametrize("is_function", [False, True])
def test_the_model_and_the_generators_come_back_unchanged(is_function):
    model = build_model_with_batch_norm().train()
    model[1].eval()
    model[3].bias.requires_grad_(False)
    model[3].weight.grad = torch.ones_like(model[3].weight)
    rng_states = torch.get_rng_state(), np.random.get_state()[1].copy(), random.getstate()
    with pytest.warns(AuditWarning, match="^training_mode") as caught:
        x_adv = attack_images((lambda x: model(x)) if is_function else model, eps=LARGE_EPS)
    assert caught[0].filename == __file__
    assert [layer.training for layer in model] == [True, False, True, True]
    assert model[0].num_batches_tracked == 0 and (model[3].weight.grad == 1).all()
    assert model[3].weight.requires_grad and not model[3].bias.requires_grad
    assert torch.equal(torch.get_rng_state(), rng_states[0]) and random.getstate() == rng_states[2]
    assert np.array_equal(np.random.get_state()[1], rng_states[1])
    assert (model.eval()(x_adv).argmax(1) != Y).all()


@pytest.mark.parametrize(
    "mode", [torch.no_grad, torch.inference_mode, partial(torch.autocast, "cpu")]
)
def test_the_callers_autograd_mode_has_no_effect(mode):
    model = build_linear_model()
    with mode():
        x_adv = attack_images(lambda x: model(x), X.clone(), eps=LARGE_EPS)
    assert (model(x_adv).argmax(1) != Y).all()


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16])
def test_examples_have_the_inputs_dtype_and_stay_adversarial_in_it(dtype):
    model, x = build_linear_model(), X.to(dtype)
    x_adv = attack_images(model, x)
    assert x_adv.dtype == dtype
    assert (x_adv.double() - x.double()).abs().max() <= EPS + max(1e-7, torch.finfo(dtype).eps / 4)
    is_correct = model(x_adv.float()).argmax(1) == Y
    assert torch.equal(is_correct, (x_adv == x).flatten(1).all(1))
    assert abs(int(is_correct.sum() - EXPECTED_SURVIVORS.sum())) <= 1


def test_one_image_and_a_batch_without_a_correct_image():
    model, index = build_linear_model(), int(EXPECTED_SURVIVORS.int().argmin())
    assert model(attack_images(model, X[[index]], Y[[index]])).argmax() != Y[index]
    assert torch.equal(attack_images(model, X[:3], (Y[:3] + 1) % 4), X[:3])


def test_a_stochastic_model_warns_and_every_image_is_perturbed():
    with pytest.warns(AuditWarning, match="^random"):
        x_adv = attack_images(build_stochastic_model(level=0.05), X[:8], Y[:8])
    assert EXPECTED_SURVIVORS[:8].any() and (x_adv != X[:8]).flatten(1).any(1).all()


@pytest.fixture
def analyses(monkeypatch):
    """A list with an entry for each time that a model is analyzed."""
    calls, initialize = [], EvaluatedModel.__init__
    monkeypatch.setattr(EvaluatedModel, "__init__", lambda *a: calls.append(1) or initialize(*a))
    return calls


def test_an_analysis_is_reused_until_a_batch_is_twice_as_large(analyses):
    model, call_count = build_linear_model(), []
    model.register_forward_hook(lambda *_: call_count.append(1))
    adversary = AutoAttack(model, eps=EPS, verbose=False)
    batches = zip(X.split([8, 15, 1, 16]), Y.split([8, 15, 1, 16]), strict=True)
    results = [(adversary.run_standard_evaluation(x, y), len(analyses)) for x, y in batches]
    x_adv, analysis_counts = zip(*results, strict=True)
    assert analysis_counts == (1, 1, 1, 2)
    assert torch.equal(model(torch.cat(x_adv)).argmax(1) == Y, EXPECTED_SURVIVORS)


@pytest.mark.parametrize(
    "change",
    [
        "model(X).square().mean().backward(); torch.optim.SGD(model.parameters(), 0.01).step()",
        "model.load_state_dict({'3.bias': model[3].bias + torch.eye(4)[0]}, strict=False)",
        "model[3].weight.data[0, 0] += 1e-6",
        "model[0].running_mean += 0.01",
        "model[0].eps = 0.1",
        "model[1] = nn.Hardtanh(0.2, 0.8).eval()",
        "model[3] = build_linear_model()[1]",
        "model.register_forward_hook(lambda _, inputs, logits: logits + inputs[0][:, 0, 0, :4])",
    ],
)
def test_a_changed_model_gets_the_result_of_a_new_attack(change, analyses):
    model, x, y = build_model_with_batch_norm().eval(), X[:6], Y[:6]
    function = lambda x: model(x)  # noqa: E731
    adversary = AutoAttack(function if "[3]" in change else model, eps=LARGE_EPS, verbose=False)
    adversary.run_standard_evaluation(x, y)
    exec(change, globals() | {"model": model})
    x_adv = adversary.run_standard_evaluation(x, y)
    assert len(analyses) == 2
    assert torch.equal(x_adv, attack_images(adversary.model, x, y, LARGE_EPS))
