"""Adapts any trained model to be REF-VIB's reference: its last hidden layer and its head."""

from typing import Any

import torch
from torch import Tensor, nn

from robvib.data import Split
from robvib.models.deterministic import build_deterministic_model
from robvib.nets.classifier import Classifier
from robvib.nets.layers import hook_layers
from robvib.nets.stochastic import Averaged
from robvib.utils.errors import RobvibError, format_error

SAMPLE_IMAGES = 1024


def adapt_reference(model: nn.Module, student: Classifier, data: Split) -> Any:
    """Return `model`, frozen and deterministic, with `features` and `head` of `student`'s width.

    If the widths differ, a projection is fitted on the first `SAMPLE_IMAGES` images of `data`.
    """
    device = student.head.weight.device
    model = model if isinstance(model, Classifier) else build_deterministic_model(model)
    net = model.net if isinstance(model, Averaged) else model
    net.to(device).eval().requires_grad_(False)
    if isinstance(net, Classifier) and net.head.weight.shape == student.head.weight.shape:
        return net
    sample = [chunk.x.to(device) for chunk in data[:SAMPLE_IMAGES].chunks(128)]
    return _ProjectedReference(net, sample, student.head).requires_grad_(False)


class _ProjectedReference(nn.Module):
    """Projects the features to the width of the student's `head`, and makes them non-negative.

    Its own head undoes both steps, so the logits are unchanged.
    """

    def __init__(self, model: nn.Module, sample: list[Tensor], head: nn.Linear) -> None:
        super().__init__()
        class_count, width = head.weight.shape
        layer = _find_logit_layer(model, sample[0][:4], class_count)
        self.model, self.logit_layer = model, layer
        if class_count > width:
            raise RobvibError(f"{class_count} classes do not fit into {width} reference features")
        identity = torch.eye(class_count, device=sample[0].device)
        weight, bias = (layer.weight, layer.bias) if layer else (identity, None)
        hidden = torch.cat([self._compute_hidden(x) for x in sample])
        self.basis = torch.eye(hidden.shape[1], width, device=hidden.device)
        if hidden.shape[1] > width:
            # The row space of the head's weight, then the features' principal components.
            components = torch.linalg.eigh(hidden.T.cov()).eigenvectors.flip(1)
            self.basis = torch.linalg.qr(torch.cat([weight.T, components], 1)[:, :width]).Q
        self.offset = (hidden @ self.basis).amin(0).clamp(max=0)
        self.head = nn.Linear(width, class_count, device=hidden.device)
        head_weight = weight @ self.basis
        head_bias = head_weight @ self.offset + (0 if bias is None else bias)
        self.head.load_state_dict({"weight": head_weight, "bias": head_bias})

    def _compute_hidden(self, x: Tensor) -> Tensor:
        if (layer := self.logit_layer) is None:
            return self.model(x.clone())
        captured: list[Tensor] = []
        with layer.register_forward_pre_hook(lambda _, inputs: captured.append(inputs[0])):
            self.model(x.clone())
        return captured[-1]

    def features(self, x: Tensor) -> Tensor:
        return self._compute_hidden(x) @ self.basis - self.offset


def _find_logit_layer(model: nn.Module, x: Tensor, class_count: int) -> nn.Linear | None:
    """Return the linear layer that outputs the logits; with None, the logits are the features."""
    calls: list[tuple[Any, Any, Any]] = []
    try:
        with hook_layers(model, lambda *call: calls.append(call)):
            logits = model(x.clone())
    except Exception as error:
        raise RobvibError(f"the reference fails on these images: {format_error(error)}") from error
    if not isinstance(logits, Tensor) or logits.shape != (len(x), class_count):
        raise RobvibError(f"the reference needs one logit for each of the {class_count} classes")
    linear_calls = [(layer, output) for layer, _, output in calls if type(layer) is nn.Linear]
    return next((layer for layer, output in linear_calls[-1:] if torch.equal(output, logits)), None)
