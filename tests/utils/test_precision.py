"""`use_strict_float32` with PyTorch's legacy and current TF32 switches."""

import json
import subprocess
import sys

import torch

import robvib
from helpers.synthetic import Wrapped, build_linear_model, make_synthetic_tensors

# The switches belong to the process, and their initial state cannot be set again: hence the forks.
PROGRAM = """
import json, os, sys, torch
from contextlib import nullcontext
from torch import backends
from torch.backends import cuda, cudnn, mkldnn
from robvib.utils.precision import use_strict_float32

CURRENT = (cudnn.conv, cudnn.rnn, cuda.matmul, mkldnn.conv, mkldnn.matmul)
LEGACY = ("cudnn.allow_tf32", "cuda.matmul.allow_tf32", "torch.get_float32_matmul_precision()")

def read_legacy(switch):
    try:
        return eval(switch)
    except RuntimeError:
        return "mixed"

def read_switches():
    current = [switch.fp32_precision for switch in (*CURRENT, cudnn, backends)]
    return current + [*map(read_legacy, LEGACY)]

def run_model():
    with cudnn.flags(enabled=True):
        inside = read_switches()[:5]
    with use_strict_float32():
        pass
    observed = inside + read_switches()
    cudnn.allow_tf32 = cuda.matmul.allow_tf32 = True
    return observed

for setup in sys.argv[1:]:
    for strict in (False, True):
        if not os.fork():
            exec(setup)
            with use_strict_float32() if strict else nullcontext():
                inside = run_model() if strict else None
            after = read_switches()
            for later in ("ieee", "tf32"):
                backends.fp32_precision = later
                after += read_switches()
            print(json.dumps([inside, after]), flush=True)
            os._exit(0)
        os.wait()
"""
SETUPS = [
    "pass",
    "cudnn.allow_tf32 = False",
    "cudnn.allow_tf32 = cuda.matmul.allow_tf32 = True",
    "torch.set_float32_matmul_precision('medium')",
    "torch.set_float32_matmul_precision('high'); mkldnn.matmul.fp32_precision = 'bf16'",
    "backends.fp32_precision = 'tf32'",
    "backends.fp32_precision = 'ieee'",
    "cudnn.fp32_precision = 'tf32'; cudnn.conv.fp32_precision = 'ieee'",
    "cuda.matmul.fp32_precision = 'tf32'",
]


def test_strict_float32_disables_and_restores_every_switch():
    lines = subprocess.check_output([sys.executable, "-c", PROGRAM, *SETUPS]).splitlines()
    for setup, baseline, strict in zip(SETUPS, lines[::2], lines[1::2], strict=True):
        inside, after = json.loads(strict)
        assert inside == ["ieee"] * 12 + [False, False, "highest"], setup
        assert after == json.loads(baseline)[1], setup


def test_model_that_uses_legacy_switches_keeps_its_accuracy():
    def run_with_flags(x):
        with torch.backends.cudnn.flags(enabled=False):
            return x + 0

    x, y = make_synthetic_tensors(20)
    expected = robvib.audit(build_linear_model(), x, y, 0.04).accuracy
    assert (
        robvib.audit(Wrapped(build_linear_model(), run_with_flags), x, y, 0.04).accuracy == expected
    )
