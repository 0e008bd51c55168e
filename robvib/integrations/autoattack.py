"""The audit with the interface of the original `autoattack` package (Croce and Hein, 2020).

from robvib.integrations.autoattack import AuditAttack as AutoAttack
"""

import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, ClassVar, NoReturn

import torch
from torch import Tensor, nn

from robvib.integrations import options
from robvib.integrations.base import AttackBase
from robvib.integrations.batch import NativeBatch
from robvib.loaders.input_format import InputFormat
from robvib.loaders.tensor_function import wrap_tensor_function
from robvib.models.eval_mode import use_frozen_eval_mode
from robvib.nets.layers import get_device
from robvib.records.accuracies import compute_accuracies
from robvib.threat import LpThreatModel
from robvib.utils.errors import RobvibError
from robvib.utils.notation import parse_norm
from robvib.utils.runtime import select_device
from robvib.utils.seeding import fork_seeded_rng

# The original package's default `bs`.
PREDICTION_BATCH_SIZE = 250
ATTACKS = ("audit",)
COMPONENT_NAMES = ("apgd", "apgd_targeted", "fab", "square")
COMPONENTS_MESSAGE = (
    "robvib's audit is one adaptive search, without AutoAttack's component attacks; "
    "raise `effort` for a longer search"
)
VERSION_MESSAGE = (
    "version must be 'standard': the audit detects a stochastic model by itself, which replaces "
    "'rand', and `effort` lengthens its search, which replaces 'plus' and 'custom'"
)


class _MissingComponentError(RobvibError, AttributeError):
    """It is an `AttributeError` too, so that `hasattr` works."""


def _check_model(model: Any) -> None:
    if not callable(model):
        raise RobvibError(
            f"model must map a tensor of images to logits, got {type(model).__name__}"
        )


class AuditAttack(AttackBase):
    """robvib's audit. It takes AutoAttack's arguments, but runs none of AutoAttack's attacks.

    `model` is a module or a function from (N, C, H, W) images in [0, 1] to logits. `device`
    defaults to a module's own, and `seed=None` means 0. `effort` multiplies the search's compute.
    """

    _validators: ClassVar = {
        **AttackBase._validators,
        "model": _check_model,
        "norm": parse_norm,
        "epsilon": options.parse_eps,
        "device": select_device,
        "log_path": options.accept_value,
        "version": options.require_value("standard", VERSION_MESSAGE),
        "attacks_to_run": options.require_value(ATTACKS, f"attacks_to_run: {COMPONENTS_MESSAGE}"),
        "is_tf_model": options.require_value(False, "is_tf_model: the model must use PyTorch"),
    }

    def __init__(
        self,
        model: Callable[[Tensor], Tensor],
        norm: str = "Linf",
        eps: float | str = 0.3,
        seed: int | None = None,
        verbose: bool = True,
        attacks_to_run: Sequence[str] | None = (),
        version: str = "standard",
        is_tf_model: bool = False,
        device: torch.device | str | None = None,
        log_path: str | Path | None = None,
        *,
        effort: int = 1,
    ) -> None:
        self.version, self.is_tf_model = version, is_tf_model
        # A tuple, so that `attacks_to_run.remove(...)` raises.
        self.attacks_to_run = tuple(attacks_to_run or ATTACKS)
        self.model, self.norm, self.epsilon = model, norm, eps
        self.device, self.log_path = device, log_path
        self._initialize_search(seed, effort, verbose)
        LpThreatModel.parse(norm, options.parse_eps(eps))

    def __getattr__(self, name: str) -> NoReturn:
        if name in COMPONENT_NAMES:
            raise _MissingComponentError(f"{name}: {COMPONENTS_MESSAGE}")
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def get_logits(self, x: Tensor) -> Tensor:
        return self.model(x)

    def get_seed(self) -> int:
        return self.seed or 0

    def set_version(self, version: str = "standard") -> None:
        self.version = version

    @torch.inference_mode(False)
    def run_standard_evaluation(
        self,
        x_orig: Tensor,
        y_orig: Tensor,
        bs: int | None = None,
        return_labels: bool = False,
        state_path: Path | None = None,
    ) -> Any:
        """Return each image's adversarial example, or the image itself if it has none.

        The search covers all images at once, and passes at most `bs` to the model at a time. With
        `return_labels`, the second result is the model's prediction for each returned image.
        """
        if state_path is not None:
            raise RobvibError(
                "state_path is not supported; robvib.bench saves and resumes a search"
            )
        options.check_batch_size(bs)
        batch, start_time = NativeBatch(x_orig, y_orig, InputFormat()), time.perf_counter()
        threat = batch.parse_threat(self.norm, self.epsilon)
        self._log_line(f"using robvib's audit at {threat}")
        module, device = self._load_module(x_orig)
        result = self._run_search(module, batch, self.norm, [self.epsilon], device, bs)
        clean, robust, _ = compute_accuracies(result.records)
        for message in result.warnings:
            self._append_to_log(f"warning: {message}")
        self._log_line(f"initial accuracy: {clean.value:.2f}%")
        self._log_line(f"total time: {time.perf_counter() - start_time:.1f} s")
        self._log_line(f"robust accuracy: {robust.value:.2f}%")
        (x_adv,) = result.adversarial
        if not return_labels:
            return x_adv
        return x_adv, self._predict_labels(x_adv, bs).to(torch.as_tensor(y_orig))

    def run_standard_evaluation_individual(self, *_arguments: Any, **_options: Any) -> NoReturn:
        raise RobvibError(f"call run_standard_evaluation instead: {COMPONENTS_MESSAGE}")

    @torch.inference_mode(False)
    def clean_accuracy(self, x_orig: Tensor, y_orig: Tensor, bs: int | None = None) -> float:
        """Return the fraction of `x_orig` that the model classifies correctly in eval mode."""
        options.check_batch_size(bs)
        is_correct = self._predict_labels(x_orig, bs) == torch.as_tensor(y_orig).cpu().flatten()
        accuracy = int(is_correct.sum()) / len(is_correct)
        if self.verbose:
            print(f"clean accuracy: {accuracy:.2%}")
        return accuracy

    def _load_module(self, x: Tensor) -> tuple[nn.Module, torch.device]:
        """Return the model as a module, and the device to run it on."""
        if isinstance(self.model, nn.Module):
            return self.model, select_device(self.device or get_device(self.model))
        device = select_device(self.device)
        return wrap_tensor_function(self.model, x[:2].detach().to(device)), device

    def _predict_labels(self, x: Tensor, batch_size: int | None) -> Tensor:
        module, device = self._load_module(x)
        with (
            use_frozen_eval_mode(module, device),
            torch.no_grad(),
            fork_seeded_rng("labels", self.get_seed()),
        ):
            # An image must have the dtype of the weights, and a model may write to its input.
            dtype = next((p.dtype for p in module.parameters() if p.is_floating_point()), x.dtype)
            batches = x.split(batch_size or PREDICTION_BATCH_SIZE)
            logits = [module(batch.to(device, dtype, copy=True)) for batch in batches]
        return torch.cat(logits).argmax(1).cpu()

    def _log_line(self, line: str) -> None:
        if self.verbose:
            print(line)
        self._append_to_log(line)

    def _append_to_log(self, line: str) -> None:
        if self.log_path is not None:
            with Path(self.log_path).open("a", encoding="utf-8") as file:
                print(line, file=file)
