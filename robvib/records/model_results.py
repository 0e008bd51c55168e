"""Loads records, drops those of superseded models, and groups the rest by model and test set."""

import json
import logging
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from robvib.records.archive import PACKED_RECORDS, DamagedFile, iter_record_files
from robvib.records.damage import Damage, flag_affected_records, recover_header
from robvib.records.flags import DIAGNOSTIC_FLAGS, PARTIAL
from robvib.records.record import AttackRecord, CleanRecord, DataInfo, ModelInfo, Record
from robvib.utils.files import hash_values

log = logging.getLogger("robvib")
# These often apply to every row, so they have table columns and are left out of display names.
COLUMN_SETTINGS = ("arch", "epochs")


def _format_setting(value: Any) -> str:
    """A list of prompts may have dozens, so a hash stands for all but the first."""
    if isinstance(value, list) and len(value) > 2 and isinstance(value[0], str):
        return f"{value[0]!r} and {len(value) - 1} more ({hash_values(value)[:6]})"
    return str(value)


@dataclass(eq=False)
class ModelResults:
    """The `records` of one model and seed on one test set, oldest first."""

    model: ModelInfo
    data: DataInfo
    records: list[Record]
    display_name: str = ""
    """The title of the table row, which is unique within the dataset."""
    changed_settings: frozenset[str] = frozenset()
    """The names of the settings that differ from the defense's defaults."""
    display_settings: frozenset[str] = frozenset()
    """The names of the settings that the title includes."""
    supersedes_model: bool = False
    """Whether the tables leave out an older model of the same name and data set."""

    @classmethod
    def from_records(cls, records: list[Record]) -> ModelResults:
        """Keep the model flags of all `records`, since they share the model and the images."""
        flags = sorted({flag for record in records for flag in record.model.flags})
        attacks = [record for record in records if isinstance(record, AttackRecord)]
        # A superseded record that has outcomes stays, so that its adversarial examples count.
        obsolete = {r for r in attacks if r.is_pending and any(a.supersedes(r) for a in attacks)}
        records = [record for record in records if record not in obsolete]
        return cls(replace(records[-1].model, flags=flags), records[-1].data, records)

    def format_settings(self, names: Iterable[str]) -> list[str]:
        """Return "name=value" for each of `names` that the model has, sorted by name."""
        settings = self.model.settings
        return [f"{n}={_format_setting(settings[n])}" for n in sorted(names) if n in settings]

    @property
    def clean_record(self) -> CleanRecord | None:
        return next(reversed(self.select_records(CleanRecord)), None)

    def select_records[R: Record](self, record_type: type[R]) -> list[R]:
        """Return the instances of `record_type`, oldest first."""
        return [record for record in self.records if isinstance(record, record_type)]

    def select_attack_records(self, norm: str) -> list[AttackRecord]:
        """Return the attack records in `norm`, oldest first."""
        return [record for record in self.select_records(AttackRecord) if record.job.norm == norm]

    def get_partial_flags(self, records: Iterable[AttackRecord]) -> set[str]:
        """Return {"partial"} if one of `records` is partial and not superseded, or else no flag."""
        others = self.select_records(AttackRecord)
        partial = (record for record in records if record.is_partial)
        return {PARTIAL for r in partial if not any(other.supersedes(r) for other in others)}

    @property
    def is_partial(self) -> bool:
        """Whether any attack, in any norm, is unfinished."""
        return bool(self.get_partial_flags(self.select_records(AttackRecord)))

    @property
    def releases(self) -> set[str]:
        return {record.versions["robvib"] for record in self.records}

    @property
    def diagnostic_flags(self) -> set[str]:
        return DIAGNOSTIC_FLAGS & set(self.model.flags)


def scan_records(
    directories: Iterable[Path], prefix: str = ""
) -> tuple[list[Record], list[Damage]]:
    """Return the intact records, oldest first, and the damaged ones that none of them replaces.

    Only file names that start with `prefix` are read. Of two records of the same job, the newer
    is kept unless it has an error. A finished record replaces a partial one, and of two partial
    ones, that with more images is kept.
    """
    loaded, damages = [], []
    for directory in directories:
        try:
            for path in iter_record_files(directory, prefix):
                try:
                    loaded.append(Record.load(path))
                except DamagedFile as error:
                    damages.append(Damage(error, path.name, recover_header(path)))
        except DamagedFile as error:
            damages.append(Damage(error, PACKED_RECORDS))
    loaded.sort(key=lambda r: (not r.error, r.is_partial * r.image_count, r.created))
    by_name = {record.file_name: record for record in loaded}
    for record in loaded:
        if not record.is_partial and not record.error:
            by_name.pop(record.partial_file_name, None)
    records = sorted(by_name.values(), key=lambda record: record.created)
    return records, [damage for damage in damages if not any(map(damage.is_repaired_by, records))]


def read_records(directories: Iterable[Path], *, skip_damaged: bool = False) -> list[Record]:
    """Return all records. A damaged one raises an error or, with `skip_damaged`, flags its row."""
    records, damages = scan_records(directories)
    for damage in damages:
        if not skip_damaged:
            raise DamagedFile(damage.message) from damage.error
        log.warning("%s", damage.message)
    return flag_affected_records(records, damages)


def get_config_key(model: ModelInfo) -> tuple[str, str]:
    return model.defense, json.dumps(model.settings, sort_keys=True)


def _get_training_data_hash(model: ModelInfo) -> str | None:
    return model.training["trained_on"] if model.recipe and model.training else None


def _get_row_key(record: Record) -> tuple:
    """Two datasets may share a name, so the key includes the hash of the training images."""
    return get_config_key(record.model), record.data.name, _get_training_data_hash(record.model)


def _select_latest(
    records: list[Record],
    get_group: Callable[[Record], tuple],
    get_version: Callable[[ModelInfo], object],
) -> list[Record]:
    """Keep the records whose model has the same version as the newest record of their group."""
    newest = {get_group(record): get_version(record.model) for record in records}
    return [record for record in records if get_version(record.model) == newest[get_group(record)]]


def _drop_outdated_inputs(records: list[Record]) -> list[Record]:
    """Drop the models whose training read files or variables that changed before a later one."""
    trainings = {record: record.model.training or {} for record in records}
    states: dict[tuple[str, str], dict[str, str]] = defaultdict(dict)
    # Every command trains a row's lowest seed first, so it dates the latest command.
    lowest_seeds: dict[tuple, Record] = {}
    for record, training in trainings.items():
        states[record.model.defense, record.data.name] |= training.get("inputs") or {}
        if record.model.seed <= lowest_seeds.get(_get_row_key(record), record).model.seed:
            lowest_seeds[_get_row_key(record)] = record

    def is_current(record: Record) -> bool:
        inputs = trainings[record].get("inputs", {})
        if inputs is None:
            return record.created >= trainings[lowest_seeds[_get_row_key(record)]].get("started", 0)
        return inputs.items() <= states[record.model.defense, record.data.name].items()

    # A model that was trained again to the same weights keeps its older records.
    current = {(_get_row_key(r), r.model.seed, r.model.key) for r in records if is_current(r)}
    return [r for r in records if (_get_row_key(r), r.model.seed, r.model.key) in current]


def group_records(records: list[Record], *, warn: bool = True) -> list[ModelResults]:
    """Group `records` (oldest first). Newer weights, code or training images supersede older."""
    # A code change supersedes the rows of all settings. Format 1 has no code hash.
    latest = _select_latest(
        records, lambda r: (r.model.defense, r.data.name, r.model.code is None), lambda m: m.code
    )
    latest = _select_latest(
        latest, lambda r: (get_config_key(r.model), r.data), _get_training_data_hash
    )
    latest = _drop_outdated_inputs(latest)
    # All seeds of a row must come from one recipe or, for a pretrained model, one model.
    latest = _select_latest(latest, _get_row_key, lambda model: model.recipe or model.key)
    latest = _select_latest(latest, lambda r: (_get_row_key(r), r.model.seed), lambda m: m.key)
    replaced = {(record.model.defense, record.data.name) for record in set(records) - set(latest)}
    if replaced and warn:
        log.warning("%s", describe_superseded(defense for defense, _ in replaced))
    groups = defaultdict(list)
    # Format 1 does not name the changed settings, so they are merged over the row.
    changed: dict[tuple, set[str]] = defaultdict(set)
    for record in latest:
        groups[_get_row_key(record), record.model.seed, record.data].append(record)
        changed[_get_row_key(record)] |= set(record.model.changed)
    all_results = [ModelResults.from_records(group) for group in groups.values()]
    for results in all_results:
        results.changed_settings = frozenset(changed[_get_row_key(results.records[0])])
        results.supersedes_model = (results.model.defense, results.data.name) in replaced
    _assign_display_names(all_results)
    return all_results


def describe_superseded(names: Iterable[str]) -> str:
    return (
        f"The tables leave out older models called {', '.join(sorted(set(names)))}, and show only "
        "the latest, which may be worse. To test that, run robvib compare OLD NEW, where both may "
        "be this directory. --name keeps different models apart."
    )


def _assign_display_names(all_results: list[ModelResults]) -> None:
    by_label = defaultdict(list)
    for results in all_results:
        by_label[results.data.name, results.model.label].append(results)
    for (_, label), group in by_label.items():
        has_several_names = len({results.model.defense for results in group}) > 1
        settings = [results.model.settings for results in group]
        keys = {key for each in settings for key in each}
        differing = [key for key in keys if len({str(each.get(key)) for each in settings}) > 1]
        for results in group:
            changed = results.changed_settings.difference(COLUMN_SETTINGS)
            results.display_settings = changed.union(differing)
            qualifiers = [results.model.defense] if has_several_names else []
            qualifiers += results.format_settings(results.display_settings)
            results.display_name = f"{label} [{', '.join(qualifiers)}]" if qualifiers else label
