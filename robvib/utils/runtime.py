"""The execution environment of a job: device, cache directory and deadline."""

import ctypes
import platform
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import torch

from robvib.utils.errors import RobvibError


@dataclass(frozen=True)
class Runtime:
    device: torch.device
    cache_directory: Path | None = None
    deadline: float | None = None
    """Seconds since the Unix epoch, for `utils.stopping.handle_stops`."""

    @property
    def precision(self) -> str:
        """The device type and its training precision, which affect results, for cache keys."""
        return f"{self.device.type}-{'bfloat16' if has_native_bfloat16(self.device) else 'float32'}"

    @property
    def hardware(self) -> str:
        if self.device.type == "cuda":
            return torch.cuda.get_device_name(self.device)
        name = torch.cpu.get_capabilities().get("cpu_name") or platform.machine()
        threads = torch.get_num_threads()
        return f"{name}, {threads} thread{'s' * (threads > 1)}"


def select_device(name: str | torch.device | None = None) -> torch.device:
    """Validate the device `name`. The default is the first GPU if there is one, else the CPU."""
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
    except RuntimeError:
        device = None
    if device is None or device.type not in ("cpu", "cuda"):
        raise RobvibError(f"unknown device {name!r}; choose cpu, cuda or cuda:N")
    if device.type == "cpu":
        return torch.device("cpu")
    if (device.index or 0) >= torch.cuda.device_count():
        raise RobvibError(f"no device {name}: PyTorch sees {torch.cuda.device_count()} GPUs here")
    return torch.device("cuda", device.index or 0)


def use_device(device: torch.device) -> torch.cuda.device:
    """Return a context that makes `device` the current CUDA device, which ART uses."""
    # A negative index makes the context a no-op.
    return torch.cuda.device(device if device.type == "cuda" else -1)


def has_native_bfloat16(device: torch.device) -> bool:
    """Return whether `device` has bfloat16 instructions. Emulation is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    capabilities = torch.cpu.get_capabilities()
    return bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))


@cache
def configure_allocator() -> None:
    """Stop glibc from unmapping freed large blocks, whose page faults halve CPU throughput."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        libc = ctypes.CDLL(None)
        libc.mallopt(mmap_threshold, 32 * 2**20)
        libc.mallopt(trim_threshold, 256 * 2**20)
