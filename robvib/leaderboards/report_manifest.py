"""The manifest of a report's generated files. No other file is overwritten or deleted."""

import logging
import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from robvib.utils.errors import RobvibError
from robvib.utils.files import hash_bytes, write_file
from robvib.utils.manifest import FIGURES_DIRECTORY, UNVERIFIED, OutputManifest

log = logging.getLogger("robvib")
PAGE_NAME = "report.html"
# Written by `report`, and then kept current by every command.
DOCUMENT_NAMES = ("report.md", "tables.tex", "report.tex", "report.bib")
BACKUP_PREFIX = "earlier-tables"
BACKUP_WARNING = (
    "%s is from an earlier release or damaged, so it cannot show which tables you edited; "
    "the old tables were moved to %s"
)


class ReportManifest(OutputManifest):
    """Files that are replaced together. An unverified one is moved away, and not overwritten."""

    def __init__(self, directory: Path, path: Path | None = None) -> None:
        super().__init__(directory, path or directory / "records" / "tables.txt")

    @property
    def has_documents(self) -> bool:
        """Whether any document or figure of an earlier report still exists."""
        figures = [name for name in self.digests if name.startswith(f"{FIGURES_DIRECTORY}/")]
        listed = [name for name in DOCUMENT_NAMES if name in self.digests or not self.is_complete]
        return any((self.directory / name).exists() for name in [*listed, *figures])

    def check_overwritable(self, names: Iterable[str]) -> None:
        if self.is_complete:
            verified = [name for name in names if UNVERIFIED not in self.digests.get(name, ())]
            super().check_overwritable(verified)

    def replace_files(self, files: Mapping[str, bytes]) -> None:
        """Write `files`, by relative path, and delete the previously generated files not in it."""
        new_digests = {name: {hash_bytes(content)} for name, content in files.items()}
        with_documents = set(DOCUMENT_NAMES) <= set(files)
        stale = set(self.digests) - set(files)
        figures = self.directory / FIGURES_DIRECTORY
        if with_documents and os.path.lexists(figures) and not figures.is_dir():
            raise RobvibError(f"{figures} is not a directory; move it, or pass another --out")
        for name, digests in new_digests.items():
            self.digests[name] |= digests
        self.check_overwritable(files)
        for name in [] if self.is_complete else files:
            if os.path.lexists(self.directory / name):
                self.digests[name].add(UNVERIFIED)
        # Save both digests first, so that every file stays tracked if the process is killed.
        self._save()
        unverified = []
        for name in sorted({*stale, *files}):
            if not self.is_unmodified(name):
                if UNVERIFIED in self.digests[name] and os.path.lexists(self.directory / name):
                    unverified.append(name)
            elif name in stale:
                (self.directory / name).unlink()
        if unverified:
            backup = self.move_files(unverified, self.directory / BACKUP_PREFIX)
            log.warning(BACKUP_WARNING, self.path, backup)
        for name, content in files.items():
            write_file(self.directory / name, content)
        for name in stale:
            del self.digests[name]
        self.digests |= new_digests
        self._save()
