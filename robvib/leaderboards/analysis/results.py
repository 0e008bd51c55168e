"""The rows of `results.csv`: one for each measured value of each model and seed."""

from collections.abc import Iterator
from typing import Any

import pandas as pd

from robvib.leaderboards.analysis.leaderboard import AccuraciesByModel
from robvib.leaderboards.analysis.metrics import get_metric_values, merge_metric_records
from robvib.leaderboards.analysis.seeds import SeedResult
from robvib.records.accuracies import AccuracyResult
from robvib.records.curves import SampledRobustnessCurve, compute_curves
from robvib.records.flags import CURVE_ONLY, PARTIAL
from robvib.records.model_results import ModelResults

ESTIMATE_COLUMNS = ["value", "ci_low", "ci_high"]
COLUMNS = [
    *("defense", "dataset", "seed", "metric", "attack", "norm", "eps", "n"),
    *(*ESTIMATE_COLUMNS, "flags", "note", "method", "model", "data", "release"),
]


def build_results_frame(accuracies: AccuraciesByModel) -> pd.DataFrame:
    """A frame with `COLUMNS`. Distances are rounded to 10 decimals, and other values to 6."""
    rows = [
        {
            "defense": results.model.defense,
            "dataset": results.data.name,
            "seed": results.model.seed,
            "method": results.display_name,
            "model": results.model.key,
            "data": results.data.fingerprint,
            "release": ";".join(sorted(results.releases)),
            **row,
        }
        for results, model_accuracies in accuracies.items()
        for row in _iter_rows(results, model_accuracies)
    ]
    frame = pd.DataFrame(rows, columns=COLUMNS)
    values, is_distance = frame[ESTIMATE_COLUMNS].astype(float), frame.metric == "median_distance"
    frame[ESTIMATE_COLUMNS] = values.round(6).mask(is_distance, values.round(10), axis=0)
    return frame


def _iter_rows(results: ModelResults, accuracies: list[AccuracyResult]) -> Iterator[dict[str, Any]]:
    curves = compute_curves(results)
    grid_accuracies = [
        AccuracyResult(curve.attack, curve.norm, eps, correct, curve.flags | {CURVE_ONLY})
        for curve in curves
        if isinstance(curve, SampledRobustnessCurve) and curve.attack != "worst"
        for eps, correct in zip(curve.epsilons[1:], curve.correct[1:], strict=True)
    ]
    for result in list[SeedResult]([*accuracies, *grid_accuracies, *curves]):
        if isinstance(result, AccuracyResult):
            metric, eps, estimate = "accuracy", result.eps, result.estimate
        else:
            metric, eps, estimate = "median_distance", 0.0, result.median
        image_count = result.image_count if PARTIAL in result.flags else results.data.n
        yield {
            **dict(zip(ESTIMATE_COLUMNS, estimate, strict=True)),
            **{"metric": metric, "attack": result.attack, "norm": result.norm, "eps": eps},
            **{"n": image_count, "flags": ";".join(sorted(result.flags)), "note": result.note},
        }
    for _, record in sorted(merge_metric_records(results).items()):
        for metric_value in get_metric_values(record):
            flags = ";".join(sorted({metric_value.flags, *results.diagnostic_flags} - {""}))
            yield {**vars(metric_value), "norm": "", "eps": 0.0, "flags": flags}
