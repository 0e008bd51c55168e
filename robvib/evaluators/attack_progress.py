"""The current estimate of a running attack, and the model passes that it still needs."""

import math
from typing import NamedTuple

import numpy as np

from robvib.attacks.session import SearchProgress
from robvib.cache.results import CachedResult
from robvib.evaluators.attack_chunk import ChunkSearch
from robvib.threat import LpThreatModel
from robvib.utils.passes import ResourceUsage, get_pass_count


class AttackProgress(NamedTuple):
    """The state of an attack on one group of threat models."""

    threats: list[LpThreatModel]
    current_threat: LpThreatModel
    # For each image so far: its distance if `current_threat.eps` is infinite, else its correct
    # rate. It is NaN if the attack does not report it.
    values: np.ndarray
    seconds: float
    pass_count: int
    expected_pass_count: float
    slow_reason: str


def summarize_progress(
    search: ChunkSearch, finished: list[CachedResult], progress: SearchProgress | None
) -> AttackProgress:
    """Combine the `finished` chunks with the `progress` of `search`, if that is still running."""
    threats, test_size = search.threats, len(search.context.test)
    index = next((i for i, t in enumerate(threats) if progress and t.eps == progress.eps), -1)
    name = "distance" if math.isinf(threats[index].eps) else "correct"
    values = [result.arrays[name][index] for result in finished]
    usage = sum((result.usage for result in finished), ResourceUsage())
    passes_per_image = get_pass_count(usage) / max(1, sum(map(len, values)))
    if progress:
        distances = search.estimate_distances(progress)
        correct = np.where(np.isnan(distances), np.nan, np.isinf(distances))
        values.append(distances if name == "distance" else correct)
        usage += search.state.get_usage()
        if not finished:
            passes_per_image = progress.expected_pass_count * len(threats) / len(search.chunk.split)
    return AttackProgress(
        *(threats, threats[index], np.concatenate(values), usage["seconds"], get_pass_count(usage)),
        expected_pass_count=passes_per_image * test_size,
        slow_reason=progress.slow_reason if progress else "",
    )
