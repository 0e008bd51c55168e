"""Writes a gate's verdict, and deletes it before the results that it describes change."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

from robvib.leaderboards.gates.documents import (
    Document,
    render_json,
    render_markdown,
    render_terminal,
)
from robvib.utils.files import create_lock
from robvib.utils.manifest import OutputManifest

table_logger = logging.getLogger("robvib.tables")
MANIFEST_NAME = ".robvib-gates.txt"


def _read_manifest(directory: Path) -> OutputManifest:
    return OutputManifest(directory, directory / MANIFEST_NAME)


def remove_gate_files(directory: Path, names: Sequence[str]) -> None:
    """Delete an earlier verdict, so that it cannot stand for a command that ends without one.

    Raises `RobvibError` if one of `names` is a user's file.
    """
    _read_manifest(directory).check_overwritable(names)
    for name in names:
        (directory / name).unlink(missing_ok=True)


def remove_all_gate_files(directory: Path) -> None:
    """Call this before adding records to `directory`. A file that the user edited is kept."""
    if (directory / MANIFEST_NAME).exists():
        with create_lock(directory / "gates"):
            manifest = _read_manifest(directory)
            manifest.delete_files(manifest.digests)


def publish_document(
    document: Document, directory: Path | None, pages: Mapping[str, str] = {}
) -> None:
    """Log `document`, and write its JSON, its Markdown and `pages` to `directory`, if given."""
    table_logger.info("\n%s", render_terminal(document))
    if directory is None:
        return
    stem = document.stem
    files = {f"{stem}.json": render_json(document), f"{stem}.md": render_markdown(document)}
    contents = {
        name: text.encode(errors="backslashreplace") for name, text in {**files, **pages}.items()
    }
    with create_lock(directory / "gates"):
        _read_manifest(directory).write_files(contents)
