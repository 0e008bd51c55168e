"""ImageNet's classes, as installed libraries list them."""

import re
from collections import Counter
from functools import cache
from importlib.util import find_spec
from typing import Any

lazy from timm.data import ImageNetInfo
lazy from torchvision.models import ResNet18_Weights

from robvib.utils.errors import RobvibError
from robvib.utils.extras import require_extra

IMAGENET_CLASSES = 1000


def are_wordnet_ids(classes: list[Any]) -> bool:
    return all(re.fullmatch(r"n\d{8}", str(name)) for name in classes)


@cache
def get_imagenet_ids() -> list[str]:
    require_extra("timm", "timm", "directories for only some of ImageNet's classes")
    return ImageNetInfo().label_names()


def get_imagenet_names() -> list[str]:
    return ResNet18_Weights.DEFAULT.meta["categories"]


def is_imagenet_subset(classes: list[Any]) -> bool:
    """Whether `classes` are the WordNet IDs of some, but not all, of ImageNet's classes."""
    return are_wordnet_ids(classes) and set(classes) < set(get_imagenet_ids())


def get_wordnet_descriptions(ids: list[str]) -> list[str]:
    """Return the lemmas of each of `ids`, with the definition where two have the same lemmas."""
    require_extra("timm", "timm", "the descriptions of WordNet ids")
    describe = ImageNetInfo().label_name_to_description
    try:
        counts = Counter(describe(each).casefold() for each in ids)
    except KeyError as error:
        raise RobvibError(
            f"the WordNet id {error.args[0]} is not in ImageNet-21k, so it has no description; "
            "name the classes in words"
        ) from None
    return [describe(each, detailed=counts[describe(each).casefold()] > 1) for each in ids]


def describe_wordnet_ids(ids: list[str]) -> list[str]:
    """Name those of `ids` that are ImageNet's, as in "tench (n01440764)".

    Only timm lists the IDs. Without it, 1,000 `ids` are taken for ImageNet's, in their order.
    """
    known_ids = get_imagenet_ids() if find_spec("timm") else ids
    if len(known_ids) != IMAGENET_CLASSES:
        return ids
    names = dict(zip(known_ids, get_imagenet_names(), strict=True))
    return [f"{names[each]} ({each})" if each in names else each for each in ids]
