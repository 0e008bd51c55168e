"""The immutable result of validating and resolving a request."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from robvib.data import Dataset, Split
from robvib.data.image_directory import compute_test_set_id
from robvib.data.preprocessing import Preprocessing
from robvib.evaluators.attack import AttackEvaluator
from robvib.evaluators.base import Evaluator
from robvib.loaders.entry import ModelEntry
from robvib.pipeline.request import Request
from robvib.threat import LINF, LpThreatModel
from robvib.training.recipe import Task
from robvib.utils.runtime import Runtime


@dataclass(frozen=True, eq=False)
class ModelRun:
    """One model of a plan with one seed."""

    entry: ModelEntry
    seed_index: int

    @property
    def title(self) -> str:
        return f"{self.entry.display_name}, seed {self.seed_index}"


@dataclass(frozen=True, eq=False)
class Plan:
    """The models, data, attacks and metrics of one run. `planner.build_plan` creates it."""

    request: Request
    runtime: Runtime
    output_directory: Path
    entries: tuple[ModelEntry, ...]
    # The same images under each model's preprocessing.
    datasets: Mapping[Preprocessing | None, Dataset]
    # The data set of the first trainable defense, or else model, and its evaluated images.
    dataset: Dataset
    test: Split
    # Memoized. It is lazy because a run with no defense never reads the training split.
    build_task: Callable[[Dataset], Task]
    norm: str
    # From `--eps` and `--l2-eps`, by norm and in ascending order.
    requested_threats: Mapping[str, list[LpThreatModel]]
    # The names in `--attacks`. Unlike a default attack, these are never skipped.
    requested_attacks: frozenset[str]
    attack_evaluators: tuple[AttackEvaluator, ...] = ()
    metric_evaluators: tuple[Evaluator, ...] = ()
    # The models of `--transfer-from`.
    transfer_sources: Plan | None = None
    # The output directory's setting, which `prepare_output_directory` reads.
    stores_thumbnails: bool = True

    def get_dataset(self, entry: ModelEntry) -> Dataset:
        """Return the data set with `entry`'s preprocessing."""
        return self.datasets[entry.preprocessing]

    def get_task(self, entry: ModelEntry | None = None) -> Task:
        """Return the training task with `entry`'s preprocessing, by default that of `dataset`."""
        return self.build_task(self.get_dataset(entry) if entry else self.dataset)

    def get_test_split(self, entry: ModelEntry) -> Split:
        """Return the images that `entry` is evaluated on."""
        dataset = self.get_dataset(entry)
        return self.test if dataset is self.dataset else dataset.test[: self.request.n_test]

    def compute_test_set_id(self, entry: ModelEntry) -> str:
        """Return a hash that is equal for the entries that are ranked together."""
        only_linf = all(evaluator.norm == LINF for evaluator in self.attack_evaluators)
        return compute_test_set_id(self.get_dataset(entry), self.get_test_split(entry), only_linf)

    def select_attack_evaluators(self, is_stochastic: bool) -> list[AttackEvaluator]:
        """Return the attacks in the order in which they run: curve, audit, other ranking, weak.

        EOT-PGD is omitted for a deterministic model, unless the request names it.
        """
        skipped = None if is_stochastic or "eotpgd" in self.requested_attacks else "eotpgd"
        # A stochastic model's curve is an audit at each eps of a grid, so the audit is cheaper.
        priority = {"audit": 2, "curve": 1 if is_stochastic else 3}
        return sorted(
            (evaluator for evaluator in self.attack_evaluators if evaluator.attack.name != skipped),
            key=lambda e: (not e.attack.is_ranking_attack, -priority.get(e.attack.name, 0)),
        )
