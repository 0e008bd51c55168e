"""Parses `--sbatch` values into the types that submitit expects."""

import json
import re
import shlex
from collections.abc import Callable, Mapping
from typing import Any

from pydantic import TypeAdapter

from robvib.utils.errors import RobvibError

_parse_boolean = TypeAdapter(bool).validate_python
_validate_mapping = TypeAdapter(dict[str, Any]).validate_python


def _parse_exclusive(text: str) -> str | bool | None:
    # submitit would render False as --exclusive=False, which sbatch rejects.
    return text if text in ("user", "mcs", "topo") else _parse_boolean(text) or None


def _parse_gpus(text: str) -> str | int:
    return text if ":" in text else int(text)


_COUNT_OPTIONS = (
    *("nodes", "ntasks_per_node", "cpus_per_task", "cpus_per_gpu", "num_gpus"),
    *("signal_delay_s", "array_parallelism"),
)
_GPU_OPTIONS = ("gpus_per_node", "gpus_per_task")
# For each option that is not a string: its parser, and the expected format for error messages.
PARSERS: dict[str, tuple[Callable[[str], Any], str]] = {
    "time": (int, "whole minutes"),
    **dict.fromkeys(_COUNT_OPTIONS, (int, "a whole number")),
    **dict.fromkeys(_GPU_OPTIONS, (_parse_gpus, "a whole number, or type:number")),
    **dict.fromkeys(("stderr_to_stdout", "use_srun"), (_parse_boolean, "true or false")),
    **dict.fromkeys(("setup", "teardown"), (str.splitlines, "shell commands")),
    "exclusive": (_parse_exclusive, "true, false, user, mcs or topo"),
    "srun_args": (shlex.split, "arguments as in a shell"),
    "additional_parameters": (lambda text: _validate_mapping(json.loads(text)), "a JSON object"),
}


def parse_sbatch_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return `options` with underscores in the names, and with string values parsed."""
    parsed = {}
    for key, value in options.items():
        name = key.replace("-", "_")
        parse, expected = PARSERS.get(name, (str, "text"))
        try:
            parsed[name] = parse(value) if isinstance(value, str) else value
        except ValueError:
            raise RobvibError(f"--sbatch {key}={value}: give {expected}") from None
    return parsed


def has_gpu_request(options: Mapping[str, Any]) -> bool:
    """Whether the parsed `options` request GPUs, or a fraction of one."""
    for name, value in {**options, **(options.get("additional_parameters") or {})}.items():
        if re.fullmatch(r"num_gpus|gpus([-_]per[-_]\w+)?", name):
            return True
        if name.startswith(("gres", "tres")) and re.search(r"\b(gpu|mps|shard)\b", str(value)):
            return True
    return False
