"""Loads transformers' models from the Hub or a directory. No remote code runs."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
lazy from transformers import AutoConfig, AutoImageProcessor
lazy from transformers import AutoModelForImageClassification as AutoModel
lazy from transformers.activations import QuickGELUActivation
lazy from transformers.models.auto import modeling_auto

from robvib.loaders import pretrained
from robvib.loaders.entry import LoadOptions, ModelEntry
from robvib.loaders.hub import ADAPTER_CONFIG, PeftAdapter, find_file, require_safetensors
from robvib.loaders.image_processor import get_input_config, is_blue_first
from robvib.loaders.timm import load_timm_model
from robvib.loaders.transformers_weights import REPORT_ARGUMENTS, silence_load_report
from robvib.utils.errors import RobvibError
from robvib.utils.extras import require_extra

MODEL_ARGUMENTS: dict[str, Any] = {"trust_remote_code": False, "dtype": torch.float32}
WEIGHT_FILES = ("model.safetensors", "model.safetensors.index.json")
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")


# The class and attribute names are part of a model's stored key, so they must not change.
class Logits(nn.Module):
    def __init__(self, model: nn.Module, blue_first: bool) -> None:
        super().__init__()
        self.model, self.blue_first = model, blue_first

    def forward(self, x: Tensor) -> Tensor:
        return self.model(pixel_values=x.flip(1) if self.blue_first else x).logits


class FusedQuickGELU(nn.Module):
    """`x * sigmoid(1.702 * x)` as a SiLU, since a traced sigmoid suggests masked gradients."""

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.silu(1.702 * x) / 1.702


def fuse_quick_gelu(model: nn.Module) -> None:
    """Replace the activation of OpenAI's CLIP models in place."""
    for name, layer in list(model.named_modules()):
        if isinstance(layer, QuickGELUActivation):
            model.set_submodule(name, FusedQuickGELU())


class Repository:
    """The model or PEFT adapter in the Hub repository or directory `name`. Errors name `spec`."""

    def __init__(self, spec: str, name: str) -> None:
        require_extra("hf", "transformers", "Hugging Face models")
        self.spec, self.location = spec, str(Path(name).expanduser())
        self.label = pretrained.get_label(name)
        self.base_location = _find_base_model(self.location)
        is_adapter = self.base_location != self.location
        self.adapter = PeftAdapter(spec, self.location) if is_adapter else None
        config_location = self.locate_files("config.json")
        self.config = AutoConfig.from_pretrained(config_location, trust_remote_code=False)

    def locate_files(self, *names: str) -> str:
        """Return an adapter's location if it has one of `names`, or else the base model's."""
        return (
            self.location
            if self.adapter and find_file(self.location, *names)
            else self.base_location
        )

    def load_processor(self) -> Any:
        location = self.locate_files(*PROCESSOR_FILES)
        return AutoImageProcessor.from_pretrained(location, trust_remote_code=False)

    def load_model(self, model_class: Any) -> tuple[Any, list[str]]:
        """Return the model with any adapter merged, and the names of the weights that it lacks."""
        explicit_file = getattr(self.config, "transformers_weights", None)
        weight_files = [explicit_file] if explicit_file else WEIGHT_FILES
        require_safetensors(self.spec, self.base_location, *weight_files)
        arguments = {"use_safetensors": True} | REPORT_ARGUMENTS | MODEL_ARGUMENTS
        with silence_load_report():
            module, report = model_class.from_pretrained(
                self.base_location, config=self.config, **arguments
            )
        unloaded = {*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}
        missing_names = sorted(unloaded.difference(self.adapter.weights if self.adapter else ()))
        return (self.adapter.merge_into(module) if self.adapter else module), missing_names

    def check_weights(self, missing_names: list[str], advice: str = "") -> None:
        """Raise `RobvibError` unless `missing_names` is empty."""
        if missing_names:
            raise RobvibError(
                f"{self.spec} has no weights for {', '.join(missing_names[:3])}, which would be "
                f"random{advice and '; '}{advice}"
            )


def load_hf_model(name: str, options: LoadOptions) -> ModelEntry:
    """Load the image classifier or its PEFT adapter in the repository or directory `name`."""
    spec, advice = f"hf:{name}", pretrained.describe_headless_options(name)
    with pretrained.guard_loading(spec):
        repository = Repository(spec, name)
        config, adapter = repository.config, repository.adapter
        if config.model_type == "timm_wrapper" and not adapter:
            return replace(load_timm_model(name, options), name=spec)
        if type(config) not in modeling_auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING:
            raise RobvibError(
                f"transformers has no image classifier for {spec}, whose model_type is "
                f"{config.model_type!r}; {advice}"
            )
        if adapter and adapter.class_count not in (None, config.num_labels):
            config.num_labels = adapter.class_count
        pretrained.check_problem_type(spec, config.problem_type, config.num_labels)
        processor = repository.load_processor()
        if options.weights:
            module = AutoModel.from_config(config, **MODEL_ARGUMENTS)
        else:
            module, missing_names = repository.load_model(AutoModel)
            repository.check_weights(missing_names, advice)
        input_config = get_input_config(processor, get_image_mode(config), spec)
    class_names = None
    if pretrained.load_fine_tuned_weights(module, options.weights, config.num_labels):
        class_names = pretrained.parse_class_names(config.id2label, config.num_labels)
    module = Logits(module, is_blue_first(processor)).eval()
    return pretrained.build_entry(spec, repository.label, module, input_config, class_names)


def get_image_mode(config: Any) -> str:
    """Return Pillow's mode for the inputs of the model that `config` describes."""
    return "L" if getattr(config, "num_channels", 3) == 1 else "RGB"


def _find_base_model(location: str) -> str:
    """Return the base model's location if `location` holds an adapter, or else `location`."""
    if (path := find_file(location, ADAPTER_CONFIG)) is None:
        return location
    base_location = json.loads(path.read_bytes()).get("base_model_name_or_path")
    if not base_location:
        raise RobvibError(f"the {ADAPTER_CONFIG} of {location} has no base_model_name_or_path")
    if find_file(location, *WEIGHT_FILES) or find_file(base_location, ADAPTER_CONFIG):
        raise RobvibError(
            f"{location} or its base model holds both an adapter and a full model, which may "
            "include the adapter already; save merge_and_unload() into a separate directory"
        )
    return base_location
