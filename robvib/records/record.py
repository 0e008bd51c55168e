"""Per-image outcomes with their provenance. Every table is built from these files alone."""

import hashlib
import time
from dataclasses import KW_ONLY, asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

import pydantic

from robvib.records import archive, schema
from robvib.records.flags import PARTIAL
from robvib.records.migration import migrate_record
from robvib.records.schema import Real
from robvib.utils.errors import format_error
from robvib.utils.files import hash_values, sanitize_file_name

# The `kind` of `FixedEpsilonRecord`, `MinimumNormRecord` and `GridRecord`.
ATTACK_KINDS = ("evasion", "distances", "grid")
# The `kind` of the record that `--checks` writes besides those of its attacks.
SANITY_CHECKS_KIND = "checks"
# Suffix of the name of a dataset whose test split is replaced by held-out training images.
VALIDATION_SUFFIX = "-validation"

# The arrays of clean and attack records that have one entry for each image.
_PER_IMAGE_ARRAYS = (
    *("correct", "distance", "safety", "adversarial_class"),
    *("image_id", "index", "file_name", "label", "predicted", "confidence"),
)

# Instances are validated again, so that a record which could not be loaded is never saved.
_CONFIG = pydantic.ConfigDict(
    extra="forbid", revalidate_instances="always", arbitrary_types_allowed=True, defer_build=True
)


@dataclass(frozen=True)
class ModelInfo:
    """The identity of an evaluated model. The field names are stored keys."""

    defense: str
    label: str
    seed: int
    settings: dict[str, Any]
    key: str
    """A hash of the weights and the code."""
    parameters: int
    training: dict[str, Any] | None
    flags: list[str]
    draws: dict[str, int] | None
    """For a stochastic model: Monte Carlo samples per forward pass, and the numbers of forward
    passes that select and that evaluate adversarial examples."""
    recipe: str | None = None
    """For a model that robvib trained: the hash of its training code, which all its seeds share."""
    changed: list[str] = field(default_factory=list)
    """The settings that differ from the defense's defaults on this dataset. Empty in format 1."""
    code: str | None = None
    """If `recipe` is set: the hash of the defense's code, which all its settings share."""


@dataclass(frozen=True)
class DataInfo:
    """The identity of a test set of `n` images. The field names are stored keys."""

    name: str
    fingerprint: str
    n: int


@dataclass(frozen=True)
class Figure:
    """A metric value: one row of `results.csv`. The field names are stored keys.

    With a `column`, it also appears in the metric's leaderboard.
    """

    metric: str
    value: Real | None
    ci_low: Real | None = None
    ci_high: Real | None = None
    n: int = 0
    attack: str = "clean"
    column: str = ""
    flags: str = ""
    note: str = ""

    @classmethod
    def not_applicable(cls, metric: str, reason: str, **fields: Any) -> Figure:
        return cls(metric, None, flags="not_applicable", note=f"not applicable: {reason}", **fields)


@pydantic.dataclasses.dataclass(frozen=True, eq=False, config=_CONFIG)
class Record:
    """The fields of every record type. `build_record` selects the subclass for a `kind`."""

    kind: str
    """Either "clean", one of `ATTACK_KINDS`, or the name of a metric's leaderboard."""
    model: ModelInfo
    data: DataInfo
    job: schema.Job
    """Records with equal jobs replace each other, except attacks with different outcomes."""
    arrays: pydantic.SkipValidation[archive.Arrays] = field(default_factory=dict)
    _: KW_ONLY
    figures: list[Figure] = field(default_factory=list)
    details: schema.Details = field(default_factory=schema.Details)
    flags: list[str] = field(default_factory=list)
    error: str = ""
    seconds: Real = 0.0
    passes: dict[str, Real] = field(default_factory=dict)
    """Image counts of the "forward" and "backward" passes. Empty in format 1."""
    hardware: str = ""
    versions: dict[str, str] = field(default_factory=dict)
    created: float = field(default_factory=time.time)

    @property
    def has_failed(self) -> bool:
        return bool(self.error) and "not_applicable" not in self.flags

    @property
    def is_partial(self) -> bool:
        """Whether this is the state of an attack at the time that its run was stopped."""
        return isinstance(self, AttackRecord) and PARTIAL in self.flags and not self.error

    @property
    def is_pending(self) -> bool:
        """Whether the run was stopped before this attack had any outcome."""
        return self.is_partial and not self.image_count

    @property
    def image_count(self) -> int:
        """The number of leading test images that a clean or attack record has outcomes for."""
        return len(self.arrays.get("correct", ()))

    @property
    def name(self) -> str:
        """The job's `attack` key if it has one, and otherwise `kind`."""
        return getattr(self.job, "attack", self.kind)

    @property
    def file_name(self) -> str:
        if self.is_partial:
            return self.partial_file_name
        if isinstance(self, AttackRecord) and not self.error:
            outcome = self.arrays.get("distance", self.arrays["correct"])
            return self._build_file_name(hashlib.sha256(outcome.tobytes()).hexdigest())
        return self._build_file_name()

    @property
    def partial_file_name(self) -> str:
        """The file name of this job's partial record, whatever its outcomes."""
        return self._build_file_name(PARTIAL)

    def _build_file_name(self, *variant: str) -> str:
        model = self.model
        identity = [self.kind, model.defense, model.settings, model.seed, model.key, *variant]
        digest = hash_values(identity, asdict(self.data), self.job.to_stored())[:16]
        return f"{sanitize_file_name(model.defense)}-{sanitize_file_name(self.name)}-{digest}.npz"

    def save(self, output_directory: Path) -> None:
        """Write the record to `output_directory / "records" / file_name`.

        A finished record deletes the partial record of its job.
        """
        path = output_directory / "records" / self.file_name
        # A failure must not overwrite an earlier result of the same job.
        if self.error and path.exists():
            return
        if self.is_partial and self.image_count < _read_image_count(path):
            return
        header = {f.name: getattr(self, f.name) for f in fields(self) if f.name != "arrays"} | {
            "model": asdict(self.model),
            "data": asdict(self.data),
            "job": self.job.to_stored(),
            "figures": [asdict(metric_value) for metric_value in self.figures],
            "details": self.details.to_stored(),
        }
        archive.write_arrays(path, header, self.arrays)
        if not self.is_partial and not self.error:
            path.with_name(self.partial_file_name).unlink(missing_ok=True)

    @staticmethod
    def load(path: archive.StoredPath) -> Record:
        """Read a record of any supported format. Raises `DamagedFile` if it is invalid."""
        version, header, arrays = archive.read_versioned_arrays(path)
        try:
            migrate_record(version, header, arrays)
            record = build_record(**header, arrays=arrays)
            record._validate_arrays()
        except (KeyError, TypeError, ValueError) as error:
            raise archive.DamagedFile(f"{path} is damaged ({format_error(error)})") from error
        return record

    def _validate_arrays(self) -> None:
        if self.error or isinstance(self, MetricRecord) or (self.is_partial and not self.arrays):
            return
        required = {"correct"}
        if isinstance(self, MinimumNormRecord | FixedEpsilonRecord) and not self.model.draws:
            required.add("distance")
        if missing := required - self.arrays.keys():
            raise ValueError(f"missing arrays: {', '.join(sorted(missing))}")
        expected = (min(self.image_count, self.data.n) if self.is_partial else self.data.n,)
        for name in _PER_IMAGE_ARRAYS:
            if name in self.arrays and (shape := self.arrays[name].shape) != expected:
                raise ValueError(f"array `{name}` has shape {shape}, expected {expected}")


def _read_image_count(path: Path) -> int:
    """Return the `image_count` of the record at `path`, or 0 if it is missing or damaged."""
    try:
        return Record.load(path).image_count
    except archive.DamagedFile:
        return 0


@pydantic.dataclasses.dataclass(frozen=True, eq=False, config=_CONFIG)
class CleanRecord(Record):
    """Kind "clean": each image's identity, and the outcome on the unperturbed images."""

    details: schema.CleanDetails = field(default_factory=schema.CleanDetails, kw_only=True)


@pydantic.dataclasses.dataclass(frozen=True, eq=False, config=_CONFIG)
class MetricRecord(Record):
    """Any kind that no other type has: a metric's `figures` and their per-image arrays."""

    job: schema.MetricJob
    details: schema.MetricDetails = field(default_factory=schema.MetricDetails, kw_only=True)


@pydantic.dataclasses.dataclass(frozen=True, eq=False, config=_CONFIG)
class AttackRecord(Record):
    """The base of the three attack types. One that has an `error` has no arrays.

    With the flag `partial`, the arrays cover the first `image_count` images, and are absent if the
    attack has not begun.
    """

    job: schema.AttackJob
    details: schema.AttackDetails = field(kw_only=True)

    def supersedes(self, partial: AttackRecord) -> bool:
        """Return whether this record ends the attack that `partial` left unfinished.

        A later run with other settings does so too, or a row would stay partial for good.
        """
        if self.is_partial or (self.error and not partial.is_pending):
            return False
        job, other = self.job, partial.job
        # A stochastic model's grid is unknown until its curve begins.
        is_same_threat = job.norm == other.norm and other.eps in (None, job.eps)
        is_later_run = job.attack == other.attack and self.created >= partial.created
        return job == other or (is_same_threat and is_later_run)

    def is_within(self, eps: float) -> bool:
        """Return whether the attack had a fixed epsilon of at most `eps`."""
        return self.job.eps is not None and self.job.eps <= eps


@pydantic.dataclasses.dataclass(frozen=True, eq=False, config=_CONFIG)
class FixedEpsilonRecord(AttackRecord):
    """Kind "evasion": the array `correct` under attack at one epsilon."""

    job: schema.FixedEpsilonJob
    details: schema.FixedEpsilonDetails = field(kw_only=True)


@pydantic.dataclasses.dataclass(frozen=True, eq=False, config=_CONFIG)
class MinimumNormRecord(AttackRecord):
    """Kind "distances": the array `distance` of each image's smallest adversarial perturbation."""

    details: schema.CurveDetails = field(kw_only=True)


@pydantic.dataclasses.dataclass(frozen=True, eq=False, config=_CONFIG)
class GridRecord(AttackRecord):
    """Kind "grid": the array `correct` at one epsilon of a stochastic model's robustness curve."""

    job: schema.FixedEpsilonJob
    details: schema.CurveDetails = field(kw_only=True)


_RECORD_TYPES: dict[str, type[Record]] = {
    "clean": CleanRecord,
    "evasion": FixedEpsilonRecord,
    "distances": MinimumNormRecord,
    "grid": GridRecord,
}


def build_record(kind: str, *args: Any, **kwargs: Any) -> Record:
    """Construct the record type for `kind` from the other fields of `Record`.

    `job` and `details` are that type's models from `schema`, or dicts of their fields.
    Raises `pydantic.ValidationError` for an invalid field.
    """
    return _RECORD_TYPES.get(kind, MetricRecord)(kind, *args, **kwargs)
