"""Matches a model's output indices with a data set's classes."""

import logging
import re
from collections import defaultdict
from typing import Any

from torch import Tensor, nn

from robvib.data import Dataset
from robvib.data.wordnet import (
    IMAGENET_CLASSES,
    are_wordnet_ids,
    get_imagenet_ids,
    get_imagenet_names,
)
from robvib.records.images import ABSTENTION_NAME
from robvib.utils.errors import RobvibError

log = logging.getLogger("robvib")
# Libraries spell a few of ImageNet's names differently.
MIN_MATCHING_FRACTION = 0.9


class _Reordered(nn.Module):
    def __init__(self, model: nn.Module, order: list[int]) -> None:
        super().__init__()
        self.model, self.order = model, order
        self.draws = getattr(model, "draws", 1)

    def forward(self, x: Tensor) -> Tensor:
        return self.model(x)[:, self.order]


def are_names(classes: list[Any] | None) -> bool:
    """Return whether `classes` are names rather than indices."""
    return bool(classes and isinstance(classes[0], str))


def count_class_outputs(module: nn.Module, output_count: int) -> int:
    """Return `output_count`, minus one if the last output of `module` means abstention."""
    return output_count - any(hasattr(layer, "has_abstention_output") for layer in module.modules())


def move_background_last(
    module: nn.Module, names: list[str] | None
) -> tuple[nn.Module, list[str] | None]:
    """Return `module` and its class `names`, with a leading ImageNet background class last."""
    if names is None or len(names) != IMAGENET_CLASSES + 1 or not _is_imagenet(names[1:]):
        return module, names
    order = [*range(1, len(names)), 0]
    return _Reordered(module, order).train(module.training), [names[index] for index in order]


def reorder_outputs(
    module: nn.Module,
    output_count: int,
    model_names: list[Any] | None,
    dataset: Dataset,
    restrict: bool,
) -> tuple[nn.Module, list[str]]:
    """Return `module`, whose classes are `model_names`, with the classes of `dataset` first.

    Its other outputs follow and count as misclassifications; `restrict` removes them. The second
    result has the names of those that remain.
    """
    class_count = count_class_outputs(module, output_count)
    order = _find_output_indices(dataset, class_count, model_names)
    if not restrict:
        order += sorted(set(range(class_count)) - set(order))
    names = dict(enumerate(_list_output_names(dataset, class_count, model_names)))
    other_names = [names.get(index, f"output {index}") for index in order[dataset.classes :]]
    other_names += [ABSTENTION_NAME] * (output_count - class_count)
    order += range(class_count, output_count)
    is_unchanged = order == list(range(output_count))
    return (module if is_unchanged else _Reordered(module, order)), other_names


def _list_output_names(
    dataset: Dataset, output_count: int, model_names: list[Any] | None
) -> list[str]:
    """ImageNet's classes get torchvision's short names, so that all models name them alike."""
    model_names = model_names if are_names(model_names) else None
    extra_count = output_count - IMAGENET_CLASSES
    if are_wordnet_ids(dataset.labels) and extra_count in (0, 1) and _is_imagenet(model_names):
        names, background = get_imagenet_names(), ["background"] * extra_count
        # `move_background_last` has moved the background class of a model that names its classes.
        return names + background if model_names else background + names
    return model_names or []


def _find_output_indices(
    dataset: Dataset, output_count: int, model_names: list[Any] | None
) -> list[int]:
    classes = dataset.labels
    model_names = model_names if are_names(model_names) else None
    extra_count = output_count - IMAGENET_CLASSES
    if are_wordnet_ids(classes) and extra_count in (0, 1) and _is_imagenet(model_names):
        # Without names, a 1,001st output is taken for TensorFlow's background class at index 0.
        offset = 0 if model_names else extra_count
        ids = classes if len(classes) == IMAGENET_CLASSES else get_imagenet_ids()
        return [offset + index for index in _match_names(classes, ids)]
    if model_names and are_names(classes):
        return _match_names(classes, model_names)
    check_outputs(dataset, output_count)
    return list(range(len(classes)))


def _is_imagenet(model_names: list[str] | None) -> bool:
    """A model that does not name its classes is taken to have ImageNet's in the usual order."""
    if model_names is None:
        return True
    pairs = zip(get_imagenet_names(), model_names, strict=False)
    match_count = sum(expected.lower() in actual.lower() for expected, actual in pairs)
    return match_count >= MIN_MATCHING_FRACTION * IMAGENET_CLASSES


def _normalize_name(name: str) -> str:
    return re.sub(r"[\W_]+", " ", name.casefold()).strip()


def _match_names(classes: list[str], model_names: list[str]) -> list[int]:
    """Return each class's output index, by full name or a synonym, as in "tench, Tinca tinca"."""
    by_name, by_normalized, by_synonym = (defaultdict[str, set[int]](set) for _ in range(3))
    for output, name in enumerate(model_names):
        by_name[name].add(output)
        by_normalized[_normalize_name(name)].add(output)
        for synonym in name.split(","):
            by_synonym[_normalize_name(synonym)].add(output)
    keys = [(name, _normalize_name(name)) for name in classes]
    matches = {n: sorted(by_name[n] or by_normalized[key] or by_synonym[key]) for n, key in keys}
    if unknown_names := [name for name in classes if not matches[name]]:
        raise RobvibError(
            f"the model was not trained on the classes {', '.join(unknown_names[:10])}; its "
            f"own are named like {model_names[0]!r}"
        )
    name_by_output: dict[int, str] = {}
    for name, outputs in matches.items():
        if len(outputs) > 1:
            raise RobvibError(
                f"the class {name} may be any of the model's outputs {outputs}; name the classes "
                "by their WordNet ids or by the outputs' numbers"
            )
        if name_by_output.setdefault(outputs[0], name) != name:
            raise RobvibError(f"{name_by_output[outputs[0]]} and {name} have the same model output")
    return list(name_by_output)


def check_outputs(dataset: Dataset, output_count: int) -> None:
    """Raise `RobvibError` if a model with `output_count` outputs cannot classify `dataset`."""
    class_count, has_names = dataset.classes, are_names(dataset.labels)
    if output_count == class_count - 1 and not has_names and dataset.test.y.min() > 0:
        raise RobvibError(
            f"the labels run from 1 to {output_count}, but the model's {output_count} outputs are "
            "numbered from 0; subtract 1 from the labels"
        )
    if output_count < class_count:
        raise RobvibError(
            f"the model has {output_count} outputs, but the data {class_count} classes"
        )
    if output_count > class_count and has_names:
        raise RobvibError(
            f"the model has {output_count} outputs, but the data names only {class_count} classes, "
            "so their indices are unknown; use numeric labels, or add the missing class directories"
        )
    # A built-in data set lacks no class, and one more output is commonly a reject class.
    if dataset.family and output_count > class_count + 1:
        log.warning(
            "the model has %d outputs, but %s has %d classes; check that it was trained on this "
            "data set. Every output from index %d on counts as a misclassification",
            *(output_count, dataset.name, class_count, class_count),
        )
