"""Reads model files and PEFT adapters at a `location`: a directory or a Hub repository."""

import re
from pathlib import Path

from safetensors.torch import load_file
from torch import nn
lazy from peft import PeftModel
lazy from transformers.utils import cached_file

from robvib.utils.errors import RobvibError
from robvib.utils.extras import require_extra

ADAPTER_CONFIG = "adapter_config.json"
KEY_PREFIX = "base_model.model."
# The names that transformers' image classifiers give their last layer.
HEAD_KEY = re.compile(r"(\w*classifier|fc|head)(\.1|\.linear)?\.weight")


def find_file(location: str, *names: str) -> Path | None:
    """Return the local path of the first of `names` that exists, downloading it if necessary."""
    for name in names:
        if path := cached_file(location, name, _raise_exceptions_for_missing_entries=False):
            return Path(path)
    return None


def require_safetensors(spec: str, location: str, *names: str) -> Path:
    """Return the first safetensors file of `names`, or raise `RobvibError`.

    Without such a file, transformers would ask the Hub to open a pull request that adds one.
    """
    if path := find_file(location, *(name for name in names if ".safetensors" in name)):
        return path
    raise RobvibError(
        f"cannot load {spec}: {location} has no {names[0]}, and robvib reads only safetensors "
        "from a model's directory or repository; save the model again with save_pretrained"
    )


class PeftAdapter:
    """The adapter in `location`, such as a LoRA, which is merged into its base model."""

    def __init__(self, spec: str, location: str) -> None:
        require_extra("hf", "peft", "PEFT adapters")
        # With this file present, PEFT does not fall back to a pickle.
        weights_path = require_safetensors(spec, location, "adapter_model.safetensors")
        self.directory = weights_path.parent
        saved = load_file(weights_path)
        self.weights = {name.removeprefix(KEY_PREFIX): value for name, value in saved.items()}

    @property
    def class_count(self) -> int | None:
        """The output count of the adapter's classification head, or None if it has none."""
        return next((len(v) for name, v in self.weights.items() if HEAD_KEY.fullmatch(name)), None)

    def merge_into(self, base: nn.Module) -> nn.Module:
        """Return `base` with the adapter's weights merged into its own."""
        model = PeftModel.from_pretrained(
            base, str(self.directory), torch_device="cpu", strict_adapter_check="error"
        )
        return model.merge_and_unload()
