"""Loads models from RobustBench's model zoo, through the robustbench package."""

import base64
import hashlib
import sys
import warnings
from contextlib import nullcontext, redirect_stdout
from importlib import import_module
from pathlib import Path
from types import ModuleType

from torchvision.transforms import InterpolationMode

from robvib.data.preprocessing import Preprocessing, build_preprocessing
from robvib.loaders.entry import LoadOptions, ModelEntry
from robvib.loaders.weights_file import diagnose_file_format
from robvib.utils.errors import RobvibError, build_unknown_name_error, format_error
from robvib.utils.extras import INSTALL_ROBUSTBENCH, find_robustbench_distribution
from robvib.utils.files import create_lock, get_data_directory


def load_robustbench_model(name: str, options: LoadOptions) -> ModelEntry:
    """Load the model `name`. If several threat models list it, prefer `options.norm`."""
    spec, dataset, norm = f"robustbench:{name}", options.dataset, options.norm
    package = _import_robustbench()
    zoos = {key.value: zoo for key, zoo in package.model_zoo.model_dicts.items()}
    if dataset not in zoos:
        raise RobvibError(f"RobustBench has models for {', '.join(zoos)}, not for {dataset}")
    models_by_threat = {key.value: models for key, models in zoos[dataset].items()}
    matching_threats = [t for t in (norm, *models_by_threat) if name in models_by_threat.get(t, ())]
    if not matching_threats:
        known_names = [known for models in models_by_threat.values() for known in models]
        raise build_unknown_name_error("RobustBench model", name, known_names)
    directory = get_data_directory() / "robustbench"
    threat_model = matching_threats[0]
    path = directory / dataset / threat_model / f"{name}.pt"
    files = _list_weight_files(path, models_by_threat[threat_model][name]["gdrive_id"])
    try:
        is_downloaded = all(file.exists() for file in files)
        with nullcontext() if is_downloaded else create_lock(path), redirect_stdout(sys.stderr):
            module = package.load_model(name, directory, dataset, threat_model)
    except Exception as error:
        raise RobvibError(_format_load_error(spec, files, error)) from error
    is_imagenet = dataset == "imagenet"
    preprocessing = _get_preprocessing(package, name, threat_model) if is_imagenet else None
    return ModelEntry(spec, name, module, {"board": threat_model}, preprocessing=preprocessing)


def _get_preprocessing(package: ModuleType, name: str, threat_model: str) -> Preprocessing:
    enums = package.model_zoo.enums
    *steps, _to_tensor = package.data.get_preprocessing(
        enums.BenchmarkDataset.imagenet, enums.ThreatModel(threat_model), name, None
    ).transforms
    interpolation = getattr(steps[0], "interpolation", InterpolationMode.BILINEAR)
    return build_preprocessing(steps, steps[-1].size[0], interpolation.value)


def _list_weight_files(path: Path, drive_ids: str | list[str] | None) -> list[Path]:
    """An ensemble has a file for each member. Models that come through timm have none here."""
    if isinstance(drive_ids, list):
        return [Path(f"{path}_m{member}.pt") for member in range(len(drive_ids))]
    return [path] if drive_ids else []


def _format_load_error(spec: str, files: list[Path], error: Exception) -> str:
    if not files:
        return f"cannot download {spec} through timm ({format_error(error)})"
    if missing := ", ".join(str(file) for file in files if not file.exists()):
        return f"cannot download {spec} ({format_error(error)}); put its weights at {missing}"
    for file in files:
        if cause := diagnose_file_format(file):
            return f"cannot load {spec}: {file} {cause}"
    names = " or ".join(map(str, files))
    return f"cannot load {spec}: {names} is not that model's weights, so delete it"


def _import_robustbench() -> ModuleType:
    _check_installation()
    # robustbench 1.1.1 imports two names that no longer exist, and loads models without either.
    substitutes = {
        "autoattack": import_module("pyautoattack"),
        "autoattack.state": import_module("pyautoattack.state"),
        "pkg_resources": ModuleType("pkg_resources"),
    }
    missing = {name: module for name, module in substitutes.items() if name not in sys.modules}
    sys.modules.update(missing)
    try:
        # It pins old packages, whose deprecation warnings users cannot act on.
        with warnings.catch_warnings(action="ignore"):
            return import_module("robustbench")
    finally:
        for name in missing:
            del sys.modules[name]


def _check_installation() -> None:
    """torchattacks bundles an old `robustbench` package, which overwrites the real one."""
    for file in find_robustbench_distribution("RobustBench models").files or []:
        if file.parts[0] == "robustbench" and file.hash and file.suffix == ".py":
            content = file.read_binary() if Path(str(file.locate())).exists() else b""
            digest = base64.urlsafe_b64encode(hashlib.new(file.hash.mode, content).digest())
            if digest.decode().rstrip("=") != file.hash.value:
                raise RobvibError(
                    "torchattacks has overwritten the robustbench package; repair it with: "
                    f"{INSTALL_ROBUSTBENCH}"
                )
