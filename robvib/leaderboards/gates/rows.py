"""One model with all its seeds on one test set: the unit that a gate judges."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from robvib.leaderboards.analysis.leaderboard import Leaderboard, build_leaderboards, sort_results
from robvib.records import AttackRecord, DataInfo, FixedEpsilonRecord, ModelInfo
from robvib.records.accuracies import compute_accuracies
from robvib.records.images import get_image_ids
from robvib.records.model_results import ModelResults
from robvib.records.schema import CurveDetails

# A norm and an epsilon.
type Threat = tuple[str, float]


@dataclass(frozen=True, eq=False)
class ModelRow:
    seeds: list[ModelResults]

    @property
    def name(self) -> str:
        return self.seeds[0].display_name

    @property
    def model(self) -> ModelInfo:
        return self.seeds[0].model

    @property
    def data(self) -> DataInfo:
        return self.seeds[0].data

    @cached_property
    def model_keys(self) -> set[str]:
        return {results.model.key for results in self.seeds}

    @cached_property
    def last_created(self) -> float:
        return max(results.records[-1].created for results in self.seeds)

    @cached_property
    def image_ids(self) -> np.ndarray:
        return get_image_ids(self.seeds[0])

    @cached_property
    def attack_records(self) -> list[AttackRecord]:
        return [record for results in self.seeds for record in results.select_records(AttackRecord)]

    @cached_property
    def ranked_norms(self) -> set[str]:
        """The norms of the ranking attacks, if any ran. That excludes CW's L2 in a Linf run."""
        ranking_records = [r for r in self.attack_records if r.details.is_ranking_attack]
        return {record.job.norm for record in ranking_records or self.attack_records}

    @cached_property
    def ranking_threats(self) -> set[Threat]:
        """The threats at which the commands that evaluated this row asked for a rank."""
        threats = set[Threat]()
        for record in (r for r in self.attack_records if r.job.norm in self.ranked_norms):
            if isinstance(record, FixedEpsilonRecord) and record.details.is_ranking_threat:
                threats.add((record.job.norm, record.job.eps))
            elif isinstance(record.details, CurveDetails) and record.details.ranking_eps:
                threats.add((record.job.norm, record.details.ranking_eps))
        return threats

    def build_leaderboard(self, threats: Collection[Threat] = ()) -> Leaderboard:
        """A leaderboard of this row alone, whose curves are also read at `threats`."""
        return build_leaderboards({each: compute_accuracies(each, threats) for each in self.seeds})[
            0
        ]


def group_rows(all_results: list[ModelResults]) -> list[ModelRow]:
    """Join the seeds of each model and test set."""
    groups = defaultdict(list)
    for results in sort_results(all_results):
        groups[results.data, results.display_name].append(results)
    return [ModelRow(seeds) for seeds in groups.values()]
