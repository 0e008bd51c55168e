"""Every defense trains, saves and works with the attack toolkits, and matches its definition."""

import numpy as np
import pytest
import torch
import torchattacks
from torch import nn

import robvib
from helpers.synthetic import (
    get_digit_net,
    get_value,
    load_digits,
    make_synthetic_data,
    make_synthetic_tensors,
)
from robvib import RobvibError
from robvib.data.arrays import to_split
from robvib.defenses.ref_vib.loss import RefVibLoss, RefVibSettings
from robvib.nets.backbones import BACKBONES
from robvib.nets.classifier import build_classifier
from robvib.threat import LpThreatModel
from robvib.training.objective import Batch
from robvib.training.recipe import Task
from robvib.utils.registry import DEFENSES

FAST_SETTINGS = {"epochs": 6, "batch_size": 32, "eps": 0.01, "steps": 2, "members": 2, "draws": 4}


def build_fast_defense(name, **settings):
    defense = DEFENSES.load(name)
    return defense(
        **{k: v for k, v in FAST_SETTINGS.items() if k in defense.list_setting_names()} | settings
    )


@pytest.mark.parametrize("name", DEFENSES.built_in)
def test_defense_learns_reloads_and_works_with_each_toolkit(name, tmp_path):
    from art.attacks.evasion import FastGradientMethod
    from pyautoattack import AutoAttack

    defense = build_fast_defense(name).fit(*make_synthetic_data(256, noise=0.05, seed=1))
    x, y = make_synthetic_tensors(24, noise=0.05)
    assert (defense.predict(x) == y.numpy()).mean() > 0.9

    defense.save(tmp_path / "model.safetensors")
    outputs = []
    for model in (defense, robvib.Defense.load(tmp_path / "model.safetensors")):
        torch.manual_seed(0)
        outputs.append(model.predict_proba(x.numpy()))
    np.testing.assert_array_equal(*outputs)
    np.testing.assert_allclose(outputs[0].sum(1), 1)

    x, y = x[:6], y[:6]
    autoattack_options = {"version": "custom", "attacks": ["apgd-ce"], "device": defense.device}
    reference = AutoAttack(defense.module, eps=0.3, seed=0, **autoattack_options)
    reference.apgd.n_iter, reference.apgd.n_restarts = 5, 1
    for x_adv in (
        torchattacks.PGDL2(defense.module, 2.5, 1, steps=4)(x, y),
        reference.run_standard_evaluation(x, y)[0],
        FastGradientMethod(defense.as_art(), eps=0.3).generate(x.numpy(), y.numpy()),
    ):
        assert (defense.predict(x_adv) == y.numpy()).mean() < 0.5


def make_non_robust_feature_data():
    """A low-contrast pattern determines the class; a high-contrast pixel is 90% accurate."""
    rng = np.random.RandomState(0)
    y = rng.randint(2, size=1000)
    x = 0.5 + 0.05 * (2 * y - 1)[:, None, None, None] * rng.choice([-1, 1], (1, 6, 6))
    x[:, 0, 0, 0] = y ^ (rng.rand(1000) < 0.1)
    return x, y


def test_standard_training_relies_on_non_robust_feature():
    x, y = make_non_robust_feature_data()
    assert (
        robvib.audit(
            build_fast_defense("baseline", epochs=3).fit(x, y), x[:60], y[:60], 0.1
        ).accuracy
        < 20
    )


@pytest.mark.parametrize(
    "name", ["pgd_at", "trades", "mart", "nfgsm", "ref_vib_m_pgd", "ref_vib_plus"]
)
def test_adversarial_training_ignores_non_robust_feature(name):
    x, y = make_non_robust_feature_data()
    settings = {"adversarial_weight": 20} if name == "ref_vib_m_pgd" else {}
    robust = build_fast_defense(name, eps=0.12, epochs=3, arch="mnist_net", **settings).fit(x, y)
    assert robvib.audit(robust, x[:60], y[:60], 0.1).accuracy > 70


def test_architectures_and_defaults_match_ref_vib_paper():
    def list_layer_widths(net):
        return [len(m.weight) for m in net.modules() if isinstance(m, nn.Conv2d | nn.Linear)]

    mnist, cifar = (1, 28, 28), (3, 32, 32)
    assert list_layer_widths(build_classifier("mnist_net", mnist, 10)) == [64, 64, 512, 512, 10]
    assert list_layer_widths(build_classifier("mnist_net", mnist, 10, 256)) == [
        32,
        32,
        512,
        256,
        512,
        10,
    ]
    assert list_layer_widths(build_classifier("vgg16", cifar, 10, 256)) == [
        *(64, 128, 256, 256, 512, 512, 1024, 512, 256, 512, 1024, 512, 10)
    ]
    task = Task.from_dataset(load_digits())
    settings = robvib.RefVIBMPGD().configure(task).get_used_settings()
    table_2 = {"step_size": 0.01, "batch_size": 100, "adversarial_share": 0.5, "eps": 0.3}
    table_2 |= {"adversarial_weight": 0.3, "steps": 20, "beta": 0.001, "latent": 256, "lr": 0.001}
    assert table_2.items() <= settings.items()
    settings = robvib.RefVIBMFGSM().configure(task).get_used_settings()
    assert (settings["steps"], settings["eps"], settings["random_start"]) == (1, 0.3, False)


@pytest.mark.parametrize("family", ["mnist", "fashion_mnist", "cifar", None])
def test_every_defense_has_valid_defaults_for_every_dataset_family(family):
    train, classes = to_split(*make_synthetic_data(8, shape=(3, 8, 8)))
    task = Task(train, None, classes, family, LpThreatModel("Linf", 0.1))
    for name in DEFENSES.built_in:
        # A small backbone, since some defenses build theirs to check their settings.
        defense = DEFENSES.load(name)(arch="cnn4").configure(task)
        for instance in (defense, *defense.prerequisites()):
            assert instance.configure(task).get_used_settings().get("eps", 1) > 0


@pytest.mark.parametrize("arch", BACKBONES)
@pytest.mark.parametrize("shape", [(3, 32, 32), (1, 7, 45)])
def test_every_backbone_adapts_to_the_image_shape(arch, shape):
    with torch.device("meta"):
        for latent in (None, 16):
            assert build_classifier(arch, shape, 7, latent)(torch.rand(2, *shape)).shape == (2, 7)


def test_reference_loss_is_squared_feature_distance_with_frozen_head():
    torch.manual_seed(0)
    (x, y), shape = make_synthetic_tensors(8), (1, 8, 8)
    net, reference = (build_classifier("mnist_net", shape, 4, latent) for latent in (16, None))
    options = {"uses_mine": False, "training_target": "reference", "is_adversarial": False}
    loss = RefVibLoss(net, RefVibSettings(), to_split(x, y)[0], reference=reference, **options)
    expected = (net.features(x) - reference.features(x)).square().sum() / 8
    torch.testing.assert_close(loss(Batch(x, y, torch.arange(8), torch.tensor(0.0))), expected)
    assert torch.equal(net.head.weight, reference.head.weight) and not net.head.weight.requires_grad


@pytest.mark.parametrize("name", ["vib_r", "stf_bnn"])
def test_stochastic_models_sample_in_eval_mode_unless_posterior_mean(name, tmp_path):
    x, y = make_synthetic_tensors(64)
    defense = build_fast_defense(name, epochs=1).fit(x, y)
    defense.save(tmp_path / "model.safetensors")
    mean = robvib.Defense.load(tmp_path / "model.safetensors", posterior_mean=True).module
    x = x.to(defense.device)
    assert not torch.equal(defense.module.eval()(x), defense.module(x))
    assert torch.equal(mean(x), mean(x))


@pytest.mark.parametrize("layer, name", [(0, "0"), (1, "3"), (-1, "6")])
def test_stf_bnn_second_phase_changes_only_bayesian_layer(layer, name):
    base, train = get_digit_net(), load_digits().train[:400]
    before = {key: tensor.clone() for key, tensor in base.state_dict().items()}
    after = robvib.STFBNN(base, layer=layer).fit(train.x, train.y).module.net.cpu().state_dict()
    for key, tensor in before.items():
        assert torch.equal(base.state_dict()[key], tensor)
        if key.startswith(f"{name}."):
            assert not torch.equal(after[key.replace(".", ".mean.")], tensor)
        else:
            assert torch.equal(after[key], tensor)


@pytest.mark.parametrize("image_count", [5, 50, 200])
def test_batched_mc_samples_are_independent_and_average_probabilities(image_count):
    train = load_digits().train[:200]
    module = robvib.STFBNN(get_digit_net(), initial_std=0.2).fit(train.x, train.y).module.cpu()
    x = train.x[:image_count]
    with torch.no_grad():
        torch.manual_seed(0)
        batched = module(x).exp()
        torch.manual_seed(0)
        module.draws = 1
        looped = torch.stack([module(x).exp() for _ in range(20)])
    torch.testing.assert_close(batched, looped.mean(0), atol=1e-5, rtol=0)
    assert looped.std(0).max() > 0.01


def test_predictions_reflect_refit_and_changed_weights():
    x, y = make_synthetic_data(256, noise=0.05)
    defense = build_fast_defense("baseline")
    for labels in (y, (y + 1) % 4):
        assert (defense.fit(x, labels).predict(x[:1]) == labels[:1]).all()
        assert (defense.predict(x) == labels).mean() > 0.9
    defense.module.head.bias.data[2] = 1e6
    assert set(defense.predict(x)) == {2}


def test_string_labels_round_trip_and_misuse_raises_clear_errors():
    x, y = make_synthetic_data(256, noise=0.05)
    names = np.array(["cat", "ant", "dog", "bee"])[y]
    defense = build_fast_defense("baseline").fit(x.transpose(0, 2, 3, 1), names)
    assert (defense.predict(x) == names).mean() > 0.9
    for misuse, message in [
        (lambda: robvib.VIBM().predict(x), "not fitted"),
        (lambda: defense.predict(x[..., :5]), "shape"),
        (lambda: robvib.VIBM(betta=1), "did you mean 'beta'"),
        (lambda: robvib.PGDAT().fit(x, y), "needs an epsilon"),
        (lambda: build_fast_defense("baseline", optimizer="sgd", lr=1e6).fit(x, y), "diverged"),
    ]:
        with pytest.raises(RobvibError, match=message):
            misuse()


def test_ref_vib_reaches_99_percent_on_mnist(require_full_data):
    assert get_value(robvib.bench("ref_vib_m", "mnist", attacks="none"), "clean") >= 99


@pytest.mark.parametrize("name", ["baseline", "ref_vib_m"])
def test_cifar_architectures_learn(name, require_full_data):
    results = robvib.bench(name, "cifar10", epochs=1, attacks="none", n_test=1000)
    assert get_value(results, "clean") > 35


def test_default_kl_weight_shrinks_for_large_bayesian_layer():
    task = Task.from_dataset(robvib.load_dataset("mnist5k"))
    defenses = [robvib.STFBNN(), robvib.STFBNN(arch="mlp"), robvib.STFBNN(arch="mlp", kl_weight=5)]
    weights = [instance.configure(task).settings.kl_weight for instance in defenses]
    assert weights == [5, 0.025, 5]
    assert robvib.LastLayerBNN().configure(task).settings.kl_weight == 1
