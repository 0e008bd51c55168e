"""The entry points of the child processes in the fault-tolerance tests."""

import contextlib
import io
import json
import os
import subprocess
import sys
from pathlib import Path

from robvib.cli import main


def run_on_growing_disk(arguments):
    """Rerun on a tmpfs that doubles until the run fits. Needs a private mount namespace."""
    Path("disk").mkdir()
    os.environ["ROBVIB_CACHE"] = "disk/cache"
    subprocess.run(["mount", "-t", "tmpfs", "none", "disk"], check=True)
    errors = []
    for exponent in range(2, 18):
        subprocess.run(["mount", "-o", f"remount,size={2**exponent}k", "disk"], check=True)
        try:
            with contextlib.redirect_stderr(io.StringIO()) as stderr:
                main([*arguments, "--out", "disk/results"])
        except SystemExit as exit_error:
            if not exit_error.code:
                break
            errors.append(stderr.getvalue().splitlines()[-1])
    temporary_files = [path.name for path in Path("disk").rglob("*.tmp")]
    return {
        "errors": errors,
        "temporary_files": temporary_files,
        "results_csv": Path("disk/results/results.csv").read_text(),
    }


if __name__ == "__main__":
    print(json.dumps(run_on_growing_disk(sys.argv[1:])))
