"""The resources that each row used, and its accuracy during training."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from robvib.leaderboards.analysis.leaderboard import Leaderboard
from robvib.leaderboards.analysis.seeds import Aggregate, aggregate_values
from robvib.records.model_results import ModelResults
from robvib.utils.passes import QUERIES


@dataclass(frozen=True)
class ResourceUsage:
    training_seconds: Aggregate
    prerequisite_seconds: Aggregate
    evaluation_seconds: Aggregate
    # By "forward", "backward" and a deployed function's "queries". Empty if a record has no counts.
    passes_per_image: dict[str, Aggregate]
    # The fraction of gradients that was computed in each precision, largest first.
    precision_fractions: dict[str, float]
    hardware: list[str]


def list_hardware(descriptions: Iterable[str]) -> list[str]:
    """The distinct `descriptions`, sorted. Release 0.1.0 stored "1 threads"."""
    return sorted({re.sub(r"\b1 threads$", "1 thread", each) for each in descriptions})


def compute_resource_usage(seeds: list[ModelResults]) -> ResourceUsage:
    """Aggregate over the results of one row's seeds."""
    trainings = [results.model.training for results in seeds if results.model.training]
    records = [record for results in seeds for record in results.records]
    passes, precisions = {}, Counter[str]()
    has_passes = all(record.passes or record.is_partial for record in records)
    has_queries = any(QUERIES in record.passes for record in records)
    for direction in ("forward", "backward", *[QUERIES] * has_queries) if has_passes else ():
        totals = [sum(r.passes.get(direction, 0) for r in each.records) for each in seeds]
        passes[direction] = aggregate_values([total / seeds[0].data.n for total in totals])
    for record in records:
        precisions.update(record.details.gradient_precisions)
    return ResourceUsage(
        aggregate_values([training["seconds"] for training in trainings]),
        aggregate_values([training["prerequisite_seconds"] for training in trainings]),
        aggregate_values([sum(record.seconds for record in each.records) for each in seeds]),
        passes,
        {precision: count / precisions.total() for precision, count in precisions.most_common()},
        list_hardware([*(each["hardware"] for each in trainings), *(r.hardware for r in records)]),
    )


def collect_histories(leaderboard: Leaderboard) -> dict[tuple[str, int], list[dict[str, Any]]]:
    """The held-out accuracies after each epoch, by display name and seed, where tracked."""
    return {
        (results.display_name, results.model.seed): history
        for results in leaderboard.accuracies
        if (history := (results.model.training or {}).get("history"))
    }
