"""Time and peak memory of every command, at a usual size and at ten times that size.

Each runs in a new process with an empty cache, and then again. Run it on an idle Linux machine.
Names select cases: python benchmarks/scale.py seeds rows
"""

import os
import re
import shlex
import subprocess
import sys
import time
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory

import click
import torch
from inputs import write_images, write_models, write_npz, write_quoted_csv, write_records

MLP = "--arch mlp --epochs 1"
TRAIN = f"train --defense ref_vib_m {MLP}"
STABILITY = "stability --epochs 1"
STUDY = f"reproduce ref-vib-mnist --eps 0.03 --attacks fgsm --defense baseline,vib_m {MLP}"
LOAD_CODE = "import numpy, robvib; d = numpy.load('digits.npz'); x, y = d['x_test'], d['y_test']"
AUDIT_CODE = (
    "import inputs, safetensors.torch as s; m = inputs.build_model(); "
    "s.load_model(m, '0.safetensors'); robvib.audit(m, x, y, 0.03)"
)
PREDICT_CODE = "robvib.VIBR(arch='mlp', epochs=1).fit(x[:500], y[:500]).predict(x)"


def build_cli_args(line: str) -> list[str]:
    return ["-m", "robvib", *shlex.split(line)]


def build_python_args(code: str, *_inputs: str) -> list[str]:
    return ["-c", f"{LOAD_CODE}; {code}"]


def build_bench_args(attack_options: str, data: str, count: int = 1) -> list[str]:
    return build_cli_args(
        f"bench {write_models(count)} {data} --eps 0.03 --attacks {attack_options}"
    )


# The base size, and a function from a size to the process's arguments.
CASES = {
    "list": (0, lambda n: build_cli_args("list")),
    "check": (10_000, lambda n: build_cli_args(f"check {write_models(1)} {write_npz(n)}")),
    "images": (10_000, lambda n: build_bench_args("fgsm --metrics calibration", write_npz(n))),
    "pgd": (1000, lambda n: build_bench_args("pgd", write_npz(n))),
    "files": (1000, lambda n: build_bench_args("fgsm", write_images(n))),
    "models": (5, lambda n: build_bench_args("fgsm", write_npz(1000), n)),
    "seeds": (3, lambda n: build_cli_args(f"{STUDY} {write_npz(200, 500)} --seeds {n}")),
    "train": (3000, lambda n: build_cli_args(f"{TRAIN} {write_npz(10, n)}")),
    "stability": (1, lambda n: build_cli_args(f"{STABILITY} {write_npz(200, 500)} --seeds {n}")),
    "rows": (50, lambda n: build_cli_args(f"report {write_records(n)}")),
    "quotes": (2000, lambda n: build_cli_args(f"report {write_records(5)} {write_quoted_csv(n)}")),
    "audit()": (1000, lambda n: build_python_args(AUDIT_CODE, write_npz(n), write_models(1))),
    "predict()": (5000, lambda n: build_python_args(PREDICT_CODE, write_npz(n))),
}


def read_private_kib(pid: int) -> int:
    """Excludes file-backed pages, which the kernel can reclaim at any time."""
    match = re.search(r"RssAnon:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(match[1]) if match else 0


def measure_process(arguments: list[str]) -> str:
    environment = os.environ | {"ROBVIB_CACHE": "cache", "PYTHONPATH": str(Path(__file__).parent)}
    start_time, peak_kib = time.perf_counter(), 0
    with Path("log").open("w") as log:
        command = [sys.executable, *arguments]
        process = subprocess.Popen(command, env=environment, stdout=log, stderr=log)
        while process.poll() is None:
            peak_kib = max(peak_kib, read_private_kib(process.pid))
            time.sleep(0.02)
    if process.returncode:
        sys.exit(Path("log").read_text())
    return f"{time.perf_counter() - start_time:5.1f} s {peak_kib / 1024:5.0f} MiB"


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice(list(CASES)))
def main(names: tuple[str, ...]) -> None:
    for name in names or CASES:
        base_size, build_arguments = CASES[name]
        for size in sorted({base_size, 10 * base_size}):
            with TemporaryDirectory() as directory, chdir(directory):
                os.environ["ROBVIB_CACHE"] = "cache of the inputs"
                torch.manual_seed(0)
                arguments = build_arguments(size)
                cold, cached = measure_process(arguments), measure_process(arguments)
                click.echo(f"{name:<10}{size:>8,} {cold} | again {cached}")


if __name__ == "__main__":
    main()
