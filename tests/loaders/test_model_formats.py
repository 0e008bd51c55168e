"""Users' models, with any output container, precision or compilation."""

import copy
import warnings
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import robvib
from helpers.synthetic import (
    Wrapped,
    build_evaluated_model,
    build_linear_model,
    make_synthetic_tensors,
    trace_to_torchscript,
)
from robvib import RobvibError
from robvib.loaders.weights_file import build_model_file_error
from robvib.records.flags import UNRANKED_FLAGS

EPS = 0.07


def audit_robust_mask(model, **options):
    result = robvib.audit(model, *make_synthetic_tensors(30, **options), EPS)
    assert not set(result.flags) & UNRANKED_FLAGS
    return result.survived.tolist()


@pytest.mark.parametrize(
    "pack",
    [
        lambda z: (z.repeat(1, 3), z),
        lambda z: [z.softmax(1), z, z.argmax(1)],
        lambda z: {"aux": -z, "logits": z},
        lambda z: SimpleNamespace(logits=z, other=-z),
        lambda z: ({"out": z}, z.sum()),
    ],
)
def test_the_logits_are_found_in_any_container(pack):
    x, y = make_synthetic_tensors(30)
    torch.testing.assert_close(
        build_evaluated_model(Wrapped(build_linear_model(), after=pack), x, y).compute_logits(x),
        build_linear_model()(x),
    )


@pytest.mark.parametrize(
    "after, classes, message",
    [
        (lambda z: (z, 2 * z), 4, "which part"),
        (lambda z: z[:, 0], 4, "one logit for each class"),
        (lambda z: nn.functional.logsigmoid(z[:, 0]), 2, "logit or a probability"),
        (lambda z: z[:, 0].sin().abs(), 2, "logit or a probability"),
    ],
)
def test_an_ambiguous_output_is_rejected(after, classes, message):
    with pytest.raises(RobvibError, match=message):
        audit_robust_mask(Wrapped(build_linear_model(classes), after=after), classes=classes)


@pytest.mark.parametrize(
    "head",
    [
        lambda z: z[:, None],
        lambda z: (1000 * z).sigmoid(),
        lambda z: 1 / (1 + (-z).exp()),
        lambda z: (z.sigmoid() + (2 * z).sigmoid()) / 2,
    ],
)
def test_one_output_for_two_classes_gives_the_same_robust_images(head):
    expected = audit_robust_mask(build_linear_model(2), classes=2)
    model = Wrapped(build_linear_model(2), after=lambda z: head(z[:, 1] - z[:, 0]))
    assert 0 < sum(expected) < 30 and audit_robust_mask(model, classes=2) == expected


def test_a_logit_that_happens_to_lie_between_0_and_1_is_still_a_logit():
    x, y = make_synthetic_tensors(30, classes=2)
    model = Wrapped(build_linear_model(2), after=lambda z: 1e-4 * (z[:, 1] - z[:, 0]))
    assert robvib.audit(model, x[y == 1], y[y == 1], 0).clean_accuracy == 100


@pytest.mark.parametrize("dtype", [torch.half, torch.bfloat16, torch.double])
def test_other_precisions_are_evaluated_on_a_float32_copy(dtype, monkeypatch):
    warnings_logged, model = [], build_linear_model().to(dtype)
    monkeypatch.setattr(
        "robvib.models.eval_mode.log.warning", lambda *arguments: warnings_logged.append(arguments)
    )
    assert audit_robust_mask(model) == audit_robust_mask(copy.deepcopy(model).float())
    assert {p.dtype for p in model.parameters()} == {dtype} and len(warnings_logged) == 1


def test_exported_and_scripted_models_are_unmodified_and_their_files_diagnosed():
    x = make_synthetic_tensors(4)[0]
    program = torch.export.export(
        build_linear_model(), (x,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},)
    )
    with warnings.catch_warnings(action="ignore"):
        torch.export.save(program, "net.pt2")
        exported = torch.export.load("net.pt2").module()
        frozen = trace_to_torchscript(build_linear_model().eval(), x, frozen=True)
        frozen.save("net.pt")
    metric_values = [
        robvib.bench(
            model, make_synthetic_tensors(30), attacks="audit", eps=EPS, name=name
        ).value.tolist()
        for name, model in {
            "eager": build_linear_model(),
            "frozen": frozen,
            "exported": exported,
        }.items()
    ]
    assert metric_values[0] == metric_values[1] == metric_values[2] and not hasattr(
        frozen, "training"
    )
    with pytest.raises(NotImplementedError):
        exported.eval()
    assert audit_robust_mask(torch.export.export(build_linear_model(), (x,))) == audit_robust_mask(
        build_linear_model()
    )
    assert "TorchScript" in str(build_model_file_error("net.pt"))
    assert "exported program" in str(build_model_file_error("net.pt2"))
