"""The audit as a `torchattacks.Attack`."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torchattacks.attack import Attack

from robvib.integrations import options
from robvib.integrations.base import AttackBase
from robvib.integrations.batch import NativeBatch
from robvib.loaders.input_format import InputFormat
from robvib.threat import LpThreatModel
from robvib.utils.errors import RobvibError
from robvib.utils.notation import parse_norm
from robvib.utils.runtime import select_device

_require_eval_mode = options.require_value(
    False, "the audit runs the model in eval mode, where it also gets an RNN's gradients"
)


def _check_model(model: Any) -> None:
    if not isinstance(model, nn.Module):
        raise RobvibError(f"model must be a torch.nn.Module, got {type(model).__name__}")


class AuditAttack(AttackBase, Attack):
    """robvib's audit: `AuditAttack(model, eps=8/255)(images, labels)`.

    As for every torchattacks attack, `eps` is on the [0, 1] scale, even for normalized inputs.
    `effort` multiplies the search's compute, and `verbose` shows its progress.
    """

    _validators: ClassVar = {
        **AttackBase._validators,
        **dict.fromkeys(("attack", "model_name", "normalization_used"), options.accept_value),
        **dict.fromkeys(
            ("_model_training", "_batchnorm_training", "_dropout_training"), _require_eval_mode
        ),
        "model": _check_model,
        "norm": parse_norm,
        "eps": options.parse_eps,
        "device": select_device,
        "targeted": options.require_value(False, options.TARGETED_MESSAGE),
        "attack_mode": options.require_value("default", options.TARGETED_MESSAGE),
        "supported_mode": options.require_value(["default"], options.TARGETED_MESSAGE),
    }
    _warns_of_training_mode = False

    def __init__(
        self,
        model: nn.Module,
        norm: str = "Linf",
        eps: float | str = 8 / 255,
        *,
        seed: int | None = 0,
        effort: int = 1,
        verbose: bool = False,
    ) -> None:
        Attack.__init__(self, "AuditAttack", model)
        self.norm, self.eps = norm, eps
        self._initialize_search(seed, effort, verbose)
        LpThreatModel.parse(norm, options.parse_eps(eps))

    def __call__(self, inputs: Tensor, labels: Tensor | None = None) -> Tensor:
        # The base class restores only the top-level training flag, and nothing after an error.
        return self.forward(inputs, labels)

    @torch.inference_mode(False)
    def forward(self, inputs: Tensor, labels: Tensor | None = None) -> Tensor:
        """Return each image's adversarial example, or the image itself if it has none."""
        module, input_format = self.model, InputFormat()
        if self._normalization_applied is not None:
            mean, std = (self.normalization_used[name] for name in ("mean", "std"))
            normalized = InputFormat(-mean / std, (1 - mean) / std)
            # Inside a `MultiAttack` the inputs are in [0, 1], and only the model's are normalized.
            if self._normalization_applied:
                input_format = normalized
            else:
                module = normalized.wrap_module(module)
        batch = NativeBatch(inputs, labels, input_format, eps_scale=1)
        device = self.device or inputs.device
        return (
            self._run_search(module, batch, self.norm, [self.eps], device).adversarial[0].to(device)
        )

    def _set_mode_targeted(self, _mode: str, _quiet: bool) -> None:
        raise RobvibError(options.TARGETED_MESSAGE)
