"""Builds the records of one synthetic run, from each image's true perturbation distance."""

from pathlib import Path

import numpy as np

from robvib.records import DataInfo, ModelInfo, build_record
from robvib.utils.files import hash_values

EPS = 0.1
CLASS_NAMES = ["cat", "dog", "eel", "fox"]


def draw_distances(seed=0, count=200):
    """About 5% of the images are misclassified, and 80% are robust at `EPS`."""
    random = np.random.default_rng(seed)
    return random.lognormal(np.log(0.16), 0.45, count) * (random.random(count) > 0.05)


class ReleaseBuilder:
    """`images` are the numbers that identify the test images, in the order of the records."""

    def __init__(
        self, distances, name="net", seed=0, images=None, dataset="pets", has_ids=True, **model
    ):
        self.distances, self.records = np.asarray(distances, float), []
        images = np.arange(len(distances)) if images is None else np.asarray(images)
        fields = {"defense": name, "label": name, "seed": seed, "settings": {}, "parameters": 1}
        fields |= {"key": hash_values(self.distances.tolist()), "training": None, "flags": []}
        self.model = ModelInfo(**fields | {"draws": None} | model)
        self.data = DataInfo(dataset, hash_values(images.tolist()), len(images))
        self.labels = images % len(CLASS_NAMES)
        arrays = self._build_outcome(0)
        if has_ids:
            predicted = (self.labels + (self.distances == 0)) % len(CLASS_NAMES)
            arrays |= {"image_id": images.astype("S"), "index": images, "label": self.labels}
            arrays |= {"file_name": np.array([f"{i}.png" for i in images]), "predicted": predicted}
        self._add("clean", {}, arrays=arrays, details={"class_names": CLASS_NAMES * has_ids})

    def _build_outcome(self, eps):
        if not self.model.draws:
            return {"correct": 1.0 * (self.distances > eps)}
        # A stochastic model's accuracy falls gradually around the image's distance.
        correct = np.clip(0.5 + 20 * (self.distances - eps), 0, 1) * (self.distances > 0)
        return {"correct": correct, "safety": correct - eps}

    def _add(self, kind, job, **fields):
        provenance = {"hardware": "CPU", "versions": {"robvib": "0.2.0"}}
        self.records.append(build_record(kind, self.model, self.data, job, **provenance, **fields))
        return self

    def _add_attack(self, kind, attack, job, arrays, details, stopped_at=None, flags=(), error=""):
        job = {"attack": attack, "version": 7, "norm": "Linf", "parameters": {"effort": 1}} | job
        details |= {"label": attack, "phrases": [], "strong": attack in ("audit", "curve")}
        if stopped_at is not None:
            arrays = {name: array[:stopped_at] for name, array in arrays.items() if stopped_at}
            flags = [*flags, "partial"]
        fields = {"error": error} if error else {"arrays": arrays}
        return self._add(kind, job, details=details, flags=[*flags], **fields)

    def add_attack(self, attack="audit", eps=EPS, is_ranked=True, job=None, **options):
        arrays = self._build_outcome(eps)
        if not self.model.draws:
            arrays["distance"] = np.where(self.distances > eps, np.inf, eps * (self.distances > 0))
        job, details = {"eps": eps} | (job or {}), {"headline": is_ranked}
        return self._add_attack("evasion", attack, job, arrays, details, **options)

    def add_curve(self, slack=0.0, job=None, **options):
        job, details = {"eps": None} | (job or {}), {"search_slack": slack}
        arrays = {"correct": 1.0 * np.isinf(self.distances), "distance": self.distances}
        return self._add_attack("distances", "curve", job, arrays, details, **options)

    def add_grid(self, quantiles=(0.1, 0.3, 0.45, 0.55, 0.7, 0.9, 1)):
        for eps in np.quantile(self.distances, quantiles).tolist():
            self._add_attack("grid", "curve", {"eps": eps}, self._build_outcome(eps), {})
        return self

    def save(self, directory):
        for record in self.records:
            record.save(Path(directory))
        return self


def save_release(directory, distances, **options):
    """A run of the curve, and of the audit at `EPS`."""
    return ReleaseBuilder(distances, **options).add_curve().add_attack().save(directory)


def weaken_images(distances, count=20):
    """Return `distances` with `count` robust images just inside `EPS`, and those images."""
    images = np.flatnonzero(distances > EPS)[:count]
    weakened = distances.copy()
    weakened[images] = 0.9 * EPS
    return weakened, images
