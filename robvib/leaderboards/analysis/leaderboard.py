"""The results on one test set, which can be compared with each other, indexed by row and threat."""

import math
from collections import Counter, defaultdict
from collections.abc import Container
from dataclasses import dataclass, field
from functools import cached_property

from robvib.leaderboards.analysis.seeds import resolve_partial_seeds
from robvib.leaderboards.analysis.significance import PairwiseTests
from robvib.records import DataInfo, Record
from robvib.records.accuracies import AccuracyResult, get_attack_sort_key
from robvib.records.curves import RobustnessCurve, compute_curves
from robvib.records.model_results import ModelResults
from robvib.records.record import VALIDATION_SUFFIX, AttackRecord
from robvib.utils.files import sanitize_file_name
from robvib.utils.notation import NORMS, select_denominator
from robvib.utils.registry import DEFENSES

type AccuraciesByModel = dict[ModelResults, list[AccuracyResult]]


@dataclass
class Leaderboard:
    data: DataInfo
    accuracies: AccuraciesByModel
    # Empty for a data set's largest leaderboard.
    file_suffix: str
    # Whether another leaderboard has the same data set name and image count.
    has_ambiguous_name: bool
    # The results of `comparisons.compare_robustness`, by its (norm, eps).
    test_cache: dict[tuple[str, float | None], PairwiseTests] = field(default_factory=dict)

    @cached_property
    def rows(self) -> dict[str, list[ModelResults]]:
        """For each display name, the results of each seed."""
        rows = defaultdict(list)
        for results in self.accuracies:
            rows[results.display_name].append(results)
        return dict(rows)

    @cached_property
    def records(self) -> list[Record]:
        return [record for results in self.accuracies for record in results.records]

    @cached_property
    def attack_records(self) -> list[AttackRecord]:
        return [record for record in self.records if isinstance(record, AttackRecord)]

    @cached_property
    def by_attack(self) -> dict[tuple[str, str, float], dict[str, list[AccuracyResult]]]:
        """For each (attack, norm, eps) and display name, the accuracy of each seed."""
        groups: dict = defaultdict(lambda: defaultdict(list))
        for results, accuracies in self.accuracies.items():
            for each in accuracies:
                groups[each.attack, each.norm, each.eps][results.display_name].append(each)

        def get_sort_key(key: tuple[str, str, float]) -> tuple:
            attack, norm, eps = key
            return ["", *NORMS].index(norm), get_attack_sort_key(attack), eps

        for (attack, norm, _), rows in groups.items():
            for name, accuracies in rows.items():
                is_partial = attack == "worst" and self._is_partial(name, norm)
                rows[name] = resolve_partial_seeds(accuracies, is_partial)
        return {key: dict(groups[key]) for key in sorted(groups, key=get_sort_key)}

    def _is_partial(self, name: str, norm: str) -> bool:
        """Whether any seed of the row `name` has an unfinished attack in `norm`."""
        return any(r.get_partial_flags(r.select_attack_records(norm)) for r in self.rows[name])

    def get_accuracies(
        self, name: str, attack: str, norm: str, eps: float, seeds: Container[int] | None = None
    ) -> list[AccuracyResult]:
        """The accuracy of each seed of the row `name`, or only of `seeds`."""
        accuracies = self.by_attack.get((attack, norm, eps), {}).get(name, [])
        return [each for each in accuracies if seeds is None or each.seed in seeds]

    def get_clean(self, name: str, seeds: Container[int] | None = None) -> list[AccuracyResult]:
        """`get_accuracies` without an attack."""
        return self.get_accuracies(name, "clean", "", 0, seeds)

    @cached_property
    def curves(self) -> dict[str, dict[str, list[RobustnessCurve]]]:
        """For each norm and display name, each seed's worst-case curve, or else its failed one."""
        curves: dict = defaultdict(lambda: defaultdict(list))
        for results in self.accuracies:
            for norm, last in {curve.norm: curve for curve in compute_curves(results)}.items():
                curves[norm][results.display_name].append(last)
        for norm, rows in curves.items():
            for name, seed_curves in rows.items():
                rows[name] = resolve_partial_seeds(seed_curves, self._is_partial(name, norm))
        return {norm: dict(curves[norm]) for norm in NORMS if norm in curves}

    @cached_property
    def sweeps(self) -> dict[tuple[str, str], list[float]]:
        """The evaluated epsilons of each (attack, norm), ascending."""
        sweeps = defaultdict(list)
        for attack, norm, eps in self.by_attack:
            if attack != "clean":
                sweeps[attack, norm].append(eps)
        return dict(sweeps)

    @property
    def norms(self) -> list[str]:
        return list(dict.fromkeys(norm for _, norm in self.sweeps))

    @cached_property
    def ranking_threats(self) -> list[tuple[str, float]]:
        """Each (norm, eps) at which rows are ranked."""
        return [
            (norm, eps)
            for (_, norm, eps), rows in self.by_attack.items()
            if any(each.is_ranking_threat for accuracies in rows.values() for each in accuracies)
        ]

    def get_denominator(self, norm: str) -> int:
        """The argument of `format_distance` that gives the units of the budgets in `norm`."""
        ranked = [eps for other, eps in self.ranking_threats if other == norm]
        medians = (c.median[0] for row in self.curves.get(norm, {}).values() for c in row)
        largest = max(filter(math.isfinite, medians), default=math.inf)
        return select_denominator(norm, ranked or self.sweeps.get(("worst", norm), []), largest)

    @cached_property
    def ranking_attacks(self) -> set[str]:
        """The attacks that are strong enough to qualify a row for a rank."""
        return {r.job.attack for r in self.attack_records if r.details.is_ranking_attack}

    @cached_property
    def _attack_titles(self) -> dict[str, str]:
        labels = {record.job.attack: record.details.label for record in self.attack_records}
        label_counts = Counter(labels.values())
        # Several toolkits label an attack "PGD", and each needs a separate column.
        return {
            attack: label if label_counts[label] == 1 or attack == label.lower() else attack
            for attack, label in labels.items()
        }

    def get_attack_title(self, attack: str) -> str:
        return self._attack_titles.get(attack, "Worst" if attack == "worst" else attack.upper())

    def get_stem(self, topic: str, variant: str = "") -> str:
        """The name, without an extension, of the file about `topic`."""
        dataset = sanitize_file_name(self.data.name)
        return f"{dataset}_{sanitize_file_name(topic)}{variant}{self.file_suffix}"

    def get_sweep_stem(self, attack: str, norm: str, topic: str = "") -> str:
        """Includes `norm`, unless it is the first that `attack` ran in."""
        needs_norm = any((attack, other) in self.sweeps for other in NORMS[: NORMS.index(norm)])
        return self.get_stem(attack + topic, f"_{norm}" * needs_norm)

    def get_threat_stem(self, topic: str, norm: str, eps: float) -> str:
        """Includes the threat, if there are several ranking threats."""
        return self.get_stem(topic, f"_{norm}_{eps:.6g}" * (len(self.ranking_threats) > 1))

    @cached_property
    def title(self) -> str:
        """Includes the epoch count, if all rows have the same."""
        fingerprint = f" ({self.data.fingerprint[:8]})" * self.has_ambiguous_name
        epochs, *others = {results.model.settings.get("epochs") for results in self.accuracies}
        duration = f", {epochs} epoch{'s' * (epochs != 1)}" if epochs and not others else ""
        return f"{self.data.name}, {self.test_set_description}{fingerprint}{duration}"

    @property
    def test_set_description(self) -> str:
        split = "held-out" if self.is_validation else "test"
        return f"{self.data.n:,} {split} image{'s' * (self.data.n != 1)}"

    @property
    def is_validation(self) -> bool:
        return self.data.name.endswith(VALIDATION_SUFFIX)


def sort_results(all_results: list[ModelResults]) -> list[ModelResults]:
    """Sort in registry order and then by name, so that the order of jobs has no effect."""
    indices = {defense: index for index, defense in enumerate(DEFENSES.built_in)}

    def get_sort_key(results: ModelResults) -> tuple:
        data, index = results.data, indices.get(results.model.defense, len(indices))
        return data.name, -data.n, data.fingerprint, index, results.display_name, results.model.seed

    return sorted(all_results, key=get_sort_key)


def build_leaderboards(accuracies: AccuraciesByModel) -> list[Leaderboard]:
    """One leaderboard for each test set in `accuracies`, with distinct file names."""
    groups: dict[DataInfo, AccuraciesByModel] = defaultdict(dict)
    for results, model_accuracies in accuracies.items():
        groups[results.data][results] = model_accuracies
    leaderboards: list[Leaderboard] = []
    used_names, counts = set(), Counter((data.name, data.n) for data in groups)

    def get_sort_key(data: DataInfo) -> tuple:
        # After a data file changes, the latest measurements get the names without a suffix.
        return data.name, -data.n, -max(results.records[-1].created for results in groups[data])

    for data in sorted(groups, key=get_sort_key):
        prefix = sanitize_file_name(data.name).lower()
        suffixes = ("", f"_n{data.n}", f"_n{data.n}_{data.fingerprint[:8]}_{len(leaderboards)}")
        suffix = next(each for each in suffixes if (prefix, each) not in used_names)
        used_names.add((prefix, suffix))
        leaderboards.append(Leaderboard(data, groups[data], suffix, counts[data.name, data.n] > 1))
    return leaderboards
