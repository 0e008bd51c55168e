"""Tracks the files that robvib wrote to a directory, so that it overwrites no others."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from itertools import count
from pathlib import Path

from robvib.utils.files import build_overwrite_error, hash_bytes, hash_file, write_file

FIGURES_DIRECTORY = "figures"
# Replaces the digest of a file whose original content is unknown.
UNVERIFIED = "unverified"
_LINE_PATTERN = re.compile(rf"(?:([0-9a-f]{{24}}|{UNVERIFIED}) )?(.+)")


def _add_checksum(lines: str) -> str:
    return f"{hash_bytes(lines.encode())} seal\n{lines}"


class OutputManifest:
    """A text file with a digest and a name for each output. Hold a lock while changing it."""

    def __init__(self, directory: Path, path: Path) -> None:
        self.directory, self.path = directory, path
        text = path.read_text("utf-8", "replace") if path.exists() else _add_checksum("")
        lines = text.partition("\n")[2]
        # False for a damaged manifest, and for release 0.1.0's, which has only table names.
        self.is_complete = text == _add_checksum(lines)
        self.digests: dict[str, set[str]] = defaultdict(set)
        for digest, name in _LINE_PATTERN.findall(lines if self.is_complete else text):
            # Prevents path traversal: `figures/` is the only permitted subdirectory.
            prefix = f"{FIGURES_DIRECTORY}/" if name.startswith(f"{FIGURES_DIRECTORY}/") else ""
            self.digests[prefix + Path(name).name].add(digest or UNVERIFIED)

    def is_unmodified(self, name: str) -> bool:
        """Return whether the file exists and has the content that robvib wrote."""
        path = self.directory / name
        return name in self.digests and path.is_file() and hash_file(path) in self.digests[name]

    def check_overwritable(self, names: Iterable[str]) -> None:
        """Raise `RobvibError` if any of `names` exists and is untracked or modified."""
        existing = [name for name in sorted(set(names)) if os.path.lexists(self.directory / name)]
        if paths := [self.directory / name for name in existing if not self.is_unmodified(name)]:
            raise build_overwrite_error(paths)

    def write_file(self, name: str, content: bytes) -> None:
        """Write one file, unless that would overwrite a user's."""
        self.write_files({name: content})

    def write_files(self, contents: Mapping[str, bytes]) -> None:
        """Write each file by its name, unless any of them would overwrite a user's."""
        new_digests = {name: {hash_bytes(content)} for name, content in contents.items()}
        for name, digests in new_digests.items():
            self.digests[name] |= digests
        self.check_overwritable(contents)
        # Saving both digests first keeps the files tracked if the process is killed.
        self._save()
        for name, content in contents.items():
            write_file(self.directory / name, content)
        self.digests |= new_digests
        self._save()

    def delete_files(self, names: Iterable[str]) -> None:
        """Delete those of `names` that are unmodified, and stop tracking all of them."""
        for name in list(names):
            if self.is_unmodified(name):
                (self.directory / name).unlink()
            del self.digests[name]
        self._save()

    def move_files(self, names: Iterable[str], prefix: Path) -> Path:
        """Move `names` to the first unused directory `<prefix>-<number>`, and return it."""
        candidates = (Path(f"{prefix}-{number}") for number in count(1))
        destination = next(path for path in candidates if not os.path.lexists(path))
        destination.mkdir()
        for name in names:
            (destination / name).parent.mkdir(exist_ok=True)
            (self.directory / name).rename(destination / name)
        return destination

    def _save(self) -> None:
        pairs = sorted((name, each) for name, digests in self.digests.items() for each in digests)
        lines = "".join(f"{digest} {name}\n" for name, digest in pairs)
        write_file(self.path, _add_checksum(lines))
