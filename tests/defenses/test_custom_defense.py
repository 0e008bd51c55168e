"""A user's `LossDefense`, training history, and any model as REF-VIB's reference."""

from pathlib import Path

import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import robvib
from helpers.synthetic import Wrapped, build_linear_model, get_value, make_synthetic_tensors
from robvib import RobvibError
from robvib.data.arrays import to_split
from robvib.defenses.ref_vib.reference import adapt_reference
from robvib.nets.classifier import build_classifier
from robvib.training.tracking import EpochTracker
from robvib.utils.errors import DeadlineExceeded
from robvib.utils.stopping import StopRequested

DEFENSE_SOURCE = '''
import robvib, torch.nn.functional as F

class Custom(robvib.LossDefense):
    """Adversarial images only."""
    label = "My method"

    class Settings(robvib.AdversarialRecipe):
        arch: str = "mlp"
        epochs: int = 1
        steps: int = 2
        weight: float = 1.0
        """Of the loss."""

    def loss(self, net, batch):
        return self.settings.weight * F.cross_entropy(net(self.attack(net, batch)), batch.y)

class TradesSubclass(robvib.TRADES):
    pass
'''


def test_defense_from_file_is_listed_labeled_saved_and_loaded(synthetic_file, run):
    Path("custom.py").write_text(DEFENSE_SOURCE)
    stdout = run("list custom.py:Custom")[1]
    assert all(text in stdout for text in ("images only", "steps=2", "Of the loss.", "keep_best"))
    options = {"attacks": "none", "eps": 0.05}
    fitted = robvib.bench("custom.py:Custom", synthetic_file, **options)
    assert set(fitted.method) == {"My method"}
    (path,) = robvib.train("custom.py:Custom", synthetic_file, eps=0.05)
    with pytest.raises(RobvibError, match="--weights FILE"):
        robvib.bench(path, synthetic_file, **options)
    loaded = robvib.bench("custom.py:Custom", synthetic_file, weights=path, out="again", **options)
    assert get_value(loaded, "clean") == get_value(fitted, "clean")
    subclass_results = robvib.bench(
        "custom.py:TradesSubclass", synthetic_file, arch="mlp", epochs=1, **options
    )
    assert set(subclass_results.method) == {"TradesSubclass"}


def test_loss_defense_attack_matches_pgd_at():
    class CustomPGDAT(robvib.LossDefense):
        static = True

        def loss(self, net, batch):
            return F.cross_entropy(net(self.attack(net, batch)), batch.y)

    first, second = (
        defense_class(arch="mlp", epochs=1, eps=0.1, steps=2)
        .fit(*make_synthetic_tensors())
        .module.state_dict()
        for defense_class in (CustomPGDAT, robvib.PGDAT)
    )
    assert all(torch.equal(first[name], second[name]) for name in first)


class DegradingDefense(robvib.LossDefense):
    """Learns for two epochs of four, and then learns the wrong labels."""

    def loss(self, net, batch):
        return F.cross_entropy(net(batch.x), (batch.y + int(batch.elapsed >= 0.5)) % 4)


DEGRADING_SETTINGS = {"arch": "mlp", "epochs": 4, "eps": 0.01, "batch_size": 20}


@pytest.mark.parametrize("averaging", [0, 0.02])
def test_tracking_changes_no_weights_and_keep_best_restores_best_epoch(averaging):
    x, y = make_synthetic_tensors(400)
    tracked, best = (
        DegradingDefense(averaging=averaging, **DEGRADING_SETTINGS, **{name: True}).fit(x, y)
        for name in ("track", "keep_best")
    )
    train = to_split(x, y)[0].hold_out()[0]
    untracked = DegradingDefense(averaging=averaging, **DEGRADING_SETTINGS).fit(train.x, train.y)
    assert (tracked.predict_proba(x) == untracked.predict_proba(x)).all()
    assert (
        (untracked.predict(x) == y.numpy()).mean()
        < 0.2
        < 0.8
        < (best.predict(x) == y.numpy()).mean()
    )
    robust = [epoch["robust"] for epoch in best.training.history]
    (best_epoch,) = (epoch for epoch in best.training.history if epoch["kept"])
    assert len(robust) == 4 and best_epoch["robust"] == max(robust) > robust[-1]


def test_best_epoch_survives_interrupt_and_is_evaluated_on_other_images(
    synthetic_file, monkeypatch
):
    options = {"attacks": "none", "validation": True, "eps": 0.01}
    defense, call_counter = DegradingDefense(keep_best=True, **DEGRADING_SETTINGS), iter(range(100))

    def stop_after_three_epochs(*arguments, evaluate_epoch=EpochTracker.evaluate_epoch):
        if next(call_counter) == 3:
            raise StopRequested
        evaluate_epoch(*arguments)

    monkeypatch.setattr(EpochTracker, "evaluate_epoch", stop_after_three_epochs)
    with pytest.raises(DeadlineExceeded):
        robvib.bench(defense, synthetic_file, **options)
    results = robvib.bench(defense, synthetic_file, **options)
    assert get_value(results, "clean") > 80 and set(results.n) == {20}
    history = pd.read_csv("results/blobs-validation_history.csv")
    assert history.Epoch.tolist() == [1, 2, 3, 4] and history.Kept.notna().sum() == 1
    robvib.report("results")
    assert Path("results/figures/blobs-validation_history.pdf").exists()


def build_mlp(width):
    return nn.Sequential(nn.Flatten(), nn.Linear(64, width), nn.Tanh(), nn.Linear(width, 4))


@pytest.mark.parametrize(
    "model",
    [build_mlp(20), build_mlp(700), Wrapped(build_linear_model(), after=lambda z: 2 * z - 5)],
)
def test_adapted_reference_has_non_negative_features_and_same_logits(model):
    x, y = make_synthetic_tensors()
    reference = adapt_reference(model, build_classifier("mlp", (1, 8, 8), 4), to_split(x, y)[0])
    features = reference.features(x)
    assert features.shape == (200, 512) and features.min() > -1e-4
    assert torch.allclose(reference.head(features), model(x), atol=1e-3)


def test_student_learns_predictions_of_custom_reference(synthetic_file):
    x, y = make_synthetic_tensors(400)
    shifted = Wrapped(build_linear_model(), after=lambda z: z.roll(1, 1))
    settings = {"arch": "mlp", "epochs": 3, "batch_size": 20}
    student = robvib.BaselineRef(reference=shifted, **settings).fit(x, y)
    assert (student.predict(x) == ((y + 1) % 4).numpy()).mean() > 0.9
    assert all(parameter.requires_grad for parameter in shifted.parameters())

    student.save("wrong.safetensors")
    settings["reference"] = "wrong.safetensors,vib_r"
    results = robvib.bench("baseline_ref", synthetic_file, attacks="none", settings=settings)
    accuracies = dict(zip(results.method, results.value, strict=True))
    assert [value > 80 for _, value in sorted(accuracies.items())] == [True, False]
    with pytest.raises(RobvibError, match="one logit for each of the 4 classes"):
        robvib.BaselineRef(**settings | {"reference": build_linear_model(3)}).fit(x, y)


def test_editing_loss_invalidates_every_row_of_its_sweep(synthetic_file):
    options = {"attacks": "none", "eps": 0.05}
    Path("custom.py").write_text(DEFENSE_SOURCE)
    robvib.bench("custom.py:Custom", synthetic_file, settings={"weight": "1,2"}, **options)
    assert (
        len(robvib.bench("custom.py:Custom", synthetic_file, settings={"weight": 3}, **options))
        == 3
    )
    Path("custom.py").write_text(DEFENSE_SOURCE.replace("return self", "return 2 * self"))
    results = robvib.bench("custom.py:Custom", synthetic_file, settings={"weight": 2}, **options)
    assert results.method.tolist() == ["My method [weight=2.0]"]


@pytest.mark.parametrize(
    "original, replacement, message",
    [
        ("batch.y)", "batch.y, reduction='none')", "one number as a tensor, not 100 numbers"),
        ("return self", "self", "one number as a tensor, not None"),
        ("net, batch):", "net, x, y):", r"must take \(self, net, batch\)"),
        ("batch.y)", "batch.labels)", r"no attribute 'labels' \(custom.py, line 16\)"),
    ],
)
def test_invalid_loss_raises_specific_error(original, replacement, message, synthetic_file):
    Path("custom.py").write_text(DEFENSE_SOURCE.replace(original, replacement))
    with pytest.raises(RobvibError, match=message):
        robvib.bench("custom.py:Custom", synthetic_file, attacks="none", eps=0.05)


def test_settings_that_all_rows_share_are_shown_once(synthetic_file, run):
    Path("custom.py").write_text(DEFENSE_SOURCE)
    command = "bench --defense custom.py:Custom --attacks none --eps 0.05 --validation --dataset"
    stdout = run(command, synthetic_file, "--set", "weight=1,2", "--set", "lr=0.01")[1]
    assert "My method [weight=2.0]" in stdout and "In every row: lr=0.01" in stdout
    assert "held-out images" in stdout and "test images" not in stdout
    assert "My method [lr=0.01, weight=2.0]" in Path("results/results.csv").read_text()


def test_defense_is_retrained_when_environment_variable_changes(synthetic_file, monkeypatch):
    weighted_term = "float(os.environ['WEIGHT']) * net(batch.x).square().mean() +"
    Path("custom.py").write_text(
        "import os" + DEFENSE_SOURCE.replace("self.settings.weight *", weighted_term)
    )

    def train_with_weight(weight):
        monkeypatch.setenv("WEIGHT", weight)
        (path,) = robvib.train("custom.py:Custom", synthetic_file, eps=0.1)
        return path.read_bytes()

    # A checkpoint holds its training time, so only a cached one has the same bytes.
    assert (
        train_with_weight("1")
        != train_with_weight("1.1")
        != train_with_weight("1")
        == train_with_weight("1")
    )
