"""Each row's results by class, and the pairs of classes that it confuses most often."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import numpy as np

from robvib import statistics
from robvib.leaderboards.analysis.leaderboard import Leaderboard
from robvib.leaderboards.analysis.seeds import (
    Aggregate,
    SeedResult,
    aggregate_values,
    collect_flags,
    is_complete,
    select_comparable_seeds,
)
from robvib.records import images
from robvib.records.accuracies import AccuracyResult
from robvib.records.flags import UNRANKED_FLAGS
from robvib.records.model_results import ModelResults


@dataclass(frozen=True)
class ClassResult:
    name: str
    image_count: int
    value: Aggregate


@dataclass(frozen=True)
class Confusion:
    true_class: str
    predicted_class: str
    # The images of `true_class` that fail in this way, as the mean over seeds.
    image_count: float
    # Those of them that fail without an attack.
    clean_count: float
    # The test images of `true_class`.
    class_size: float


def select_seeds(
    leaderboard: Leaderboard, name: str, norm: str, eps: float | None
) -> list[tuple[ModelResults, SeedResult]]:
    """The worst cases of the row `name` at `eps`, or its curves if `eps` is None.

    It is empty if a seed failed, and omits seeds whose records have no labels.
    """
    seeds: list[SeedResult] = [*leaderboard.curves.get(norm, {}).get(name, [])]
    if eps is not None:
        seeds = [*select_comparable_seeds(leaderboard.get_accuracies(name, "worst", norm, eps))]
    if not is_complete(seeds):
        return []
    by_seed = {results.model.seed: results for results in leaderboard.rows[name]}
    pairs = [(by_seed[each.seed], each) for each in seeds]
    return [pair for pair in pairs if images.get_labels(pair[0])[0] != images.NO_CLASS]


def compute_class_results(seeds: list[tuple[ModelResults, SeedResult]]) -> list[ClassResult]:
    """Each class's worst-case accuracy in percent or, for curves, its median distance."""
    estimates, counts = defaultdict(list), dict[str, int]()
    for results, outcome in seeds:
        estimate: Callable[[np.ndarray], statistics.Estimate] = statistics.percent
        if isinstance(outcome, AccuracyResult):
            values = outcome.correct
        else:
            values, estimate = outcome.distances, statistics.estimate_median
        assert values is not None
        for name, class_values in images.split_by_class(results, values).items():
            estimates[name].append(estimate(class_values))
            counts[name] = min(len(class_values), counts.get(name, len(values)))
    flags = get_warning_flags(seeds)

    def aggregate(seed_estimates: Iterable[statistics.Estimate]) -> Aggregate:
        values, lows, highs = zip(*seed_estimates, strict=True)
        value = aggregate_values(values, warning_flags=flags)
        return replace(value, interval=(float(np.mean(lows)), float(np.mean(highs))))

    return [ClassResult(name, counts[name], aggregate(estimates[name])) for name in estimates]


def get_warning_flags(seeds: list[tuple[ModelResults, SeedResult]]) -> set[str]:
    return collect_flags(outcome for _, outcome in seeds) & UNRANKED_FLAGS


def find_worst_class(classes: list[ClassResult]) -> ClassResult:
    """Of tied classes, the one with the lowest upper confidence bound."""
    return min(classes, key=lambda each: (each.value.mean, each.value.interval[1]))


def list_confusions(
    seeds: list[tuple[ModelResults, SeedResult]], norm: str, eps: float | None, count: int
) -> list[Confusion]:
    """The `count` commonest errors on the closest adversarial examples within `eps`, if given."""
    totals, clean_totals, class_sizes = (Counter[tuple[str, ...]]() for _ in range(3))
    for results, outcome in seeds:
        strongest, names = (
            images.find_strongest_examples(results, norm),
            images.get_class_names(results),
        )
        covered = slice(outcome.image_count)
        distances, labels = strongest.distances[covered], images.get_labels(results)[covered]
        pairs = np.stack([labels, strongest.classes[covered]], 1)
        is_counted = (pairs[:, 1] != images.NO_CLASS) & (
            distances <= (np.inf if eps is None else eps)
        )
        totals += _count_rows(pairs[is_counted], names)
        clean_totals += _count_rows(pairs[is_counted & (distances == 0)], names)
        class_sizes += _count_rows(labels[:, None], names)
    return [
        Confusion(
            *(pair[0], pair[1], total / len(seeds)),
            *(clean_totals[pair] / len(seeds), class_sizes[pair[:1]] / len(seeds)),
        )
        for pair, total in totals.most_common(count)
    ]


def _count_rows(classes: np.ndarray, names: list[str]) -> Counter[tuple[str, ...]]:
    """Count the distinct rows of class indices in `classes`, by their names."""
    counts = Counter[tuple[str, ...]]()
    for row, count in zip(*np.unique(classes, axis=0, return_counts=True), strict=True):
        counts[tuple(images.format_class(each, names) for each in row.tolist())] += int(count)
    return counts
