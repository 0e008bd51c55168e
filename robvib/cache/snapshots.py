"""Assigns the model key, by checking that a model reproduces its stored outputs.

A snapshot is a directory, named after the key, that holds the model's outputs and gradients on a
few test images (`real-*.npz`) and its outputs on a few images from each attack (`attacked-*.npz`).
A model with the same `hash_model` that does not reproduce them gets a new snapshot and key.
"""

import logging
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from robvib.cache.code_hash import hash_object
from robvib.cache.model_hash import hash_function, hash_model
from robvib.data import Split
from robvib.models.deployed.model import DeployedModel
from robvib.models.evaluated import EvaluatedModel
from robvib.models.margins import center_logits, compute_margin_gradient, select_competing_classes
from robvib.records.archive import Arrays, DamagedFile, read_arrays, write_arrays
from robvib.utils.errors import format_error
from robvib.utils.files import create_lock, hash_values
from robvib.utils.seeding import fork_seeded_rng

log = logging.getLogger("robvib")
TEST_IMAGE_COUNT = 8
GRADIENT_IMAGE_COUNT = 4
# Only this many `attacked-*` files are checked, newest first.
MAX_CHECKED_ATTACK_FILES = 12
# Forward passes that are averaged for a model with an RNG that robvib cannot seed.
UNSEEDED_PASS_COUNT = 8
RELATIVE_TOLERANCES = {"outputs": 1e-4, "gradients": 0.02}
SNAPSHOT_FORMAT = 2


@dataclass(frozen=True)
class BehaviorSnapshot:
    model: EvaluatedModel
    directory: Path

    @classmethod
    def find_or_create(
        cls, model: EvaluatedModel, test: Split, cache_directory: Path, name: str = ""
    ) -> BehaviorSnapshot:
        """Return the stored snapshot that `model` reproduces, or else a new one.

        `name` identifies a deployed function, together with its version.
        """
        if isinstance(model, DeployedModel):
            model_hash = hash_function(model.adapted_module, model.function, name, test.shape)
            if model.function.deployment.version is None:
                return _UnstoredSnapshot(model, cache_directory / "evidence" / model_hash)
        else:
            model_hash = hash_model(model.adapted_module, test.shape)
        parent, sample = cache_directory / "evidence" / model_hash, test[:TEST_IMAGE_COUNT]
        with create_lock(parent):
            candidates = [cls(model, directory) for directory in sorted(parent.glob("*/"))]
            snapshot = next(filter(cls._is_reproduced, candidates), None)
            if snapshot is None:
                key = hash_values(model_hash, len(candidates)) if candidates else model_hash
                snapshot = cls(model, parent / key)
            if not (path := snapshot.directory / f"real-{sample.fingerprint}.npz").exists():
                snapshot._write_file(path, _append_noisy_copies(sample.x), GRADIENT_IMAGE_COUNT)
        return snapshot

    @property
    def key(self) -> str:
        """`ModelInfo.key`, which is part of the key of every result."""
        return self.directory.name

    def add_attacked_images(self, x_adv: Tensor) -> None:
        """Store the outputs on `x_adv`, to detect a change that affects only attacked images."""
        self._write_file(self.directory / f"attacked-{hash_object(x_adv)}.npz", x_adv, 0)

    def _write_file(self, path: Path, x: Tensor, gradient_count: int) -> None:
        # The paths hold no version, so every release that shares the cache reads these files.
        header = {"format": SNAPSHOT_FORMAT, "gradients": gradient_count}
        write_arrays(path, header, self._run_model(x, gradient_count))

    def _is_reproduced(self) -> bool:
        attacked = sorted(self.directory.glob("attacked-*"), key=lambda path: -path.stat().st_mtime)
        paths = [*self.directory.glob("real-*"), *attacked[:MAX_CHECKED_ATTACK_FILES]]
        return all(map(self._is_file_reproduced, paths))

    def _is_file_reproduced(self, path: Path) -> bool:
        try:
            header, expected = read_arrays(path)
        except DamagedFile:
            # A new key would remove the model's results from the tables, though it has not changed.
            path.unlink()
            return True
        try:
            actual = self._run_model(torch.from_numpy(expected["x"]), header["gradients"])
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # A model that now fails on these images has changed too.
            log.info("stored results are not reused: %s", format_error(error))
            return False
        has_same_shape = actual["outputs"].shape[1:] == expected["outputs"].shape[1:]
        if actual.keys() != expected.keys() or not has_same_shape:
            return False
        # A large offset or a masked logit would dominate the relative tolerance.
        classes = select_competing_classes(torch.from_numpy(expected["outputs"][0]))
        for arrays in (expected, actual):
            arrays["outputs"] = center_logits(torch.from_numpy(arrays["outputs"]), classes).numpy()
        return all(
            _is_close(expected[name], actual[name], RELATIVE_TOLERANCES[name])
            for name in actual.keys() - {"x"}
        )

    def _run_model(self, x: Tensor, gradient_count: int) -> Arrays:
        """Return `x`, its logits, and the margin gradients of its first `gradient_count` images.

        The logits and gradients have a leading axis for the forward passes.
        """
        reference, x = self.model.reference_model, x.to(self.model.device)

        @torch.no_grad()
        def run_pass() -> dict[str, Tensor]:
            with fork_seeded_rng("evidence"):
                tensors = {"outputs": reference.compute_logits(x).nan_to_num(0.0)}
                if gradient_count and reference.is_differentiable:
                    y = tensors["outputs"][:gradient_count].argmax(1)
                    tensors["gradients"] = reference.map_batches(
                        partial(compute_margin_gradient, reference), x[:gradient_count], y
                    )
                return tensors

        passes = [run_pass() for _ in range(2 if self.model.is_stochastic else 1)]
        if not torch.equal(passes[0]["outputs"], passes[-1]["outputs"]):
            passes += [run_pass() for _ in range(UNSEEDED_PASS_COUNT - 2)]
        stacked = {name: torch.stack([tensors[name] for tensors in passes]) for name in passes[0]}
        return {name: values.cpu().numpy() for name, values in (stacked | {"x": x}).items()}


class _UnstoredSnapshot(BehaviorSnapshot):
    """For a function without a version, whose key no later command has."""

    def add_attacked_images(self, x_adv: Tensor) -> None:
        pass


def _append_noisy_copies(x: Tensor) -> Tensor:
    with fork_seeded_rng("evidence"):
        eps = torch.tensor([0.02, 0.1, 0.3, 0.5]).repeat(len(x))[: len(x)].view(-1, 1, 1, 1)
        return torch.cat([x, (x + eps * torch.randn_like(x).sign()).clamp(0, 1)])


def _is_close(expected: np.ndarray, actual: np.ndarray, tolerance: float) -> bool:
    """Whether the means over axis 0 agree within a relative `tolerance` and 3 standard errors."""
    expected, actual = expected.astype(float), actual.astype(float)
    variance = sum(passes.var(0).mean() / max(1, len(passes) - 1) for passes in (expected, actual))
    squared_error = np.square(expected.mean(0) - actual.mean(0)).mean()
    return bool(squared_error <= 9 * variance + tolerance**2 * np.square(expected).mean())
