"""Time a robvib feature against its peer, on the same images and machine. Keep the machine idle.

python benchmarks/compare.py pgd --model nets.py:small --dataset mnist --sizes 100,1000
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import click
from sides import Measurement

import robvib
from integrations import TOOLKITS
from robvib.data.dataset import ThreatDefaults
from robvib.utils.files import get_data_directory
from robvib.utils.runtime import Runtime, select_device

# Each feature's peers; the first is the default.
PEERS_BY_FEATURE = {
    "fgsm": ["fgsm"],
    "fgsm_sweep": ["fgsm_sweep"],
    "pgd": ["pgd", "bare_passes"],
    "autoattack": ["autoattack"],
    "audit": ["autoattack", "apgd"],
    "integration": ["autoattack", "apgd", "direct"],
    "curve": ["fmn", "ddn"],
    "training": ["training"],
    "draws": ["draws"],
}


def run_side(side: str, case: dict, sizes: list[int]) -> list[Measurement]:
    """Return one measurement for each size. `side` is "python" (robvib) or "peer"."""
    script, arguments = Path(__file__).with_name("sides.py"), json.dumps([side, case, sizes])
    command = [sys.executable, script, arguments]
    process = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True)
    return [Measurement(*row) for row in json.loads(process.stdout.splitlines()[-1])]


def time_command_line(case: dict, size: int) -> float:
    """Return the seconds of a whole process, with imports and tables, from an empty cache."""
    with tempfile.TemporaryDirectory() as directory:
        command = [sys.executable, "-m", "robvib", "bench", "--defense", case["model"]]
        is_sweep = case["feature"] == "fgsm_sweep"
        for option in ("dataset", "norm", "device", *["eps"] * (not is_sweep)):
            command += [f"--{option}", str(case[option])]
        command += ["--attacks", case["feature"].removesuffix("_sweep")]
        command += ["--n-test", str(size), "--out", directory]
        start_time = time.perf_counter()
        environment = os.environ | {"ROBVIB_CACHE": directory}
        subprocess.run(command, check=True, capture_output=True, env=environment)
        return time.perf_counter() - start_time


def format_passes(passes: list[float] | None) -> str:
    return " and {:.0f} forward, {:.0f} backward passes an image".format(*passes) if passes else ""


def parse_sizes(text: str) -> list[int]:
    return [int(size) for size in text.split(",")]


@click.command(help=__doc__)
@click.argument("feature", type=click.Choice(list(PEERS_BY_FEATURE)))
@click.option("--model", default="", help="A factory or a checkpoint; training needs none.")
@click.option("--dataset", default="mnist")
@click.option("--norm", type=click.Choice(["Linf", "L2", "L1"]), default="Linf")
@click.option("--eps", type=float, help="Default: the standard eps; your own data needs one.")
@click.option("--sizes", default="100,1000", help="Test images; for training, training images.")
@click.option("--peer-limit", type=int, help="The most images for a slow peer; its time is scaled.")
@click.option("--peer", type=click.Choice(["fmn", "ddn", "apgd", "bare_passes", "direct"]))
@click.option(
    "--toolkit", type=click.Choice(TOOLKITS), default=TOOLKITS[0], help="For integration."
)
@click.option(
    "--call-size", type=int, help="For integration: the images in one call. Default: all."
)
@click.option("--effort", default=1, help="For audit and curve.")
@click.option("--epochs", default=2, help="For training.")
@click.option("--cli/--no-cli", default=True, help="Time the command line too.")
@click.option("--device")
def main(
    feature,
    model,
    dataset,
    norm,
    eps,
    sizes,
    peer_limit,
    peer,
    effort,
    epochs,
    cli,
    device,
    **integration,
) -> None:
    os.environ["ROBVIB_DATA"] = str(get_data_directory())
    data, device = robvib.load_dataset(dataset), select_device(device)
    case = {"feature": feature, "model": model, "dataset": dataset, "norm": norm}
    if not (data.threat_defaults or eps):
        raise click.UsageError(f"{dataset} has no standard eps, so give --eps")
    defaults = data.threat_defaults or ThreatDefaults({norm: eps}, {norm: (eps,)}, eps / 16)
    case |= {"eps": eps or defaults.standard[norm], "pgd_step": defaults.pgd_step}
    case |= {"classes": data.classes, "epochs": epochs, "device": str(device)}
    case |= {"peer": peer or PEERS_BY_FEATURE[feature][0], "effort": effort}
    case |= {"sweep": defaults.sweep[norm]} | integration
    robvib_results = run_side("python", case, parse_sizes(sizes))
    peer_sizes = [min(size, peer_limit or size) for size in parse_sizes(sizes)]
    distinct_sizes = sorted(set(peer_sizes))
    peer_results = dict(zip(distinct_sizes, run_side("peer", case, distinct_sizes), strict=True))

    click.echo(f"{feature}, {model or 'pgd_at'}, {dataset}, {norm} {case['eps']:.4g}")
    click.echo(f"on {Runtime(device).hardware}")
    rows = zip(parse_sizes(sizes), peer_sizes, robvib_results, strict=True)
    unit = "" if feature == "curve" else "%"
    for size, peer_size, result in rows:
        baseline = peer_results[peer_size]
        # Attacks work on the correctly classified images, so that is what time scales with.
        scale = result.correct_count / baseline.correct_count if size != peer_size else 1
        scaled_seconds = baseline.warm_seconds * scale
        batches = f", in batches of {baseline.batch_size}" if baseline.batch_size else ""
        line = (
            f"{case['peer']} on {peer_size}: {baseline.metric_value:.4g}{unit} "
            f"in {baseline.warm_seconds:.2f} s{format_passes(baseline.passes)}{batches}"
            f" | robvib on {size}: {result.metric_value:.4g}{unit} in {result.warm_seconds:.2f} s"
            f"{format_passes(result.passes)}, {scaled_seconds / result.warm_seconds:.1f}x "
            f"(first call {result.first_seconds:.2f} s, "
            f"{scaled_seconds / result.first_seconds:.1f}x)"
        )
        if cli and feature not in ("training", "draws", "integration"):
            line += f" | command line {time_command_line(case, size):.1f} s"
        click.echo(line)


if __name__ == "__main__":
    main()
