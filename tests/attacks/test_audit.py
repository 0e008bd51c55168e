"""The audit: exact where the answer is known, and as strong as AutoAttack."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import robvib
from helpers.robust_net import EPSILONS, IMAGE_COUNT, load_autoattack_survivors, load_robust_net
from helpers.synthetic import (
    build_evaluated_model,
    build_linear_model,
    build_stochastic_model,
    compute_boundary_distance,
    get_digit_net,
    get_flags,
    get_value,
    load_digits,
    make_synthetic_tensors,
    trace_to_torchscript,
)
from robvib.attacks.audit import Audit
from robvib.attacks.scheduling.config import SchedulerConfig
from robvib.models.batched import MAX_BATCH_SIZE
from robvib.records.flags import UNRANKED_FLAGS
from robvib.records.model_results import read_records
from robvib.threat import LpThreatModel
from robvib.utils.passes import get_pass_count


def enable_bfloat16(monkeypatch):
    model = build_evaluated_model(build_linear_model(), *make_synthetic_tensors(8))
    module_name = type(model.autograd_source.precision_selector).__module__
    monkeypatch.setattr(f"{module_name}.has_native_bfloat16", lambda _: True)


@pytest.mark.parametrize("norm", ["Linf", "L2"])
@pytest.mark.parametrize("classes", [2, 3, 10, 1000])
def test_audit_is_exact_on_linear_models(norm, classes):
    model = build_linear_model(classes)
    x, y = make_synthetic_tensors(100, classes=classes, noise=0.06)
    distance = compute_boundary_distance(model, x, y, norm)
    eps = distance.median().item()
    survived = torch.from_numpy(robvib.audit(model, x, y, eps, norm).survived).bool()
    is_unambiguous = (distance - eps).abs() > 0.005 * eps
    assert torch.equal(survived[is_unambiguous], (distance > eps)[is_unambiguous])


@pytest.mark.parametrize("norm", EPSILONS)
def test_audit_matches_autoattack_on_a_robust_network(norm):
    test, reference = load_digits().test[:IMAGE_COUNT], load_autoattack_survivors(norm)
    result = robvib.audit(load_robust_net(), test.x, test.y, EPSILONS[norm], norm)
    survived = torch.from_numpy(result.survived).bool()
    assert reference.float().mean() > 0.3 and not set(result.flags) & UNRANKED_FLAGS
    assert survived.sum() <= reference.sum() and (survived & ~reference).sum() <= 1


def test_surrogate_gradients_find_examples_behind_inactive_relus():
    test, reference = load_digits().test[:50], load_autoattack_survivors("L2")[:50]
    traced = trace_to_torchscript(load_robust_net(), test.x)
    assert robvib.audit(traced, test.x, test.y, 1.5, "L2").survived.sum() < 0.7 * reference.sum()


def test_robust_accuracy_does_not_depend_on_the_batch_size(monkeypatch):
    test, masks = load_digits().test[:60], []
    for size in (512, 16):
        monkeypatch.setitem(MAX_BATCH_SIZE, "cpu", size)
        masks.append(robvib.audit(load_robust_net(), test.x, test.y, 0.3, device="cpu").survived)
    assert 0.5 < masks[0].mean() < 0.9 and (masks[0] != masks[1]).sum() <= 1


@pytest.mark.parametrize("attack", ["audit", "pgd"])
def test_eps_below_bfloat16_resolution_uses_float32(attack, monkeypatch):
    enable_bfloat16(monkeypatch)
    model, (x, y) = build_linear_model(2), make_synthetic_tensors(100, classes=2, noise=0.05)
    # Each image is perturbed to within a thousandth of the boundary.
    direction = (model[1].weight[1 - y] - model[1].weight[y]).sign().view_as(x).detach()
    distances = torch.linspace(0.00005, 0.001, 100)
    x = (
        x
        + (compute_boundary_distance(model, x, y, "Linf") - distances).view(-1, 1, 1, 1) * direction
    )
    np.savez("near.npz", x_test=x.numpy(), y_test=y.numpy())
    assert get_value(robvib.bench(model, "near.npz", attacks=attack, eps=0.000525), attack) == 50
    evaluated = build_evaluated_model(model, *make_synthetic_tensors(classes=2))
    threats = [LpThreatModel("Linf", eps) for eps in (0.1, 0.000525)]
    dtypes = [evaluated.select_precision(threat).dtype for threat in threats]
    assert dtypes == [torch.bfloat16, torch.float32]


class InputCastingSequential(torch.nn.Sequential):
    """As Hugging Face's vision transformers do."""

    def forward(self, x):
        return super().forward(x.to(self[0].weight.dtype))


@pytest.mark.parametrize("module_class", [torch.nn.Sequential, InputCastingSequential])
def test_mixed_precision_resolves_perturbations_below_bfloat16_resolution(
    monkeypatch, module_class
):
    enable_bfloat16(monkeypatch)
    x = 0.75 + torch.randint(32, (16, 1, 64, 64), generator=torch.Generator().manual_seed(0)) / 256
    # The first layer subtracts the mean pixel value, so its outputs are small.
    model = module_class(torch.nn.Conv2d(1, 1, 1), *build_linear_model(2, (1, 64, 64)))
    model[0].weight.data.fill_(1), model[0].bias.data.fill_(-0.8125), model[2].bias.data.zero_()
    y = model(x).argmax(1)
    evaluated, threat = build_evaluated_model(model, x, y), LpThreatModel("Linf", 0.001)
    mixed = evaluated.autograd_source.select_minimum_norm_precision(threat)
    perturbed = x + 0.001 * model[2].weight[0].view(64, 64).sign()
    assert (mixed.precision_name, evaluated.select_precision(threat).precision_name) == (
        "mixed",
        "float32",
    )
    assert torch.equal(perturbed.bfloat16().float(), x)
    expected, actual = (each(perturbed)[:, 0] - each(x)[:, 0] for each in (model, mixed))
    assert torch.allclose(actual, expected, rtol=0.1) and model[0].weight.dtype == torch.float32


def test_stochastic_model_is_flagged_unconverged_if_eot_rounds_run_out(monkeypatch):
    monkeypatch.setattr(Audit, "scheduler_config", SchedulerConfig(eot_round_steps=(1,)))
    result = robvib.audit(build_stochastic_model(), *make_synthetic_tensors(20), 0.05)
    assert "unconverged" in result.flags


@settings(derandomize=True, deadline=None, max_examples=6, database=None)
@given(st.sampled_from(["Linf", "L2", "L1"]), st.floats(0.02, 0.9), st.integers(0, 99))
def test_adversarial_examples_are_misclassified_and_within_eps(norm, eps, seed):
    test = load_digits().test[seed : seed + 20]
    result = robvib.audit(get_digit_net(), test.x, test.y, eps, norm, seed=seed)
    assert LpThreatModel(norm, eps).verify(test.x, result.adversarial).all()
    is_correct = get_digit_net()(result.adversarial).argmax(1) == test.y
    assert is_correct.tolist() == result.survived.astype(bool).tolist()


def test_sweep_is_monotonic_and_saved_examples_match_each_accuracy(synthetic_file, tmp_path):
    model, test = build_linear_model(), robvib.load_dataset(synthetic_file).test
    options = {"attacks": "fgsm,audit", "eps": [0.04, 0.06, 0.08]}
    first = robvib.bench(model, synthetic_file, **options)
    results = robvib.bench(model, synthetic_file, save_adversarial=True, **options)
    assert results.value.tolist() == first.value.tolist() and not get_flags(results, "audit")
    adversarial_indices = []
    for eps in options["eps"]:
        (path,) = (tmp_path / "results/adversarial").glob(f"*audit-Linf-{eps}-*.npz")
        saved = np.load(path)
        index, images = saved["index"], torch.from_numpy(saved["x_adv"])
        assert images.dtype == torch.float32 and images.shape[1:] == (1, 8, 8)
        assert LpThreatModel("Linf", eps).verify(test.x[index], images).all()
        assert (model(images).argmax(1) != test.y[index]).all()
        assert get_value(results, "audit", eps=eps) == pytest.approx(100 - 100 * len(index) / 60)
        assert get_value(results, "worst", eps=eps) <= get_value(results, "fgsm", eps=eps)
        adversarial_indices.append(set(index))
    assert adversarial_indices[0] < adversarial_indices[1] < adversarial_indices[2]


def test_higher_effort_uses_more_passes_and_keeps_every_example():
    test, masks, passes = load_digits().test[:24], [], []
    for effort in (1, 3):
        before = get_pass_count()
        masks.append(robvib.audit(load_robust_net(), test.x, test.y, 0.31, effort=effort).survived)
        passes.append(get_pass_count() - before)
    assert 0 < masks[0].mean() < 1 and (masks[1] <= masks[0]).all() and passes[1] > 2.5 * passes[0]


def test_records_count_model_passes(synthetic_file):
    robvib.bench(build_linear_model(), synthetic_file, attacks="fgsm", eps=0.01, n_test=50)
    (record,) = [r for r in read_records([Path("results")]) if r.kind == "evasion"]
    assert 50 <= record.passes["backward"] < 150 and 100 <= record.passes["forward"] < 250
    assert pd.read_csv("results/blobs_costs.csv")["Backward passes an image"][0] >= 1
