"""FGSM, PGD, CW and AutoAttack, including the failure modes of their toolkits."""

import sys

import numpy as np
import pandas as pd
import pytest
import torch
import torchattacks

import robvib
from helpers.synthetic import (
    Wrapped,
    build_evaluated_model,
    build_linear_model,
    build_stochastic_model,
    compute_boundary_distance,
    get_digit_net,
    get_flags,
    get_value,
    load_digits,
    make_synthetic_tensors,
    save_synthetic_data,
)
from robvib.attacks.adapters.autoattack import AutoAttack
from robvib.attacks.adapters.carlini_wagner import CW
from robvib.attacks.adapters.torchattacks import EOTPGD, FGSM, PGD
from robvib.attacks.base import Attack, Proposal
from robvib.data import Split
from robvib.data.named import THREAT_DEFAULTS
from robvib.models.evaluated import EvaluatedModel
from robvib.threat import LpThreatModel
from robvib.utils.errors import IncompleteRun
from robvib.utils.passes import PASS_COUNTS
from robvib.utils.registry import ATTACKS
from robvib.utils.seeding import fork_seeded_rng


def compute_robust_mask(attack, model, x, y, threat):
    evaluated_model = build_evaluated_model(model, x, y)
    (proposal,) = attack.sweep(evaluated_model, x, y, [threat])
    assert threat.verify(x, proposal.images).all()
    return evaluated_model.compute_correct_rate(
        proposal.images, y
    ) * evaluated_model.compute_correct_rate(x, y)


@pytest.mark.parametrize(
    "attack, norm, eps",
    [(a, *t) for a in (FGSM, PGD, EOTPGD) for t in (("Linf", 0.07), ("L2", 0.5))]
    + [(CW, "L2", 0.5)],
)
def test_attacks_succeed_exactly_on_images_within_eps_of_the_boundary(attack, norm, eps):
    torch.manual_seed(0)
    model, (x, y) = build_linear_model(2), make_synthetic_tensors(classes=2, noise=0.07)
    distance = compute_boundary_distance(model, x, y, norm)
    # Adam's steps only approximate the shortest path to the boundary.
    is_unambiguous = (distance - eps).abs() > (0.12 if attack is CW else 0.04) * eps
    assert 0.1 < (distance > eps).float().mean() < 0.9
    is_robust = compute_robust_mask(attack(), model, x, y, LpThreatModel(norm, eps)).bool()
    assert torch.equal(is_robust[is_unambiguous], (distance > eps)[is_unambiguous])


def test_fgsm_and_pgd_agree_with_unwrapped_torchattacks():
    torch.manual_seed(0)
    model, test = get_digit_net(), load_digits().test[:400]
    x, y = test.x, test.y
    references = {FGSM: torchattacks.FGSM(model, 0.1), PGD: torchattacks.PGD(model, 0.1, 0.01, 40)}
    for attack, reference in references.items():
        expected = (model(reference(x, y)).argmax(1) == y).float().mean().item()
        actual = (
            compute_robust_mask(
                attack(THREAT_DEFAULTS["mnist"]), model, x, y, LpThreatModel("Linf", 0.1)
            )
            .mean()
            .item()
        )
        assert 0.05 < expected < 0.8 and actual == pytest.approx(expected, abs=0.015)


def test_an_fgsm_sweep_computes_one_gradient():
    test = load_digits().test[:100]
    threats = [LpThreatModel("Linf", eps) for eps in (0.1, 0.2, 0.3)]
    evaluated_model = build_evaluated_model(get_digit_net(), test.x, test.y)
    separate_results = [
        FGSM().search(evaluated_model, test.x, test.y, threat).images for threat in threats
    ]
    before = PASS_COUNTS["backward"]
    for actual, expected in zip(
        FGSM().sweep(evaluated_model, test.x, test.y, threats), separate_results, strict=True
    ):
        torch.testing.assert_close(actual.images, expected)
    assert PASS_COUNTS["backward"] - before == 100


WRAPPERS = {
    "confident": {"after": lambda logits: 1000 * logits},
    "probabilities": {"after": lambda logits: logits.softmax(1)},
    "negative": {"after": lambda logits: logits.log_softmax(1) - 5},
    "writes to its input": {"before": lambda x: x.sub_(0.5).add_(0.5)},
    "needs contiguous input": {"before": lambda x: x.view(len(x), -1)},
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("attack, norm, eps", [(PGD, "Linf", 0.15), (PGD, "L2", 1), (CW, "L2", 1)])
def test_input_and_output_wrappers_do_not_weaken_an_attack(wrapper, attack, norm, eps):
    x, y = make_synthetic_tensors(60, shape=(3, 4, 5))
    model = Wrapped(build_linear_model(shape=(3, 4, 5)), **WRAPPERS[wrapper])
    assert compute_robust_mask(attack(), model, x, y, LpThreatModel(norm, eps)).sum() == 0


def test_cw_moves_pixels_that_are_exactly_black_or_white():
    x, y = make_synthetic_tensors(60)
    x = x.round()
    assert build_evaluated_model(build_linear_model(), x, y).compute_correct_rate(x, y).mean() > 0.9
    assert compute_robust_mask(CW(), build_linear_model(), x, y, LpThreatModel("L2", 4)).sum() == 0


def test_pgd_steps_can_always_cross_the_ball():
    def get_step_size(eps, threat_defaults=THREAT_DEFAULTS["mnist"], **settings):
        return PGD(threat_defaults, **settings).get_parameters(None, LpThreatModel("Linf", eps))[
            "step_size"
        ]

    assert get_step_size(0.3) == get_step_size(0.05) == 0.01
    assert get_step_size(0.6) == pytest.approx(2.5 * 0.6 / 40)
    assert get_step_size(0.3, steps=10) == pytest.approx(0.075)
    assert get_step_size(0.2, threat_defaults=None) == pytest.approx(0.0125)


def test_eps_zero_is_the_clean_accuracy_for_every_attack(tmp_path):
    data = save_synthetic_data(tmp_path / "hard.npz", test=12, noise=0.5)
    for name, model in {
        "deterministic": build_linear_model(),
        "stochastic": build_stochastic_model(level=0.4),
    }.items():
        results = robvib.bench(model, data, attacks=[*ATTACKS.built_in], eps=0, l2_eps=0, name=name)
        assert 30 < get_value(results, "clean") < 95
        assert set(results.value[(results.metric == "accuracy") & (results.eps == 0)]) == {
            get_value(results, "clean")
        }


@pytest.mark.parametrize("classes", [2, 3, 5])
def test_autoattack_runs_with_few_classes(classes, limit_square_queries):
    model, (x, y) = (
        build_linear_model(classes),
        make_synthetic_tensors(6, classes=classes, noise=0.07),
    )
    distance = compute_boundary_distance(model, x, y, "Linf")
    eps = distance.sort().values[2:4].mean().item()
    tracer = sys.gettrace()
    sys.settrace(lambda *_: None)
    is_robust = compute_robust_mask(AutoAttack(), model, x, y, LpThreatModel("Linf", eps))
    still_tracing = sys.gettrace()
    sys.settrace(tracer)
    assert torch.equal(is_robust.bool(), distance > eps) and still_tracing


@pytest.mark.parametrize("image_count, is_flagged", [(400, True), (600, False)])
def test_square_attacks_success_fraction_is_computed_over_all_images(image_count, is_flagged):
    # Only one clean image is classified correctly, and only Square Attack succeeds on it.
    model, (x, y) = (
        Wrapped(build_linear_model(), before=lambda x: (2 * x).round() / 2),
        make_synthetic_tensors(image_count),
    )
    y = torch.cat([model(x[:1]).argmax(1), model(x[1:]).argmin(1)])
    np.savez("one.npz", x_test=x.numpy(), y_test=y.numpy())
    results = robvib.bench(model, "one.npz", attacks="autoattack", eps=0.3)
    assert get_value(results, "autoattack") == 0 and "dead_gradients" in get_flags(
        results, "autoattack"
    )
    assert ("black_box_stronger" in get_flags(results, "autoattack")) == is_flagged


def test_only_the_model_that_calls_autograd_is_dynamic():
    def call_autograd(x):
        with torch.enable_grad():
            torch.autograd.grad((start := x.detach().requires_grad_()).sum(), start)
        return x

    x, y = make_synthetic_tensors(4)
    flags = [
        AutoAttack()
        .search(build_evaluated_model(model, x, y), x, y, LpThreatModel("Linf", 0.3))
        .flags
        for model in (Wrapped(build_linear_model(), call_autograd), build_linear_model())
    ]
    assert flags == [{"dynamic"}, set()]


def test_cw_accuracy_does_not_depend_on_the_other_eps_values():
    options = {"attacks": "cw", "norm": "L2", "n_test": 40, "settings": {"cw.steps": 20}}
    actual = [
        get_value(
            robvib.bench(get_digit_net(), load_digits(), eps=eps, out=eps, **options),
            "cw",
            eps=1.25,
        )
        for eps in ("1.25", "0.1,1.25,8")
    ]
    assert 10 < actual[0] == actual[1] < 80


def test_gradient_attacks_do_not_apply_to_a_model_without_gradients(synthetic_file):
    results = robvib.bench(
        Wrapped(build_linear_model(), torch.Tensor.detach), synthetic_file, eps=0.2
    )
    assert "not_applicable" in get_flags(results, "pgd") and np.isnan(get_value(results, "fgsm"))
    assert get_value(results, "worst") == 0
    assert pd.read_csv("results/blobs_leaderboard.csv").Rank.tolist() == [1]


@pytest.mark.parametrize("attack", ["eotpgd", "autoattack", "audit"])
def test_a_stochastic_model_gets_its_true_expected_accuracy(attack, tmp_path):
    """For two classes and Gaussian input noise, the best attack's result has a closed form."""
    data = save_synthetic_data(tmp_path / "two.npz", test=300, classes=2, noise=0.07)
    level, eps = 0.2, 0.06
    model, test = build_linear_model(2), robvib.load_dataset(data).test
    gradient = (model[1].weight[0] - model[1].weight[1]).detach()
    remaining_distance = compute_boundary_distance(model, test.x, test.y, "Linf") - eps
    expected = (
        100
        * torch.special.ndtr(remaining_distance * gradient.norm(1) / (level * gradient.norm()))
        .mean()
        .item()
    )
    results = robvib.bench(
        build_stochastic_model(model, level), data, attacks=["fgsm", attack], eps=eps
    )
    assert 40 < expected < 85 and "random" in get_flags(results, attack)
    assert get_value(results, attack) == pytest.approx(expected, abs=3)
    # Intersecting the two attacks' noisy outcomes would give far less.
    assert get_value(results, "worst") == pytest.approx(expected, abs=3)


def test_a_stochastic_model_with_one_hot_outputs_is_attacked_as_well_as_its_logits():
    vote = Wrapped(
        build_stochastic_model(level=0.2), after=lambda z: (z == z.amax(1, keepdim=True)).float()
    )
    x, y = make_synthetic_tensors(200, noise=0.07)
    logits_accuracy, vote_accuracy = (
        robvib.audit(model, x, y, 0.05).accuracy
        for model in (build_stochastic_model(level=0.2), vote)
    )
    assert 30 < logits_accuracy < 80 and vote_accuracy == pytest.approx(logits_accuracy, abs=3)


@pytest.mark.parametrize("draws", [1, 20])
def test_an_image_that_is_sometimes_correct_is_rarely_declared_adversarial(draws):
    model = Wrapped(torch.nn.Flatten(), after=lambda x: x * torch.randn_like(x) - 2 * x)
    model.draws = draws
    # The margin is N(-2, 1), so each image is correct in 2.3% of calls.
    x, y = torch.tensor([1.0, 0]).repeat(4000, 1).view(-1, 1, 1, 2), torch.zeros(4000).long()
    with fork_seeded_rng("test"):
        assert (
            EvaluatedModel(model, Split.of(x.numpy(), y.numpy()), x.device)
            .compute_selection_score(x, y)[1]
            .sum()
            < 160
        )


def test_eotpgd_is_a_default_for_stochastic_models_only(synthetic_file):
    deterministic, stochastic = (
        set(robvib.bench(m(), synthetic_file, eps=0.2, n_test=2, name=m.__name__).attack)
        for m in (build_linear_model, build_stochastic_model)
    )
    assert deterministic == {"clean", "fgsm", "pgd", "audit", "curve", "worst"}
    assert stochastic == deterministic | {"eotpgd"}


class OutOfBoundsAttack(Attack):
    name = "out_of_bounds"

    def search(self, model, x, y, threat):
        return Proposal(1 - x)


class RaisingAttack(Attack):
    name = "raising"

    def search(self, model, x, y, threat):
        raise RuntimeError("simulated failure")


@pytest.mark.parametrize(
    "attack, message",
    [(OutOfBoundsAttack, "outside Linf 0.01"), (RaisingAttack, "simulated failure")],
)
def test_a_faulty_attack_gives_a_failed_row_and_no_accuracy(
    attack, message, synthetic_file, monkeypatch
):
    monkeypatch.setitem(ATTACKS.locations, attack.name, f"{__name__}:{attack.__name__}")
    with pytest.raises(IncompleteRun, match=message):
        robvib.bench(build_linear_model(), synthetic_file, attacks=[attack.name, "fgsm"], eps=0.01)
    results = pd.read_csv("results/results.csv").fillna({"flags": ""})
    assert np.isnan(get_value(results, attack.name)) and np.isnan(get_value(results, "worst"))
    assert "failed" in get_flags(results, attack.name) and get_value(results, "fgsm") > 90
    assert "failed" in pd.read_csv(f"results/blobs_{attack.name}.csv").to_numpy()


def test_nan_gradients_are_flagged(synthetic_file):
    model = Wrapped(build_linear_model(), before=lambda x: x + (0 * x).sqrt())
    results = robvib.bench(model, synthetic_file, attacks="pgd,audit", eps=0.2)
    assert "nan_gradients" in get_flags(results, "pgd") and get_value(results, "worst") == 0


def test_cw_does_not_stop_at_a_chance_misclassification(synthetic_file):
    options = {"attacks": "cw", "norm": "L2", "eps": 1, "n_test": 30, "settings": {"cw.steps": 20}}
    assert (
        get_value(robvib.bench(build_stochastic_model(level=0.2), synthetic_file, **options), "cw")
        < 5
    )
