"""The package in examples/plugin installs, and its entry points work."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd

from helpers.synthetic import get_value

ROOT = Path(__file__).parents[2]


def test_example_plugin_registers_defense_attack_metric_and_dataset():
    shutil.copytree(ROOT / "examples/plugin", "plugin")
    pip_arguments = [
        "install",
        "-q",
        "--no-index",
        "--no-build-isolation",
        "--target",
        "site",
        "./plugin",
    ]
    subprocess.run([sys.executable, "-m", "pip", *pip_arguments], check=True)
    command = "bench --defense label_smoothing --set smoothing=0.2 --epochs 4 --dataset digits8x8"
    command += " --attacks uniform_noise --eps 0.1 --metrics top2"
    environment = os.environ | {"PYTHONPATH": str(Path("site").resolve())}
    subprocess.run([sys.executable, "-m", "robvib", *command.split()], check=True, env=environment)
    results = pd.read_csv("results/results.csv")
    assert 70 < get_value(results, "uniform_noise") <= get_value(results, "clean")
    assert pd.read_csv("results/digits8x8_top2.csv")["Top 2"][0] > get_value(results, "clean")
