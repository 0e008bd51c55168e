"""The commands run end to end, and each invalid input gives a one-line error."""

import re
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

import robvib
from helpers.synthetic import get_flags, get_value, save_synthetic_data
from robvib.utils.registry import DEFENSES

FACTORIES_SOURCE = """
import torch
from torch import nn

def rgb_net():
    return nn.Sequential(nn.Conv2d(3, 4, 8), nn.Flatten())

def nan_net():
    net = nn.Sequential(nn.Flatten(), nn.Linear(64, 4))
    net[1].bias.data[0] = torch.nan
    return net

def two_class_net():
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 2))

def feature_map_net():
    return nn.Conv2d(1, 4, 3)

def return_string():
    return "a model"

def raise_error():
    raise KeyError("conv1")
"""


def assert_quickstart_results(run, options, min_accuracy):
    exit_code, stdout, stderr = run(f"bench --defense ref_vib_m --attacks fgsm,pgd {options}")
    assert (
        exit_code == 0
        and "--dataset mnist" in stderr
        and "VIB-M(REF)" in stdout
        and "weak attacks" in stdout
    )
    results = pd.read_csv("results/results.csv").fillna({"flags": ""})
    assert ",".join(results).startswith(
        "defense,dataset,seed,metric,attack,norm,eps,n,value,ci_low,ci_high,flags"
    )
    assert get_value(results, "clean") >= min_accuracy and get_value(results, "pgd", eps=0.3) < 5
    assert "weakly_evaluated" in get_flags(results, "worst")
    assert ((results.ci_low <= results.value) & (results.value <= results.ci_high)).all()
    header, row = Path("results/mnist5k_pgd.csv").read_text().splitlines()
    assert header == "Method,Clean,eps=0.05,eps=0.1,eps=0.15,eps=0.2,eps=0.25,eps=0.3"
    assert re.fullmatch(r"VIB-M\(REF\)(,\d+\.\d\d){7}", row)
    assert pd.read_csv("results/mnist5k_leaderboard.csv").Rank.isna().all()


def test_shortened_quickstart_command_writes_expected_tables(run):
    assert_quickstart_results(run, "--epochs 2 --n-test 50", min_accuracy=85)


def test_quickstart_command_writes_expected_tables(run):
    assert_quickstart_results(run, "", min_accuracy=95)


@pytest.mark.parametrize(
    "arguments, message",
    [
        ("--defense ref_vib", "did you mean 'ref_vib_"),
        ("--defense baseline --attacks pdg", "did you mean 'pgd'"),
        ("--defense baseline --dataset cifar-10", "did you mean 'cifar10'"),
        ("--defense baseline --dataset missing.npz", "no file or directory"),
        ("--defense baseline --metrics calibrate", "did you mean 'calibration'"),
        ("--defense baseline --arch resnet", "did you mean 'resnet18'"),
        ("--defense baseline --eps 8", "try 8/255"),
        ("--defense baseline --eps -1", "negative"),
        ("--defense baseline --eps abc", "not a number"),
        ("--defense baseline --eps nan", "not a number"),
        ("--defense baseline --eps 1/0", "not a number"),
        ("--defense baseline --norm L0", "unknown norm"),
        ("--defense baseline --norm L1 --attacks pgd", "pgd does not support L1"),
        ("--defense trades --norm L1", "does not support L1"),
        ("--defense baseline --n-test 0", "must be positive"),
        ("--defense baseline --seeds 20270102", "counts the seeds, up to 1,000"),
        ("--defense baseline --norm L2 --l2-eps 1", "with --norm L2, use --eps"),
        ("--defense baseline --n-test many", "not a valid integer"),
        ("--defense baseline --epochs 0", "epochs=0"),
        ("--defense baseline --device tpu", "unknown device"),
        ("--defense baseline --device cuda:99", "no device"),
        ("--defense baseline --out models.py/results", "cannot write"),
        ("--defense baseline --set beta=1", "unknown setting 'beta'"),
        ("--defense vib_m --set beta=0 --set beta=2", "beta is given twice, as 0 and 2"),
        ("--defense baseline --epochs 2 --set epochs=3", "disagree"),
        ("--defense baseline --set lr", "NAME=VALUE"),
        ("--defense baseline --set pgd.step=3", "did you mean 'steps'"),
        ("--defense baseline --set cw.steps=3", "this run has no cw"),
        ("--defense baseline,baseline", "two models are called"),
        ("--defense baseline,pgd_at --set eps=8", "try 8.0/255"),
        ("--defense baseline,stf_bnn --set layer=9", "no layer 9"),
        ("--defense baseline --dataset blobs.npz --attacks audit", "--eps"),
        ("--defense baseline --atacks pgd", "--attacks"),
        ("--defense models.py:rgb_net", "needs --dataset"),
        ("--defense models.py", "file.py:factory"),
        ("--defense missing.py:net --dataset mnist5k", "no file missing.py"),
        *(
            (f"--defense baseline,models.py:{name} --dataset blobs.npz --eps 0.1", message)
            for name, message in {
                "rgb_nett": "did you mean 'rgb_net'",
                "rgb_net": "shape 1 x 8 x 8",
                "nan_net": "NaN",
                "two_class_net": "2 outputs",
                "feature_map_net": "one logit for each class",
                "return_string": "gives a str",
                "raise_error": "KeyError",
            }.items()
        ),
    ],
)
def test_invalid_input_gives_one_line_error_before_training(
    arguments, message, run, synthetic_file
):
    Path("models.py").write_text(FACTORIES_SOURCE)
    exit_code, stdout, stderr = run(f"bench {arguments}")
    assert exit_code and not stdout and len(stderr.splitlines()) == 1 and message in stderr
    assert not list(Path().glob("cache/models/*")) and not Path("results/results.csv").exists()


def test_help_and_reports_do_not_import_torch():
    program = "import sys, robvib.cli, robvib.leaderboards.renderers.documents"
    program += ", robvib.leaderboards.publish"
    subprocess.run(
        [sys.executable, "-c", f"{program}; assert 'torch' not in sys.modules"], check=True
    )


def test_list_shows_components_and_settings(run):
    assert all(name in run("list")[1] for name in ("audit", "mnist5k", "ref_vib_m_pgd", "vgg19"))
    assert all("epochs=" in run("list", name)[1] for name in DEFENSES.built_in)
    assert "steps=40" in run("list pgd")[1]


def test_checkpoint_gives_same_results_as_its_defense(run, synthetic_file):
    shared_options = "--dataset blobs.npz --epochs 2"
    exit_code, stdout, _ = run(f"train --defense vib_m --set beta=0.01 {shared_options}")
    path = stdout.strip()
    assert exit_code == 0 and robvib.Defense.load(path).settings.beta == 0.01
    assert run(f"check --dataset blobs.npz --defense {path}")[:2] == (
        0,
        f"{path}: no problems found\n",
    )
    command = (
        f"bench --defense vib_m,{path} --set beta=0.01 {shared_options} --eps 0.05 --attacks fgsm"
    )
    assert run(command, "--metrics", "membership")[0] == 0
    results = pd.read_csv("results/results.csv")
    first, second = (rows.value.dropna().tolist() for _, rows in results.groupby("defense"))
    assert first == second and len(first) > 10


def test_comma_in_path_is_not_separator(run):
    for directory in ("a, b", "baseline,vib_m"):
        Path(directory).mkdir()
    Path("a, b/nets,2.py").write_text("from helpers.synthetic import build_linear_model as linear")
    factory, data = "a, b/nets,2.py:linear", "a, b/x,y.npz"
    save_synthetic_data(data)
    command = "bench --attacks none --epochs 1 --dataset"
    assert run(command, data, "--defense", f"baseline,{factory}", "--defense", "vib_m")[0] == 0
    assert set(pd.read_csv("results/results.csv").defense) == {"baseline", factory, "vib_m"}
    assert len(robvib.bench("baseline,vib_m", data, attacks="none", epochs=1)) == 2
    options = {"dataset": f"{data},mnist5k", "eps": 0.1, "seeds": 1, "dry_run": True}
    assert len(robvib.reproduce("ref-vib-mnist", defense=f"{factory},baseline", **options)) == 4
