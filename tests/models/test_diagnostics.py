"""`robvib.check` flags each model setup error."""

import copy

import pytest
import torch

import robvib
from helpers.synthetic import (
    Wrapped,
    build_evaluated_model,
    build_linear_model,
    build_stochastic_model,
    get_digit_net,
    load_digits,
    make_synthetic_tensors,
)
from robvib.data.arrays import to_split
from robvib.models.diagnostics import diagnose_model
from robvib.utils.passes import PASS_COUNTS


@pytest.mark.parametrize(
    "build_model, flag",
    [
        (get_digit_net, None),
        (lambda: Wrapped(get_digit_net(), after=lambda z: z.roll(1, 1)), "label_order"),
        (lambda: Wrapped(get_digit_net(), before=lambda x: 0 * x), "chance_level"),
        (lambda: Wrapped(get_digit_net(), before=lambda x: x / 255), "normalisation"),
        (lambda: Wrapped(get_digit_net(), after=lambda z: z.softmax(1)), "probabilities"),
        (lambda: copy.deepcopy(get_digit_net()).train(), "training_mode"),
        (lambda: Wrapped(get_digit_net(), before=torch.Tensor.detach), "no_gradient"),
        (lambda: Wrapped(get_digit_net(), after=lambda z: z - z.mean(0)), "batch_dependent"),
        (lambda: build_stochastic_model(get_digit_net()), "random"),
    ],
)
def test_check_flags_each_setup_error(build_model, flag):
    (diagnostics,) = robvib.check(build_model(), load_digits()).values()
    diagnostics.pop("seen_in_training")
    assert flag in diagnostics if flag else not diagnostics


@pytest.mark.parametrize("channel_count, expected", [(3, True), (6, False)])
def test_check_finds_reversed_color_channels(channel_count, expected):
    shape = (channel_count, 8, 8)
    x, y = make_synthetic_tensors(60, shape=shape)
    (diagnostics,) = robvib.check(
        Wrapped(build_linear_model(shape=shape), lambda x: x.flip(1)), (x, y)
    ).values()
    assert ("channel_order" in diagnostics) == expected


@pytest.mark.parametrize("has_generator", [False, True])
@pytest.mark.parametrize("batch_mean_weight", [0, 0.5])
def test_batch_dependence_check_tolerates_noise(batch_mean_weight, has_generator, synthetic_file):
    generator = torch.Generator().manual_seed(0) if has_generator else None
    model = Wrapped(
        build_linear_model(),
        before=lambda x: x + 0.05 * torch.randn(x.shape, generator=generator),
        after=lambda z: z - batch_mean_weight * z.mean(0),
    )
    (diagnostics,) = robvib.check(model, synthetic_file).values()
    assert "random" in diagnostics and ("batch_dependent" in diagnostics) == bool(batch_mean_weight)


def test_constant_vote_over_random_samples_is_stochastic():
    vote = Wrapped(
        build_stochastic_model(level=1e-3), after=lambda z: (z == z.amax(1, keepdim=True)).float()
    )
    assert (
        build_evaluated_model(vote, *make_synthetic_tensors()).is_stochastic
        and not build_evaluated_model(build_linear_model(), *make_synthetic_tensors()).is_stochastic
    )


@pytest.mark.parametrize(
    ("transform", "expected"),
    [
        (lambda z, is_last: z, {}),
        (lambda z, is_last: z.where(~is_last, 1e4 * z), {"dead_gradients": "1 of 16 images"}),
        (lambda z, is_last: z.where(~is_last, z.detach()), {"dead_gradients": "1 of 16 images"}),
        (
            lambda z, is_last: z + (0 * z + ~is_last).sqrt(),
            {"nan_gradients": "1 of 16 images"},
        ),
    ],
)
def test_gradient_check_repeats_only_suspect_images(transform, expected):
    shape = (3, 224, 224)
    x, y = make_synthetic_tensors(16, shape=shape)
    x[:, 0, 0, 0] = torch.arange(16) == 15

    class Model(Wrapped):
        def forward(self, x):
            return transform(self.model(x) / 2000, x[:, 0, 0, :1] == 1)

    model = build_evaluated_model(Model(build_linear_model(shape=shape)), x, y)
    assert model.gradient_error is None
    start_count = PASS_COUNTS["backward"]
    assert diagnose_model(model, to_split(x, y)[0], is_external=False) == expected
    assert PASS_COUNTS["backward"] - start_count == len(expected)


def test_batch_dependence_is_found_on_large_images():
    shape = (3, 224, 224)
    x, y = make_synthetic_tensors(16, shape=shape)
    module = Wrapped(build_linear_model(shape=shape), after=lambda z: z - 0.01 * z.mean(0))
    model = build_evaluated_model(module, x, y)
    assert "batch_dependent" in diagnose_model(model, to_split(x, y)[0], is_external=False)
