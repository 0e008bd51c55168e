"""Tests between all ranked rows of one table, and the ties that they leave.

The p-values of one table are adjusted together for the false discovery rate (Benjamini and
Hochberg, 1995).
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations, pairwise

import numpy as np
lazy from scipy.stats import false_discovery_control

from robvib.statistics import compute_multi_seed_p_value

SIGNIFICANCE_LEVEL = 0.05
# Smaller p-values underflow, so this upper bound replaces them.
MIN_P_VALUE = 1e-300


@dataclass(frozen=True)
class PairwiseTests:
    # Best first.
    ranks: dict[str, int]
    # Adjusted. In each key, the higher-ranked row is first.
    p_values: dict[tuple[str, str], float]

    @cached_property
    def tied_ranks(self) -> dict[str, tuple[int, int]]:
        """The first and last position among the rows that do not differ significantly from a row.

        A row that differs from all others is absent. Rows that share a rank are always tied.
        """
        counts = Counter(self.ranks.values())
        spans: dict[str, tuple[int, int]] = {}
        for names, p_value in self.p_values.items():
            better, worse = (self.ranks[name] for name in names)
            if p_value >= SIGNIFICANCE_LEVEL or better == worse:
                for name in names:
                    first, last = spans.get(name, (better, worse))
                    spans[name] = min(first, better), max(last, worse + counts[worse] - 1)
        return spans

    @cached_property
    def next_p_values(self) -> dict[str, float]:
        """For each row but the last, the p-value against the row below it."""
        return {names[0]: self.p_values[names] for names in pairwise(self.ranks)}


def run_pairwise_tests(
    ranks: dict[str, int], compute_p_value: Callable[[str, str], float]
) -> PairwiseTests:
    """Test each pair of `ranks`. `compute_p_value` takes the higher-ranked name first."""
    pairs = list(combinations(ranks, 2))
    p_values = [max(compute_p_value(*pair), MIN_P_VALUE) for pair in pairs]
    adjusted = false_discovery_control(p_values).tolist() if pairs else []
    return PairwiseTests(ranks, dict(zip(pairs, adjusted, strict=True)))


def run_paired_tests(ranks: dict[str, int], values: dict[str, np.ndarray]) -> PairwiseTests:
    """`run_pairwise_tests` for the means of `values`, each of shape (seeds, images)."""
    return run_pairwise_tests(
        ranks, lambda first, second: compute_multi_seed_p_value(values[first], values[second])
    )
