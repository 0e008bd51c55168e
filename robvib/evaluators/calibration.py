"""Calibration of the predicted probabilities, and out-of-distribution detection by entropy."""

from typing import Any

from robvib import statistics
from robvib.data import Dataset, open_data
from robvib.data.image_directory import ImageDirectory
from robvib.evaluators.base import Evaluator, Measurement
from robvib.evaluators.context import EvaluationContext
from robvib.records import Figure
from robvib.settings import Settings
from robvib.utils.errors import RobvibError


class CalibrationSettings(Settings):
    ood: str = ""
    """The out-of-distribution data set, or none. Default: the other MNIST, or the other CIFAR."""


class Calibration(Evaluator):
    """ECE, NLL, Brier score and out-of-distribution AUROC."""

    name, rank_by = "calibration", ("ECE", True)
    Settings = CalibrationSettings

    def __init__(self, dataset: Dataset, **settings: Any) -> None:
        super().__init__(dataset, **settings)
        self._ood_source: Dataset | ImageDirectory | None = None
        self._skip_reason = "no second data set; name one with --set calibration.ood=NAME"
        source = self.settings.ood or dataset.ood_dataset or "none"
        try:
            self._ood_source = None if source == "none" else open_data(source)
        except RobvibError as error:
            # A missing default data set affects only the AUROC, whose note gives the error.
            if self.settings.ood:
                raise
            self._skip_reason = str(error)
        self._build_ood_dataset(dataset)

    def _build_ood_dataset(self, dataset: Dataset) -> Dataset | None:
        """Return the out-of-distribution data; an image directory gets `dataset`'s resizing."""
        ood = self._ood_source
        if isinstance(ood, ImageDirectory):
            ood = ood.build_dataset(dataset.preprocessing)
        if ood and ood.test.shape != dataset.test.shape:
            raise RobvibError(
                f"calibration.ood: {ood.name} has images of shape {ood.test.shape}, "
                f"but {dataset.name} {dataset.test.shape}"
            )
        return ood

    def hash_inputs(self, context: EvaluationContext) -> Any:
        ood = self._build_ood_dataset(context.dataset)
        return ood.test[: len(context.test)].fingerprint if ood else None

    def measure(self, context: EvaluationContext) -> Measurement:
        if not context.model.has_probabilities:
            reason = "the function returns labels or integer scores, not probabilities"
            columns = {"ece": "ECE", "nll": "NLL", "brier": "Brier"}
            return Measurement(
                [Figure.not_applicable(m, reason, column=c) for m, c in columns.items()]
            )
        arrays, n = context.summarize_predictions(context.test).arrays, len(context.test)
        ece = statistics.estimate_ece(arrays["confidence"], arrays["correct"])
        values = [
            Figure("ece", *ece, n, column="ECE"),
            Figure("nll", *statistics.estimate_mean(arrays["nll"]), n, column="NLL"),
            Figure("brier", *statistics.estimate_mean(arrays["brier"], high=2), n, column="Brier"),
        ]
        if (ood := self._build_ood_dataset(context.dataset)) is None:
            values.append(Figure.not_applicable("ood_auroc", self._skip_reason, column="OOD AUROC"))
            return Measurement(values, arrays)
        arrays["ood_entropy"] = context.summarize_predictions(ood.test[:n]).arrays["entropy"]
        auroc = statistics.estimate_auc(arrays["ood_entropy"], arrays["entropy"])
        ood_value = Figure("ood_auroc", *auroc, n, column=f"OOD AUROC ({ood.name})", note=ood.name)
        return Measurement([*values, ood_value], arrays)
