"""An ART classifier gives ART's own predictions, or is rejected."""

import numpy as np
import pytest
import torch
from art.defences.postprocessor import ReverseSigmoid
from art.defences.preprocessor import FeatureSqueezing, GaussianAugmentation
from art.estimators.certification.randomized_smoothing import (
    PyTorchMACER,
    PyTorchRandomizedSmoothing,
)
from art.estimators.classification import PyTorchClassifier
from torch import nn

import robvib
from helpers.synthetic import (
    SHAPE,
    Wrapped,
    build_linear_model,
    build_stochastic_model,
    get_flags,
    get_value,
    make_synthetic_data,
    make_synthetic_tensors,
)
from robvib import RobvibError
from robvib.loaders.art import convert_art_classifier

COLOR_SHAPE = (3, 4, 5)
PER_CHANNEL = np.float32([0.2, 0.5, 1.5])
PER_PIXEL = np.random.RandomState(0).uniform(0.2, 2, COLOR_SHAPE).astype(np.float32)


def build_classifier(model, shape=SHAPE, classifier_class=PyTorchClassifier, **options):
    return classifier_class(model, nn.CrossEntropyLoss(), shape, 4, device_type="cpu", **options)


@pytest.mark.parametrize(
    "scale", [np.float32(2), PER_CHANNEL, PER_CHANNEL[:, None, None], PER_PIXEL]
)
def test_clip_values_and_standardization_of_any_shape_are_reproduced(scale):
    options = {"clip_values": (-scale, 2 * scale), "preprocessing": (scale / 3, scale + 1)}
    classifier, x = (
        build_classifier(build_linear_model(4, COLOR_SHAPE), COLOR_SHAPE, **options),
        make_synthetic_tensors(20, shape=COLOR_SHAPE)[0],
    )
    broadcast_scale = scale.reshape(3, 1, 1) if scale.ndim == 1 else scale
    expected = classifier.predict(3 * broadcast_scale * x.numpy() - broadcast_scale)
    assert np.allclose(convert_art_classifier(classifier)(x).detach(), expected, atol=1e-4)


@pytest.mark.parametrize("draws, alpha", [(32, 0.001), (7, 0.3), (4, 1.0), (5, 0.001)])
def test_smoothing_votes_and_abstains_as_art_does_on_the_same_noise(draws, alpha, monkeypatch):
    options = {"clip_values": (0, 255), "preprocessing": (10.0, 250.0), "scale": 70.0}
    classifier = build_classifier(
        build_linear_model(),
        classifier_class=PyTorchRandomizedSmoothing,
        sample_size=draws,
        alpha=alpha,
        **options,
    )
    module, (x, _) = convert_art_classifier(classifier), make_synthetic_tensors(60, noise=0.3)
    torch.manual_seed(0)
    noise = iter(torch.stack([torch.randn_like(x) for _ in range(draws)], 1).numpy())
    monkeypatch.setattr(np.random, "normal", lambda scale, size: scale * next(noise))
    torch.manual_seed(0)
    actual, expected = module(x).detach(), classifier.predict(255 * x.numpy())
    assert np.array_equal(actual[:, :-1], expected)
    assert np.array_equal(actual[:, -1], ~expected.any(1))


@pytest.mark.parametrize(
    "labels, options",
    [([0, 0, 0, 0], {}), (list("abcd"), {}), (list("abcd"), {"restrict_classes": True})],
)
def test_an_abstention_is_incorrect_for_every_class(labels, options):
    x, y = make_synthetic_data(20)
    np.savez("data.npz", x_test=x, y_test=np.r_[np.array(labels)[y[:-1]], [labels[-1] or 1]])
    # Five votes never reach significance at this alpha.
    classifier = build_classifier(
        build_linear_model(),
        classifier_class=PyTorchRandomizedSmoothing,
        sample_size=5,
        alpha=0.001,
    )
    assert not classifier.predict(np.float32(x / 255)).any()
    results = robvib.bench(
        classifier, "data.npz", attacks="fgsm,audit", eps=0.01, metrics="calibration", **options
    )
    assert [get_value(results, name) for name in ("clean", "fgsm", "audit", "worst")] == [0] * 4
    assert "dead_gradients" not in get_flags(results, "fgsm")
    assert results[results.metric == "brier"].value.item() == pytest.approx(2)


def test_a_smoothed_classifier_is_stochastic_and_its_vote_has_a_gradient(synthetic_file):
    classifier = build_classifier(build_linear_model(), classifier_class=PyTorchMACER, scale=0.25)
    results = robvib.bench(classifier, synthetic_file, attacks="pgd", eps=0.15, n_test=30)
    assert get_value(results, "clean") > 90 and "random" in get_flags(results, "pgd")
    assert get_value(results, "pgd") < 10


class RejectingClassifier(PyTorchClassifier):
    """Differs from its module only on images that a random check would not sample."""

    def predict(self, x, **options):
        return super().predict(x, **options) * (x.mean() < 0.99)


class DoublingSequential(nn.Sequential):
    """ART calls a Sequential's layers itself, and so bypasses this `forward`."""

    def forward(self, x):
        return 2 * super().forward(x)


def build_patched_classifier():
    classifier = build_classifier(build_linear_model(), classifier_class=PyTorchRandomizedSmoothing)
    classifier._noisy_samples = lambda x, n: x[None]
    return classifier


@pytest.mark.parametrize(
    "factory, message",
    [
        (
            lambda: build_classifier(build_linear_model(), classifier_class=RejectingClassifier),
            "RejectingClassifier overrides predict",
        ),
        (build_patched_classifier, "overrides _noisy_samples"),
        (
            lambda: build_classifier(build_linear_model(), preprocessing=FeatureSqueezing((0, 1))),
            "FeatureSqueezing",
        ),
        (
            lambda: build_classifier(
                build_linear_model(), postprocessing_defences=ReverseSigmoid()
            ),
            "ReverseSigmoid",
        ),
        (
            lambda: build_classifier(DoublingSequential(*build_linear_model())),
            "other outputs than its model",
        ),
        (
            lambda: build_classifier(build_linear_model(), clip_values=(np.zeros(5), np.ones(5))),
            "clip_values",
        ),
        (lambda: build_classifier(build_linear_model(), COLOR_SHAPE), "fails on its input_shape"),
    ],
)
def test_a_classifier_that_cannot_be_reproduced_is_rejected(factory, message):
    with pytest.raises(RobvibError, match=message):
        convert_art_classifier(factory())


def test_a_stochastic_model_with_a_training_only_defense_is_accepted():
    training_only = GaussianAugmentation(apply_fit=True, apply_predict=False)
    module = Wrapped(build_stochastic_model()).train()
    module = convert_art_classifier(build_classifier(module, preprocessing_defences=training_only))
    x = make_synthetic_tensors(4)[0]
    assert module.training and not torch.equal(module(x), module(x))


def test_weights_load_into_the_wrapped_module(synthetic_file):
    torch.save(build_linear_model().state_dict(), "net.pt")
    untrained = nn.Sequential(nn.Flatten(), nn.Linear(64, 4))
    classifier = build_classifier(untrained, clip_values=(0, 255), preprocessing=(0, 255))
    results = robvib.bench(classifier, synthetic_file, attacks="none", weights="net.pt")
    assert get_value(results, "clean") == 100
