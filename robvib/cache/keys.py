"""Hashes of the code and settings that a result depends on, apart from the model and the data.

Records store them in `details.config_hashes`, so a study can skip a job without loading a model.
"""

from functools import cache
from importlib.metadata import version
from typing import Any

import torch

from robvib.cache.code_hash import hash_object
from robvib.utils.files import hash_values

# Raise this when a change in `evaluators.verification` or `EvaluatedModel` changes any outcome.
HARNESS_VERSION = 5
get_installed_version = cache(version)


def compute_harness_hash() -> str:
    """Return the hash of the versions that every result depends on."""
    return hash_values(HARNESS_VERSION, get_installed_version("robvib"), torch.__version__)


def compute_config_hash(component: Any, *arguments: Any) -> str:
    """Return the hash of an attack's or a metric's code, settings and toolkit version.

    `arguments` are further JSON-serializable values that its results depend on. A built-in class
    contributes its name and `version`, not its code.
    """
    versions = [compute_harness_hash(), get_installed_version(component.toolkit)]
    code = [component.name, component.version, hash_object(type(component))]
    return hash_values(versions, code, component.settings.model_dump(), arguments)
