"""How one forward pass runs: its precision, layout, padding and kernels, and CUDA graph support."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from robvib.models.optimizations import log_skipped
from robvib.utils.cuda_graphs import can_capture_graph
from robvib.utils.kernels import InputGradientKernels
from robvib.utils.precision import use_strict_float32
from robvib.utils.seeding import fork_seeded_rng


@dataclass(frozen=True)
class ExecutionConfig:
    """The defaults run a module unchanged, in strict float32."""

    dtype: torch.dtype = torch.float32
    layout: torch.memory_format = torch.contiguous_format
    allow_tf32: bool = False
    # The module takes float32 inputs, and continues in bfloat16 after its first layer.
    is_mixed: bool = False
    # The number of input values from which a CPU uses `InputGradientKernels`.
    min_kernel_values: float = math.inf
    # False disables padding, CUDA graphs and converted copies.
    accelerate: bool = True
    use_cudnn: bool = True
    min_batch_size: int = 1

    def get_precision_name(self, device: torch.device) -> str:
        """Return "float32", "tf32", "bfloat16" or "mixed"."""
        if self.is_mixed:
            return "mixed"
        is_tf32 = self.dtype == torch.float32 and self.allow_tf32 and device.type == "cuda"
        return "tf32" if is_tf32 else str(self.dtype).removeprefix("torch.")

    @contextmanager
    def select_kernels(self, x: Tensor) -> Iterator[None]:
        """Apply this configuration's kernel choices to a forward pass on the batch `x`."""
        with ExitStack() as stack:
            if x.is_cuda and self.get_precision_name(x.device) in ("float32", "mixed"):
                stack.enter_context(use_strict_float32())
            if not x.is_cuda and x.requires_grad and x.numel() >= self.min_kernel_values:
                stack.enter_context(InputGradientKernels())
            if not self.use_cudnn:
                # `cudnn.flags` would also reset the precision switches.
                cudnn = torch.backends.cudnn
                stack.callback(setattr, cudnn, "enabled", cudnn.enabled)
                cudnn.enabled = False
            yield


def can_replay_model(
    model: Callable[[Tensor], Tensor], forward_backward: Callable[[Tensor], object], x: Tensor
) -> bool:
    """Return whether a CUDA graph of `forward_backward(x)` would behave as `model` does."""
    with fork_seeded_rng("probe"):
        if not can_capture_graph(lambda: forward_backward(x), x.device):
            log_skipped("CUDA graphs", "the model synchronizes with the GPU, or has no gradient")
            return False
        # A graph would repeat random numbers that come from the CPU.
        rng_state = torch.cuda.get_rng_state(x.device)
        outputs = model(x)
        torch.cuda.set_rng_state(rng_state, x.device)
        if not (is_repeatable := torch.equal(outputs, model(x))):
            log_skipped("CUDA graphs", "the model draws random numbers outside the GPU")
        return is_repeatable
