"""Builds synthetic records for tests of the tables."""

from pathlib import Path

import numpy as np
import pandas as pd

from robvib.records import DataInfo, ModelInfo, build_record
from robvib.utils.registry import ATTACKS


class RecordBuilder:
    """Saves the records of one model and seed to the directory `r`."""

    def __init__(self, name="m", seed=0, n=100, data="toy", has_clean_record=True, **model):
        fields = {"defense": name, "label": name, "seed": seed, "settings": {}, "key": name}
        fields |= {"parameters": 1, "training": None, "flags": [], "draws": None}
        self.model, self.data = ModelInfo(**fields | model), DataInfo(data, f"{data}{n}", n)
        if has_clean_record:
            self.save("clean", {}, arrays={"correct": np.ones(n)})

    def save(self, kind, job, **fields):
        provenance = {"hardware": "CPU", "versions": {"robvib": "0.1.0"}}
        build_record(kind, self.model, self.data, job, **provenance, **fields).save(Path("r"))
        return self

    def attack(
        self, name, correct_count, eps=0.2, flags=(), error="", steps=40, stopped_at=None, **details
    ):
        """Save a fixed-epsilon record in which the first `correct_count` images stay correct.

        With `stopped_at`, the record is partial and covers that many images.
        """
        job = {"attack": name, "version": 1, "norm": "Linf", "eps": eps, "sweep": None}
        job["parameters"] = {"steps": steps}
        attack = ATTACKS.load(name)
        details = {
            "label": attack.label or name.upper(),
            "phrases": [f"{steps} steps"],
            "strong": attack.is_ranking_attack,
            "headline": eps == 0.2,
            "right_after": 0,
        } | details
        is_correct = np.arange(self.data.n) < correct_count
        arrays = {"correct": 1.0 * is_correct}
        if not self.model.draws:
            arrays["distance"] = np.where(is_correct, np.inf, eps)
        if stopped_at is not None:
            arrays = {key: array[:stopped_at] for key, array in arrays.items() if stopped_at}
            flags = [*flags, "partial"]
        fields = {"error": error} if error else {"arrays": arrays}
        return self.save("evasion", job, details=details, flags=[*flags], **fields)

    def save_curve(self, distances, sweep=(0.1, 0.2), flags=(), arrays=(), **extra_details):
        job = {"attack": "curve", "version": 1, "norm": "Linf", "eps": None, "sweep": [*sweep]}
        details = {"label": "Curve", "phrases": [], "strong": True, "headline": None}
        arrays = dict(arrays, correct=1.0 * np.isinf(distances))
        arrays["distance"] = np.asarray(distances, float)
        job["parameters"], details["right_after"] = {}, 0
        fields = {"arrays": arrays if len(distances) else {}, "flags": [*flags]}
        return self.save("distances", job, details=details | extra_details, **fields)


def read_table(name, data="toy"):
    path = f"r/{data}_{name}.csv"
    return pd.read_csv(path, dtype=str, keep_default_na=False).set_index("Method")
