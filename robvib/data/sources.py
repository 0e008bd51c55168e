"""The files that the images of a split came from."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from robvib.data.listing import decode_file_name
from robvib.utils.files import hash_file


class SourceFiles:
    """The file of each image of a source. All `paths` are below `root`."""

    def __init__(self, paths: Sequence[Path], root: Path) -> None:
        self.paths, self.root = paths, root
        self._hashes: dict[int, str] = {}

    def list_names(self, indices: np.ndarray) -> list[str]:
        """The paths relative to `root`, with forward slashes."""
        paths = [self.paths[index] for index in indices.tolist()]
        # A user's own list of files may point outside the root, and no absolute path is stored.
        return [
            decode_file_name(path.relative_to(self.root).as_posix())
            if path.is_relative_to(self.root)
            else decode_file_name(path.name)
            for path in paths
        ]

    def list_hashes(self, indices: np.ndarray) -> list[str]:
        """A hash of each file's content. A file is read only once."""
        for index in indices.tolist():
            if index not in self._hashes:
                self._hashes[index] = hash_file(self.paths[index])
        return [self._hashes[index] for index in indices.tolist()]
