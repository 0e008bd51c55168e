"""Helpers that the loaders of pretrained models share."""

from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import nn

from robvib.data.preprocessing import Preprocessing
from robvib.loaders.entry import ModelEntry
from robvib.loaders.weights import load_weights
from robvib.models.classes import move_background_last
from robvib.nets.classifier import Normalize
from robvib.utils.errors import RobvibError, format_error
from robvib.utils.seeding import fork_seeded_rng

# The resize and crop, and the per-channel mean and standard deviation on the [0, 1] scale.
InputConfig = tuple[Preprocessing, list[float], list[float]]


# The class and attribute names are part of a model's stored key, so they must not change.
class Normalised(nn.Sequential):
    """A network preceded by its library's normalization, which --mean and --std can replace."""

    normalise: Normalize
    net: nn.Module

    def __init__(self, net: nn.Module, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__(OrderedDict(normalise=Normalize(mean, std), net=net))
        self.training = net.training


def build_entry(
    spec: str, label: str, module: nn.Module, config: InputConfig, class_names: list[str] | None
) -> ModelEntry:
    """Return the entry of a pretrained `module`, wrapped so that it takes images in [0, 1]."""
    preprocessing, mean, std = config
    module, class_names = move_background_last(module, class_names)
    module = Normalised(module, mean, std)
    return ModelEntry(spec, label, module, preprocessing=preprocessing, class_names=class_names)


def get_label(name: str) -> str:
    """Return the label of the model in the repository or directory `name`."""
    directory = Path(name).expanduser()
    return directory.resolve().name if directory.is_dir() else name


def describe_headless_options(name: str) -> str:
    """Return the advice for the model `name`, which has no classification head."""
    return (
        f"use probe:{name} to fit a linear head on your training images, or zeroshot:NAME for a "
        "CLIP or SigLIP model in transformers' format"
    )


def parse_class_names(
    labels: Sequence[Any] | Mapping[Any, Any] | None, class_count: int
) -> list[str] | None:
    """Return `class_count` names, or None if all are placeholders.

    `labels` is a list, or a mapping from indices that may have gaps.
    """
    pairs = labels.items() if isinstance(labels, Mapping) else enumerate(labels or ())
    names_by_index = {int(index): str(name) for index, name in pairs}
    names = [names_by_index.get(index, f"LABEL_{index}") for index in range(class_count)]
    are_placeholders = all(name in (str(i), f"LABEL_{i}") for i, name in enumerate(names))
    return None if are_placeholders else names


def check_problem_type(spec: str, problem_type: str | None, class_count: int) -> None:
    """Reject transformers' regression and multi-label models. One logit is a binary classifier."""
    is_multi_label = problem_type == "multi_label_classification" and class_count > 1
    if is_multi_label or problem_type == "regression":
        raise RobvibError(
            f"{spec} has problem_type {problem_type!r} in its config.json, so its largest output "
            "is not its prediction; robvib evaluates single-label classifiers"
        )


@contextmanager
def guard_loading(spec: str) -> Iterator[None]:
    """Fork the random generator, and report a library's exception as a load error of `spec`."""
    try:
        # Seeded, so that building a network does not advance the caller's generator.
        with fork_seeded_rng("pretrained"):
            yield
    except RobvibError:
        raise
    except Exception as error:
        raise RobvibError(f"cannot load {spec}: {format_error(error)}") from error


def load_fine_tuned_weights(module: nn.Module, path: Path | None, class_count: int) -> bool:
    """Load the weights at `path`, unless it is None, resizing the head to match the file.

    Return whether the head still has `class_count` outputs.
    """
    if path is None:
        return True
    layers = [layer for layer in module.modules() if isinstance(layer, nn.Linear | nn.Conv2d)]
    # A distilled network has two heads, and one with auxiliary outputs more.
    heads = [layer for layer in layers if len(layer.weight) == class_count] or layers[-1:]
    hooks = [head.register_load_state_dict_pre_hook(_resize_head) for head in heads]
    load_weights(module, path)
    for hook in hooks:
        hook.remove()
    return len(heads[-1].weight) == class_count


def _resize_head(head: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    for name, parameter in list(head.named_parameters(recurse=False)):
        saved = state.get(prefix + name, parameter)
        if saved.shape[1:] == parameter.shape[1:]:
            setattr(head, name, nn.Parameter(parameter.new_empty(saved.shape)))
