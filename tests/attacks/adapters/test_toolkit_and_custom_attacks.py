"""Attacks by name from three toolkits, and custom attacks."""

from importlib.util import find_spec
from pathlib import Path

import pandas as pd
import pytest
import torch
from torch import nn

import robvib
from helpers.robust_net import load_robust_net
from helpers.synthetic import (
    Wrapped,
    build_evaluated_model,
    build_linear_model,
    compute_boundary_distance,
    get_flags,
    get_value,
    load_digits,
)
from robvib import RobvibError
from robvib.attacks.base import MinimizationAttack
from robvib.pipeline.attacks import TOOLKITS, import_toolkit_adapter, load_attack
from robvib.threat import LpThreatModel, get_norm
from robvib.utils.errors import IncompleteRun, NotApplicable
from robvib.utils.seeding import fork_seeded_rng

needs_foolbox = pytest.mark.skipif(find_spec("foolbox") is None, reason="needs the foolbox extra")
LISTED_ATTACKS = [
    pytest.param(f"{toolkit}:{name}", norm, marks=[needs_foolbox] * (toolkit == "foolbox"))
    for toolkit in TOOLKITS
    for name, capabilities in import_toolkit_adapter(toolkit).SUPPORTED_ATTACKS.items()
    for norm in capabilities.norms
]
# Fewer steps than the defaults, where those take long.
REDUCED_SETTINGS = {
    "steps": 30,
    "max_iter": 12,
    "max_iterations": 30,
    "n_queries": 200,
    "max_eval": 100,
}
REDUCED_SETTINGS |= {
    "binary_search_steps": 5,
    "initial_const": 0.3,
    "nb_random_init": 1,
    "max_gradient_eval_steps": 100,
}
REDUCED_SETTINGS |= {"searches": 2, "init_eval": 20, "num_trial": 3}
# Gradient-free attacks converge slowly.
EXTENDED_SETTINGS = {
    "art:SquareAttack": {"max_iter": 150},
    "torchattacks:Square": {"n_queries": 500},
}
EXTENDED_SETTINGS |= {
    "art:BoundaryAttack": {"max_iter": 100},
    "foolbox:BoundaryAttack": {"steps": 1500},
}
IMAGE_COUNT = 8


def build_linear_task(norm, shape=(3, 8, 8), class_count=4, logit_offset=0):
    """A linear model, images about equally far from its boundary, and the largest exact distance.

    The weights are smooth, so that attacks that blur or resize can follow them.
    """
    generator = torch.Generator().manual_seed(0)
    coarse = torch.randn(class_count, shape[0], 2, 2, generator=generator)
    weight = nn.functional.interpolate(coarse, shape[1:], mode="bilinear").flatten(1)
    layer = nn.Linear(weight.shape[1], class_count).requires_grad_(False)
    layer.load_state_dict({"weight": weight, "bias": logit_offset - 0.5 * weight.sum(1)})
    model = nn.Sequential(nn.Flatten(), layer).eval()
    x = 0.4 + 0.2 * torch.rand(200, *shape, generator=generator)
    top_logits, y = model(x).max(1)
    gradient_norms = (weight[y, None] - weight).norm(get_norm(norm).dual_order, dim=2)
    distances = ((top_logits[:, None] - model(x)) / gradient_norms).nan_to_num(torch.inf).amin(1)
    indices = distances.argsort()[100 : 100 + IMAGE_COUNT]
    return model, x[indices], y[indices], float(distances[indices].max())


def compute_success_rate(model, x, y, x_adv, threat):
    return float(((model(x_adv).argmax(1) != y) & threat.verify(x, x_adv)).float().mean())


def run_listed_attack(name, norm, **task_options):
    """The success rate within a few times the exact distance."""
    model, x, y, distance = build_linear_task(norm, **task_options)
    attack_class = load_attack(name)
    settings = {
        k: v for k, v in REDUCED_SETTINGS.items() if k in attack_class.Settings.model_fields
    }
    attack = attack_class(**settings | EXTENDED_SETTINGS.get(name, {}))
    threat = LpThreatModel(
        norm, (8 if name.endswith(("NoiseAttack", "BoundaryAttack")) else 4) * distance
    )
    search_threat = (
        LpThreatModel(norm, torch.inf) if isinstance(attack, MinimizationAttack) else threat
    )
    with fork_seeded_rng("test"):
        (proposal,) = attack.sweep(build_evaluated_model(model, x, y), x, y, [search_threat])
    assert search_threat.verify(x, proposal.images).all() and not attack.is_ranking_attack
    return compute_success_rate(model, x, y, proposal.images, threat)


@pytest.mark.parametrize("name, norm", LISTED_ATTACKS)
def test_every_listed_attack_succeeds_near_the_exact_distance(name, norm):
    # TPGD ignores the labels, and moves either way from a random start.
    assert run_listed_attack(name, norm) >= (0.625 if name.endswith("TPGD") else 0.75)


@pytest.mark.parametrize(
    "norm, largest_factor, lowest_rate", [("Linf", 8, 0.625), ("L2", 8, 0.75), ("L1", 4, 0.75)]
)
def test_pure_noise_rarely_reaches_that_success_rate(norm, largest_factor, lowest_rate):
    model, x, y, distance = build_linear_task(norm)
    threat = LpThreatModel(norm, largest_factor * distance)
    generator = torch.Generator().manual_seed(0)
    pass_count = 0
    for _ in range(100):
        direction = threat.norm.get_steepest_direction(torch.randn(x.shape, generator=generator))
        x_adv = threat.build_projector(x)(x + threat.eps * direction)
        pass_count += compute_success_rate(model, x, y, x_adv, threat) >= lowest_rate
    assert pass_count <= 2


@pytest.mark.parametrize(
    "name, norm, task_options",
    [
        ("torchattacks:TIFGSM", "Linf", {"shape": (1, 8, 8)}),
        ("torchattacks:TIFGSM", "Linf", {"shape": (1, 12, 8)}),
        ("torchattacks:DIFGSM", "Linf", {"shape": (3, 8, 12)}),
        ("torchattacks:Square", "Linf", {"shape": (3, 8, 12)}),
        ("torchattacks:Square", "L2", {"shape": (1, 8, 12)}),
        ("torchattacks:Square", "L2", {"shape": (1, 3, 4)}),
        ("art:SquareAttack", "Linf", {"shape": (1, 12, 8)}),
        ("art:SquareAttack", "Linf", {"shape": (1, 4, 4)}),
        ("torchattacks:APGDT", "Linf", {"class_count": 2}),
        ("torchattacks:APGDT", "L2", {"class_count": 3, "logit_offset": -100}),
        ("art:NewtonFool", "L2", {"logit_offset": -100}),
        ("art:NewtonFool", "L2", {"class_count": 2, "logit_offset": 100}),
    ],
)
def test_attacks_that_assume_a_shape_or_probabilities_succeed(name, norm, task_options):
    assert run_listed_attack(name, norm, **task_options) >= 0.75


def test_an_attack_with_too_few_channels_is_not_applicable():
    with pytest.raises(NotApplicable, match="at most 3 channels, and the images have 4"):
        load_attack("torchattacks:TIFGSM").capabilities.requirements.pad_images(
            torch.rand(2, 4, 8, 8)
        )


@needs_foolbox
def test_a_minimum_norm_attack_is_as_strong_as_foolboxs_call_at_each_eps():
    import foolbox

    model, test = load_robust_net(), load_digits().test[:100]
    eps_values = [0.1, 0.15, 0.2, 0.25]
    wrapped = foolbox.PyTorchModel(model, bounds=(0, 1), device="cpu")
    *_, expected = foolbox.attacks.LinfDeepFoolAttack()(
        wrapped, test.x, test.y, epsilons=eps_values
    )
    is_correct = model(test.x).argmax(1) == test.y
    x, y = test.x[is_correct], test.y[is_correct]
    attack = load_attack("foolbox:LinfDeepFoolAttack")()
    x_adv = attack.minimize_distance(
        build_evaluated_model(model, x, y), x, y, get_norm("Linf")
    ).images
    for eps, is_adversarial in zip(eps_values, expected[:, is_correct], strict=True):
        actual = compute_success_rate(model, x, y, x_adv, LpThreatModel("Linf", eps))
        assert actual >= is_adversarial.float().mean()


def test_step_sizes_scale_with_eps_unless_the_user_sets_one(synthetic_file):
    options = {"attacks": "torchattacks:NIFGSM", "eps": 0.3, "n_test": 20}
    confident = Wrapped(build_linear_model(), after=lambda z: 1000 * z)
    scaled = robvib.bench(confident, synthetic_file, **options)
    settings = {"torchattacks:NIFGSM.alpha": "0.2/255"}
    short = robvib.bench(confident, synthetic_file, settings=settings, out="short", **options)
    assert [get_value(results, "torchattacks:NIFGSM") for results in (scaled, short)] == [0, 100]
    assert "weakly_evaluated" in get_flags(scaled, "worst")


@needs_foolbox
def test_a_minimization_attack_contributes_to_the_curve_of_its_norm(synthetic_file):
    results = robvib.bench(
        build_linear_model(),
        synthetic_file,
        attacks="foolbox:L2DeepFoolAttack,art:FastGradientMethod",
        eps=0.1,
    )
    test = robvib.load_dataset(synthetic_file).test
    exact = (
        compute_boundary_distance(build_linear_model(), test.x, test.y, "L2").quantile(0.5).item()
    )
    assert get_value(
        results, "foolbox:L2DeepFoolAttack", "median_distance", norm="L2"
    ) == pytest.approx(exact, rel=0.02)
    assert pd.read_csv("results/blobs_distances.csv").Rank.isna().all()


CUSTOM_ATTACKS_SOURCE = """
import torch, torchattacks
from robvib.attacks.base import Attack, Proposal

def sign_step(model, x, y, eps, fraction=1.0):
    x.requires_grad_()
    (gradient,) = torch.autograd.grad(torch.nn.functional.cross_entropy(model(x), y), x)
    return (x + fraction * eps * gradient.sign()).clamp(0, 1)

class CustomBIM(torchattacks.BIM):
    pass

class ClaimsStrong(Attack):
    is_ranking_attack = True
    def search(self, model, x, y, threat):
        return Proposal(x)
"""


def test_custom_attacks_run_and_are_not_ranked(synthetic_file, run):
    Path("mine.py").write_text(CUSTOM_ATTACKS_SOURCE)
    names = ["mine.py:sign_step", "mine.py:CustomBIM", "mine.py:ClaimsStrong"]
    results = robvib.bench(build_linear_model(), synthetic_file, attacks=",".join(names), eps=0.2)
    assert [get_value(results, name) for name in names] == [0, 0, 100]
    assert pd.read_csv("results/blobs_leaderboard.csv").Rank.isna().all()
    assert (
        "fraction=1.0" in run("list mine.py:sign_step")[1]
        and "decay=" in run("list torchattacks:MIFGSM")[1]
    )
    with pytest.raises(IncompleteRun, match=r"outside Linf 0\.2"):
        robvib.bench(
            build_linear_model(),
            synthetic_file,
            attacks=names[0],
            eps=0.2,
            settings={"sign_step.fraction": 2},
        )

    def invert_pixels(model, x, y):
        return 1 - x

    assert (
        get_value(
            robvib.bench(build_linear_model(), synthetic_file, attacks=[invert_pixels]),
            "invert_pixels",
            "median_distance",
        )
        < 1
    )


@pytest.mark.parametrize(
    "attack, message",
    [
        ("torchattacks:PGDL2", "does not support Linf, only L2"),
        ("torchattacks:OnePixel", "L0"),
        ("torchattacks:AutoAttack", "use --attacks autoattack"),
        ("art:HopSkip", "did you mean 'HopSkipJump'"),
        ("torch.nn:Linear", "is no attack"),
    ],
)
def test_an_unsupported_attack_is_rejected_before_any_training(attack, message, synthetic_file):
    with pytest.raises(RobvibError, match=message):
        robvib.bench("baseline", synthetic_file, attacks=attack, eps=0.1)
    assert not list(Path().glob("cache/models/*"))


def test_attacks_of_one_name_from_two_toolkits_get_a_column_each(synthetic_file):
    settings = {"torchattacks:PGD.steps": 1, "torchattacks:PGD.alpha": 0.001}
    results = robvib.bench(
        build_linear_model(),
        synthetic_file,
        attacks="pgd,torchattacks:PGD",
        eps=0.12,
        settings=settings,
    )
    row = pd.read_csv("results/blobs_leaderboard.csv").iloc[0]
    assert row["PGD"] == pytest.approx(get_value(results, "pgd"), abs=0.01)
    assert row["torchattacks:PGD"] > row["PGD"] + 50
