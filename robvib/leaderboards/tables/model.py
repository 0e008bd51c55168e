"""The table that every renderer reads. A cell holds its value, its flags and its text."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from robvib.leaderboards.analysis.leaderboard import Leaderboard
from robvib.leaderboards.analysis.seeds import Aggregate
from robvib.records.flags import (
    CURVE_ONLY,
    INEFFECTIVE_ATTACK_FLAGS,
    NOTE_FLAGS,
    UNRANKED_FLAGS,
    WARNING_FLAGS,
    WEAKLY_EVALUATED,
)
from robvib.utils.csv_file import NUMERIC_LITERAL
from robvib.utils.notation import format_distance

TIES_COLUMN, NEXT_ROW_COLUMN, INTERVAL_SUFFIX = "Tied ranks", "p vs next", "95% CI"
# A failure is shown instead of the value, so it needs no annotation.
INLINE_FLAGS = UNRANKED_FLAGS - {"failed"}
# These say that a search may have missed adversarial examples, which cannot affect a value of 0.
SEARCH_FLAGS = WARNING_FLAGS | INEFFECTIVE_ATTACK_FLAGS | {WEAKLY_EVALUATED, CURVE_ONLY}
INLINE_FLAGS_NOTE = (
    "A value with a word in brackets may be far too high: weak means that neither the audit "
    "nor AutoAttack ran at that budget, and any other word is a flag."
)
NOTE_MARK = "†"
CURVE_ONLY_NOTE = (
    f"{NOTE_MARK} The curve ran at this budget, but not the audit, which can be lower."
)
# Documents print an upper bound for smaller p-values.
MIN_PRINTED_P_VALUE = 0.0001


def format_range(values: Collection[int]) -> str:
    """As `64 to 200`, as `64` if all `values` are equal, or empty if there are none."""
    return " to ".join(map(str, sorted({min(values), max(values)} if values else ())))


def format_with_flags(text: str, flags: Iterable[str], remark: str = "") -> str:
    """Append `flags`, as in `96.00 (weak)`, and then `remark`."""
    shown = sorted(flags)
    words = ["weak" if flag == WEAKLY_EVALUATED else flag for flag in shown]
    words += filter(None, [remark])
    return f"{text} ({', '.join(words)})" if words else text


@dataclass(frozen=True)
class Cell:
    """A text cell, and the base class of the others. Build those with the functions below."""

    text: str = ""
    # Warnings, which narrow formats show as footnotes, and HTML as a highlight.
    footnote_flags: Sequence[str] = field(default=(), kw_only=True)
    # The warnings that wide formats append to the text.
    inline_flags: Collection[str] = field(default=(), kw_only=True)
    # The flags that are no warnings. Documents show `NOTE_MARK` for them, and CSV their names.
    note_flags: Collection[str] = field(default=(), kw_only=True)
    # What every format appends to the text: a partial value's number of images, as `n=64`.
    remark: str = field(default="", kw_only=True)
    # Replaces `text` in a CSV file, where that is no plain number, as `0.53/255` or `<0.0001`.
    plain_text: str = field(default="", kw_only=True)

    @property
    def note_mark(self) -> str:
        return NOTE_MARK * bool(self.note_flags)

    @property
    def annotated_text(self) -> str:
        return format_with_flags(self.text + self.note_mark, self.inline_flags, self.remark)

    @property
    def csv_text(self) -> str:
        flags = {*self.inline_flags, *self.note_flags}
        return format_with_flags(self.plain_text or self.text, flags, self.remark)

    @property
    def is_numeric(self) -> bool:
        """True for text too, if a user's class name or setting is a number."""
        return bool(NUMERIC_LITERAL.fullmatch(self.text))


@dataclass(frozen=True)
class NumberCell(Cell):
    value: Aggregate = field(default_factory=Aggregate)
    # `text` without the standard deviation.
    mean_text: str = ""

    @property
    def is_numeric(self) -> bool:
        mean = self.value.mean
        return self.value.is_applicable and mean is not None and math.isfinite(mean)


@dataclass(frozen=True)
class IntervalCell(Cell):
    bounds: tuple[float, float] = (math.nan, math.nan)

    @property
    def is_numeric(self) -> bool:
        return all(map(math.isfinite, self.bounds))


@dataclass(frozen=True)
class NameCell(Cell):
    """A row's display name. If it has `settings`, `text` is `label [name=value, ...]`."""

    label: str = ""
    settings: Sequence[str] = ()


@dataclass(frozen=True)
class FlagsCell(Cell):
    """The flags of a whole row. In an external result's row, `text` cites the source."""

    flags: Sequence[str] = ()
    is_citation: bool = False


def build_number_cell(value: Aggregate | float | None, format_spec: str = ".2f") -> NumberCell:
    """As `mean ± std`, `failed`, `n/a` or `not run`, with its flags. None gives an empty cell."""
    value = value if isinstance(value, Aggregate) else Aggregate(value)
    flags = sorted(value.warning_flags)
    if value.mean is None and value.image_counts:
        return NumberCell("not run", value, "not run", footnote_flags=flags, inline_flags=flags)
    if value.mean is None or math.isnan(value.mean) or not value.is_applicable:
        status = "n/a" if not value.is_applicable else "" if value.mean is None else "failed"
        return NumberCell(status, value, status, footnote_flags=flags)
    mean, std_spec = format(value.mean, format_spec), ".2g" if "g" in format_spec else format_spec
    text = mean if value.std is None else f"{mean} ± {value.std:{std_spec}}"
    remark = f"n={format_range(value.image_counts)}" if value.image_counts else ""
    shown = value.warning_flags - (SEARCH_FLAGS if float(mean) == 0 else set())
    warnings = shown - NOTE_FLAGS
    return NumberCell(
        *(text, value, mean),
        footnote_flags=sorted(warnings),
        inline_flags=warnings & INLINE_FLAGS,
        note_flags=shown & NOTE_FLAGS,
        remark=remark,
    )


def build_distance_cells(value: Aggregate, denominator: int) -> tuple[NumberCell, IntervalCell]:
    """A distance and its interval, in the units that `denominator` gives `format_distance`."""
    cell, interval = build_number_cell(value, ".4g"), build_interval_cell(value, ".4g")
    if denominator == 1 or value.mean is None or not cell.is_numeric:
        return cell, interval
    mean = format_distance(value.mean, denominator)
    text = mean if value.std is None else f"{mean} ± {format_distance(value.std, denominator, 2)}"
    bounds = " to ".join(format_distance(bound, denominator) for bound in value.interval)
    return (
        replace(cell, text=text, mean_text=mean, plain_text=cell.text),
        replace(interval, text=interval.text and bounds, plain_text=interval.text),
    )


def build_p_value_cell(p_value: float | None) -> NumberCell:
    cell = build_number_cell(p_value, ".2g")
    if p_value is None or p_value >= MIN_PRINTED_P_VALUE:
        return cell
    text = f"<{MIN_PRINTED_P_VALUE}"
    return replace(cell, text=text, mean_text=text, plain_text=cell.text)


def build_interval_cell(value: Aggregate, format_spec: str = ".2f") -> IntervalCell:
    """The confidence interval of `value`, as `low to high`."""
    low, high = value.interval
    text = "" if math.isnan(low) else f"{low:{format_spec}} to {high:{format_spec}}"
    return IntervalCell(text, value.interval)


def build_flags_cell(flags: Iterable[str]) -> FlagsCell:
    return FlagsCell(" ".join(ordered := sorted(flags)), ordered)


def format_name(label: str, settings: Sequence[str]) -> str:
    return f"{label} [{', '.join(settings)}]" if settings else label


def build_name_cell(leaderboard: Leaderboard, name: str) -> NameCell:
    """The cell of the display name `name`, which may also be that of an external result."""
    for results in leaderboard.rows.get(name, [])[:1]:
        label, settings = results.model.label, results.format_settings(results.display_settings)
        # A name that also has the defense in its brackets is never abbreviated.
        if name == format_name(label, settings):
            return NameCell(name, label, settings)
    return NameCell(name, name)


# By column name. A string stands for a text cell.
type Row = dict[str, Cell | str]


def get_cell(row: Mapping[str, Cell | str], column: str) -> Cell:
    cell = row.get(column, "")
    return Cell(cell) if isinstance(cell, str) else cell


@dataclass(frozen=True)
class Table:
    # The file name without an extension.
    stem: str
    # Renderers put the leaderboard's title before it.
    title: str
    rows: list[Row]
    notes: list[str] = field(default_factory=list)
    # The flags that the report's legend must explain.
    flags: set[str] = field(default_factory=set)
    # A narrow format moves each of these to a note, if it is the same in every row.
    collapsible_columns: Collection[str] = ("Trained with", "Seeds")
    # That note, which only compacted tables have.
    shared_values_note: str = ""
    # The column that ranks the rows and its direction, as `ECE, lower is better`.
    ranked_by: str = ""
    # For the rows without a rank, how to get one.
    advice: list[str] = field(default_factory=list)

    @cached_property
    def columns(self) -> dict[str, list[Cell]]:
        """Each column's cells, in order of first appearance in `rows`."""
        names = dict.fromkeys(column for row in self.rows for column in row)
        return {column: [get_cell(row, column) for row in self.rows] for column in names}

    @property
    def cells(self) -> list[Cell]:
        return [cell for cells in self.columns.values() for cell in cells]

    def is_numeric(self, column: str) -> bool:
        return any(cell.is_numeric for cell in self.columns[column])

    def select_columns(self, columns: Iterable[str]) -> Table:
        selected = list(columns)
        return replace(self, rows=[{c: get_cell(row, c) for c in selected} for row in self.rows])


def explain_marks(table: Table, curve_only_note: str = CURVE_ONLY_NOTE) -> list[str]:
    """The notes on the marks that the cells of `table` carry."""
    notes = [INLINE_FLAGS_NOTE] * any(cell.inline_flags for cell in table.cells)
    return notes + [curve_only_note] * any(cell.note_flags for cell in table.cells)
