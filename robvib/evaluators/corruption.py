"""Accuracy and calibration under 15 common corruptions at 5 severities.

The corruptions are those of Hendrycks and Dietterich (2019).
"""

from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np

from robvib import statistics
from robvib.data import Dataset, Split
from robvib.data.corruptions import (
    CORRUPTIONS,
    SEVERITIES,
    GeneratedCorruptions,
    OfficialCorruptions,
)
from robvib.data.files import ImageFiles
from robvib.data.imagenet import ImageNetC
from robvib.evaluators.base import Evaluator, Measurement
from robvib.evaluators.context import EvaluationContext
from robvib.records import Figure
from robvib.settings import Settings
from robvib.utils.progress import track_progress


class CorruptionSettings(Settings):
    generated: bool = False
    """Corrupt the test images with imagecorruptions, in place of the official CIFAR-C files."""


def _hash_split(split: Split) -> Any:
    """Hash the images of `split`. Image files are hashed without decoding them."""
    images = split.source_pixels
    return images.hash_files(split.ids) if isinstance(images, ImageFiles) else split.fingerprint


class Corruption(Evaluator):
    """Accuracy and ECE on CIFAR-10-C, CIFAR-100-C or ImageNet-C, or on generated corruptions."""

    name, rank_by = "corruption", ("Accuracy", False)
    Settings = CorruptionSettings

    def __init__(self, dataset: Dataset, **settings: Any) -> None:
        super().__init__(dataset, **settings)
        self.source: GeneratedCorruptions | OfficialCorruptions | ImageNetC
        if self.settings.generated:
            self.source = GeneratedCorruptions()
        elif dataset.name == "imagenet" and isinstance(dataset.test.source_pixels, ImageFiles):
            self.source = ImageNetC()
        else:
            self.source = OfficialCorruptions(dataset.name)
        self._splits: dict[str, dict[tuple[str, int], Split]] = {}

    @property
    def record_kind(self) -> str:
        return "corruption_generated" if self.settings.generated else "corruption"

    def _load_splits(self, test: Split) -> dict[tuple[str, int], Split]:
        if test.fingerprint not in self._splits:
            cases = track_progress(list(product(CORRUPTIONS, SEVERITIES)), "corruptions", "set")
            splits = {case: self.source.load_split(test, *case) for case in cases}
            self._splits[test.fingerprint] = splits
        return self._splits[test.fingerprint]

    def hash_inputs(self, context: EvaluationContext) -> Any:
        return [_hash_split(split) for split in self._load_splits(context.test).values()]

    def measure(self, context: EvaluationContext) -> Measurement:
        splits = self._load_splits(context.test)
        correct, confidence = [], []
        for split in track_progress(splits.values(), self.name, "set"):
            arrays = context.summarize_predictions(split).arrays
            correct.append(arrays["correct"].astype(bool))
            confidence.append(arrays["confidence"].astype(np.float16))
        n, prefix = len(correct[0]), self.record_kind
        accuracies = [statistics.percent(is_correct) for is_correct in correct]
        eces = [statistics.estimate_ece(*pair) for pair in zip(confidence, correct, strict=True)]

        def average_splits(indices: list[int], attack: str, column: str) -> list[Figure]:
            # An image's corrupted copies are not independent, so the interval is over images.
            percentages = 100 * np.mean([correct[i] for i in indices], 0)
            accuracy = statistics.estimate_mean(percentages, high=100)
            ece = np.mean([eces[i] for i in indices], 0).tolist()
            return [
                Figure("accuracy", *accuracy, n, attack, column or "Accuracy"),
                Figure("ece", ece[0], ece[1], ece[2], n, attack, "" if column else "ECE"),
            ]

        values = average_splits(list(range(len(splits))), prefix, "")
        for name in CORRUPTIONS:
            indices = [i for i, (corruption, _) in enumerate(splits) if corruption == name]
            values += average_splits(indices, f"{prefix}:{name}", name)
        for (name, severity), accuracy, ece in zip(splits, accuracies, eces, strict=True):
            attack = f"{prefix}:{name}:{severity}"
            values += [Figure("accuracy", *accuracy, n, attack), Figure("ece", *ece, n, attack)]
        if self.settings.generated:
            values = [replace(value, flags="generated") for value in values]
        arrays = {"correct": np.stack(correct), "confidence": np.stack(confidence)}
        return Measurement(values, arrays)
