"""The file names and class names that torchvision's data sets have beside their items."""

from pathlib import Path
from typing import Any

import numpy as np
from torch.utils import data as torch_data

from robvib.data.listing import decode_file_name
from robvib.data.sources import SourceFiles


def find_source_files(dataset: Any, indices: np.ndarray) -> SourceFiles | None:
    """The files of the items at `indices`, if `dataset` is an `ImageFolder` or a subset of one."""
    while type(dataset) is torch_data.Subset:
        dataset, indices = dataset.dataset, np.asarray(dataset.indices)[indices]
    # A subclass that overrides this method may read other files than those in `samples`.
    if getattr(type(dataset).__getitem__, "__qualname__", "") != "DatasetFolder.__getitem__":
        return None
    paths = [Path(dataset.samples[index][0]) for index in indices.tolist()]
    return SourceFiles(paths, Path(dataset.root)) if all(map(Path.is_file, paths)) else None


def find_class_names(source: Any) -> list[str] | None:
    """The attribute `classes` of a data set, or of the one inside a loader or a subset."""
    while isinstance(source, torch_data.DataLoader) or type(source) is torch_data.Subset:
        source = source.dataset
    # Other data sets may use the attribute differently, or change their labels in any way.
    method = getattr(type(source), "__getitem__", None)
    is_torchvision = getattr(method, "__module__", "").startswith("torchvision.")
    if not is_torchvision or getattr(source, "target_transform", None):
        return None
    names = getattr(source, "classes", None)
    if not names or not all(isinstance(name, str) for name in names):
        return None
    return [decode_file_name(name) for name in names]
