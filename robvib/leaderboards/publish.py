"""Writes an output directory's tables and report from its records."""

import logging
from collections.abc import Collection, Iterable, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import pandas as pd

from robvib.leaderboards.analysis.images import build_image_frame
from robvib.leaderboards.analysis.leaderboard import build_leaderboards, sort_results
from robvib.leaderboards.analysis.results import build_results_frame
from robvib.leaderboards.external_results import ExternalResult, read_external_results
from robvib.leaderboards.gates import threshold
from robvib.leaderboards.gates.output_files import remove_all_gate_files, remove_gate_files
from robvib.leaderboards.gates.rows import group_rows
from robvib.leaderboards.plots.figures import render_figure
from robvib.leaderboards.plots.metrics import build_metric_plots
from robvib.leaderboards.renderers.csv_text import render_table_csv
from robvib.leaderboards.renderers.documents import render_documents
from robvib.leaderboards.renderers.file_guide import GUIDE_NAME, format_hint, render_file_guide
from robvib.leaderboards.renderers.page.document import render_page
from robvib.leaderboards.renderers.section import Section
from robvib.leaderboards.renderers.summary import build_summary
from robvib.leaderboards.renderers.terminal import render_terminal
from robvib.leaderboards.report_manifest import DOCUMENT_NAMES, PAGE_NAME, ReportManifest
from robvib.leaderboards.report_options import ReportOptions
from robvib.leaderboards.tables.layout import LeaderboardTables
from robvib.records.accuracies import compute_accuracies
from robvib.records.adversarial import move_outdated_files
from robvib.records.archive import DamagedFile, require_records
from robvib.records.damage import flag_affected_records
from robvib.records.model_results import group_records, read_records, scan_records
from robvib.records.record import MinimumNormRecord, Record
from robvib.records.thumbnails import drop_thumbnails
from robvib.utils.csv_file import render_frame_csv
from robvib.utils.errors import RobvibError, build_unknown_name_error
from robvib.utils.files import create_lock, ensure_writable_directory
from robvib.utils.manifest import FIGURES_DIRECTORY
from robvib.utils.notation import as_list, parse_epsilon, parse_norm

log = logging.getLogger("robvib")
# Terminal tables have a separate logger, which the command line sends to stdout.
table_logger = logging.getLogger("robvib.tables")
EXTERNAL_RESULTS_FILE = "quoted.csv"
ALWAYS_WRITTEN = ("results.csv", PAGE_NAME, GUIDE_NAME)
PERSISTENT_OPTIONS = ("eps", "quote")


def _read_external_file(directory: Path) -> list[ExternalResult]:
    path = directory / EXTERNAL_RESULTS_FILE
    return read_external_results(path) if path.exists() else []


def _render_report(
    all_tables: list[LeaderboardTables], table_names: Collection[str], with_documents: bool
) -> dict[str, bytes]:
    sections = [Section(tables) for tables in all_tables]
    summary = build_summary([tables.leaderboard for tables in all_tables])
    files = render_documents(sections, summary) if with_documents else {}
    files[PAGE_NAME] = render_page(sections, summary, {*table_names, *files}).encode()
    return files | {GUIDE_NAME: render_file_guide(all_tables).encode()}


def _write_outputs(
    records: list[Record], directory: Path, options: ReportOptions, with_documents: bool
) -> tuple[pd.DataFrame, list[LeaderboardTables]]:
    """Write every generated file. Return `results.csv` as a frame, and the tables."""
    records = records if options.thumbnails else list(map(drop_thumbnails, records))
    all_results = sort_results(group_records(records))
    accuracies = {results: compute_accuracies(results, options.threats) for results in all_results}
    frame, leaderboards = build_results_frame(accuracies), build_leaderboards(accuracies)
    externals = [*_read_external_file(directory), *chain(*options.externals.values())]
    all_tables = [LeaderboardTables(leaderboard, externals) for leaderboard in leaderboards]
    files = {"results.csv": render_frame_csv(frame).encode()}
    for table in chain(*(tables.all for tables in all_tables)):
        files[f"{table.stem}.csv"] = render_table_csv(table).encode()
    for leaderboard in leaderboards:
        text = render_frame_csv(build_image_frame(leaderboard))
        files[f"{leaderboard.get_stem('images')}.csv"] = text.encode()
    if all_tables:
        files |= _render_report(all_tables, files.keys(), with_documents)
    for plot in chain(*map(build_metric_plots, leaderboards)):
        rendered = files.get(f"{FIGURES_DIRECTORY}/{plot.stem}.png")
        files[f"{plot.stem}.png"] = rendered or render_figure(plot.draw_figure, "png")["png"]
    manifest = ReportManifest(directory)
    if records or (manifest.digests and manifest.is_complete):
        manifest.replace_files(files)
        move_outdated_files(directory, all_results)
    return frame, all_tables


def check_output_directory(directory: Path, expected: Iterable[str]) -> None:
    """Raise, before any long computation, if writing the outputs to `directory` would fail.

    That is so if a user's file has the name of an earlier output, or one of the names `expected`.
    """
    with create_lock(directory / "results.csv"):
        manifest = ReportManifest(directory)
        manifest.check_overwritable([*ALWAYS_WRITTEN, *manifest.digests, *expected])
        # Both raise if their file is damaged.
        ReportOptions.load(directory)
        _read_external_file(directory)


def publish_results(
    directory: Path, show: str | None = None, *, with_documents: bool = False
) -> pd.DataFrame:
    """Rebuild the CSV files and the page of `directory`, and return the rows of `results.csv`.

    `show` is the fingerprint of the test set whose tables are logged to the terminal. The report's
    other documents are written if `with_documents` is true, or if they already exist.
    """
    with create_lock(directory / "results.csv"):
        with_documents = with_documents or ReportManifest(directory).has_documents
        records = read_records([directory], skip_damaged=True)
        options = ReportOptions.load(directory)
        frame, all_tables = _write_outputs(records, directory, options, with_documents)
    for tables in (each for each in all_tables if each.leaderboard.data.fingerprint == show):
        text = render_terminal(tables.select_for_terminal(), tables.leaderboard.title)
        hint = format_hint(directory, [tables], with_documents)
        table_logger.info("\n%s\n\n%s", text, hint)
    return frame


def report(
    *directories: str | Path,
    out: str | Path | None = None,
    quote: Sequence[str | Path] = (),
    eps: Any = (),
    norm: str = "Linf",
    forget: str | Sequence[str] = (),
    thumbnails: bool | None = None,
    fail_under: float | str | None = None,
) -> pd.DataFrame:
    """Merge the records of `directories` into `out`, and write CSV, Markdown, LaTeX and HTML.

    `out` defaults to the first directory. `quote` names RobustBench `model_info` directories or
    CSV files. The robustness curves in `norm` are also evaluated at each of `eps`. Later commands
    keep applying both options, until `forget` names "eps" or "quote". `thumbnails=False` leaves
    the test images out of the report and the copied records, also later. Returns the rows of
    `results.csv`, or raises `GateFailed` if a row's worst case is below `fail_under` percent.
    """
    sources = [Path(directory).expanduser() for directory in directories]
    for source in sources:
        require_records(source)
    cleared = set(as_list(forget))
    for name in cleared - set(PERSISTENT_OPTIONS):
        raise build_unknown_name_error("option to forget", name, PERSISTENT_OPTIONS)
    norm, min_accuracy = parse_norm(norm), threshold.parse_threshold(fail_under)
    threats = frozenset((norm, parse_epsilon(norm, each)) for each in as_list(eps))
    paths = [Path(p).expanduser() for p in ([quote] if isinstance(quote, str | Path) else quote)]
    externals = {str(path.resolve()): read_external_results(path) for path in paths}
    destination = ensure_writable_directory(Path(out).expanduser() if out else sources[0])
    others = [source for source in sources if not source.samefile(destination)]

    with create_lock(destination / "results.csv"):
        stored = _load_merged_options(destination, others)
        options = ReportOptions(
            threats if "eps" in cleared else stored.threats | threats,
            externals if "quote" in cleared else stored.externals | externals,
            stored.thumbnails if thumbnails is None else bool(thumbnails),
        )
        # A damaged record in `others` raises, because `destination` would keep no trace of it.
        incoming = read_records(others)
        records, damages = scan_records([destination, *others])
        curve_norms = {r.job.norm for r in records if isinstance(r, MinimumNormRecord)}
        if threats and norm not in curve_norms:
            raise RobvibError(f"--eps reads a curve, and these records have none in {norm}")
        if min_accuracy is not None:
            remove_gate_files(destination, threshold.FILE_NAMES)
            threshold.require_budget(records)
        manifest = ReportManifest(destination)
        manifest.check_overwritable(manifest.digests.keys() & {*ALWAYS_WRITTEN, *DOCUMENT_NAMES})
        if incoming:
            remove_all_gate_files(destination)
        incoming_times = {record.created for record in incoming}
        for record in records if incoming else []:
            is_stripped = not options.thumbnails and record.created in incoming_times
            (drop_thumbnails(record) if is_stripped else record).save(destination)
        options.save(destination)
        records = flag_affected_records(records, damages)
        frame, all_tables = _write_outputs(records, destination, options, with_documents=True)
    datasets = {each.dataset for each in chain(*externals.values())}
    if unmatched := datasets - {tables.leaderboard.data.name.lower() for tables in all_tables}:
        names = ", ".join(sorted(unmatched))
        log.warning("--quote lists data sets that have no results here: %s", names)
    if damages:
        raise DamagedFile(f"{damages[0].message}; until then, the report flags its row")
    log.info("%s", format_hint(destination, all_tables[:1], has_documents=True))
    if min_accuracy is not None:
        rows = group_rows(
            [results for each in all_tables for results in each.leaderboard.accuracies]
        )
        threshold.raise_on_failure(
            threshold.check_threshold(rows, min_accuracy, destination), frame
        )
    return frame


def _load_merged_options(destination: Path, sources: list[Path]) -> ReportOptions:
    options = ReportOptions.load(destination)
    for source in sources:
        options = options.merge(ReportOptions.load(source))
        if externals := _read_external_file(source):
            path = str((source / EXTERNAL_RESULTS_FILE).resolve())
            options = options.merge(ReportOptions(externals={path: externals}))
    return options
