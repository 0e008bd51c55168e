"""Default directories, content hashes, safe file names, atomic writes and file locks."""

import hashlib
import json
import os
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock
from platformdirs import user_cache_path

from robvib.utils.errors import RobvibError


def get_cache_directory() -> Path:
    return Path(os.environ.get("ROBVIB_CACHE") or user_cache_path("robvib")).expanduser()


def get_data_directory() -> Path:
    return Path(os.environ.get("ROBVIB_DATA") or get_cache_directory() / "data").expanduser()


def hash_values(*values: Any) -> str:
    """Return a 24-digit hexadecimal hash of JSON-serializable `values`."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:24]


def hash_bytes(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:24]


def hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:24]


def sanitize_file_name(text: str) -> str:
    """Reduce `text` to at most 60 characters that are safe in a file name."""
    return re.sub(r"[^\w.-]+", "_", text).lstrip(".-")[-60:] or "unnamed"


def ensure_writable_directory(path: Path) -> Path:
    """Create the directory and write a test file, so that an error precedes any long work."""
    test_file = path / f".{uuid.uuid4().hex}.tmp"
    try:
        path.mkdir(parents=True, exist_ok=True)
        test_file.touch()
        test_file.unlink()
    except OSError as error:
        raise RobvibError(f"cannot write to the directory {path}: {error.strerror}") from error
    return path


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` only once it is complete and on disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        yield temporary_path
        with temporary_path.open("rb+") as file:
            os.fsync(file.fileno())
        temporary_path.replace(path)
    except OSError as error:
        raise RobvibError(f"cannot write {path}: {error.strerror or error}") from error
    finally:
        temporary_path.unlink(missing_ok=True)


def write_file(path: Path, content: bytes | str) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(content.encode() if isinstance(content, str) else content)


def build_overwrite_error(paths: list[Path]) -> RobvibError:
    return RobvibError(
        f"robvib will not overwrite {', '.join(map(str, paths))}, which it did not write or which "
        f"was changed since; move or rename {'them' if paths[1:] else 'it'}, or choose another "
        "output path"
    )


def create_lock(path: Path) -> FileLock:
    """Return the lock for writing `path`. It is released if the process that holds it dies."""
    path.parent.mkdir(parents=True, exist_ok=True)
    return FileLock(path.with_name(f".{path.name}.lock"))
