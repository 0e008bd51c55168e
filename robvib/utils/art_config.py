"""Prevents a race between processes that import ART for the first time."""

import json
import os
from contextlib import suppress
from pathlib import Path

from robvib.utils.errors import RobvibError
from robvib.utils.files import write_file


def create_art_config() -> None:
    """Write ART's default config.json atomically, if there is none. Call it before importing ART.

    ART 1.20 tests twice whether the file exists, and raises `NameError` if another process creates
    it in between. The directory and the content are those of `art/config.py`.
    """
    home = Path(os.path.expanduser("~"))  # noqa: PTH111 (`Path.home` raises without a home)
    directory = (home if os.access(home, os.W_OK) else Path("/tmp")) / ".art"
    # ART runs without the file if it cannot be written.
    with suppress(OSError, RobvibError):
        if not (path := directory / "config.json").exists():
            write_file(path, json.dumps({"ART_DATA_PATH": str(directory / "data")}, indent=4))
