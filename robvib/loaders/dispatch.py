"""Dispatches each `--defense` specification (`spec`) to its loader and applies the options."""

import inspect
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from robvib.data import Dataset
from robvib.data.image_directory import ImageDirectory
from robvib.defenses.base import Defense
from robvib.defenses.ref_vib.models import PaperModel
from robvib.loaders.art import convert_art_classifier, is_art_classifier
from robvib.loaders.entry import LoadOptions, ModelEntry
from robvib.loaders.factory import call_factory
from robvib.loaders.foolbox import convert_foolbox_model, is_foolbox_model
from robvib.loaders.function import (
    FunctionOptions,
    build_function_entry,
    configure_functions,
    is_factory,
)
from robvib.loaders.pretrained import Normalised
from robvib.loaders.probe import LinearProbe, add_backbone_preprocessing, build_probe_entry
from robvib.loaders.timm import find_timm_model, get_timm_input_config
from robvib.loaders.weights import load_weights
from robvib.loaders.weights_file import build_model_file_error, build_onnx_error
from robvib.models.deployed.function import DeployedFunction
from robvib.nets.classifier import Normalize
from robvib.utils.errors import RobvibError
from robvib.utils.notation import parse_number
from robvib.utils.registry import DEFENSES, LOADERS


def is_checkpoint(spec: Any) -> bool:
    """Whether `spec` is the path of a robvib checkpoint."""
    return isinstance(spec, str | Path) and str(spec).lower().endswith(".safetensors")


def _is_registered(spec: Any) -> bool:
    """Whether `spec` has the form of a name in the defense registry."""
    return isinstance(spec, str) and ":" not in spec and not is_checkpoint(spec)


def is_pretrained(spec: Any) -> bool:
    """Whether `spec` has the form `loader:name`, and needs no fitting."""
    return _has_loader(spec, *LOADERS.locations.keys() - {"probe"})


def _has_loader(spec: Any, *loaders: str) -> bool:
    return isinstance(spec, str) and ":" in spec and spec.partition(":")[0] in loaders


def _is_custom_model(spec: Any) -> bool:
    """Whether `spec` is a user's factory or model object, other than a `Defense` instance."""
    is_known = _has_loader(spec, *LOADERS.locations) or _is_registered(spec) or is_checkpoint(spec)
    return not (is_known or isinstance(spec, Defense))


def _is_adjustable(spec: Any) -> bool:
    """Whether --weights, --mean and --std apply to it."""
    return _has_loader(spec, "timm", "hf", "torchvision", "zeroshot") or _is_custom_model(spec)


def load_model_entries(
    specs: Sequence[Any],
    *,
    dataset: str,
    norm: str,
    weights: Sequence[str | Path] = (),
    names: Sequence[str] = (),
    mean: Sequence[str | float] = (),
    std: Sequence[str | float] = (),
    use_timm_preprocessing: bool = False,
    function_options: FunctionOptions | None = None,
    data: Dataset | ImageDirectory | None = None,
    prompts: Sequence[str] = (),
    device: str | torch.device = "cpu",
) -> list[ModelEntry]:
    """Return one entry for each of `specs`, which are specifications or model objects.

    `dataset` and `norm` select among RobustBench's models. `weights` has one file for each custom
    model, or also for each named architecture. `names` has one name for each model, or for each
    custom model. `mean` and `std` have one value, or one for each channel, on the [0, 1] scale.
    With `use_timm_preprocessing`, a custom model gets that of the timm model inside it.
    A deployed function is a custom model, whose file in `weights` is its surrogate's.
    A zero-shot model encodes `prompts` with the class names of `data`, on `device`.
    """
    custom_indices = [index for index, spec in enumerate(specs) if _is_custom_model(spec)]
    adjustable_indices = [i for i, spec in enumerate(specs) if _is_adjustable(spec)]
    adjustable_count = len(adjustable_indices)
    weights_indices = adjustable_indices if len(weights) == adjustable_count else custom_indices
    if weights and len(weights) != len(weights_indices):
        raise RobvibError(
            f"{len(weights)} --weights for {adjustable_count} factories and named architectures; "
            "give one for each"
        )
    if (mean or std) and not adjustable_indices:
        raise RobvibError("--mean and --std apply to custom models only; the others include theirs")
    if prompts and not any(_has_loader(spec, "zeroshot") for spec in specs):
        raise RobvibError("--prompt applies to zeroshot: models only")
    name_indices = range(len(specs)) if len(names) == len(specs) else custom_indices
    if names and len(names) != len(name_indices):
        raise RobvibError(f"{len(names)} --name for {len(specs)} models; give one for each")

    weight_files = dict(zip(weights_indices, weights, strict=False))
    paths = {index: Path(file).expanduser() for index, file in weight_files.items()}
    shared = LoadOptions(dataset, norm, None, data, prompts, torch.device(device))
    loaded = [_load_entry(s, shared._replace(weights=paths.get(i))) for i, s in enumerate(specs)]

    def load_surrogate(spec: Any, index: int) -> ModelEntry:
        files = [paths.pop(index)] if index in paths else []
        return load_model_entries([spec], dataset=dataset, norm=norm, weights=files, data=data)[0]

    configure_functions(loaded, function_options or FunctionOptions(), load_surrogate)
    entries = []
    for index, entry in enumerate(loaded):
        if (path := paths.get(index)) and isinstance(entry.model, DeployedFunction):
            raise RobvibError(f"{entry.name} is a function, so --weights needs a --surrogate")
        if path and isinstance(entry.model, Defense):
            entry = replace(entry, model=type(entry.model).load(path, device="cpu"))
        elif path:
            if index in custom_indices:
                load_weights(_require_module(entry, "--weights"), path)
            options = entry.options | {"weights": str(weight_files[index])}
            entry = replace(entry, options=options, may_be_untrained=False)
        entry = add_backbone_preprocessing(entry)
        if use_timm_preprocessing and index in custom_indices:
            entry = _apply_timm_preprocessing(entry)
        if (mean or std) and index in adjustable_indices:
            entry = _apply_normalization(entry, mean, std)
        entries.append(entry)
    for index, name in zip(name_indices, names, strict=False):
        if not name.strip() or not name.isprintable():
            raise RobvibError(f"the name {name!r} is empty or has control characters")
        entries[index] = replace(entries[index], name=name, label=name)
    _check_unique(entries)
    return entries


def _load_entry(spec: Any, options: LoadOptions) -> ModelEntry:
    if isinstance(spec, str | Path) and str(spec).lower().endswith(".onnx"):
        raise build_onnx_error(str(spec))
    if is_checkpoint(spec):
        defense = Defense.load(Path(spec).expanduser(), device="cpu")
        return ModelEntry(str(spec), Path(spec).stem, defense)
    if _is_registered(spec):
        if spec.endswith((".py", ".pt", ".pth", ".pt2", ".ckpt")):
            raise build_model_file_error(spec)
        defense = DEFENSES.load(spec)(device="cpu")
        return ModelEntry(spec, defense.label or spec, defense)
    if _has_loader(spec, *LOADERS.locations):
        source, _, name = spec.partition(":")
        if not name:
            raise RobvibError(f"{spec} needs a model's name after the colon")
        return replace(LOADERS.load(source)(name, options), has_normalization=True)
    if type(spec) is LinearProbe:
        return build_probe_entry(spec)

    model = call_factory(spec) if isinstance(spec, str) else spec
    if inspect.isclass(model) and issubclass(model, Defense):
        model = model()
    if is_factory(model):
        raise RobvibError(f"expected a model, got a factory; call it first: {model.__name__}()")
    name, label = _get_name_and_label(spec, model)
    if is_art_classifier(model):
        model = convert_art_classifier(model)
    elif is_foolbox_model(model):
        model = convert_foolbox_model(model)
    elif isinstance(model, torch.export.ExportedProgram):
        model = model.module()
    if not isinstance(model, Defense | nn.Module):
        if callable(model):
            return build_function_entry(spec, model)
        raise RobvibError(
            f"{name} gives a {type(model).__name__}, not an nn.Module, a Defense, an ART "
            "PyTorchClassifier, a Foolbox model or a function of a NumPy batch"
        )
    is_factory_module = isinstance(spec, str) and isinstance(model, nn.Module)
    return ModelEntry(name, label, model, may_be_untrained=is_factory_module)


def _get_name_and_label(spec: Any, model: Any) -> tuple[str, str]:
    """A subclass of a defense is a different method, so it inherits neither."""
    name = label = type(model).__name__
    if isinstance(model, Defense):
        attributes = vars(type(model))
        name = attributes.get("name", name)
        label = attributes.get("label") or name
    if isinstance(spec, str):
        factory_name = spec.rpartition(":")[2]
        return spec, label if factory_name == type(model).__name__ else factory_name
    return name, label


def load_reference(defense: Defense, options: LoadOptions) -> None:
    """Load the trained model that a REF-VIB's `reference` setting names, if it names one."""
    if isinstance(defense, PaperModel) and defense.external_reference:
        defense.use_reference(_load_entry(defense.external_reference, options).model)


def _require_module(entry: ModelEntry, option: str) -> nn.Module:
    if not isinstance(entry.model, nn.Module):
        raise RobvibError(f"{option} does not apply to {entry.name}, which is a Defense")
    return entry.model


def _apply_normalization(
    entry: ModelEntry, mean: Sequence[str | float], std: Sequence[str | float]
) -> ModelEntry:
    module = _require_module(entry, "--mean")
    values = {"mean": [0.0], "std": [1.0]}
    if isinstance(module, Normalised):
        for name, buffer in module.normalise.named_buffers():
            values[name] = [round(value, 6) for value in buffer.flatten().tolist()]
        module = module.net
    values |= {k: [*map(parse_number, v)] for k, v in {"mean": mean, "std": std}.items() if v}
    if min(values["std"]) <= 0 or len(set(map(len, values.values())) - {1}) > 1:
        raise RobvibError(
            "--mean and --std take one number or one for each channel, and --std positive ones"
        )
    wrapped = nn.Sequential(Normalize(**values), module)
    wrapped.training = getattr(module, "training", False)
    return replace(entry, model=wrapped, options=entry.options | values)


def _apply_timm_preprocessing(entry: ModelEntry) -> ModelEntry:
    module = _require_module(entry, "--preprocess timm")
    if (timm_model := find_timm_model(module)) is None:
        raise RobvibError(f"--preprocess timm needs a timm model, and {entry.name} holds none")
    preprocessing, mean, std = get_timm_input_config(timm_model, at_built_size=True)
    options = entry.options | {"preprocess": "timm"}
    module = Normalised(module, mean, std)
    return replace(entry, model=module, options=options, preprocessing=preprocessing)


def _check_unique(entries: list[ModelEntry]) -> None:
    """Two models with the same name and settings would overwrite each other's results."""
    seen = set()
    for entry in entries:
        settings: Any = entry.options
        if isinstance(model := entry.model, Defense):
            is_fitted = model.is_fitted
            settings = model.get_used_settings() if is_fitted else (model.seed, model.overrides)
        identity = repr((entry.name, settings))
        if identity in seen:
            raise RobvibError(f"two models are called {entry.name}; tell them apart with --name")
        seen.add(identity)
