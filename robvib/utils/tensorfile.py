"""Safetensors files with a JSON header: checkpoints, and the state of unfinished training."""

import json
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from robvib.utils.errors import RobvibError, format_error
from robvib.utils.files import build_overwrite_error, hash_bytes, hash_values, write_file

FORMAT_VERSION = 1


def encode_json(value: Any) -> Tensor:
    """Return a JSON-serializable `value` as a tensor of bytes."""
    return torch.frombuffer(bytearray(json.dumps(value).encode()), dtype=torch.uint8)


def decode_json(tensor: Tensor) -> Any:
    return json.loads(bytes(tensor.tolist()))


def encode_safetensors(
    tensors: Mapping[str, Tensor], metadata: dict[str, str] | None = None
) -> bytes:
    """Return the content of a safetensors file."""
    # Copied, because safetensors refuses tensors that share memory.
    packed = {name: value.detach().cpu().contiguous().clone() for name, value in tensors.items()}
    return save(packed, metadata)


def serialize_tensors(tensors: Mapping[str, Tensor], header: dict[str, Any]) -> bytes:
    """Return the content of a safetensors file, with `header` under the metadata key "robvib"."""
    return encode_safetensors(tensors, {"robvib": json.dumps({"format": FORMAT_VERSION, **header})})


def write_tensors(path: Path, tensors: Mapping[str, Tensor], header: dict[str, Any]) -> None:
    write_file(path, serialize_tensors(tensors, header))


def compute_checksum(tensors: Mapping[str, Tensor], header: dict[str, Any]) -> str:
    fields = {name: value for name, value in header.items() if name not in ("format", "checksum")}
    return hash_values(hash_bytes(encode_safetensors(tensors)), fields)


def check_replaceable(path: Path) -> None:
    """Raise `RobvibError` if `path` has any content but an unmodified robvib checkpoint."""
    if not path.exists() or not path.stat().st_size:
        return
    try:
        tensors, header = read_tensors(path)
    except RobvibError as error:
        raise build_overwrite_error([path]) from error
    if header.get("checksum") not in (None, compute_checksum(tensors, header)):
        raise build_overwrite_error([path])


def have_equal_tensors(first: Path, second: Path) -> bool:
    """Compare the tensors of two checkpoints. Return False if either is unreadable."""
    try:
        (first_tensors, _), (second_tensors, _) = read_tensors(first), read_tensors(second)
    except RobvibError:
        return False
    return encode_safetensors(first_tensors) == encode_safetensors(second_tensors)


def read_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Return the tensors and the header that `write_tensors` wrote, or raise `RobvibError`."""
    # safetensors opens the file in native code, which raises no event for input tracking.
    sys.audit("open", path, "rb", 0)
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except (SafetensorError, OSError) as error:
        raise RobvibError(f"cannot read the checkpoint {path}: {format_error(error)}") from error
    if "robvib" not in metadata:
        raise RobvibError(
            f"{path} holds bare weights, not a robvib checkpoint; "
            f"use --defense file.py:factory --weights {path}"
        )
    header = json.loads(metadata["robvib"])
    if header["format"] > FORMAT_VERSION:
        raise RobvibError(
            f"{path} has checkpoint format {header['format']}, and this robvib reads up to "
            f"{FORMAT_VERSION}; upgrade robvib"
        )
    return tensors, header
