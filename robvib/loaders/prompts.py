"""The text of a zero-shot classifier: class descriptions, and the templates that contain them."""

import re
from collections.abc import Sequence
from typing import Any

from robvib.data import Dataset
from robvib.data.image_directory import ImageDirectory
from robvib.data.wordnet import are_wordnet_ids, get_wordnet_descriptions
from robvib.utils.errors import RobvibError

PLACEHOLDER = "{}"
DEFAULT_TEMPLATE = "a photo of a {}."
# As in "001.Black_footed_Albatross" and "n02085620-Chihuahua".
INDEX_PREFIX = re.compile(r"^(\d+\.|n\d{8}[-_ ])(?=[^\W\d])")
CAMEL_CASE = re.compile(r"([A-Z][a-z]{2,}){2,}")


def parse_templates(templates: Sequence[Any]) -> list[str]:
    """Return the distinct `templates`, sorted because their order does not affect the model."""
    for template in templates:
        if not isinstance(template, str) or not template.isprintable():
            raise RobvibError(f"--prompt {template!r} must be one line of printable text")
        if PLACEHOLDER not in template:
            raise RobvibError(
                f"--prompt {template!r} has no {PLACEHOLDER} for the class name, as in "
                f"{DEFAULT_TEMPLATE!r}"
            )
    return sorted(set(templates)) or [DEFAULT_TEMPLATE]


def get_class_names(data: Dataset | ImageDirectory) -> list[str]:
    """Return the name of each class of `data`, or raise `RobvibError` if it only numbers them."""
    if isinstance(data, ImageDirectory):
        names = data.classes
    elif data.family == "mnist" and not data.class_names:
        names = [*map(str, data.labels)]
    else:
        names = data.class_names or data.display_names or data.labels
    if not isinstance(names[0], str):
        raise RobvibError(
            f"a zero-shot model needs class names, and {data.name} only numbers its classes; name "
            "the class directories, or give the labels as text"
        )
    return list(names)


def describe_classes(class_names: list[str]) -> list[str]:
    """Return the text that replaces the placeholder for each of `class_names`."""
    if are_wordnet_ids(class_names):
        return get_wordnet_descriptions(class_names)
    return [_separate_words(INDEX_PREFIX.sub("", name)) for name in class_names]


def _separate_words(name: str) -> str:
    if CAMEL_CASE.fullmatch(name):
        name = re.sub("(?=[A-Z])", " ", name)
    return " ".join(name.replace("_", " ").split())


def build_prompts(class_names: list[str], templates: list[str]) -> list[str]:
    """Return the prompts of the first template for all classes, then of the second, and so on."""
    descriptions = describe_classes(class_names)
    # Not `str.format`, since any other brace is text.
    return [template.replace(PLACEHOLDER, text) for template in templates for text in descriptions]
