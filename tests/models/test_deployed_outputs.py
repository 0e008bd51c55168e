"""A deployed function's return values and calling conventions all give the same decisions."""

from functools import partial

import numpy as np
import pytest
import torch
from scipy.special import expit, softmax

import robvib
from helpers.synthetic import build_linear_model, make_synthetic_tensors
from robvib.data.arrays import to_split
from robvib.models.deployed.function import DeployedFunction, Deployment
from robvib.models.deployed.model import open_model_or_function
from robvib.utils.passes import PASS_COUNTS, QUERIES

NAMES = np.array(["ant", "bee", "cat", "dog"])
BUFFER = np.zeros((512, 4), np.float32)


def compute_scores(x, classes=4):
    layer = build_linear_model(classes)[1].requires_grad_(False)
    return x.reshape(len(x), -1) @ layer.weight.numpy().T + layer.bias.numpy()


def inspect_function(function, classes=4):
    """Return the opened model, and its logits for 40 images and then for one."""
    x, y = make_synthetic_tensors(40, classes=classes)
    module = DeployedFunction(Deployment(function))
    module.set_classes(classes, NAMES[:classes].tolist())
    with open_model_or_function(module, to_split(x, y)[0], torch.device("cpu")) as model:
        logits = torch.cat([model.compute_logits(x), model.compute_logits(x[:1])])
    assert torch.equal(x, make_synthetic_tensors(40, classes=classes)[0])
    return model, logits, torch.cat([x, x[:1]]).numpy()


def reuse_buffer(x):
    BUFFER[: len(x)] = compute_scores(x)
    return BUFFER[: len(x)]


def modify_input(x):
    x *= 2
    return compute_scores(x / 2)


def require_batch_size(sizes, x):
    if len(x) not in sizes:
        raise ValueError(f"Got: {len(x)} Expected: {max(sizes)}")
    return compute_scores(x)


CONVERSIONS = {
    "logits": lambda z: z,
    "float64 with an offset": lambda z: z.astype(float) + 1e9,
    "probabilities": lambda z: softmax(z, 1),
    "float16 probabilities": lambda z: softmax(z, 1).astype(np.float16),
    "int8": lambda z: (10 * z).astype(np.int8),
    "one-hot": lambda z: np.eye(4, dtype=int)[z.argmax(1)],
    "labels": lambda z: z.argmax(1),
    "float labels in a column": lambda z: z.argmax(1)[:, None].astype(np.float32),
    "a list of labels": lambda z: z.argmax(1).tolist(),
    "names": lambda z: NAMES[z.argmax(1)].tolist(),
    "a list of outputs": lambda z: [z],
    "a list of rows": list,
    "a dict": lambda z: {"output_0": z[:, :, None, None]},
    "squeezed": np.squeeze,
    "a tensor": lambda z: torch.tensor(z, requires_grad=True),
}


@pytest.mark.parametrize("name", CONVERSIONS)
def test_output_formats_keep_the_decisions(name):
    model, logits, x = inspect_function(lambda x: CONVERSIONS[name](compute_scores(x)))
    assert logits.argmax(1).tolist() == compute_scores(x).argmax(1).tolist()
    assert not model.is_stochastic


@pytest.mark.parametrize(
    "convert",
    [
        *(lambda z: z, expit, lambda z: expit(z)[:, None], lambda z: z > 0),
        *(lambda z: (z > 0).astype(int), lambda z: np.sign(z).astype(int)),
    ],
)
def test_one_binary_score_gives_two_classes(convert):
    _, logits, x = inspect_function(lambda x: convert(np.diff(compute_scores(x, 2))[:, 0]), 2)
    assert logits.argmax(1).tolist() == compute_scores(x, 2).argmax(1).tolist()


@pytest.mark.parametrize(
    "function",
    [
        reuse_buffer,
        modify_input,
        *(partial(require_batch_size, sizes) for sizes in ([1], [16], [10], range(1, 21))),
    ],
)
def test_calling_conventions_keep_the_scores(function):
    model, logits, x = inspect_function(function)
    expected = torch.from_numpy(compute_scores(x))
    torch.testing.assert_close(logits.softmax(1), expected.softmax(1))
    assert not model.is_stochastic and not model.is_batch_dependent


def test_a_label_outside_the_classes_is_an_abstention():
    _, logits, x = inspect_function(lambda x: compute_scores(x).argmax(1) - 1)
    assert (logits.std(1) == 0).tolist() == (compute_scores(x).argmax(1) == 0).tolist()


@pytest.mark.parametrize("convert", [CONVERSIONS["logits"], CONVERSIONS["labels"]])
def test_noise_is_detected_where_no_clean_label_changes(convert):
    rng = np.random.default_rng(0)
    model, *_ = inspect_function(
        lambda x: convert(compute_scores(x) + rng.normal(0, 0.05, (len(x), 4)))
    )
    assert model.is_stochastic


def test_a_batch_dependent_function_gets_one_image_in_each_call():
    def quantize_dynamically(x):
        scale = x.max() / 15
        return compute_scores(np.round(x / scale) * scale)

    model, logits, x = inspect_function(quantize_dynamically)
    expected = torch.from_numpy(np.concatenate([quantize_dynamically(each[None]) for each in x]))
    torch.testing.assert_close(logits.softmax(1), expected.softmax(1))
    assert not model.is_batch_dependent


def test_opening_takes_few_queries_and_no_batch_is_padded():
    start_count = PASS_COUNTS[QUERIES]
    model, *_ = inspect_function(compute_scores)
    assert PASS_COUNTS[QUERIES] - start_count <= 32 + 41
    start_count = PASS_COUNTS[QUERIES]
    model.compute_logits(torch.rand(101, 1, 8, 8))
    assert PASS_COUNTS[QUERIES] - start_count == 101


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: None, "returns a NoneType"),
        (lambda x: x, r"returns shape \(3, 1, 8, 8\) for 3 images"),
        (lambda x: compute_scores(x).T, r"returns shape \(4, 3\) for 3 images"),
        (lambda x: compute_scores(x) * np.nan, "NaN"),
        (lambda x: compute_scores(x).max(1), "one fractional number"),
        (lambda x: [compute_scores(x), x], "returns 2 arrays"),
        (lambda x: ["fox"] * len(x), "text such as 'fox'"),
        (lambda x: build_linear_model()(x), "fails on a float32 NumPy array of shape"),
    ],
)
def test_other_outputs_get_one_message(function, message):
    with pytest.raises(robvib.RobvibError, match=message):
        robvib.audit(function, *make_synthetic_tensors(20), 0.05)
