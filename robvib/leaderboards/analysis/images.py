"""The per-image results as a DataFrame, which `<dataset>_images.csv` holds."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from robvib.leaderboards.analysis.leaderboard import Leaderboard, build_leaderboards, sort_results
from robvib.records import images
from robvib.records.accuracies import AccuracyResult, compute_accuracies
from robvib.records.archive import require_records
from robvib.records.curves import compute_curves
from robvib.records.flags import UNRANKED_FLAGS
from robvib.records.images import NO_CLASS, get_clean_array
from robvib.records.model_results import ModelResults, group_records, read_records
from robvib.records.record import AttackRecord
from robvib.utils.notation import NORMS


def read_images(directory: str | Path = "results") -> pd.DataFrame:
    """Return the rows of every `<dataset>_images.csv` of the results `directory`, from its records.

    The first columns are `dataset` and `data`, which identify the test set as in `results.csv`.
    """
    directory = Path(directory).expanduser()
    require_records(directory)
    all_results = sort_results(group_records(read_records([directory])))
    frames = []
    for leaderboard in build_leaderboards({r: compute_accuracies(r) for r in all_results}):
        frame = build_image_frame(leaderboard)
        frame.insert(0, "dataset", leaderboard.data.name)
        frame.insert(1, "data", leaderboard.data.fingerprint)
        frames.append(frame)
    return pd.concat(frames, ignore_index=True)


def build_image_frame(leaderboard: Leaderboard) -> pd.DataFrame:
    """The frames of `build_model_frame` for each model and seed, in the leaderboard's order."""
    threats = leaderboard.ranking_threats
    frames = [build_model_frame(*pair, threats) for pair in leaderboard.accuracies.items()]
    return pd.concat(frames, ignore_index=True)


def build_model_frame(
    results: ModelResults,
    accuracies: list[AccuracyResult],
    ranking_threats: Collection[tuple[str, float]] = (),
) -> pd.DataFrame:
    """One row for each image and attacked norm, weakest first. Unknown values are missing.

    `eps` is the largest budget at which `results` is ranked or, without one, the largest of
    `ranking_threats` that `accuracies` cover.
    """
    attacked_norms = {record.job.norm for record in results.select_records(AttackRecord)}
    frames = []
    for norm in [norm for norm in NORMS if norm in attacked_norms] or [""]:
        worst_cases = [
            each
            for each in accuracies
            if (each.attack, each.norm) == ("worst", norm)
            and (each.is_ranking_threat or (norm, each.eps) in ranking_threats)
        ]
        worst = max(worst_cases, key=lambda each: (each.is_ranking_threat, each.eps), default=None)
        frames.append(_build_norm_frame(results, norm, worst))
    return pd.concat(frames, ignore_index=True)


def _build_norm_frame(
    results: ModelResults, norm: str, worst: AccuracyResult | None
) -> pd.DataFrame:
    strongest, names = (
        images.find_strongest_examples(results, norm),
        images.get_class_names(results),
    )
    confidences = get_clean_array(results, "confidence", np.nan).astype(np.float32)
    robust = np.full(results.data.n, np.nan)
    if worst and worst.correct is not None:
        robust[: worst.image_count] = worst.correct
    # A record index of -1 selects the final None.
    attacks = np.array([*(record.job.attack for record in strongest.records), None], object)
    columns = {
        "method": results.display_name or results.model.label,
        "seed": results.model.seed,
        "image_id": images.get_image_ids(results),
        "index": images.get_source_indices(results).astype(np.int64),
        "file": pd.array(get_clean_array(results, "file_name", None), "str"),
        "label": _build_class_column(images.get_labels(results), names),
        "predicted": _build_class_column(get_clean_array(results, "predicted", NO_CLASS), names),
        "confidence": confidences,
        "correct": get_clean_array(results, "correct", np.nan).astype(float),
        "norm": str(norm),
        "distance": strongest.distances,
        "adversarial_class": _build_class_column(strongest.classes, names),
        "attack": pd.array(attacks[strongest.record_indices], "str"),
        "eps": float(worst.eps) if worst else np.nan,
        "robust": robust,
        "flags": ";".join(sorted(_get_unranked_flags(results, norm, worst))),
    }
    return pd.DataFrame(columns).take(images.sort_by_weakness(strongest.distances, confidences))


def _get_unranked_flags(results: ModelResults, norm: str, worst: AccuracyResult | None) -> set[str]:
    """The flags that put `worst` in doubt or, without it, the worst-case curve in `norm`."""
    if worst:
        return worst.flags & UNRANKED_FLAGS
    curves = [curve for curve in compute_curves(results) if curve.norm == norm]
    return (curves[-1].flags if curves else results.diagnostic_flags) & UNRANKED_FLAGS


def _build_class_column(classes: np.ndarray, names: Sequence[str]) -> Any:
    """Text if there are `names`, and otherwise integers."""
    if not names:
        return pd.arrays.IntegerArray(classes.astype(np.int64), classes == NO_CLASS)
    distinct, inverse = np.unique(classes, return_inverse=True)
    texts = [images.format_class(each, names) or None for each in distinct.tolist()]
    return pd.array(texts, "str").take(inverse)
