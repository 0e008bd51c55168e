"""The training loop. It saves its state after every epoch and at a stop, and resumes from there."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from robvib.cache.external_inputs import InputTracker, has_unchanged_inputs
from robvib.data import Split
from robvib.data.dataset import to_float
from robvib.threat import LpThreatModel
from robvib.training.augment import augment_batch
from robvib.training.memory import measure_peak_bytes
from robvib.training.objective import Batch, Objective
from robvib.training.recipe import Recipe
from robvib.training.tracking import EpochAccuracy, EpochTracker, copy_tensors
from robvib.utils.cuda_graphs import CudaGraphStep
from robvib.utils.errors import RobvibError
from robvib.utils.progress import track_progress
from robvib.utils.runtime import Runtime, configure_allocator, has_native_bfloat16
from robvib.utils.seeding import fork_seeded_rng, get_rng_states, set_rng_states
from robvib.utils.stopping import check_stop, defer_stop, is_stop_due, mark_progress
from robvib.utils.tensorfile import read_tensors, write_tensors

log = logging.getLogger("robvib")
WARMUP_FRACTION = 0.03
MAX_TRAINING_BYTES = 16 * 2**30


@dataclass
class Trainer:
    """Trains objectives on the split `data`, and accumulates the resource usage.

    Each call of `run` is one phase. If `checkpoint`, the path of the final model, is set, each
    phase saves its state in the same directory after every epoch and at a stop. A state is resumed
    only if `inputs`, which custom training code has read, are unchanged. `holdout` and `threat` are
    used by the settings `track` and `keep_best`.
    """

    data: Split
    runtime: Runtime
    seed: int
    label: str = "training"
    checkpoint: Path | None = None
    holdout: Split | None = None
    threat: LpThreatModel | None = None
    inputs: InputTracker = field(default_factory=InputTracker)
    history: list[EpochAccuracy] = field(default_factory=list)
    seconds: float = 0.0
    peak_bytes: int = 0
    trained_parameters: int = 0
    # The epochs of each phase so far, and the parameters that any of them trained.
    _phase_epochs: list[int] = field(default_factory=list)
    _trained: set[Tensor] = field(default_factory=set)

    def run(self, objective: Objective, recipe: Recipe) -> None:
        """Minimize `objective` in place, with the optimizer and the schedule of `recipe`."""
        size = len(self.data) * self.data.source_pixels[0].nbytes
        if size > MAX_TRAINING_BYTES:
            raise RobvibError(f"the training images take {size / 2**30:.0f} GiB; the limit is 16")
        configure_allocator()
        start_time = time.perf_counter()
        device = self.runtime.device
        layout = torch.channels_last if objective.static else torch.contiguous_format
        objective.to(device).to(memory_format=layout)
        step = _TrainingStep(objective, recipe, self.data, device)
        if recipe.is_tracked:
            step.tracker = EpochTracker(objective.net, recipe, self.holdout, self.threat)
        earlier_epochs = sum(self._phase_epochs)
        state_path = self._get_state_path(len(self._phase_epochs))
        self._phase_epochs.append(recipe.epochs)
        first_epoch = self._resume(step, state_path)
        start_time -= self.seconds
        run_step = CudaGraphStep(step.run, device, enabled=objective.static)

        def save_state(epoch: int) -> None:
            self.seconds = time.perf_counter() - start_time
            if state_path and self.inputs.states is not None:
                header = {"epochs": epoch, "seconds": self.seconds}
                header |= {"steps": step.batch_index, "peak": self.peak_bytes}
                progress_fields = {"history": step.history, "inputs": self.inputs.states}
                tensors = step.get_state() | step.rng_states
                write_tensors(state_path, tensors, header | progress_fields)

        for epoch in track_progress(range(first_epoch, recipe.epochs), self.label, "epoch"):
            # One random stream per epoch makes resumed and uninterrupted training identical.
            epoch_rng = fork_seeded_rng("epoch", self.seed, earlier_epochs + epoch)
            if step.batch_index < step.steps_per_epoch:
                with defer_stop("until_exit"), epoch_rng:
                    self._run_steps(step, run_step, epoch)
                    # After the last epoch too, since a later phase may be the one that is stopped.
                    save_state(epoch)
                check_stop()
            if step.tracker and len(step.history) == epoch:
                step.tracker.evaluate_epoch(step.average)
                save_state(epoch)
                self._mark_progress()
            step.batch_index = 0
        step.finish()
        self.history += step.history
        objective.to(memory_format=torch.contiguous_format)
        self._trained |= set(step.trainable)
        self.trained_parameters = sum(parameter.numel() for parameter in self._trained)

    @torch.enable_grad()
    def _run_steps(self, step: _TrainingStep, run_step: Callable[[], None], epoch: int) -> None:
        """Run the remaining steps of `epoch`, or return early if a stop is due."""
        batches = step.shuffle_batches()
        if step.batch_index:
            set_rng_states(step.rng_states, step.device)
        for indices in track_progress(batches[step.batch_index :], "steps", "step"):
            step.set_batch(epoch * step.steps_per_epoch + step.batch_index, indices)
            # By the second step the optimizer's state exists.
            if epoch == 0 and step.batch_index == min(1, step.steps_per_epoch - 1):
                peak = measure_peak_bytes(step.run, step.get_state().values())
                self.peak_bytes = max(self.peak_bytes, peak)
            else:
                run_step()
            step.batch_index += 1
            self._mark_progress()
            if is_stop_due():
                break
        step.rng_states = get_rng_states(step.device)
        if not step.loss.isfinite():
            raise RobvibError(
                f"{self.label} diverged in epoch {epoch + 1}: its loss is {step.loss.item()}; "
                "check the loss, or try a lower lr"
            )

    def _mark_progress(self) -> None:
        if self.checkpoint and self.inputs.states is not None:
            mark_progress()

    def delete_state_files(self) -> None:
        """Delete the saved state of every phase. Call it after the final model is saved."""
        for state_path in filter(None, map(self._get_state_path, range(len(self._phase_epochs)))):
            state_path.unlink(missing_ok=True)

    def _get_state_path(self, phase: int) -> Path | None:
        return self.checkpoint and self.checkpoint.with_suffix(f".{phase}.unfinished")

    def _resume(self, step: _TrainingStep, state_path: Path | None) -> int:
        """Restore the state at `state_path` if it is valid, and return the index of its epoch."""
        if not state_path or not state_path.exists():
            return 0
        try:
            tensors, header = read_tensors(state_path)
        except RobvibError as error:
            log.debug("restarting the training phase: %s", error)
            return 0
        if self.inputs.states is None or not has_unchanged_inputs(header.get("inputs", {})):
            return 0
        self.inputs.inherited_states |= header.get("inputs", {})
        step.restore(tensors)
        step.batch_index = header.get("steps", 0)
        if step.tracker:
            step.tracker.history = header["history"]
        self.seconds, self.peak_bytes = header["seconds"], header["peak"]
        return header["epochs"]


def _compute_lr_factor(elapsed: Tensor, decay_from: float) -> Tensor:
    warmup, decay = 0.1 + elapsed / WARMUP_FRACTION, (1 - elapsed) / max(1 - decay_from, 1e-9)
    return torch.minimum(warmup, decay).clamp(max=1)


class _TrainingStep:
    """One optimizer step. Its inputs are preallocated tensors, so a CUDA graph can replay it."""

    def __init__(
        self, objective: Objective, recipe: Recipe, data: Split, device: torch.device
    ) -> None:
        self.objective, self.recipe, self.device = objective, recipe, device
        self.pixels, self.labels = data.pixels.to(device), data.y.to(device)
        batch_size = min(recipe.batch_size, len(data))
        self.indices = torch.zeros(batch_size, dtype=torch.long, device=device)
        self.steps_per_epoch = len(data) // batch_size
        self.total_steps = self.steps_per_epoch * recipe.epochs
        self.elapsed = torch.zeros((), device=device)
        self.loss = torch.zeros((), device=device)
        self.use_bfloat16 = has_native_bfloat16(device)

        groups = objective.get_parameter_groups(recipe.lr)
        self.peak_lrs = [group["lr"] for group in groups]
        for group in groups:
            group["lr"] = torch.zeros((), device=device)
        options: dict[str, Any] = {"weight_decay": recipe.weight_decay, "fused": True}
        self.optimizer = (
            torch.optim.AdamW(groups, capturable=device.type == "cuda", **options)
            if recipe.optimizer == "adam"
            else torch.optim.SGD(groups, momentum=0.9, nesterov=True, **options)
        )
        self.trainable = [p for p in objective.net.parameters() if p.requires_grad]
        self.weights = [w for w in objective.net.state_dict().values() if w.is_floating_point()]
        self.average = [weight.clone() for weight in self.weights] if recipe.averaging else []
        ema_decay = 1 - 1 / max(1, recipe.averaging * self.total_steps)
        self.update_average = get_ema_multi_avg_fn(ema_decay)
        self.tracker: EpochTracker | None = None
        # The number of finished steps in the current epoch, and the random state after them.
        self.batch_index = 0
        self.rng_states: dict[str, Tensor] = {}

    @property
    def history(self) -> list[EpochAccuracy]:
        return self.tracker.history if self.tracker else []

    def shuffle_batches(self) -> Tensor:
        order = torch.randperm(len(self.labels))[: self.steps_per_epoch * len(self.indices)]
        return order.view(self.steps_per_epoch, -1).to(self.device)

    def set_batch(self, step_index: int, indices: Tensor) -> None:
        self.indices.copy_(indices)
        self.elapsed.fill_(step_index / self.total_steps)

    def run(self) -> None:
        lr_factor = _compute_lr_factor(self.elapsed, self.recipe.decay_from)
        for group, peak in zip(self.optimizer.param_groups, self.peak_lrs, strict=True):
            group["lr"].copy_(peak * lr_factor)
        x = augment_batch(to_float(self.pixels[self.indices]), self.recipe.augment)
        if self.objective.static:
            x = x.contiguous(memory_format=torch.channels_last)
        self.optimizer.zero_grad()
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.use_bfloat16):
            loss = self.objective(Batch(x, self.labels[self.indices], self.indices, self.elapsed))
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            actual = f"{loss.numel()} numbers" if isinstance(loss, Tensor) else repr(loss)
            raise RobvibError(f"the loss must return one number as a tensor, not {actual}")
        # Inside another autocast block, the rounded weights of this step would be reused forever.
        torch.clear_autocast_cache()
        loss.backward()
        if self.recipe.clip:
            nn.utils.clip_grad_norm_(self.trainable, self.recipe.clip)
        self.optimizer.step()
        self.loss.copy_(loss.detach().squeeze())
        if self.average:
            self.update_average(self.average, self.weights, 0)

    def finish(self) -> None:
        self.optimizer.zero_grad()
        copy_tensors(self.average, self.weights)
        if self.tracker:
            copy_tensors(self.tracker.best, self.weights)

    def get_state(self) -> dict[str, Tensor]:
        state = {f"objective/{name}": value for name, value in self.objective.state_dict().items()}
        state |= {f"average/{index}": value for index, value in enumerate(self.average)}
        best = self.tracker.best if self.tracker else []
        state |= {f"best/{index}": value for index, value in enumerate(best)}
        for index, moments in self.optimizer.state_dict()["state"].items():
            state |= {f"optimizer/{index}/{name}": value for name, value in moments.items()}
        return state

    def restore(self, saved: dict[str, Tensor]) -> None:
        for name, tensor in self.get_state().items():
            tensor.copy_(saved[name])
        self.rng_states = {name: saved[name] for name in saved if name.startswith("rng/")}
        parameters = [p for group in self.optimizer.param_groups for p in group["params"]]
        for name, value in saved.items():
            if name.startswith("optimizer/"):
                _, index, moment = name.split("/")
                parameter = parameters[int(index)]
                # Fused optimizers read memory in order, so moments need their parameter's layout.
                template = parameter if value.shape == parameter.shape else value.to(self.device)
                self.optimizer.state[parameter][moment] = torch.empty_like(template).copy_(value)
