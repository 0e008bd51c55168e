"""The Python interface. The command line is a thin layer over it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pandas as pd

from robvib.cache.code_hash import hash_object
from robvib.data import Split
from robvib.data.torch_data import is_stream, read_split
from robvib.defenses.base import Defense
from robvib.defenses.checkpoint import CustomTrainingInfo, serialize_defense
from robvib.loaders.entry import ModelEntry
from robvib.pipeline.gate import remove_previous_gate
from robvib.pipeline.in_memory import build_dataset
from robvib.pipeline.multi_device import run_on_devices
from robvib.pipeline.plan import Plan
from robvib.pipeline.planner import build_plan
from robvib.pipeline.request import Request
from robvib.pipeline.runner import diagnose_entries, run_plan
from robvib.utils.errors import RobvibError
from robvib.utils.files import (
    create_lock,
    ensure_writable_directory,
    hash_values,
    sanitize_file_name,
)
from robvib.utils.manifest import OutputManifest
from robvib.utils.notation import as_list
from robvib.utils.stopping import handle_stops
from robvib.utils.tensorfile import have_equal_tensors


def bench(defense: Any, dataset: Any = None, **options: Any) -> pd.DataFrame:
    """Fit, attack and measure; write the tables to `out`; return these models' rows of results.csv.

    `defense` is a name, a path, a `Defense`, a module, or a list of them. `dataset` is a name, a
    path, a pair `(x, y)`, a torch `Dataset` or a `DataLoader`. `options` are those of the command
    line, as listed in `robvib.pipeline.request.Request`.
    """
    request = Request.from_options(defense, None, **options)
    remove_previous_gate(request)
    devices = as_list(request.device)
    with _open_dataset(dataset) as data:
        request = replace(request, dataset=data, device=devices[0] if devices else None)
        if len(devices) > 1:
            return run_on_devices(request, devices)
        return run_plan(build_plan(request))


@contextmanager
def _open_dataset(source: Any) -> Iterator[Any]:
    """Convert arrays or a stream to a `Dataset` in a temporary directory; yield others as is."""
    if not (is_stream(source) or isinstance(source, tuple | list)):
        yield source
        return
    with TemporaryDirectory(prefix="robvib-") as directory:
        test, classes = read_split(source, Path(directory))
        # Shuffled if it is sorted by class, so that `n_test` takes a representative sample.
        test = test[Split.of(test.source_pixels, test.source_labels).ids]
        yield build_dataset(source, test, classes)


def train(defense: Any, dataset: Any = None, **options: Any) -> list[Path]:
    """Fit through the cache, write a checkpoint for each defense and seed, and return the paths.

    The arguments are `bench`'s, and `out` is the directory of the checkpoints.
    """
    plan = build_plan(Request.from_options(defense, dataset, **options | {"attacks": "none"}))
    for entry in plan.entries:
        if not entry.is_trainable:
            raise RobvibError(f"{entry.name} is already trained")
    directory, runtime = plan.output_directory, plan.runtime
    if directory.suffix == ".safetensors":
        raise RobvibError(f"--out must be a directory, and {directory} looks like a file")
    manifest_path = ensure_writable_directory(directory) / ".robvib-checkpoints.txt"
    seed_indices = range(plan.request.seeds)
    jobs = [(entry, entry.copy_unfitted(i)) for entry in plan.entries for i in seed_indices]
    manifest = OutputManifest(directory, manifest_path)
    for entry, unfitted in jobs:
        name, task = _build_checkpoint_name(plan, entry, unfitted), plan.get_task(entry)
        if not have_equal_tensors(directory / name, unfitted.build_cache_path(task, runtime)):
            manifest.check_overwritable([name])
    paths = []
    for entry, unfitted in jobs:
        task = plan.get_task(entry)
        with handle_stops(runtime.deadline):
            fitted = unfitted.fit_task(task, runtime)
        paths.append(path := directory / _build_checkpoint_name(plan, entry, fitted))
        with create_lock(manifest_path):
            manifest = OutputManifest(directory, manifest_path)
            # An unlisted file with these weights, as from an earlier release, needs no update.
            is_listed = path.name in manifest.digests
            if is_listed or not have_equal_tensors(path, fitted.build_cache_path(task, runtime)):
                manifest.write_file(path.name, serialize_defense(fitted))
    return paths


def _build_checkpoint_name(plan: Plan, entry: ModelEntry, defense: Defense) -> str:
    """The key keeps a run with other settings or external inputs from overwriting this one."""
    key = defense.build_cache_path(plan.get_task(entry), plan.runtime).stem
    if defense.is_fitted and isinstance(defense.training, CustomTrainingInfo):
        key = hash_values(key, hash_object(defense.module.state_dict()))
    names = [*filter(None, [entry.name, entry.variant]), plan.dataset.name]
    return f"{'-'.join(map(sanitize_file_name, names))}-seed{defense.seed}-{key[-8:]}.safetensors"


def check(defense: Any, dataset: Any = None, **options: Any) -> dict[str, dict[str, str]]:
    """Run the model checks, and return `{model name: {flag: observation}}`.

    The arguments are `bench`'s, and each model must be trained.
    """
    with _open_dataset(dataset) as data:
        plan = build_plan(Request.from_options(defense, data, **options | {"attacks": "none"}))
        for entry in plan.entries:
            if entry.is_trainable:
                raise RobvibError(f"{entry.name} is not trained yet; bench checks it once it is")
        return diagnose_entries(plan, plan.entries)
