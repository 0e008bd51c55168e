"""Decides which model of OLD is compared with which model of NEW, and on which test set."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from robvib.leaderboards.gates.findings import Finding
from robvib.leaderboards.gates.pairing import RowPair, find_shared_indices
from robvib.leaderboards.gates.rows import ModelRow, group_rows
from robvib.records import DataInfo, Record
from robvib.records.archive import require_records
from robvib.records.images import has_image_ids
from robvib.records.model_results import get_config_key, group_records, read_records
from robvib.utils.errors import RobvibError, build_unknown_name_error

# For each display name, the row of each test set.
type RowsByName = dict[str, list[ModelRow]]


@dataclass
class Matching:
    pairs: list[RowPair] = field(default_factory=list)
    failures: list[Finding] = field(default_factory=list)
    notes: list[Finding] = field(default_factory=list)


def match_rows(old: Path, new: Path, selections: Sequence[str], dataset: str | None) -> Matching:
    """Match the models of two directories. Each of `selections` is `NAME` or `OLD_NAME=NEW_NAME`.

    Raises `RobvibError` if no model can be matched, or if the matched ones share no images.
    """
    old_records, new_records = _load_records(old, dataset), _load_records(new, dataset)
    old_rows, new_rows, matching = _index_rows(old_records), _index_rows(new_records), Matching()
    selected = [_parse_selection(text, old_rows, new_rows, False) for text in selections]
    if all(names and names[0] == names[1] for names in selected) or None in selected:
        old_rows = _restore_baselines(old_records, old_rows, new_rows, matching)
    if selections:
        parsed = (_parse_selection(text, old_rows, new_rows, True) for text in selections)
        name_pairs = list(dict.fromkeys(filter(None, parsed)))
    else:
        name_pairs = _match_names(old_rows, new_rows, matching)
    for old_name, new_name in name_pairs:
        _match_test_sets(old_rows[old_name], new_rows[new_name], matching)
    pairs = matching.pairs
    if not pairs:
        raise RobvibError(_explain_disjoint_images(name_pairs[0], old_rows, new_rows))
    if old.samefile(new) and len(old_rows) > 1 and not selections:
        _refuse_self_comparison(pairs)
    title_counts = Counter(pair.title for pair in pairs)
    matching.pairs = [
        replace(pair, qualifier=_describe_test_set(pair.old.data))
        if title_counts[pair.title] > 1
        else pair
        for pair in pairs
    ]
    return matching


def _describe_test_set(data: DataInfo) -> str:
    return f"{data.name}, n={data.n}, {data.fingerprint[:8]}"


def _refuse_self_comparison(pairs: list[RowPair]) -> None:
    if all(p.old.name == p.new.name and p.old.model_keys == p.new.model_keys for p in pairs):
        raise RobvibError(
            "OLD and NEW are the same directory, and no model in it has an earlier version; "
            "choose two of its models with --model OLD_NAME=NEW_NAME"
        )


def _load_records(directory: Path, dataset: str | None) -> list[Record]:
    require_records(directory)
    records = read_records([directory])
    if dataset is not None and dataset not in (names := {r.data.name: None for r in records}):
        raise build_unknown_name_error(f"data set in {directory}:", dataset, names)
    return [record for record in records if dataset in (None, record.data.name)]


def _index_rows(records: list[Record]) -> RowsByName:
    rows = defaultdict(list)
    for row in group_rows(group_records(records, warn=False)):
        rows[row.name].append(row)
    return dict(rows)


def _restore_baselines(
    old_records: list[Record], old_rows: RowsByName, new_rows: RowsByName, matching: Matching
) -> RowsByName:
    """Where OLD's latest model is NEW's own run, return the version that this run superseded.

    That is so if both are one directory, or if `robvib report OLD NEW` has merged NEW into OLD.
    """

    def list_records(rows: RowsByName) -> list[Record]:
        return [r for group in rows.values() for row in group for s in row.seeds for r in s.records]

    new_runs = {(record.model.key, record.created) for record in list_records(new_rows)}
    copied = {
        (record.model.defense, record.model.key)
        for record in list_records(old_rows)
        if (record.model.key, record.created) in new_runs
    }
    earlier = [r for r in old_records if (r.model.defense, r.model.key) not in copied]
    restored = {r.model.defense for r in earlier} & {defense for defense, _ in copied}
    if not restored:
        return old_rows
    message = "OLD also holds NEW's own results, so its previous version is the baseline."
    matching.notes += [
        Finding(defense, "previous_version", message) for defense in sorted(restored)
    ]
    records = [*earlier, *(r for r in old_records if r.model.defense not in restored)]
    return _index_rows(sorted(set(records), key=lambda record: record.created))


def _find_name(text: str, rows: RowsByName) -> str | None:
    """Resolve a row's title, or the name given to `--defense` if only one row has it."""
    names = [name for name, (row, *_) in rows.items() if row.model.defense == text]
    return text if text in rows else names[0] if len(names) == 1 else None


def _parse_selection(
    text: str, old_rows: RowsByName, new_rows: RowsByName, is_required: bool
) -> tuple[str, str] | None:
    """A title may contain `=` too, so each split of `text` is tried."""
    splits = [(text[:i], text[i + 1 :]) for i, character in enumerate(text) if character == "="]
    for old_text, new_text in [(text, text), *splits]:
        old_name, new_name = _find_name(old_text, old_rows), _find_name(new_text, new_rows)
        if old_name and new_name:
            return old_name, new_name
    if is_required:
        raise RobvibError(
            f"--model {text!r} must be NAME or OLD_NAME=NEW_NAME; {_list_names(old_rows, new_rows)}"
        )
    return None


def _list_names(old_rows: RowsByName, new_rows: RowsByName) -> str:
    return f"OLD has {', '.join(map(repr, old_rows))}, and NEW has {', '.join(map(repr, new_rows))}"


def _match_names(
    old_rows: RowsByName, new_rows: RowsByName, matching: Matching
) -> list[tuple[str, str]]:
    """Match by configuration, by title, by `--defense` name, or as each directory's only model."""
    key_functions: list[Callable[[ModelRow], Hashable]] = [
        lambda row: get_config_key(row.model),
        lambda row: row.name,
        lambda row: row.model.defense,
        lambda row: None,
    ]
    matches: dict[str, str] = {}
    for get_key in key_functions:
        old_names, new_names = (_index_unique_names(rows, get_key) for rows in (old_rows, new_rows))
        for key in old_names.keys() & new_names.keys():
            if old_names[key] not in matches and new_names[key] not in matches.values():
                matches[old_names[key]] = new_names[key]
    if not matches:
        raise RobvibError(
            f"no model has the same name in both directories: {_list_names(old_rows, new_rows)}; "
            "choose with --model OLD_NAME=NEW_NAME"
        )
    message = "NEW has no such model. To compare only some models, name them with --model."
    matching.failures += [
        Finding(n, "missing_model", message) for n in old_rows if n not in matches
    ]
    matched_rows = [row for name in matches.values() for row in new_rows[name]]
    for name in (name for name in new_rows if name not in matches.values()):
        latest = max(new_rows[name], key=lambda row: row.last_created)
        variants = [row for row in matched_rows if row.model.defense == latest.model.defense]
        # As after `--weights v2.pt` into a directory that still holds the results of `v1.pt`.
        if variants and all(row.last_created < latest.last_created for row in variants):
            message = (
                "NEW evaluated this variant after the one that matches OLD, and it is not "
                "compared. Choose with --model OLD_NAME=NEW_NAME."
            )
            matching.failures.append(Finding(name, "ambiguous_model", message))
        else:
            message = "OLD has no such model, so it is not compared."
            matching.notes.append(Finding(name, "new_model", message))
    return [(name, matches[name]) for name in old_rows if name in matches]


def _index_unique_names(
    rows: RowsByName, get_key: Callable[[ModelRow], Hashable]
) -> dict[Hashable, str]:
    keys = {name: get_key(row) for name, (row, *_) in rows.items()}
    counts = Counter(keys.values())
    return {key: name for name, key in keys.items() if counts[key] == 1}


def _count_shared_images(old: ModelRow, new: ModelRow) -> int:
    return len(find_shared_indices(old, new)[0])


def _is_subsumed(row: ModelRow, other: ModelRow) -> bool:
    """Whether `other` is the same model on a superset of the images and threats of `row`."""
    threats, other_threats = (
        {(record.job.norm, record.job.eps) for record in each.attack_records}
        for each in (row, other)
    )
    is_subset = row.data.n < other.data.n and _count_shared_images(row, other) == row.data.n
    return is_subset and row.model_keys <= other.model_keys and threats <= other_threats


def _match_test_sets(
    old_rows: list[ModelRow], new_rows: list[ModelRow], matching: Matching
) -> None:
    """Pair each test set of one OLD model with the test set of NEW that covers it best."""
    for old in (row for row in old_rows if not any(_is_subsumed(row, each) for each in old_rows)):
        counts = {new: count for new in new_rows if (count := _count_shared_images(old, new))}
        if counts:
            # Under another data set name, an earlier version of the model is not superseded.
            latest = max(counts, key=lambda row: row.last_created)
            candidates = [row for row in counts if row.model_keys & latest.model_keys]
            new = max(candidates, key=lambda r: (r.data == old.data, counts[r], r.last_created))
            matching.pairs.append(RowPair(old, new, *find_shared_indices(old, new)))
            continue
        message = (
            f"NEW has none of OLD's {old.data.n:,} images of {old.data.name}. "
            "To compare only one data set, name it with --dataset."
        )
        matching.failures.append(Finding(old.name, "missing_images", message))


def _explain_disjoint_images(
    names: tuple[str, str], old_rows: RowsByName, new_rows: RowsByName
) -> str:
    old, new = old_rows[names[0]][0], new_rows[names[1]][0]
    is_legacy = not all(has_image_ids(row.seeds[0]) for row in (old, new))
    cause = "; records of earlier releases pair only on identical test sets" * is_legacy
    return (
        f"OLD ({old.data.n:,} images of {old.data.name}) and NEW ({new.data.n:,} of "
        f"{new.data.name}) share no images with the same label{cause}; run both with the same "
        "--dataset and --n-test"
    )
