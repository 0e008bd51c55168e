"""Reads a weights file without running pickled code, or diagnoses why it cannot be read."""

import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from robvib.utils.errors import RobvibError

# The pickled magic number that files from before PyTorch 1.6 start with.
LEGACY_MAGIC_NUMBER = torch.serialization.MAGIC_NUMBER.to_bytes(10, "little")
# Modules whose objects have a pickled state that is not a dict.
OPAQUE_STATE_PREFIXES = ("numpy.", "random.", "pandas.", "functools.")
TRUNCATED_MESSAGE = "is truncated or corrupt; copy or download it again"
PICKLED_MODEL_MESSAGE = (
    "is a whole pickled model, and robvib runs no pickled code; save model.state_dict() instead"
)


class _DictStub:
    """Replaces a pickled class. It builds a dict, because `weights_only` only fills those."""

    def __new__(cls, *arguments: Any) -> Any:
        return OrderedDict()


class _ListStub:
    def __new__(cls, *arguments: Any) -> Any:
        return []


class _OpaqueStub:
    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


def is_pickled_model(value: Any) -> bool:
    """Whether `value` is the stub of a pickled `nn.Module`."""
    return isinstance(value, OrderedDict) and "_modules" in vars(value)


def read_weights_file(path: Path) -> Any:
    """Return the tensors and containers in `path`. Every other object becomes an inert stub."""
    if cause := diagnose_file_format(path):
        raise RobvibError(f"{path} {cause}")
    try:
        is_safetensors = _is_safetensors(_read_header(path))
        content = load_file(path) if is_safetensors else _unpickle_with_stubs(path)
    except (SafetensorError, EOFError, RuntimeError, OSError) as error:
        raise RobvibError(f"{path} {TRUNCATED_MESSAGE}") from error
    except Exception as error:
        raise RobvibError(
            f"cannot read {path} as plain weights, and robvib runs no pickled code; save "
            "model.state_dict() alone, with torch.save and its default pickle_protocol"
        ) from error
    if is_pickled_model(content):
        raise RobvibError(f"{path} {PICKLED_MODEL_MESSAGE}")
    return content


def build_model_file_error(spec: str) -> RobvibError:
    """Return the error for a source or weights file that was passed directly as `--defense`."""
    path = Path(spec).expanduser()
    if path.suffix != ".py" and path.is_file():
        try:
            read_weights_file(path)
        except RobvibError as error:
            return error
    return RobvibError(f"give {spec} as --defense file.py:factory, with --weights if necessary")


def build_onnx_error(path: str) -> RobvibError:
    """Return the error for an ONNX file, with the code that serves it as a function."""
    return RobvibError(
        f"robvib runs {path} through a function. Put these three lines in serve.py: "
        f"`import onnxruntime; session = onnxruntime.InferenceSession({path!r}); "
        "predict = lambda x: session.run(None, {session.get_inputs()[0].name: x})`. "
        "Then give --defense serve.py:predict, and for a rank also the PyTorch model that it was "
        "exported from, as --surrogate nets.py:factory --weights FILE"
    )


def _unpickle_with_stubs(path: Path) -> Any:
    names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
    stubs: list[Any] = [(_select_stub(name), name) for name in names]
    # A file object, because torch.load would choose the format by a path's suffix.
    with torch.serialization.safe_globals(stubs), path.open("rb") as file:
        return torch.load(file, map_location="cpu", weights_only=True)


def _select_stub(name: str) -> type:
    if name in ("builtins.list", "collections.deque"):
        return _ListStub
    return _OpaqueStub if name.startswith(OPAQUE_STATE_PREFIXES) else _DictStub


def _read_header(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(256)


def _is_safetensors(header: bytes) -> bool:
    return header[4:9] == b"\0\0\0\0{"


def diagnose_file_format(path: Path) -> str | None:
    """Return a message that completes "<path> ...", or None if the format is supported."""
    header = _read_header(path)
    if not header:
        return "is empty; copy or download it again"
    if _is_safetensors(header):
        return None
    if LEGACY_MAGIC_NUMBER in header[:32]:
        return (
            "has the format of PyTorch before 1.6, which cannot be read without running its "
            "pickled code; if you trust it, convert it with "
            f"torch.save(torch.load({str(path)!r}, 'cpu', weights_only=False), 'converted.pt')"
        )
    if header.startswith(b"version https://git-lfs"):
        return "is a git-lfs pointer, not the weights; fetch them with `git lfs pull`"
    if header.removeprefix(b"\xef\xbb\xbf").lstrip().startswith(b"<"):
        return "is a web page (HTML or XML), not the weights; the download failed, so repeat it"
    if not header.startswith(b"PK"):
        return "is neither a safetensors file nor one from torch.save"
    try:
        with zipfile.ZipFile(path) as archive:
            members = {name.rpartition("/")[2] for name in archive.namelist()}
    except zipfile.BadZipFile:
        return TRUNCATED_MESSAGE
    advice = "which holds code; if you trust it, give --defense file.py:factory and return"
    if "constants.pkl" in members:
        call = f"torch.jit.load({str(path)!r})"
        return f"is a TorchScript model, {advice} {call}, which needs PyTorch 2.15"
    if members & {"archive_format", "serialized_exported_program.json"}:
        return f"is an exported program, {advice} torch.export.load({str(path)!r}).module()"
    return None if "data.pkl" in members else "is a zip archive, but not one from torch.save"
