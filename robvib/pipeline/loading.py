"""Loads a request's models and data, and checks that they are compatible."""

from dataclasses import replace

import torch

from robvib.data import Dataset, open_data
from robvib.data.image_directory import ImageDirectory, MixedSizesError
from robvib.data.listing import decode_file_name
from robvib.data.preprocessing import Preprocessing
from robvib.data.wordnet import are_wordnet_ids
from robvib.loaders.dispatch import is_pretrained, load_model_entries
from robvib.loaders.entry import ModelEntry
from robvib.loaders.function import FunctionOptions
from robvib.loaders.inputs import adapt_input_size, count_outputs, prepare_dataset
from robvib.loaders.timm import is_missing_timm_preprocessing
from robvib.pipeline.request import DEFAULT_DATASET, Request, parse_specs
from robvib.utils.errors import RobvibError
from robvib.utils.notation import as_list
from robvib.utils.registry import DEFENSES


def load_models_and_data(
    request: Request, norm: str, device: torch.device
) -> tuple[list[ModelEntry], dict[Preprocessing | None, Dataset]]:
    """Return the model entries, and the data set under each entry's preprocessing.

    `norm` selects a RobustBench model's threat model. Models are probed on `device`.
    """
    specs = parse_specs(request.defense, DEFENSES.locations)
    if not specs:
        raise RobvibError("--defense names no model; `robvib list` shows the built-in ones")
    missing_dataset_error = RobvibError(
        "a model that is already trained needs --dataset: the default, mnist5k, is a subset "
        "of MNIST's training set"
    )
    if request.dataset is None and any(map(is_pretrained, specs)):
        raise missing_dataset_error
    data = open_data(request.dataset or DEFAULT_DATASET)
    is_imagenet = isinstance(data, ImageDirectory) and are_wordnet_ids(data.classes)
    entries = load_model_entries(
        specs,
        dataset="imagenet" if is_imagenet else data.name,
        norm=norm,
        weights=as_list(request.weights, split=False),
        names=as_list(request.name, split=False),
        mean=as_list(request.mean),
        std=as_list(request.std),
        use_timm_preprocessing=request.preprocess == "timm",
        function_options=FunctionOptions(
            parse_specs(request.surrogate, DEFENSES.locations),
            as_list(request.model_version, split=False),
            request.max_queries,
        ),
        data=data,
        prompts=as_list(request.prompt, split=False),
        device=device,
    )
    for entry in entries if request.dataset is None else []:
        if not (isinstance(data, Dataset) and entry.is_trained_on(data)):
            raise missing_dataset_error
    entries = [
        adapt_input_size(entry, data, request.image_shape, request.preprocess, device)
        for entry in map(_decode_names, entries)
    ]
    if isinstance(data, ImageDirectory) and (reduced := data.drop_empty_classes()) is not data:
        # An empty directory is not a class if no trained model has an output for it.
        output_counts = {count_outputs(e, reduced, device) for e in entries if not e.is_trainable}
        data = reduced if output_counts == {len(reduced.classes)} else data
    if request.restrict_classes:
        entries = [replace(e, options=e.options | {"classes": "restricted"}) for e in entries]
    datasets = {}
    for entry in entries:
        if entry.preprocessing not in datasets:
            datasets[entry.preprocessing] = _preprocess_data(entry, data)
        _validate_data_options(request, entry, datasets[entry.preprocessing])
    if request.validation:
        datasets = {key: dataset.for_validation() for key, dataset in datasets.items()}
    return entries, datasets


def _decode_names(entry: ModelEntry) -> ModelEntry:
    """Names and options can contain paths in any encoding, and the tables are UTF-8."""
    options = {
        name: decode_file_name(value) if isinstance(value, str) else value
        for name, value in entry.options.items()
    }
    name, label = map(decode_file_name, (entry.name, entry.label))
    return replace(entry, name=name, label=label, options=options)


def _preprocess_data(entry: ModelEntry, data: Dataset | ImageDirectory) -> Dataset:
    try:
        return prepare_dataset(entry, data)
    except MixedSizesError as error:
        if is_missing_timm_preprocessing(entry):
            hint = f"--preprocess timm gives {entry.name} timm's crop and normalization"
            raise RobvibError(f"{error}; {hint}") from error
        raise


def _validate_data_options(request: Request, entry: ModelEntry, dataset: Dataset) -> None:
    channel_count = dataset.test.shape[0]
    if {len(as_list(request.mean)), len(as_list(request.std))} - {0, 1, channel_count}:
        layout = "is grayscale" if channel_count == 1 else f"has {channel_count} channels"
        expected = "one number" if channel_count == 1 else f"1 or {channel_count} numbers"
        raise RobvibError(f"{dataset.name} {layout}, so --mean and --std take {expected} each")
    if request.restrict_classes and not dataset.class_names:
        raise RobvibError("--restrict-classes needs classes with names, not with numbers")
    if request.validation and not entry.is_trained_on(dataset):
        raise RobvibError(
            f"--validation evaluates on held-out training images, and {entry.name} may "
            "have trained on them; data with a holdout split declares that it has not"
        )
