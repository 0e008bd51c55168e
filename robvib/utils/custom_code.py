"""Detects custom code: any that is not in robvib, PyTorch, NumPy or the standard library."""

import sys
import sysconfig
from pathlib import Path

import numpy as np
import torch

# Cache keys identify these libraries by version, so their code need not be hashed.
_LIBRARY_PREFIXES = tuple(
    f"{directory}/" for directory in (*torch.__path__, *np.__path__, Path(__file__).parents[1])
)
_STDLIB_PREFIXES = (sysconfig.get_path("stdlib"), "<frozen")


def is_custom_file(file: str | None) -> bool:
    if not file or file.startswith(_LIBRARY_PREFIXES):
        return False
    return "-packages" in file or not file.startswith(_STDLIB_PREFIXES)


def is_custom_class(cls: type) -> bool:
    module = sys.modules.get(cls.__module__)
    return cls.__module__ == "__main__" or is_custom_file(getattr(module, "__file__", None))
