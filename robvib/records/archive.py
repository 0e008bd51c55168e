"""The file format of records and cached results: a JSON header and arrays in one `.npz` file."""

import glob
import io
import json
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from robvib.utils.errors import RobvibError, format_error
from robvib.utils.files import write_file

FORMAT_VERSION = 3
Arrays = dict[str, np.ndarray]
StoredPath = Path | zipfile.Path
PACKED_RECORDS = "records.zip"


class DamagedFile(RobvibError):
    """A stored file cannot be parsed, or its content is invalid."""


def write_arrays(path: Path, header: dict[str, Any], arrays: Arrays) -> None:
    """Write `header`, whose `format` defaults to `FORMAT_VERSION`, and `arrays` atomically."""
    text = json.dumps({"format": FORMAT_VERSION, **header}).encode()
    buffer = io.BytesIO()
    np.savez_compressed(buffer, allow_pickle=False, header=np.frombuffer(text, np.uint8), **arrays)
    write_file(path, buffer.getvalue())


def iter_record_files(directory: Path, prefix: str = "") -> Iterator[StoredPath]:
    """Yield the record files whose names start with `prefix`, from `records/` and `records.zip`."""
    pattern = f"{glob.escape(prefix) or '[!.]'}*.npz"
    yield from sorted(directory.glob(f"records/{pattern}"))
    if (packed := directory / PACKED_RECORDS).exists():
        try:
            archive = zipfile.ZipFile(packed)
        except (zipfile.BadZipFile, NotImplementedError, ValueError) as error:
            raise DamagedFile(f"{packed} is damaged ({format_error(error)})") from error
        with archive:
            names = [name for name in archive.namelist() if Path(name).match(pattern)]
            yield from (zipfile.Path(archive, name) for name in sorted(names))
            _check_central_directory(archive, packed)


def require_records(directory: Path) -> None:
    if not (directory / PACKED_RECORDS).exists() and not any(iter_record_files(directory)):
        raise RobvibError(f"{directory} has no records; pass an output directory of robvib bench")


def _check_central_directory(archive: zipfile.ZipFile, path: Path) -> None:
    """A damaged name or length in the central directory would hide records without an error."""
    try:
        for member in archive.infolist():
            # Opening a member compares its name with the one that precedes its data.
            if not member.filename.endswith(".npz"):
                archive.open(member).close()
    except (zipfile.BadZipFile, NotImplementedError, RuntimeError, ValueError) as error:
        raise DamagedFile(f"{path} is damaged ({format_error(error)})") from error
    with path.open("rb") as file:
        file.seek(-len(archive.comment) - 12, io.SEEK_END)
        # The count saturates in an archive of 65,535 members or more.
        if int.from_bytes(file.read(2), "little") != min(len(archive.infolist()), 0xFFFF):
            raise DamagedFile(f"{path} is damaged (some of its members are missing)")


def read_arrays(path: StoredPath) -> tuple[dict[str, Any], Arrays]:
    """Return the header and the arrays that `write_arrays` wrote, or raise `DamagedFile`."""
    return read_versioned_arrays(path)[1:]


def read_versioned_arrays(path: StoredPath) -> tuple[int, dict[str, Any], Arrays]:
    """Return the format version, followed by the result of `read_arrays`."""
    try:
        content = path.read_bytes()
        arrays = dict(np.load(io.BytesIO(content), allow_pickle=False))
        # zipfile skips entries behind a damaged one, and ignores the count that ends the file.
        if len(arrays) != int.from_bytes(content[-12:-10], "little"):
            raise ValueError("some of its arrays are missing")
        header = json.loads(arrays.pop("header").tobytes())
        version = int(header.pop("format"))
    except Exception as error:  # zipfile, zlib and NumPy each have several error types.
        raise DamagedFile(f"{path} is damaged ({format_error(error)})") from error
    if version > FORMAT_VERSION:
        raise RobvibError(
            f"{path} has record format {version}, and this robvib reads up to {FORMAT_VERSION}; "
            "upgrade robvib"
        )
    return version, header, arrays
