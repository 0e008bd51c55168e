"""Measures one side of a comparison, in a separate process so that neither warms up the other."""

import json
import os
import sys
import tempfile
import time
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import peers
import torch

import integrations
import robvib
from robvib.loaders.dispatch import load_model_entries
from robvib.training.recipe import Task
from robvib.utils.passes import PASS_COUNTS
from robvib.utils.runtime import Runtime, select_device


@dataclass
class Case:
    feature: str
    model: str
    dataset: str
    norm: str
    eps: float
    sweep: list[float]
    peer: str
    effort: int
    pgd_step: float
    classes: int
    epochs: int
    device: str
    toolkit: str
    call_size: int | None
    batch_size: int = 100


class Measurement(NamedTuple):
    first_seconds: float
    warm_seconds: float
    metric_value: float
    correct_count: int
    # Forward and backward passes per image.
    passes: list[float] | None = None
    batch_size: int | None = None


def time_call(function):
    start_time = time.perf_counter()
    result = function()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return result, time.perf_counter() - start_time


@contextmanager
def count_passes(peer_model):
    """robvib counts its own passes; a peer's are counted by a hook on its model."""

    def record_passes(_model, _inputs, outputs):
        PASS_COUNTS["forward"] += len(outputs)
        if outputs.requires_grad:
            outputs.register_hook(lambda gradient: PASS_COUNTS.update(backward=len(gradient)))

    PASS_COUNTS.clear()
    with peer_model.register_forward_hook(record_passes) if peer_model else nullcontext():
        yield PASS_COUNTS


def load_model(case):
    (entry,) = load_model_entries([case.model], dataset=case.dataset, norm=case.norm)
    if entry.is_trainable:
        sys.exit(f"--model {case.model}: give a factory, or a checkpoint from `robvib train`")
    return getattr(entry.model, "module", entry.model).to(case.device).eval()


def run_python_api(case, model, dataset, size):
    test, common_options = dataset.test[:size], {"device": case.device, "effort": case.effort}
    if case.feature == "audit":
        return robvib.audit(model, test.x, test.y, case.eps, case.norm, **common_options).accuracy
    if case.feature == "curve":
        return robvib.curve(model, test.x, test.y, case.norm, **common_options).median
    attack, eps = (
        ("fgsm", case.sweep) if case.feature == "fgsm_sweep" else (case.feature, [case.eps])
    )
    with tempfile.TemporaryDirectory() as directory:
        os.environ["ROBVIB_CACHE"] = directory
        options = {"eps": eps, "norm": case.norm, "n_test": size, "device": case.device}
        results = robvib.bench(model, dataset, attacks=attack, out=directory, **options)
    return results[results.attack == attack].value.iloc[-1]


def measure_evaluation(case, side, dataset, sizes):
    model = load_model(case)
    for size in sizes:
        test = dataset.test[:size]
        x, y = test.x.to(case.device), test.y.to(case.device)
        if side == "peer":
            with peers.use_single_draw(model) if case.peer == "draws" else nullcontext():
                case.batch_size = peers.select_batch_size(model, x)
            function = partial(getattr(peers, f"run_{case.peer}"), case, model, x, y)
        elif case.feature == "integration":
            function = partial(integrations.run_integration, case, model, x, y)
        elif case.feature == "draws":
            defense = robvib.Defense.load(case.model, device=case.device)
            function = lambda d=defense, t=test: 100 * (d.predict(t.x) == t.y.numpy()).mean()  # noqa: E731
        else:
            function = partial(run_python_api, case, model, dataset, size)
        # These run for so long that their start-up time is negligible.
        slow_features = ("autoattack", "integration", *["audit", "curve"] * (side == "peer"))
        call_count = 1 if case.feature in slow_features else 2
        is_hooked = side == "peer" and case.peer not in ("bare_passes", "direct")
        with count_passes(model if is_hooked else None) as counts:
            values, seconds = zip(*map(time_call, [function] * call_count), strict=True)
        correct_count = round(peers.compute_accuracy(case, model, x, y) * len(y) / 100)
        passes = [counts[direction] / call_count / size for direction in ("forward", "backward")]
        yield Measurement(
            seconds[0], seconds[-1], values[-1], correct_count, passes, case.batch_size
        )


def measure_training(case, side, dataset, sizes):
    base, test, device = Task.from_dataset(dataset), dataset.test[:1000], select_device(case.device)

    def fit(size, epochs):
        task = Task(base.train[:size], None, base.classes, base.family, base.threat)
        defense = robvib.PGDAT(epochs=epochs, augment="none", device=device).configure(task)
        if side == "peer":
            return peers.run_training(case, defense, task.train)
        return defense.fit_task(task, Runtime(device)).module

    # A few steps first, so that neither side's time includes the loading of kernels.
    fit(400, 1)
    for size in sizes:
        model, seconds = time_call(partial(fit, size, case.epochs))
        accuracy = peers.run_pgd(case, model, test.x.to(device), test.y.to(device))
        yield Measurement(seconds, seconds, accuracy, size)


if __name__ == "__main__":
    side, fields, sizes = json.loads(sys.argv[1])
    case = Case(**fields)
    measure = measure_training if case.feature == "training" else measure_evaluation
    print(json.dumps(list(measure(case, side, robvib.load_dataset(case.dataset), sizes))))
