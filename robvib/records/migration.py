"""Converts records of older formats to the current format when they are loaded."""

from typing import Any

import numpy as np

from robvib.records.archive import FORMAT_VERSION, Arrays

# Each attack's label and parameter description, which format 1 did not store.
_FORMAT_1_DESCRIPTIONS = {
    "fgsm": ("FGSM", ""),
    "pgd": ("PGD", "{steps} steps of {step_size:.3g}, random start"),
    "eotpgd": ("EOT-PGD", "{steps} steps of {step_size:.3g}, random start"),
    "cw": ("CW", "{searches} values of c, {steps} steps each"),
    "autoattack": ("AutoAttack", "{version} version"),
    "audit": ("Audit", "an adaptive race of gradient and black-box searches"),
}


def _migrate_format_1(header: dict[str, Any], arrays: Arrays) -> None:
    if header["kind"] != "evasion":
        return
    attack, parameters = header["job"]["attack"], header["job"]["parameters"]
    if attack in _FORMAT_1_DESCRIPTIONS:
        label, phrase = _FORMAT_1_DESCRIPTIONS[attack]
        phrases = [phrase.format_map(parameters)] if phrase else []
        phrases += [f"lr {parameters['lr']}"] if parameters.get("lr") else []
    else:
        label, phrases = attack.upper(), [f"{k} {v}" for k, v in parameters.items() if k != "calls"]
    header["details"] |= {"label": label, "phrases": phrases}
    if "correct" in arrays and not header["model"]["draws"]:
        # Format 1 stored no perturbation distances, so `eps` is the only known upper bound.
        arrays["distance"] = np.where(arrays["correct"] > 0, np.inf, header["job"]["eps"])


def _migrate_format_2(header: dict[str, Any], arrays: Arrays) -> None:
    """Format 3 only adds partial records and optional arrays, so nothing is converted."""


# `_MIGRATIONS[version]` converts a record from format `version` to `version + 1`.
_MIGRATIONS = {1: _migrate_format_1, 2: _migrate_format_2}


def migrate_record(version: int, header: dict[str, Any], arrays: Arrays) -> None:
    """Convert `header` and `arrays` in place from format `version` to `FORMAT_VERSION`."""
    for source_version in range(version, FORMAT_VERSION):
        _MIGRATIONS[source_version](header, arrays)
