"""The base class of all defenses: an estimator with scikit-learn's `fit` and `predict`.

`checkpoint` defines the file format, and `cache.trained_models` decides when training is skipped.
"""

import copy
import time
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor, nn

from robvib.cache.code_hash import hash_object, inspect_component
from robvib.cache.external_inputs import InputStates, track_inputs
from robvib.cache.trained_models import CodeHashes, TrainingKey, restore_if_valid, write_entry
from robvib.data import Dataset, Split
from robvib.data.arrays import to_images, to_split
from robvib.data.named import THREAT_DEFAULTS
from robvib.defenses import checkpoint
from robvib.defenses.checkpoint import CustomTrainingInfo, TrainingInfo
from robvib.models.eval_mode import use_frozen_eval_mode
from robvib.models.evaluated import EvaluatedModel
from robvib.nets.classifier import build_classifier
from robvib.threat import LpThreatModel
from robvib.training.objective import StaticObjective
from robvib.training.recipe import Recipe, Task
from robvib.training.trainer import Trainer
from robvib.utils.custom_code import is_custom_class
from robvib.utils.errors import RobvibError, build_unknown_name_error
from robvib.utils.files import create_lock, hash_values, write_file
from robvib.utils.runtime import Runtime, select_device
from robvib.utils.seeding import fork_seeded_rng
from robvib.utils.stopping import check_stop, mark_progress
from robvib.utils.tensorfile import check_replaceable
lazy from robvib.models.art import to_art

FAMILY_BY_SHAPE: dict[tuple[int, ...], str] = {(1, 28, 28): "mnist", (3, 32, 32): "cifar"}


class Defense[R: Recipe]:
    """Subclasses define `name` and `train`, and override the other hooks as needed."""

    name: ClassVar[str]
    label: ClassVar[str] = ""
    # Raise this when a change in the code changes the trained weights.
    version: ClassVar[int] = 1
    Settings: ClassVar[type[Recipe]] = Recipe
    needs_holdout: ClassVar[bool] = False
    # Settings that affect only prediction, so that changing them causes no training.
    after_training: ClassVar[tuple[str, ...]] = ()
    # Attributes that are not hashed: they result from fitting, or are in `TrainingKey` already.
    derived_attributes: ClassVar[set[str]] = {
        *("overrides", "seed", "device", "settings", "shape", "classes_", "training"),
        *("_module", "_evaluated_model", "_input_states", "_code_hashes"),
    }

    settings: R
    shape: tuple[int, ...]
    classes_: list[Any]
    training: TrainingInfo
    # What its training and that of its prerequisites read; None if that cannot be tracked.
    _input_states: InputStates | None = None
    # None for a built-in defense.
    _code_hashes: CodeHashes | None = None

    def __init_subclass__(cls, **arguments: Any) -> None:
        super().__init_subclass__(**arguments)
        if getattr(cls, "name", None) in (None, *(base.__name__ for base in cls.__mro__)):
            cls.name = cls.__name__

    def __init__(
        self, *, seed: int = 0, device: str | torch.device | None = None, **settings: Any
    ) -> None:
        self.overrides = self._validate_settings(settings)
        self.seed = seed
        self.device = select_device(device)
        self._module: nn.Module | None = None
        self._evaluated_model: EvaluatedModel | None = None

    # ---- Hooks ----

    @classmethod
    def list_setting_names(cls) -> list[str]:
        return list(cls.Settings.model_fields)

    def defaults(self, task: Task) -> dict[str, Any]:
        """Return the default settings that depend on the data."""
        return task.get_training_defaults()

    def prerequisites(self) -> list[Defense]:
        """Return the defenses to fit first, on the same images; `train` receives their modules."""
        return []

    def build(self) -> nn.Module:
        """Return the untrained module that is deployed."""
        return build_classifier(self.settings.arch, self.shape, len(self.classes_))

    def train(
        self, module: Any, trainer: Trainer, task: Task, prerequisite_modules: list[Any], /
    ) -> None:
        """Train `module`, the result of `build`, in place."""
        trainer.run(StaticObjective(module), self.settings)

    def compute_identity(self) -> Any:
        """Return a hash of what determines the weights besides the settings, data and seed."""
        if self._code_hashes:
            return self._code_hashes.instance_hash
        return inspect_component(self).content_hash

    # ---- Settings ----

    def _validate_settings(self, settings: dict[str, Any]) -> dict[str, Any]:
        for name in settings.keys() - set(self.list_setting_names()):
            raise build_unknown_name_error(f"{self.name} setting", name, self.list_setting_names())
        parsed = self.Settings.parse(self.name, settings)
        return {name: getattr(parsed, name) for name in settings}

    def copy_with_settings(self, settings: dict[str, Any]) -> Self:
        """Return an unfitted copy in which `settings` override the current ones."""
        clone = copy.copy(self)
        clone.overrides = self._validate_settings(self.overrides | settings)
        clone._module = clone._code_hashes = None
        return clone

    def inherited(self, defense: type[Defense], **changes: Any) -> Defense:
        """Return a new `defense` with this one's seed, architecture and shared overrides."""
        shared = {k: v for k, v in self.overrides.items() if k in defense.list_setting_names()}
        arguments = {"seed": self.seed, **shared, "arch": self.settings.arch, **changes}
        return defense(device=self.device, **arguments)

    def configure(self, task: Task) -> Self:
        """Resolve and validate every setting for `task`, before any training."""
        values = self.defaults(task) | self.overrides
        self.settings = self.Settings.parse(self.name, values)  # type: ignore[assignment]
        self.shape, self.classes_ = task.train.shape, task.classes
        is_hashed = self._code_hashes and self._code_hashes.task_token == task.token
        if is_custom_class(type(self)) and not is_hashed:
            self._code_hashes = CodeHashes.compute(self, task.token)
        return self

    def get_used_settings(self) -> dict[str, Any]:
        return self.settings.model_dump(include=set(self.list_setting_names()))

    def list_changed_settings(self, task: Task) -> list[str]:
        """Return the names of the overrides that differ from the defaults for `task`."""

        def get_default(name: str) -> Any:
            clone = copy.copy(self)
            clone.overrides = {k: v for k, v in self.overrides.items() if k != name}
            try:
                return getattr(clone.configure(task).settings, name)
            except RobvibError:  # The setting has no default here, as eps on custom data.
                return None

        used = self.configure(task).settings
        return sorted(name for name in self.overrides if getattr(used, name) != get_default(name))

    # ---- Cache keys ----

    def compute_code_hash(self) -> str:
        """Return `ModelInfo.code`: the hash of this class, whatever its settings."""
        class_hash = self._code_hashes.class_hash if self._code_hashes else hash_object(type(self))
        return hash_values(self.version, class_hash)

    def compute_training_hash(self, task: Task) -> str:
        return self._build_key(task).compute_training_hash()

    def build_cache_path(self, task: Task, runtime: Runtime) -> Path:
        return self._build_key(task).build_path(runtime)

    def _build_key(self, task: Task) -> TrainingKey:
        settings = self.configure(task).get_used_settings()
        # A user's `train` may read `task.threat` without copying it into its settings.
        owner = next(cls for cls in type(self).__mro__ if "train" in vars(cls))
        uses_threat = self.settings.is_tracked or is_custom_class(owner)
        return TrainingKey(
            name=self.name,
            version=self.version,
            identity=self.compute_identity(),
            settings={k: v for k, v in settings.items() if k not in self.after_training},
            seed=self.seed,
            train_hash=task.train.fingerprint,
            classes=task.classes,
            holdout_hash=task.holdout.fingerprint if self.uses_holdout and task.holdout else None,
            threat=str(task.threat) if uses_threat else None,
            prerequisites=[defense._build_key(task) for defense in self.prerequisites()],
        )

    # ---- Fitting ----

    def fit(self, x: Any, y: Any = None) -> Self:
        """Train on images `x` and labels `y`, or on a `Dataset`'s training split. Uses no cache."""
        if isinstance(x, Dataset):
            return self.fit_task(Task.from_dataset(x), Runtime(self.device))
        train, classes = to_split(x, y)
        family = FAMILY_BY_SHAPE.get(train.shape)
        norm = self.overrides.get("norm", "Linf")
        threat = LpThreatModel(norm, THREAT_DEFAULTS[family].standard[norm]) if family else None
        task = Task(train, None, classes, family, threat)
        return self.fit_task(self.split_holdout(task), Runtime(self.device))

    def split_holdout(self, task: Task) -> Task:
        """Return `task` with a holdout set split off its training images, if one is needed."""
        if not self.configure(task).uses_holdout:
            return task
        train, holdout = task.train.hold_out()
        return replace(task, train=train, holdout=holdout)

    @property
    def uses_holdout(self) -> bool:
        return self.needs_holdout or self.settings.is_tracked

    def fit_task(self, task: Task, runtime: Runtime) -> Self:
        """Load from the cache, or train. Of several workers, one trains and the rest wait."""
        self.configure(task)
        self.device = runtime.device
        if runtime.cache_directory is None:
            self._run_training(task, runtime, None)
            return self
        path = self.build_cache_path(task, runtime)
        with create_lock(path):
            if not restore_if_valid(path, task.token, self._restore_cached_model):
                self._run_training(task, runtime, path)
        return self

    def _run_training(self, task: Task, runtime: Runtime, cache_path: Path | None) -> None:
        if len(task.train) < 4:
            raise RobvibError(f"{len(task.train)} images are too few to train on")
        start_time = time.time()
        prerequisites = [defense.fit_task(task, runtime) for defense in self.prerequisites()]
        check_stop()
        trainer = Trainer(task.train, runtime, self.seed, f"training {self.name}", cache_path)
        trainer.holdout, trainer.threat = task.holdout, task.threat
        with fork_seeded_rng("initial weights", self.seed), track_inputs(self) as trainer.inputs:
            for defense in prerequisites:
                trainer.inputs.inherit_states(defense._input_states, defense.name)
            module = self.build().to(runtime.device)
            self.train(module, trainer, task, [defense.module for defense in prerequisites])
        earlier = [defense.training for defense in prerequisites]
        training = TrainingInfo(
            trained_on=task.train.fingerprint,
            images=len(task.train),
            hardware=runtime.hardware,
            seconds=trainer.seconds,
            prerequisite_seconds=sum(info.seconds + info.prerequisite_seconds for info in earlier),
            peak_bytes=trainer.peak_bytes,
            trained_parameters=trainer.trained_parameters,
            history=[*(earlier[0].history if earlier else []), *trainer.history],
        )
        self.set_fitted_module(module, training)
        self._set_input_states(states := trainer.inputs.states, start_time)
        if cache_path:
            header = checkpoint.build_header(self) | {"inputs": states, "started": start_time}
            write_entry(cache_path, self.get_cached_weights(), header, task.token)
            trainer.delete_state_files()
            if states is not None:
                mark_progress()

    def _restore_cached_model(self, weights: dict[str, Tensor], header: dict[str, Any]) -> None:
        checkpoint.restore_weights(self, weights, header)
        self._set_input_states(header["inputs"], header.get("started", 0.0))

    def set_fitted_module(self, module: nn.Module, training: TrainingInfo) -> None:
        self._module, self.training = module.eval().requires_grad_(True), training

    def _set_input_states(self, states: InputStates | None, start_time: float) -> None:
        self._input_states = states
        if states != {}:
            # Records are published, so they hold no paths and no names of variables.
            hashes = states and {hash_values(key): state for key, state in states.items()}
            provenance = vars(self.training)
            self.training = CustomTrainingInfo(**provenance, inputs=hashes, started=start_time)

    # ---- Prediction ----

    @property
    def is_fitted(self) -> bool:
        return self._module is not None

    @property
    def module(self) -> nn.Module:
        """The fitted module, in eval mode. It maps (N, C, H, W) images in [0, 1] to logits."""
        if self._module is None:
            raise RobvibError(f"{self.name} is not fitted yet; call fit(x, y) first")
        return self._module

    def predict_proba(self, x: Any) -> np.ndarray:
        """Return the (N, classes) probabilities of the images `x`, in the order of `classes_`."""
        module, images = self.module, to_images(x)
        if images.shape[1:] != self.shape:
            raise RobvibError(f"fitted on images of shape {self.shape}, not {images.shape[1:]}")
        indices = np.arange(len(images))
        split = Split(images, np.zeros_like(indices), indices)
        with use_frozen_eval_mode(module, self.device):
            # Reused, because inspecting the module costs more than a few predictions do.
            model = self._evaluated_model
            if model is None or (model.adapted_module, model.device) != (module, self.device):
                model = self._evaluated_model = EvaluatedModel(module, split, self.device)
            chunks = [model.compute_log_probabilities(chunk) for chunk in split.iterate_images()]
        return torch.cat(chunks).exp().numpy()

    def predict(self, x: Any) -> np.ndarray:
        """Return the N predicted labels of the images `x`."""
        class_indices = self.predict_proba(x).argmax(1)
        return np.asarray(self.classes_)[class_indices]

    def as_art(self) -> Any:
        """Return the fitted module as an ART `PyTorchClassifier`."""
        return to_art(self.module, self.shape, len(self.classes_), self.device)

    # ---- Checkpoints ----

    def get_cached_weights(self) -> dict[str, Tensor]:
        """Return the tensors of a cache entry, which `restore_module` receives."""
        return self.module.state_dict()

    def get_checkpoint_content(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """Return a checkpoint's tensors, and any further header fields for `restore_module`."""
        return self.module.state_dict(), {}

    def restore_module(self, weights: dict[str, Tensor], header: dict[str, Any]) -> nn.Module:
        """Return the fitted module from the content of a checkpoint or a cache entry."""
        module = self.build()
        module.load_state_dict(weights)
        return module

    def save(self, path: str | Path) -> None:
        """Write a checkpoint. Overwrites only an unmodified robvib checkpoint."""
        check_replaceable(Path(path))
        write_file(Path(path), checkpoint.serialize_defense(self))

    @classmethod
    def load(cls, path: str | Path, **arguments: Any) -> Defense:
        """Read a checkpoint. `arguments` go to the constructor: `device`, or settings."""
        return checkpoint.read_defense(cls, Path(path), arguments)
