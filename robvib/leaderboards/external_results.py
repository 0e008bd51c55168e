"""Reads results published by others, from a RobustBench `model_info` directory or a CSV file."""

import json
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from robvib.records.flags import UNRANKED_FLAGS
from robvib.utils.csv_file import DELIMITERS, MISSING_VALUES, CsvRow, parse_csv_rows, read_csv_text
from robvib.utils.errors import RobvibError, format_error
from robvib.utils.notation import parse_norm, parse_number

MAX_BYTES = 50 * 2**20
# The accepted headers of each field: those of results.csv, and those common in users' tables.
HEADERS = {
    "method": ("method", "defense"),
    "dataset": ("dataset",),
    "attack": ("attack",),
    "eps": ("eps",),
    "value": ("value", "mean", "accuracy"),
}
ROBUSTBENCH_EPS = {
    "cifar10": {"Linf": "8/255", "L2": "0.5"},
    "cifar100": {"Linf": "8/255"},
    "imagenet": {"Linf": "4/255"},
}


@dataclass(frozen=True)
class ExternalResult:
    """An accuracy in percent. The field names are stored in `records/report-options.json`."""

    source: str
    method: str
    dataset: str
    attack: str
    norm: str
    eps: float
    value: float
    # Those of the source's flags that remove a rank.
    flags: frozenset[str] = frozenset()
    # The epsilon of the RobustBench leaderboard that lists it, if `eps` is that value rounded.
    board_eps: float | None = None


def read_external_results(path: Path) -> list[ExternalResult]:
    """Read the CSV file or the directory of RobustBench entries at `path`."""
    if path.is_dir():
        root = path.resolve()
        files = sorted(root.rglob("[!.]*.json"))
        if not files:
            raise RobvibError(f"{path} contains no RobustBench entries")
        return [result for file in files for result in _read_robustbench_entry(file, root)]
    if not path.is_file():
        raise RobvibError(f"no file or directory at {path}")
    if path.stat().st_size > MAX_BYTES:
        raise RobvibError(f"{path} is larger than the limit of 50 MiB")
    return list(_read_csv_results(path))


def _read_robustbench_entry(path: Path, root: Path) -> list[ExternalResult]:
    try:
        entry, threat_model = json.loads(path.read_bytes()), path.parent.name
        if "dry_run" in entry:
            raise RobvibError("it is a sample from `robvib submit --dry-run`, and not a result")
        # Some entries misname their data set, so the directory's name takes precedence.
        parent = path.parent.parent
        is_in_hierarchy = root in parent.parents or parent.name.lower() in ROBUSTBENCH_EPS
        dataset = (parent.name if is_in_hierarchy else entry["dataset"]).lower()
        source = "RobustBench, marked unreliable" if entry.get("unreliable") else "RobustBench"
        source += f" ({threat_model})"
        clean_accuracy = float(entry["clean_acc"])
        clean = ExternalResult(source, path.stem, dataset, "clean", "", 0.0, clean_accuracy)
        if threat_model == "corruptions":
            accuracy = float(entry["corruptions_acc"])
            return [clean, replace(clean, attack="corruption", value=accuracy)]
        # `external` is the best known attack, and overrides AutoAttack in RobustBench too.
        accuracy = float(entry.get("external") or entry["autoattack_acc"])
        norm, eps = parse_norm(threat_model), parse_number(entry["eps"])
        worst = replace(clean, attack="worst", norm=norm, eps=eps, value=accuracy)
        return [clean, replace(worst, board_eps=_find_standard_eps(dataset, norm, eps))]
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise RobvibError(
            f"{path} is not a RobustBench entry in a Linf, L2 or corruptions directory: "
            f"{format_error(error)}"
        ) from error


def _find_standard_eps(dataset: str, norm: str, eps: float) -> float | None:
    """8/255 for 0.031. None for a smaller `eps`, whose accuracy would not be comparable."""
    standard = parse_number(ROBUSTBENCH_EPS.get(dataset, {}).get(norm, 0))
    return standard if standard and math.isclose(eps, standard, rel_tol=0.02) else None


def _read_csv_results(path: Path) -> Iterator[ExternalResult]:
    header, rows = _find_table(read_csv_text(path), path)
    columns = {field: next(h for h in names if h in header) for field, names in HEADERS.items()}
    for line, cells in rows:
        if not any(cells) or [cell.lower() for cell in cells] == header:
            continue
        row = dict(zip(header, cells, strict=False))
        try:
            if any(cells[len(header) :]) or not set(columns.values()) <= set(row):
                raise RobvibError(f"it has {len(cells)} cells under {len(header)} headers")
            method, dataset, attack, eps_text, value = (row[name] for name in columns.values())
            is_accuracy = row.get("metric", "").lower() in ("", "accuracy")
            if not is_accuracy or value.lower() in MISSING_VALUES:
                continue
            attack, dataset = attack.lower(), dataset.lower()
            flags = frozenset(UNRANKED_FLAGS.intersection(re.findall(r"\w+", row.get("flags", ""))))
            if attack == "worst" and flags:
                continue
            eps = 0.0 if attack == "clean" else _parse_cell(eps_text)
            if not (method and dataset and attack and 0 <= _parse_cell(value) <= 100):
                raise RobvibError("it needs a method, a data set, an attack and a percentage")
            if not eps and not attack.startswith("corruption"):
                attack = "clean"
            default_norm = "L2" if attack == "cw" else "Linf"
            norm = parse_norm(row.get("norm") or default_norm) if eps else ""
        except RobvibError as error:
            raise RobvibError(f"{path}, line {line}: {error}") from None
        # robvib writes an apostrophe before text that a spreadsheet would take for a formula.
        method = re.sub(r"^'(?=[=+@-])", "", method)
        source = row.get("source") or path.name
        yield ExternalResult(source, method, dataset, attack, norm, eps, _parse_cell(value), flags)


def _find_table(text: str, path: Path) -> tuple[list[str], list[CsvRow]]:
    """The header and the rows below it, for the first delimiter that yields all `HEADERS`."""
    for delimiter in DELIMITERS:
        rows = list(parse_csv_rows(text, delimiter, path))
        for index, (_, cells) in enumerate(rows[:50]):
            header = [cell.lower() for cell in cells]
            if all(set(names) & set(header) for names in HEADERS.values()):
                if duplicates := {name for name in header if name and header.count(name) > 1}:
                    raise RobvibError(f"{path} has two columns called {duplicates.pop()}")
                return header, rows[index + 1 :]
    raise RobvibError(
        f"{path} is not a CSV file with the columns method, dataset, attack, eps and value"
    )


def _parse_cell(text: str) -> float:
    """No accuracy or epsilon reaches 1000, so a comma is always a decimal separator."""
    return parse_number(text.partition("±")[0].strip().removesuffix("%").strip().replace(",", "."))
