"""A result of user code is reused only while everything that the code read is unchanged."""

import os
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch
from safetensors.torch import save_file

import robvib
from helpers.synthetic import Wrapped, build_linear_model, get_value, save_synthetic_data
from robvib.training.trainer import Trainer
from robvib.utils.errors import DeadlineExceeded
from robvib.utils.registry import EVALUATORS

HEADER = """
import collections, ctypes, functools, glob, os, sqlite3, subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
import numpy as np, robvib, safetensors.torch, torch
"""
DEFENSE = """
class Shifted(robvib.LossDefense):
    class Settings(robvib.AdversarialRecipe):
        arch: str = "mlp"
        epochs: int = 3
        batch_size: int = 20

    def loss(self, net, batch):
        # Not in the first steps, which is all that a sample of the loss would see.
        shift = read_shift() if batch.elapsed > 0.2 else 0
        return torch.nn.functional.cross_entropy(net(batch.x), (batch.y + shift) % 4)
"""
# Code at import time, and the expression that gives the shift.
TRACKED_READERS = {
    "variable": ("", "os.getenv('SHIFT')"),
    "copied environment": ("", "dict(os.environ)['SHIFT']"),
    "file": ("", "Path('shift.txt').read_text()"),
    "file existence": ("", "Path('markers/shifted').exists()"),
    "directory listing": ("", "len(glob.glob('markers/*'))"),
    "numpy": ("", "np.loadtxt('shift.txt')"),
    "thread": ("", "ThreadPoolExecutor().submit(Path('shift.txt').read_text).result()"),
    "native reader of torch": ("", "torch.from_file('shift.txt', size=1, dtype=torch.uint8) - 48"),
    "memoized at import": ("read = functools.cache(lambda: os.getenv('SHIFT')); read()", "read()"),
    "memoized in a global": ("M = {}", "M.get(0) or M.setdefault(0, os.getenv('SHIFT'))"),
    "native container at import": ("Q = collections.deque(os.getenv('SHIFT'))", "Q[0]"),
    "dictionary key at import": ("D = {int(os.getenv('SHIFT')): None}", "min(D)"),
    "private attribute at import": ("class C: _shift = os.getenv('SHIFT')", "C._shift"),
    "keyword default": ("def get(*, shift=os.getenv('SHIFT')): return shift", "get()"),
    "local import": ("def get():\n import shift_config\n return shift_config.SHIFT", "get()"),
}
UNTRACKED_READERS = {
    "subprocess": ("", "subprocess.check_output(['cat', 'shift.txt'])"),
    "native library": ("", "safetensors.torch.load_file('shift.safetensors')['shift']"),
    "ctypes": ("C = ctypes.CDLL(None); C.getenv.restype = ctypes.c_char_p", "C.getenv(b'SHIFT')"),
    "file opened at import": ("F = open('shift.txt')", "F.seek(0) or F.read()"),
}


@pytest.fixture
def set_shift(monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.syspath_prepend(Path.cwd())

    def write_shift(shift):
        monkeypatch.setenv("SHIFT", str(shift))
        Path("shift.txt").write_text(str(shift))
        Path("shift_config.py").write_text(f"SHIFT = {shift}")
        sys.modules.pop("shift_config", None)
        save_file({"shift": torch.tensor(shift)}, "shift.safetensors")
        Path("markers").mkdir(exist_ok=True)
        if shift:
            Path("markers/shifted").touch()

    save_synthetic_data("blobs.npz", train=120)
    write_shift(0)
    return write_shift


@pytest.fixture
def trained_seeds(monkeypatch):
    seeds, run = [], Trainer.run
    monkeypatch.setattr(Trainer, "run", lambda *args: seeds.append(args[0].seed) or run(*args))
    return seeds


def write_module(setup, expression, body=DEFENSE):
    reader = f"def read_shift(): return int({expression})"
    Path("custom.py").write_text("\n".join([HEADER, setup, reader, body]))


def run_bench(**options):
    return robvib.bench("custom.py:Shifted", "blobs.npz", attacks="none", eps=0.05, **options)


@pytest.mark.filterwarnings("ignore::ResourceWarning")
@pytest.mark.parametrize("reader", TRACKED_READERS | UNTRACKED_READERS)
def test_training_is_repeated_unless_its_inputs_are_unchanged(reader, set_shift, trained_seeds):
    write_module(*(TRACKED_READERS | UNTRACKED_READERS)[reader])
    assert get_value(run_bench(), "clean") == get_value(run_bench(), "clean") > 60
    assert len(trained_seeds) == (1 if reader in TRACKED_READERS else 2)
    set_shift(1)
    assert get_value(run_bench(), "clean") < 40


def test_unread_inputs_and_log_files_cause_no_training(set_shift, trained_seeds, monkeypatch):
    write_module("def log():\n with open('log.txt', 'a') as f: f.write('step')", "log() or 0")
    for shift in (0, 1, 2):
        set_shift(shift)
        run_bench()
    assert trained_seeds == [0]


@pytest.mark.parametrize("reader", ["variable", "memoized in a global", "native library"])
def test_seeds_trained_on_outdated_inputs_are_excluded(reader, set_shift):
    write_module(*(TRACKED_READERS | UNTRACKED_READERS)[reader])
    assert run_bench(seeds=2).seed.tolist() == [0, 1]
    set_shift(1)
    assert run_bench().seed.tolist() == [0]
    results = run_bench(seeds=2)
    assert results.seed.tolist() == [0, 1] and results.value.max() < 40


def test_a_global_rng_invalidates_no_seed(set_shift, trained_seeds):
    write_module("G = np.random.default_rng(0)", "G.random()")
    assert run_bench(seeds=2).seed.tolist() == run_bench(seeds=2).seed.tolist() == trained_seeds


def test_an_interrupted_training_is_not_resumed_with_other_inputs(set_shift, monkeypatch):
    write_module(*TRACKED_READERS["variable"])
    with pytest.raises(DeadlineExceeded):
        run_bench(max_minutes=1e-9)
    assert list(Path().glob("cache/models/*.unfinished"))
    set_shift(1)
    resumed = run_bench()
    monkeypatch.setenv("ROBVIB_CACHE", "empty-cache")
    pd.testing.assert_frame_equal(resumed, run_bench(out="uninterrupted"))


def test_a_student_is_trained_again_when_its_teachers_inputs_change(set_shift):
    student = """
class Student(robvib.Defense):
    def prerequisites(self): return [Shifted(eps=0.05)]
    def train(self, module, trainer, task, given): module.load_state_dict(given[0].state_dict())
"""
    write_module(*TRACKED_READERS["file"], DEFENSE + student)
    accuracies = []
    for shift in (0, 1):
        set_shift(shift)
        results = robvib.bench("custom.py:Student", "blobs.npz", attacks="none", arch="mlp")
        accuracies.append(get_value(results, "clean"))
    assert accuracies[0] > 60 and accuracies[1] < 40


def test_a_built_in_defense_is_retrained_when_its_references_inputs_change(
    set_shift, trained_seeds
):
    reference = Wrapped(
        build_linear_model(), after=lambda logits: logits.roll(int(os.environ["SHIFT"]), 1)
    )
    accuracies = []
    for shift in (0, 0, 1):
        set_shift(shift)
        student = robvib.BaselineRef(reference=reference, arch="mlp", epochs=10, batch_size=20)
        accuracies.append(get_value(robvib.bench(student, "blobs.npz", attacks="none"), "clean"))
    assert accuracies[0] == accuracies[1] > 60 > 40 > accuracies[2] and len(trained_seeds) == 2


PLUG_INS = """
from robvib.evaluators.base import Evaluator, Measurement
from robvib.records import Figure

def log_call():
    with open('calls.txt', 'a') as file: file.write('call ')

def attack(model, x, y, eps):
    log_call()
    x = x.clone().requires_grad_()
    (gradient,) = torch.autograd.grad(torch.nn.functional.cross_entropy(model(x), y), x)
    return (x + eps * gradient.sign() * (len(x) > 50) * read_shift()).clamp(0, 1)

class Metric(Evaluator):
    name = "shift"
    def measure(self, context):
        log_call()
        return Measurement([Figure("shift", (len(context.test) > 50) * read_shift())])
"""


@pytest.mark.parametrize("reader", ["variable", "file", "subprocess"])
def test_attacks_and_metrics_are_recomputed_when_their_inputs_change(
    reader, set_shift, monkeypatch
):
    write_module(*(TRACKED_READERS | UNTRACKED_READERS)[reader], PLUG_INS)
    monkeypatch.delitem(sys.modules, "custom", raising=False)
    monkeypatch.setitem(EVALUATORS.locations, "shift", "custom:Metric")
    for shift, expected in ((0, 100), (0, 100), (1, 0)):
        set_shift(shift)
        options = {"attacks": "custom.py:attack", "metrics": "shift", "eps": 0.2}
        results = robvib.bench(build_linear_model(), "blobs.npz", **options)
        assert (get_value(results, "worst"), get_value(results, "clean", "shift")) == (
            expected,
            shift,
        )
    assert Path("calls.txt").read_text().count("call") == (4 if reader in TRACKED_READERS else 6)
