"""The base class of the metrics that `--metrics` selects."""

from dataclasses import asdict, dataclass, field
from typing import Any, ClassVar

from robvib.cache.keys import compute_config_hash
from robvib.cache.results import Payload
from robvib.data import Dataset
from robvib.evaluators.context import EvaluationContext
from robvib.records import Figure, Record
from robvib.records.archive import Arrays
from robvib.records.schema import MetricDetails, MetricJob
from robvib.settings import Settings


@dataclass(frozen=True)
class Measurement:
    """Metric values for `results.csv`, and the per-image arrays that they are computed from."""

    figures: list[Figure]
    arrays: Arrays = field(default_factory=dict)


class Evaluator:
    """Subclasses define `name` and `measure`. The constructor validates the settings."""

    name: ClassVar[str]
    # Raise this when a change in the code changes the metric values.
    version: ClassVar[int] = 1
    Settings: ClassVar[type[Settings]] = Settings
    # The distribution that does the work; its version is part of the cache key.
    toolkit: ClassVar[str] = "torch"
    # The column that orders the leaderboard, and whether lower is better.
    rank_by: ClassVar[tuple[str, bool] | None] = None

    def __init__(self, dataset: Dataset, **settings: Any) -> None:
        self.settings: Any = self.Settings.parse(self.name, settings)

    @property
    def record_kind(self) -> str:
        """The `kind` of its records. Only records of one kind are ranked together."""
        return self.name

    @property
    def config_hash(self) -> str:
        return compute_config_hash(self)

    def hash_inputs(self, context: EvaluationContext, /) -> Any:
        """Return hashes of any data that it reads besides `context.test`, for the cache key."""
        return None

    def measure(self, context: EvaluationContext, /) -> Measurement:
        """Compute the metric for the model and the test set of `context`."""
        raise NotImplementedError

    def build_job(self) -> MetricJob:
        identity = {"metric": self.name, "version": self.version}
        return MetricJob.model_validate(identity | self.settings.model_dump())

    def evaluate(self, context: EvaluationContext) -> Record:
        """Return the record of `measure`, which runs only if no valid result is cached."""

        def compute() -> Payload:
            measurement = self.measure(context)
            return {"figures": list(map(asdict, measurement.figures))}, measurement.arrays

        task = [self.name, context.test.fingerprint]
        config = [self.config_hash, self.hash_inputs(context)]
        result = context.cache.get_or_compute(task, compute, config, component=self)
        description = " ".join((type(self).__doc__ or "").strip().split("\n\n")[0].split())
        return context.build_record(
            *(self.record_kind, self.build_job(), self.toolkit, result.usage),
            arrays=result.arrays,
            figures=[Figure(**fields) for fields in result.values["figures"]],
            details=MetricDetails(
                rank_by=self.rank_by, description=description, config_hashes=[self.config_hash]
            ),
        )
