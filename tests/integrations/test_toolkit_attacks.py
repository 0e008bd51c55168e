"""The attack classes follow the conventions of torchattacks, ART and Foolbox."""

import copy
import pickle
import runpy
import sys
from importlib import import_module
from unittest.mock import patch

import art.config
import eagerpy
import foolbox
import numpy as np
import pytest
import torch
import torchattacks
from art.attacks import evasion
from art.defences.trainer import AdversarialTrainer
from art.estimators.classification import PyTorchClassifier
from torch import nn

import robvib
from helpers.synthetic import (
    Wrapped,
    build_linear_model,
    compute_boundary_distance,
    get_value,
    make_synthetic_tensors,
)
from robvib import RobvibError
from robvib.integrations import AuditWarning
from robvib.integrations.art import AuditAttack as ArtAudit
from robvib.integrations.foolbox import AuditAttack as FoolboxAudit
from robvib.integrations.foolbox import CurveAttack
from robvib.integrations.torchattacks import AuditAttack as TorchattacksAudit
from robvib.loaders.foolbox import convert_foolbox_model
from robvib.utils.art_config import create_art_config

pytestmark = pytest.mark.filterwarnings("error::robvib.integrations.AuditWarning")
SHAPE = (3, 4, 5)
X, Y = make_synthetic_tensors(24, shape=SHAPE)
MODEL = build_linear_model(4, SHAPE)
MEAN, STD = [0.4, 0.5, 0.6], [0.2, 0.3, 0.25]
MEAN_TENSOR, STD_TENSOR = (torch.tensor(values).view(3, 1, 1) for values in (MEAN, STD))
# It computes MODEL from normalized images.
NORMALIZED_MODEL = Wrapped(MODEL, before=lambda x: x * STD_TENSOR + MEAN_TENSOR).eval()
EPS = 0.05


def assert_matches_audit(x_adv, eps=EPS, norm="Linf"):
    """`x_adv` is in [0, 1]. The linear model's exact result is also that of `robvib.audit`."""
    x_adv = torch.as_tensor(x_adv)
    distances = (x_adv - X).flatten(1).norm(torch.inf if norm == "Linf" else 2, dim=1)
    assert distances.max() <= eps + 1e-6
    expected = compute_boundary_distance(MODEL, X, Y, norm) > eps
    assert expected.any() and not expected.all()
    assert torch.equal(MODEL(x_adv).argmax(1) == Y, expected)


def test_torchattacks_usage_equals_the_direct_call_and_saves_its_examples():
    attack, expected = TorchattacksAudit(MODEL, eps=EPS), robvib.audit(MODEL, X, Y, EPS)
    assert isinstance(attack, torchattacks.attack.Attack) and "AutoAttack" not in repr(attack)
    assert torch.equal(attack(X, Y), expected.adversarial)
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(X, Y), 12)
    accuracy, *_ = attack.save(loader, "examples.pt", verbose=False, return_verbose=True)
    assert accuracy == pytest.approx(expected.accuracy)
    assert_matches_audit(next(iter(attack.load("examples.pt")))[0])


@pytest.mark.parametrize("is_ensemble", [False, True])
def test_torchattacks_normalization_keeps_eps_on_the_pixel_scale(is_ensemble):
    attack = TorchattacksAudit(NORMALIZED_MODEL, "L2", 0.3)
    if is_ensemble:
        attack = torchattacks.MultiAttack([torchattacks.VANILA(NORMALIZED_MODEL), attack])
    attack.set_normalization_used(MEAN, STD)
    x_adv = attack(attack.normalize(X), Y)
    assert_matches_audit(attack.inverse_normalize(x_adv), 0.3, "L2")


def test_torchattacks_training_loop_keeps_each_layers_mode():
    model = nn.Sequential(nn.BatchNorm2d(3).eval(), nn.Dropout(0.01), copy.deepcopy(MODEL))
    attack, optimizer = TorchattacksAudit(model, eps=0.3), torch.optim.SGD(model.parameters(), 0.1)
    for x, y in zip(X.split(12), Y.split(12), strict=True):
        optimizer.zero_grad()
        x_adv = attack(x, y)
        assert torch.equal(x_adv, TorchattacksAudit(model, eps=0.3)(x, y))
        nn.functional.cross_entropy(model(x_adv), y).backward()
        optimizer.step()
    assert model.training and model[1].training and not model[0].training


def build_classifier(model=MODEL, shape=SHAPE, **options):
    options = {"clip_values": (0, 1), "device_type": "cpu"} | options
    return PyTorchClassifier(model, nn.CrossEntropyLoss(), shape, 4, **options)


def test_art_takes_every_label_format_and_equals_the_direct_call():
    attack = ArtAudit(estimator=build_classifier(), eps=0.3)
    expected = robvib.audit(MODEL, X, Y, 0.3).adversarial.numpy()
    assert torch.equal(MODEL(X).argmax(1), Y)
    for y in (None, Y.numpy(), Y.numpy()[:, None], np.eye(4)[Y], 0.8 * np.eye(4)[Y] + 0.05):
        x_adv = attack.generate(x=X.double().numpy(), y=y, mask=None)
        assert x_adv.dtype == np.float32 and np.array_equal(x_adv, expected)
    attack.set_params(norm=2, eps=0.3, batch_size=16)
    assert_matches_audit(attack.generate(X.numpy()), 0.3, "L2")


def test_art_eps_is_on_the_scale_of_clip_values_with_channels_last():
    model = Wrapped(NORMALIZED_MODEL, before=lambda x: x.permute(0, 3, 1, 2))
    classifier = build_classifier(
        model,
        (4, 5, 3),
        channels_first=False,
        clip_values=(0, 255),
        preprocessing=(255 * np.float32(MEAN), 255 * np.float32(STD)),
    )
    x = (255 * X.permute(0, 2, 3, 1)).round().numpy().astype(np.uint8)
    x_adv = ArtAudit(classifier, eps=255 * EPS).generate(x, Y.numpy())
    assert_matches_audit(x_adv.transpose(0, 3, 1, 2) / 255)
    assert_matches_audit(robvib.audit(classifier, X, Y, EPS).adversarial)


def test_art_takes_flattened_images():
    x_adv = ArtAudit(build_classifier(shape=(60,)), eps=EPS).generate(X.flatten(1).numpy())
    assert x_adv.shape == (24, 60)
    assert_matches_audit(x_adv.reshape(X.shape))


def test_art_ensemble_and_trainer_run_the_attack():
    model = copy.deepcopy(MODEL)
    classifier = build_classifier(model, optimizer=torch.optim.SGD(model.parameters(), 0.05))
    attack = ArtAudit(classifier, eps=EPS)
    ensemble = evasion.AutoAttack(classifier, eps=EPS, attacks=[attack], targeted=True)
    assert_matches_audit(ensemble.generate(X.numpy(), Y.numpy()))
    trainer = AdversarialTrainer(classifier, attack, ratio=1)
    trainer.fit(X.numpy(), np.eye(4, dtype=np.float32)[Y], batch_size=12, nb_epochs=1)
    assert not torch.equal(model[1].weight, MODEL[1].weight)
    attack.set_params(eps=0.3)
    assert np.array_equal(attack.generate(X.numpy()), copy.deepcopy(attack).generate(X.numpy()))


def build_foolbox_model():
    """It computes MODEL from BGR images between 0 and 255."""
    preprocessing = {"mean": MEAN, "std": STD, "axis": -3, "flip_axis": -3}
    model = foolbox.PyTorchModel(NORMALIZED_MODEL, (0, 1), "cpu", preprocessing)
    return model.transform_bounds((0, 255))


def test_foolbox_usage_equals_the_direct_call():
    model = foolbox.PyTorchModel(MODEL, bounds=(0, 1), device="cpu")
    raw, _, is_adversarial = FoolboxAudit()(model, X, Y, epsilons=EPS)
    expected = robvib.audit(MODEL, X, Y, EPS)
    assert torch.equal(raw, expected.adversarial)
    assert np.array_equal(~is_adversarial, expected.survived)
    raw, _, is_adversarial = CurveAttack()(model, X, Y, epsilons=None)
    assert torch.equal(raw, robvib.curve(MODEL, X, Y).adversarial) and is_adversarial.all()


@pytest.mark.parametrize("attack_class", [FoolboxAudit, CurveAttack])
def test_foolbox_epsilons_are_on_the_scale_of_the_bounds(attack_class):
    x, criterion = eagerpy.astensor(255 * X.flip(1)), foolbox.Misclassification(Y)
    attack = attack_class(distance=foolbox.distances.l2)
    epsilons = np.array([0.4, 0, 0.3, 0.4])
    _, clipped, success = attack(build_foolbox_model(), x, criterion, epsilons=255 * epsilons)
    distances = compute_boundary_distance(MODEL, X, Y, "L2")
    assert np.array_equal(success.numpy(), distances.numpy() < epsilons[:, None])
    assert_matches_audit(clipped[2].raw.flip(1) / 255, 0.3, "L2")
    assert attack.repeat(3).effort == 3 and pickle.loads(pickle.dumps(attack)).distance.p == 2


class ShiftedModel(foolbox.PyTorchModel):
    def __call__(self, inputs):
        return super().__call__(inputs + 0.1)


@pytest.mark.parametrize(
    "model",
    [
        build_foolbox_model(),
        build_foolbox_model().transform_bounds((-1, 1), wrapper=True),
        foolbox.models.ThresholdingWrapper(build_foolbox_model(), 100),
        ShiftedModel(MODEL, (0, 1), "cpu"),
    ],
)
def test_a_converted_foolbox_model_has_the_same_outputs_and_weights(model):
    module, (low, high) = convert_foolbox_model(model), model.bounds
    assert torch.allclose(module(X), model(low + X * (high - low)), atol=1e-4)
    assert [*map(id, module.parameters())] == [*map(id, MODEL.parameters())]


def test_a_foolbox_numpy_model_gets_the_black_box_search_and_a_warning():
    model = foolbox.NumPyModel(lambda x: MODEL(torch.tensor(x) / 255).detach().numpy(), (0, 255))
    x, y = 255 * X[:4].numpy(), Y[:4].numpy()
    with pytest.warns(AuditWarning) as caught:
        raw, _, success = FoolboxAudit()(model, x, y, epsilons=120)
    assert any(str(warning.message).startswith("black_box_only") for warning in caught)
    assert isinstance(raw, np.ndarray) and success.all() and np.abs(raw - x).max() <= 120.0001


@pytest.mark.parametrize("toolkit", ["autoattack", "torchattacks", "art", "foolbox"])
def test_an_integration_imports_no_other_toolkit(toolkit):
    with patch.dict(sys.modules):
        for name in [name for name in sys.modules if name.partition(".")[0] == "robvib"]:
            del sys.modules[name]
        # An import of a module whose entry is None raises.
        for name in list(sys.modules):
            if name.partition(".")[0] in {"pyautoattack", "torchattacks", "art", "foolbox"} - {
                toolkit
            }:
                sys.modules[name] = None
        assert import_module(f"robvib.integrations.{toolkit}").AuditAttack


def test_arts_config_is_created_once_and_as_art_would(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    path = tmp_path / ".art/config.json"
    runpy.run_path(art.config.__file__)
    expected = path.read_text()
    path.unlink()
    create_art_config()
    assert path.read_text() == expected
    path.write_text("{}")
    create_art_config()
    assert path.read_text() == "{}"


def test_audit_curve_and_bench_take_a_foolbox_model_and_a_factory(tmp_path):
    model, x = build_foolbox_model(), X.flip(1)
    assert_matches_audit(robvib.audit(model, x, Y, EPS).adversarial.flip(1))
    expected = robvib.audit(MODEL, X, Y, EPS).accuracy
    assert robvib.curve(model, x, Y).accuracy(EPS) == pytest.approx(expected)
    results = robvib.bench(model, (x, Y), attacks="audit", eps=EPS)
    assert get_value(results, "audit") == pytest.approx(expected, abs=0.01)
    source = "from torch.nn import *\ndef build(): return Sequential(Flatten(), Linear(60, 4))"
    (tmp_path / "nets.py").write_text(source)
    torch.save(MODEL.state_dict(), "net.pt")
    assert_matches_audit(robvib.audit("nets.py:build", X, Y, EPS, weights="net.pt").adversarial)


@pytest.mark.parametrize(
    "statement, message",
    [
        ("torch_attack.set_mode_targeted_random()", "untargeted"),
        ("torch_attack.targeted = True", "untargeted"),
        ("torch_attack.steps = 10", "option 'steps'"),
        ("torch_attack.set_model_training_mode(model_training=True)", "eval mode"),
        ("torch_attack(X)", "label"),
        ("art_attack.set_params(targeted=True)", "untargeted"),
        ("art_attack.set_params(max_iter=5)", "max_iter"),
        ("art_attack.set_params(norm=3)", "unknown norm"),
        ("art_attack.eps = np.full(3, 0.1)", "one number"),
        ("art_attack.generate(X.numpy(), mask=np.ones(SHAPE))", "cannot honor mask"),
        ("art_attack.generate(255 * X.numpy())", "outside the model's input range"),
        (
            "ArtAudit(build_classifier(clip_values=(np.zeros(3), np.arange(1, 4)))).generate(x)",
            "same range for all",
        ),
        ("FoolboxAudit()(model, X, foolbox.TargetedMisclassification(Y), epsilons=1)", "criterion"),
        ("FoolboxAudit()(model, X, Y, epsilons=None)", "CurveAttack"),
        ("FoolboxAudit()(model, X, Y, epsilons=300)", "exceeds the input range"),
        ("FoolboxAudit(distance=foolbox.distances.l0)", "distance must be"),
        ("CurveAttack()(model, X, Y, epsilons=None, starting_points=X)", "starting_points"),
        ("robvib.audit('baseline', X, Y, EPS)", "not fitted"),
        ("robvib.curve([MODEL, model], X, Y)", "expected one model"),
        ("robvib.curve(MODEL, X, Y, out='results')", "unknown option"),
    ],
)
def test_unsupported_usage_is_refused(statement, message):
    attacks = {"torch_attack": TorchattacksAudit(MODEL), "art_attack": ArtAudit(build_classifier())}
    with pytest.raises(ValueError if message == "max_iter" else RobvibError, match=message):
        exec(statement, globals() | attacks | {"model": build_foolbox_model(), "x": X.numpy()})
