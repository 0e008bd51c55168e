"""The `job` (what was run) and the `details` (how to present it) of each record type.

Only the fields that were set are stored, and unknown keys are preserved. A record's file name
contains a hash of its stored job, so setting a job field to its default changes that name.
"""

from typing import Any

from pydantic import BaseModel, ConfigDict, Field

# Pydantic converts an int to `float`, which would change the JSON and the hashes of it.
Real = float | int

# The keys in the stored header of the attributes that are spelled differently there.
_STORED_KEYS = {
    "config_hashes": "stamps",
    "gradient_precisions": "gradients_in",
    "uses_bpda": "unmasks",
    "is_ranking_attack": "strong",
    "is_ranking_threat": "headline",
    "ranking_eps": "headline",
    "correct_count_after_attack": "right_after",
    "example_class_names": "example_names",
}


class HeaderSection(BaseModel):
    """Immutable: `copy.replace` returns a modified copy. Accepts attribute names or stored keys."""

    model_config = ConfigDict(
        frozen=True,
        extra="allow",
        defer_build=True,
        validate_by_name=True,
        alias_generator=lambda name: _STORED_KEYS.get(name, name),
    )

    def to_stored(self) -> dict[str, Any]:
        """Return the fields that were set, under their stored keys."""
        return self.model_dump(by_alias=True, exclude_unset=True)


class Job(HeaderSection):
    """The job of a clean record, which is empty, and the base of the others."""

    version: Any = None
    """The `version` attribute of the attack or metric, for which a plug-in may use any type."""


class MetricJob(Job):
    """The metric's settings are extra keys. Top-5 accuracy and stability have an empty job."""

    metric: Any = None
    """The evaluator's name, unless it has a setting called `metric`."""


class AttackJob(Job):
    attack: str
    norm: str
    eps: Real | None
    """None for a minimum-norm attack."""
    parameters: dict[str, Any]
    sweep: list[Real] | None = None
    """The epsilons that one search covered jointly; None if each had a separate search."""


class FixedEpsilonJob(AttackJob):
    eps: Real


class Details(HeaderSection):
    """The base of the details of each record type."""

    config_hashes: list[str] = []
    """Hashes of the code and configuration whose results the record holds."""
    gradient_precisions: dict[str, Real] = {}
    """The number of images in backward passes, for each numeric precision."""


class CleanDetails(Details):
    class_names: list[str] = []
    """The names of the data's classes and then of the model's others. Empty if they have none."""


class MetricDetails(Details):
    rank_by: tuple[str, bool] | None = None
    """The column that orders the leaderboard, and whether lower is better."""
    description: str = ""
    """The first paragraph of the evaluator's docstring, which explains a plug-in's table."""
    class_names: list[str] = []
    """Indexed by label. Only the record of the sanity checks in format 2 has them."""


class AttackDetails(Details):
    label: str
    phrases: list[str]
    """The attack's parameters as the report describes them."""
    settings: dict[str, Any] | None = None
    """The attack's settings. None in the earliest records of format 1."""
    uses_bpda: bool = False
    """Whether the attack circumvents gradient masking."""
    is_ranking_attack: bool
    """Whether the attack is strong enough for a model to be ranked by it."""
    correct_count_after_attack: Real = 0
    """The number of correct predictions on the attack's outputs, initial errors included."""
    example_class_names: list[list[str]] = []
    """In format 2: for each stored thumbnail, the names of its true and its predicted class."""


class FixedEpsilonDetails(AttackDetails):
    is_ranking_threat: bool
    """Whether the leaderboard ranks models at this record's norm and epsilon."""


class CurveDetails(AttackDetails):
    ranking_eps: Real | None = None
    """The epsilon at which the leaderboard ranks models, if the command gave one."""
    search_slack: float = Field(default=0.0, ge=0, le=1)
    """The estimated fraction by which further search would still lower the distances."""
