"""The curve: each image's minimum perturbation distance, and the tables derived from it."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.optimize import brentq

import robvib
from helpers.masking import HEADS, run_untraced
from helpers.robust_net import load_robust_net
from helpers.synthetic import (
    Wrapped,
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
from robvib.attacks.base import Proposal
from robvib.attacks.curve import Curve
from robvib.records.model_results import read_records

ORDERS = {"Linf": np.inf, "L2": 2, "L1": 1}


def compute_exact_distance(gradient, margin, x, norm):
    """Return the smallest norm of a perturbation within [0, 1] that zeroes a linear `margin`."""
    magnitudes, limits = np.abs(gradient), np.where(gradient < 0, 1 - x, x)
    if magnitudes @ limits <= margin:
        return np.inf
    if norm == "L1":
        order = np.argsort(-magnitudes)
        return np.interp(
            margin,
            np.r_[0, np.cumsum((magnitudes * limits)[order])],
            np.r_[0, np.cumsum(limits[order])],
        )
    profile = magnitudes if norm == "L2" else np.ones_like(magnitudes)
    scale = brentq(
        lambda t: magnitudes @ np.minimum(t * profile, limits) - margin, 0, 1e9, xtol=1e-14
    )
    return np.linalg.norm(np.minimum(scale * profile, limits), ORDERS[norm])


@pytest.mark.parametrize("norm", ORDERS)
@pytest.mark.parametrize("classes, side", [(2, 8), (10, 8), (30, 20)])
def test_distances_on_linear_models_are_within_1_percent_and_never_below(norm, classes, side):
    torch.manual_seed(classes)
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(side**2, classes))
    model[1].weight.data *= 0.5 + torch.rand(classes, 1)
    # Many pixels are black or white, so the box matters.
    x = (1.6 * torch.rand(40, 1, side, side) - 0.3).clamp(0, 1)
    weight, logits = model[1].weight.detach().double().numpy(), model(x).detach().double().numpy()
    y = logits.argmax(1)
    expected = [
        min(
            compute_exact_distance(weight[c] - weight[k], z[c] - z[k], image, norm)
            for k in range(classes)
            if k != c
        )
        for image, z, c in zip(x.flatten(1).double().numpy(), logits, y, strict=True)
    ]
    actual = robvib.curve(model, x, y, norm).distances
    # The last term allows for the step beyond the boundary that exceeds rounding errors.
    assert (expected <= actual).all()
    assert (actual < 1.01 * np.array(expected) + 1e-4 * np.median(expected)).all()


@pytest.mark.parametrize("norm", ORDERS)
def test_each_distance_belongs_to_an_example_misclassified_at_batch_size_one(norm):
    test = load_digits().test[:30]
    y = torch.cat([(test.y[:2] + 1) % 10, test.y[2:]])
    result = robvib.curve(get_digit_net(), test.x, y, norm)
    norms = (result.adversarial - test.x).flatten(1).norm(ORDERS[norm], dim=1)
    np.testing.assert_allclose(norms, result.distances, rtol=1e-5)
    assert result.adversarial.min() >= 0 and result.adversarial.max() <= 1
    assert all(
        get_digit_net()(image[None]).argmax() != label
        for image, label in zip(result.adversarial, y, strict=True)
    )
    assert result.distances[:2].tolist() == [0, 0] and result.median == np.median(result.distances)
    assert (
        result.accuracy(result.median) == 50
        and result.interval[0] < result.median < result.interval[1]
    )


def test_curve_agrees_with_the_audit_on_a_robust_network():
    test = load_digits().test[:50]
    result = robvib.curve(load_robust_net(), test.x, test.y, "L2")
    # Many distances are very near the median, so the tolerance applies to eps.
    audited = robvib.audit(load_robust_net(), test.x, test.y, 0.98 * result.median, "L2")
    assert not result.flags and audited.accuracy >= 50 - 2


@pytest.mark.parametrize("head", ["sawtooth", "one-hot", "softmax"])
def test_output_head_does_not_change_distances(head):
    x, y = make_synthetic_tensors(30, noise=0.05)
    result = robvib.curve(Wrapped(build_linear_model(), after=lambda z: HEADS[head](z, 2.0)), x, y)
    np.testing.assert_allclose(
        result.distances, compute_boundary_distance(build_linear_model(), x, y, "Linf"), rtol=0.01
    )
    assert "masked" not in result.flags


def read_table(name="leaderboard"):
    return pd.read_csv(f"results/blobs_{name}.csv", dtype=str).fillna("").set_index("Method")


def build_noisy_weight_model(noise_scale):
    """Return `build_linear_model()` with noise on its weights, which makes it less robust."""
    model = build_linear_model()
    noise = torch.randn(4, 64, generator=torch.Generator().manual_seed(0))
    model[1].weight.data += noise_scale * noise
    model[1].bias.data -= noise_scale * noise.sum(1) / 2
    return model


def test_median_distance_ranks_unmasked_models_when_no_eps_is_set(synthetic_file):
    untraced = Wrapped(torch.nn.Identity(), run_untraced(build_linear_model()))
    results = robvib.bench(
        [build_noisy_weight_model(1), build_linear_model(), untraced],
        synthetic_file,
        name=["weak", "robust", "untraced"],
        n_test=30,
    )
    assert read_table().Rank.to_dict() == {"robust": "1", "weak": "2", "untraced": ""}
    assert "masked" in read_table()["Median distance"]["untraced"]
    test = robvib.load_dataset(synthetic_file).test[:30]
    expected = np.median(
        compute_boundary_distance(build_linear_model(), test.x, test.y, "Linf").clamp_min(0)
    )
    assert get_value(results, "curve", "median_distance", defense="robust") == pytest.approx(
        expected, rel=0.01
    )
    assert read_table("differences").loc["robust"].Differ == "yes"


def test_masked_flag_of_the_audit_removes_the_rank_by_distance(synthetic_file):
    robvib.bench(build_linear_model(), synthetic_file, attacks="audit,curve", eps=0.05, n_test=20)
    assert read_table("distances").Rank.tolist() == ["1"]
    (audit,) = (r for r in read_records([Path("results")]) if r.kind == "evasion")
    replace(audit, flags=["masked"]).save(Path("results"))
    robvib.report("results")
    assert read_table("distances").Rank.tolist() == [""]


def test_the_median_orders_rows_whose_worst_cases_tie(synthetic_file):
    robvib.bench(
        [build_noisy_weight_model(1), build_linear_model()],
        synthetic_file,
        name=["a", "b"],
        attacks="audit",
        eps=0.3,
    )
    assert read_table().Rank.tolist() == ["1", "1"]
    robvib.bench(
        [build_noisy_weight_model(1), build_linear_model()],
        synthetic_file,
        name=["a", "b"],
        attacks="curve",
    )
    assert read_table().Rank.to_dict() == {"b": "1", "a": "2"} and set(read_table().Worst) == {
        "0.00"
    }


def test_accuracy_at_a_new_eps_is_read_from_records_and_flagged(synthetic_file, monkeypatch, run):
    results = robvib.bench(
        build_linear_model(), synthetic_file, attacks="pgd,audit,curve", eps=0.06
    )
    assert "curve_only" not in get_flags(results, "worst")
    monkeypatch.setattr(Curve, "minimize_distance", None)
    assert run("report results --eps 0.07")[0] == 0
    later = pd.read_csv("results/results.csv").query("eps == 0.07")
    test = robvib.load_dataset(synthetic_file).test
    expected = (
        100
        * (compute_boundary_distance(build_linear_model(), test.x, test.y, "Linf") > 0.07)
        .double()
        .mean()
    )
    assert get_value(later, "worst") == pytest.approx(expected, abs=2) and get_flags(
        later, "worst"
    ) == {"curve_only"}
    assert read_table("worst")["eps=0.07"].iloc[0].endswith("(curve_only)")
    again = robvib.bench(build_linear_model(), synthetic_file, attacks="curve", eps=0.07)
    assert get_value(again, "curve", eps=0.07) == pytest.approx(get_value(later, "curve"))
    assert "none in L2" in run("report results --eps 1 --norm L2")[2]


def test_distances_of_all_attacks_merge_by_minimum(synthetic_file):
    results = robvib.bench(
        build_linear_model(), synthetic_file, attacks="cw,fgsm", norm="L2", eps=[0.3, 2]
    )
    assert "weakly_evaluated" in get_flags(results[results.metric == "median_distance"], "worst")
    results = robvib.bench(
        build_linear_model(), synthetic_file, attacks="curve", norm="L2", eps=0.5
    )
    distances = [r.arrays["distance"] for r in read_records([Path("results")]) if r.kind != "clean"]
    assert get_value(results, "worst", "median_distance") == pytest.approx(
        np.median(np.min(distances, 0))
    )
    assert (
        get_value(results, "curve", "median_distance")
        <= get_value(results, "cw", "median_distance") * 1.005
    )
    assert all("x_adv" not in name for r in read_records([Path("results")]) for name in r.arrays)


def test_stochastic_model_median_is_the_eps_at_half_accuracy():
    data, noise_std = save_synthetic_data("blobs.npz", test=200, classes=2, noise=0.07), 0.1
    model, test = build_linear_model(2), robvib.load_dataset(data).test
    gradient, distance = (
        (model[1].weight[0] - model[1].weight[1]).detach(),
        compute_boundary_distance(model, test.x, test.y, "Linf"),
    )

    def compute_accuracy(eps):
        return (
            torch.special.ndtr((distance - eps) * gradient.norm(1) / (noise_std * gradient.norm()))
            .mean()
            .item()
        )

    results = robvib.bench(build_stochastic_model(model, noise_std), data, attacks="curve")
    (row,) = results.query("metric == 'median_distance' and attack == 'curve'").itertuples()
    assert row.value == pytest.approx(
        brentq(lambda eps: compute_accuracy(eps) - 0.5, 0, 1), rel=0.03
    )
    assert "falls through 50%" in row.note and read_table().Rank.tolist() == ["1"]
    grid = results.query("metric == 'accuracy' and attack == 'curve'")
    np.testing.assert_allclose(
        grid.value, [100 * compute_accuracy(eps) for eps in grid.eps], atol=3
    )
    assert len(grid) > 4


def test_default_l1_attacks_are_those_that_support_l1(synthetic_file):
    results = robvib.bench(build_linear_model(), synthetic_file, norm="L1", eps=2, n_test=20)
    assert set(results.attack) == {"clean", "audit", "curve", "worst"}
    assert 0 < get_value(results, "audit") == get_value(results, "curve") < 100


def test_a_point_just_short_of_the_boundary_does_not_count_as_infinitely_robust(monkeypatch):
    x, y = make_synthetic_tensors(20, noise=0.05)
    expected = robvib.curve(build_linear_model(), x, y)
    proposal = Proposal(x.lerp(expected.adversarial, 0.997))
    monkeypatch.setattr(Curve, "minimize_distance", lambda *_: proposal)
    actual = robvib.curve(build_linear_model(), x, y)
    np.testing.assert_allclose(actual.distances, expected.distances, rtol=0.01)
