"""Membership inference, on models with known leakage."""

from pathlib import Path

import numpy as np
import pytest
import torch

from helpers.metrics import get_row, run_metrics
from helpers.synthetic import (
    Wrapped,
    build_evaluated_model,
    build_linear_model,
    compute_boundary_distance,
    get_value,
    make_synthetic_data,
    make_synthetic_tensors,
    save_synthetic_data,
)
from robvib.evaluators.membership.art_attacks import run_label_only, run_rule_based
from robvib.utils.seeding import fork_seeded_rng


def test_each_image_passes_through_the_model_once_for_all_metrics():
    splits = {
        "train": make_synthetic_data(700, seed=1),
        "holdout": make_synthetic_data(700, seed=2),
        "test": make_synthetic_data(3000),
    }
    np.savez(
        "data.npz",
        **{f"{k}_{p}": v for p, xy in splits.items() for k, v in zip("xy", xy, strict=True)},
    )
    batch_sizes = []
    # Duplicates within a batch are padding.
    model = Wrapped(
        build_linear_model(), lambda x: batch_sizes.append(len(x.detach().unique(dim=0))) or x
    )
    run_metrics(model, "data.npz", "calibration,membership")
    # The diagnostics add a few hundred.
    assert 4400 <= sum(batch_sizes) < 4400 + 600


def save_random_labels(train, holdout):
    rng, splits = np.random.RandomState(0), {"train": train, "holdout": holdout, "test": 20}
    arrays = {f"x_{split}": rng.rand(count, 8, 8) for split, count in splits.items()}
    arrays |= {f"y_{split}": rng.randint(4, size=count) for split, count in splits.items()}
    np.savez("random.npz", **arrays)
    return "random.npz"


def test_every_attack_exposes_a_model_that_memorized_its_images():
    settings = {"membership.rmia": True, "membership.reference_models": 2, "batch_size": 25}
    settings |= {"membership.label_only": True, "membership.label_only_images": 12}
    results = run_metrics(
        "baseline", save_random_labels(100, 100), "membership", epochs=40, settings=settings
    )
    aucs = results[results.metric == "mia_auc"].set_index("attack").value
    assert len(aucs) == 7 and aucs["worst"] == aucs.max()
    assert aucs.min() > 0.7 and aucs["rmia"] > 0.95
    assert get_value(results, "loss_threshold", "mia_balanced_accuracy") > 75
    assert get_value(results, "rmia", "mia_tpr_at_1pct_fpr") > 5
    assert "needs 1,000 non-members" in get_row(results, "worst", "mia_tpr_at_0.1pct_fpr").note
    assert Path("results/random_membership.png").exists()


def test_label_only_is_seeded_and_finds_a_boundary_that_noise_never_crosses():
    def map_noise_to_class_0(x):
        return torch.where(x.flatten(1).std(1)[:, None, None, None] > 0.2, first_of_class_0, x)

    x, y = make_synthetic_tensors(8, noise=0.03)
    first_of_class_0, y = x[y == 0][0], torch.cat([y[:-1], (y[-1:] + 1) % 4])
    model = build_evaluated_model(Wrapped(build_linear_model(), map_noise_to_class_0), x, y)

    def compute_distances():
        with fork_seeded_rng("label only"):
            return run_label_only(model, x, y.numpy(), x[:0])

    actual, expected = (
        compute_distances(),
        compute_boundary_distance(build_linear_model(), x, y, "L2").clamp(min=0).numpy(),
    )
    assert actual[-1] == 0 and (expected <= actual).all() and (actual <= 1.4 * expected).all()
    assert np.array_equal(actual, compute_distances())


@pytest.mark.parametrize("train, holdout", [(1000, 1000), (2500, 500)])
def test_an_untrained_model_scores_at_chance_level(train, holdout):
    results = run_metrics(build_linear_model(), save_random_labels(train, holdout), "membership")
    for metric, chance in {"mia_auc": 0.5, "mia_balanced_accuracy": 50}.items():
        rows = results[results.metric == metric]
        assert len(rows) == 5 and (rows.n == 2 * holdout).all()
        assert ((rows.ci_low < chance) & (chance < rows.ci_high)).all()


def test_duplicates_of_training_images_are_not_counted_as_non_members():
    arrays = dict(np.load(save_random_labels(100, 100)))
    for axis in "xy":
        arrays[f"{axis}_holdout"][:70] = arrays[f"{axis}_train"][:70]
    np.savez("copies.npz", **arrays)
    results = run_metrics(
        "baseline", "copies.npz", "membership", epochs=40, settings={"batch_size": 25}
    )
    worst_case = get_row(results, "worst", "mia_auc")
    assert worst_case.n == 60 and worst_case.value > 0.9


def test_membership_is_not_applicable_without_known_or_enough_images(synthetic_file):
    unknown = get_row(
        run_metrics(build_linear_model(), synthetic_file, "membership"), "worst", "mia_auc"
    )
    assert np.isnan(unknown.value) and "training set is unknown" in unknown.note
    results = run_metrics(
        "baseline", save_synthetic_data("few.npz", train=50), "membership", epochs=1
    )
    assert "5 held-out images" in get_row(results, "worst", "mia_auc").note


def test_the_rule_based_attack_handles_a_class_without_images():
    outputs = np.eye(4)[[0, 3, 3]]
    assert run_rule_based(outputs, np.array([0, 3, 0])).tolist() == [1, 1, 0]
