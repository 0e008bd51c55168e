"""Builds an attack's records from the results of its chunks, and saves the partial ones."""

from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from robvib.attacks.base import Attack
from robvib.cache.keys import compute_config_hash
from robvib.evaluators.attack_chunk import ThreatResult, Threats, join_threat_keys
from robvib.evaluators.context import EvaluationContext
from robvib.evaluators.thumbnails import merge_thumbnails
from robvib.evaluators.verification import OUTCOME_ARRAYS
from robvib.models.deployed.model import DeployedModel
from robvib.records import AttackRecord, Record
from robvib.records.adversarial import get_selection_scores
from robvib.records.archive import DamagedFile
from robvib.records.flags import PARTIAL
from robvib.records.images import NO_CLASS
from robvib.records.schema import AttackJob, CurveDetails, FixedEpsilonDetails, FixedEpsilonJob
from robvib.records.thumbnails import filter_thumbnails
from robvib.threat import LpThreatModel, Norm
from robvib.utils.files import create_lock, hash_values
from robvib.utils.passes import ResourceUsage


@dataclass(frozen=True)
class ThreatGroup:
    """Threat models that one call of `Attack.sweep` covers. Each gives one record."""

    # One of `ATTACK_KINDS`.
    record_kind: str
    threats: Threats
    # Collects the usage of the group's cached results. The first threat's record reports it.
    usage: ResourceUsage = field(default_factory=ResourceUsage)


@dataclass(frozen=True)
class AttackRecordBuilder:
    attack: Attack
    norm: Norm
    # The threat models that the tables show. A minimum-norm attack needs none.
    threats: Threats
    # The threat model at which leaderboards rank.
    ranking_threat: LpThreatModel | None = None

    @property
    def config_hashes(self) -> set[str]:
        """One hash for each requested threat model, by which a study finds finished records."""
        return set(map(self._hash_threat_config, self.threats)) or {self._hash_threat_config(None)}

    def _hash_config(self) -> str:
        return compute_config_hash(self.attack, self.norm, repr(self.attack.threat_defaults))

    def _hash_threat_config(self, threat: LpThreatModel | None) -> str:
        sweep = self.attack.is_joint_sweep and join_threat_keys(self.threats)
        return hash_values(self._hash_config(), f"[{threat and threat.key}, {sweep}]")

    def merge_chunks(
        self, context: EvaluationContext, group: ThreatGroup, index: int, chunks: list[ThreatResult]
    ) -> Record:
        """Return the record of `group.threats[index]`, from the results of consecutive `chunks`."""
        names = chunks[0].outcome
        arrays = {name: np.concatenate([chunk.outcome[name] for chunk in chunks]) for name in names}
        sizes = [len(chunk.outcome["correct"]) for chunk in chunks]
        if context.stores_thumbnails:
            arrays |= merge_thumbnails([chunk.images for chunk in chunks], sizes)
        flags = {flag for chunk in chunks for flag in chunk.values["flags"]}
        for flag, max_fraction in self.attack.flag_tolerances.items():
            count = sum(chunk.values["counts"].get(flag, 0) for chunk in chunks)
            flags |= {flag} if count > max_fraction * sum(sizes) else set()
        count = sum(chunk.values["right_after"] for chunk in chunks)
        slack = float(np.average([chunk.values.get("slack", 0) for chunk in chunks], weights=sizes))
        fields = {"arrays": arrays, "flags": sorted(flags)}
        return self.build_record(context, group, index, count, slack, **fields)

    def build_partial_record(
        self, context: EvaluationContext, group: ThreatGroup, index: int, chunks: list[ThreatResult]
    ) -> Record:
        """Like `merge_chunks`, for an unfinished attack. `chunks` may be empty."""
        if not chunks:
            return self.build_record(context, group, index, flags=[PARTIAL])
        record = self.merge_chunks(context, group, index, chunks)
        return replace(record, flags=sorted([*record.flags, PARTIAL]))

    def build_record(
        self,
        context: EvaluationContext,
        group: ThreatGroup,
        threat_index: int,
        correct_count: float = 0,
        slack: float = 0,
        **fields: Any,
    ) -> Record:
        attack, kind, threat = self.attack, group.record_kind, group.threats[threat_index]
        parameters = attack.get_parameters(context.model, threat)
        phrases = attack.describe_parameters(parameters)
        if isinstance(context.model, DeployedModel) and attack.is_ranking_attack:
            phrases += context.model.describe_gradients().values()
        parameters = parameters | context.query_parameters
        job = (AttackJob if kind == "distances" else FixedEpsilonJob).model_validate(
            {"attack": attack.name, "version": attack.version, "parameters": parameters}
            | {"norm": threat.norm, "eps": None if kind == "distances" else threat.eps}
            | {"sweep": [other.eps for other in self.threats] if attack.is_joint_sweep else None}
        )
        details: dict[str, Any] = {
            "label": attack.label or attack.name.upper(),
            "phrases": phrases,
            "settings": attack.settings.model_dump(),
            "uses_bpda": attack.handles_gradient_masking,
            "is_ranking_attack": attack.is_ranking_attack,
            "correct_count_after_attack": correct_count,
        }
        if kind == "evasion":
            details["is_ranking_threat"] = threat == self.ranking_threat
            hashes = [self._hash_threat_config(threat)]
            fields["details"] = FixedEpsilonDetails(**details, config_hashes=hashes)
        else:
            details["ranking_eps"] = self.ranking_threat.eps if self.ranking_threat else None
            details |= {"search_slack": slack} if slack else {}
            fields["details"] = CurveDetails(**details, config_hashes=sorted(self.config_hashes))
        usage = group.usage if threat_index == 0 else None
        return context.build_record(kind, job, attack.toolkit, usage, **fields)


def get_partial_path(record: Record, output_directory: Path) -> Path:
    """Return the path of the partial record of `record`'s job."""
    return output_directory / "records" / record.partial_file_name


def load_partial_record(record: Record, output_directory: Path) -> Record | None:
    """Return the saved partial record of `record`'s job, if there is an intact one."""
    with suppress(DamagedFile):
        return Record.load(get_partial_path(record, output_directory))
    return None


def save_partial_record(record: Record, output_directory: Path) -> None:
    """Save `record`, but keep each stronger outcome of the partial record that it replaces.

    A resumed search repeats its unfinished batch, and may be stopped earlier in it.
    """
    assert isinstance(record, AttackRecord)
    with create_lock(output_directory / "results.csv"):
        saved = load_partial_record(record, output_directory)
        if saved and 0 < (count := saved.image_count) <= record.image_count:
            old, new = (get_selection_scores(r.arrays, record.job.eps) for r in (saved, record))
            is_stronger = old < new[:count]
            for name in record.arrays.keys() & OUTCOME_ARRAYS:
                values = saved.arrays.get(name, NO_CLASS)
                np.copyto(record.arrays[name][:count], values, where=is_stronger)
            # A thumbnail must show the example whose distance and class the record states.
            is_replaced = np.pad(is_stronger, (0, record.image_count - count))
            record = filter_thumbnails(record, ~is_replaced)
        record.save(output_directory)
