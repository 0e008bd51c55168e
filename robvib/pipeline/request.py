"""The options of a command, before validation."""

import os
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from robvib.data import Dataset
from robvib.utils.errors import build_unknown_name_error
from robvib.utils.notation import as_list

DEFAULT_DATASET = "mnist5k"


@dataclass(frozen=True, eq=False)
class Request:
    """The options of `robvib bench`. A list option also takes one item, or comma-separated text."""

    defense: Any
    dataset: str | Path | Dataset | None = None
    attacks: Any = None
    checks: bool = False
    transfer_from: Any = ()
    metrics: str | Sequence[str] = ()
    eps: Any = ()
    norm: str = "Linf"
    l2_eps: Any = ()
    n_test: int | None = None
    seeds: int = 1
    epochs: int | None = None
    arch: str | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)
    weights: Any = ()
    # For deployed functions: one value for all, or one for each.
    surrogate: Any = ()
    model_version: Any = ()
    max_queries: int | None = None
    name: str | Sequence[str] = ()
    mean: Any = ()
    std: Any = ()
    image_shape: str | None = None
    preprocess: str | None = None
    # Templates for a zero-shot model. Commas do not separate them.
    prompt: str | Sequence[str] = ()
    restrict_classes: bool = False
    validation: bool = False
    # True or "npz" for arrays; "png" also writes image files.
    save_adversarial: bool | str = False
    # None keeps the output directory's setting, which is True at first.
    thumbnails: bool | None = None
    device: Any = None
    out: str | Path = "results"
    max_minutes: float | None = None
    fail_under: float | str | None = None

    @classmethod
    def from_options(cls, defense: Any, dataset: Any, **options: Any) -> Request:
        """Like the constructor, but an unknown option raises `RobvibError` with a suggestion."""
        names = [option.name for option in fields(cls)]
        for name in options.keys() - set(names):
            raise build_unknown_name_error("option", name, names)
        return cls(defense, dataset, **options)


def parse_specs(value: Any, registered_names: Container[str]) -> list[Any]:
    """Split `value` into registered names, paths and `path:factory` specifications.

    A comma inside an existing path is not a separator.
    """
    if not isinstance(value, str):
        return as_list(value)

    def is_path(tokens: list[str]) -> bool:
        text = ",".join(tokens).strip()
        paths = [text, text.rpartition(":")[0]] if ":" in tokens[-1] else [text]
        exists = any(map(os.path.exists, map(os.path.expanduser, paths)))
        # `baseline,vib_m` is a list even if an output directory has that name.
        return exists and not all(token.strip() in registered_names for token in tokens)

    specs, tokens = [], value.split(",")
    while tokens:
        length = next((k for k in range(len(tokens), 1, -1) if is_path(tokens[:k])), 1)
        specs.append(",".join(tokens[:length]).strip())
        del tokens[:length]
    return list(filter(None, specs))
