"""Time one `robvib bench` command from an empty cache: its first estimate, its end and its memory.

python benchmarks/anytime.py --defense timm:resnet18.a1_in1k --dataset my_photos --n-test 50

All arguments go to `robvib bench`. Keep the machine idle.
"""

import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pandas as pd

from robvib.records.model_results import read_records
from robvib.utils.files import get_data_directory


def run_bench(arguments: list[str], directory: Path) -> None:
    """Print each estimate that the command logs, with the time at which it appears."""
    command = [sys.executable, "-m", "robvib", "bench", *arguments, "--out", directory]
    paths = {"ROBVIB_DATA": str(get_data_directory()), "ROBVIB_CACHE": str(directory / "cache")}
    start_time, other_lines = time.perf_counter(), []
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, env=os.environ | paths, text=True, **streams) as process:
        for line in process.stdout:
            if " left in " in line:
                print(f"{time.perf_counter() - start_time:6.0f} s  {line}", end="", flush=True)
            else:
                other_lines.append(line)
    if process.returncode:
        sys.exit("".join(other_lines[-5:]))
    # Linux reports kibibytes.
    gigabytes = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024 / 1e9
    print(f"{time.perf_counter() - start_time:6.0f} s  finished, with a peak of {gigabytes:.1f} GB")


def print_costs(directory: Path) -> None:
    rows = [
        {"model": record.model.label, "record": record.name, "seconds": record.seconds}
        | {
            f"{name} passes an image": count / record.data.n
            for name, count in record.passes.items()
        }
        for record in read_records([directory])
    ]
    print(pd.DataFrame(rows).groupby(["model", "record"]).sum().round(1).to_string())
    results = pd.read_csv(directory / "results.csv").query("attack in ('clean', 'audit', 'curve')")
    print(results[["method", "attack", "metric", "eps", "value"]].to_string(index=False))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        run_bench(sys.argv[1:], Path(name))
        print_costs(Path(name))
