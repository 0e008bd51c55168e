"""The entries of an image directory, without those that operating systems and tools add."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from PIL import Image

# Thumbnail, recycle and cache directories of macOS, Windows, Linux, Python and NAS systems.
SYSTEM_ENTRY = re.compile(
    r"\..*|__MAC.*|__pycache__|@eaDir|@tmp|@Recycle|@Recently-Snapshot|#recycle|#snapshot"
    r"|\$RECYCLE\.BIN|System Volume Information|lost\+found|Icon\r|Thumbs\.db|desktop\.ini"
    r"|.*Zone\.Identifier",
    re.IGNORECASE,
)
# Notes, annotations, code and weights that people keep beside their images.
IGNORED_SUFFIXES = {
    *(".db", ".ini", ".lnk", ".log", ".md", ".txt", ".html", ".json", ".jsonl", ".xml", ".xmp"),
    *(".csv", ".tsv", ".xls", ".xlsx", ".ods", ".toml", ".yaml", ".yml"),
    *(".py", ".pyc", ".ipynb", ".sh", ".pt", ".pth", ".ckpt", ".safetensors"),
}
# Python represents each byte of a file name that is not UTF-8 as a lone surrogate.
_SURROGATE_TO_CP1252 = {
    0xDC00 + byte: bytes([byte]).decode("cp1252", "backslashreplace") for byte in range(128, 256)
}


def decode_file_name(name: str) -> str:
    """`name` as text that can be written to a file. Bytes that are not UTF-8 count as Latin-1."""
    return name.translate(_SURROGATE_TO_CP1252)


def has_image_suffix(name: str) -> bool:
    return name[name.rfind(".") :].lower() in Image.registered_extensions()


def _scan_entries(directory: Path) -> Iterator[Path]:
    with os.scandir(directory) as entries:
        for entry in entries:
            path = directory / entry.name
            if not (SYSTEM_ENTRY.fullmatch(entry.name) or (entry.is_dir() and _has_records(path))):
                yield path


def list_entries(directory: Path) -> list[Path]:
    return sorted(_scan_entries(directory))


def list_subdirectories(directory: Path) -> list[Path]:
    return [entry for entry in list_entries(directory) if entry.is_dir()]


def iterate_image_files(directory: Path) -> Iterator[Path]:
    """Recursive. A file of unknown type is included, so that a failure to decode it is reported."""
    for entry in list_entries(directory):
        if entry.is_dir():
            yield from iterate_image_files(entry)
        elif entry.suffix.lower() not in IGNORED_SUFFIXES:
            yield entry


def contains_images(directory: Path) -> bool:
    """Stops at the first image, so that opening a large training set does not list all of it."""
    return any(
        contains_images(entry) if entry.is_dir() else entry.suffix.lower() not in IGNORED_SUFFIXES
        for entry in _scan_entries(directory)
    )


def _has_records(directory: Path) -> bool:
    """robvib's own output directory contains plots, which would pass for images."""
    return any((directory / "records").glob("*.npz"))
