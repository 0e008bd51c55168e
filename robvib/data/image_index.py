"""Finding the image file that a cell of a label table names."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from robvib.data.custom import SPLIT_NAMES
from robvib.data.listing import decode_file_name, has_image_suffix

PathKey = tuple[str, ...]


def normalize_integer(text: str) -> str | None:
    """`3` for `3`, `003`, `3.0`, `3,00` or `3.000e+00`; None if `text` is no whole number."""
    text = unicodedata.normalize("NFKC", text)
    if match := re.fullmatch(r"\+?0*([0-9]+)(?:[.,]0*)?", text):
        return match[1]
    if re.fullmatch(r"[0-9]([.,][0-9]+)?[eE]\+0?[0-9]", text):
        value = float(text.replace(",", "."))
        return str(int(value)) if value.is_integer() else None
    return None


def _split_path(text: str) -> PathKey:
    """macOS decomposes accented letters in file names, and Windows separates with backslashes."""
    text = unicodedata.normalize("NFC", decode_file_name(text))
    names = (" ".join(name.split()) for name in re.split(r"[/\\]", text))
    return tuple(name for name in names if name not in ("", ".", ".."))


def _make_key(names: PathKey) -> PathKey:
    """Spreadsheets reformat names that are numbers, and most file systems ignore letter case."""
    return tuple(normalize_integer(name) or name.casefold() for name in names)


class ImageIndex:
    """Image files under `root`, by each trailing part of their path, with or without suffix."""

    def __init__(self, root: Path, files: Iterable[Path]) -> None:
        self.root, self.files = root, list(files)
        self._files_by_key: dict[PathKey, list[Path]] = defaultdict(list)
        self._directory_names = set(SPLIT_NAMES)
        for file in self.files:
            directories = _make_key(_split_path("/".join(file.parts[len(root.parts) : -1])))
            self._directory_names.update(directories)
            for name in {_make_key(_split_path(text)) for text in (file.name, file.stem)}:
                for start in range(len(directories) + 1):
                    self._files_by_key[directories[start:] + name].append(file)

    def find_files(self, text: str) -> list[Path]:
        """The best matches. Leading directories that exist only on another machine are ignored."""
        names = _split_path(text)
        key = _make_key(names)
        for start in range(len(key)):
            if files := self._files_by_key.get(key[start:]):
                is_whole_path = any(self._get_depth(file) == len(key) - start for file in files)
                # `test/1.png` must not match `train/1.png`.
                if start and key[start - 1] in self._directory_names and not is_whole_path:
                    break
                return files if len(files) == 1 else _select_exact_matches(files, names[-1])
        return []

    def _get_depth(self, file: Path) -> int:
        return len(file.parts) - len(self.root.parts)


def _select_exact_matches(files: list[Path], name: str) -> list[Path]:
    files = [file for file in files if has_image_suffix(file.name)] or files
    return [file for file in files if name in (file.name, file.stem)] or files
