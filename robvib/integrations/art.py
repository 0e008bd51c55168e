"""The audit as an evasion attack of the Adversarial Robustness Toolbox."""

from typing import Any, ClassVar

import numpy as np
import torch
lazy from art.attacks.attack import EvasionAttack
lazy from art.estimators.classification import PyTorchClassifier

from robvib.integrations import options
from robvib.integrations.base import AttackBase
from robvib.integrations.batch import NativeBatch
from robvib.loaders.art import build_module, get_input_format
from robvib.models.eval_mode import use_frozen_eval_mode
from robvib.utils.art_config import create_art_config
from robvib.utils.errors import RobvibError
from robvib.utils.notation import parse_norm
from robvib.utils.seeding import fork_seeded_rng

# The lazy imports above run at their first use below.
create_art_config()

NORM_NAMES = {"inf": "Linf", np.inf: "Linf", 2: "L2", 1: "L1"}


def _parse_norm(norm: Any) -> str:
    return parse_norm(NORM_NAMES.get(norm, norm))


class AuditAttack(AttackBase, EvasionAttack):
    """robvib's audit: `AuditAttack(classifier, eps=8/255).generate(x, y)`.

    `eps` is on the scale of the classifier's `clip_values`. The search passes at most `batch_size`
    images to the model at a time, and `effort` multiplies its compute.
    """

    attack_params: ClassVar = [
        *EvasionAttack.attack_params,
        *("norm", "eps", "targeted", "batch_size", "seed", "effort", "verbose"),
    ]
    _estimator_requirements = (PyTorchClassifier,)
    _validators: ClassVar = {
        **AttackBase._validators,
        "norm": _parse_norm,
        "eps": options.parse_eps,
        "batch_size": options.check_batch_size,
        "targeted": options.require_value(False, options.TARGETED_MESSAGE),
    }
    _warns_of_training_mode = False

    def __init__(
        self,
        estimator: PyTorchClassifier,
        norm: float | str = np.inf,
        eps: float | str = 0.3,
        *,
        targeted: bool = False,
        batch_size: int | None = None,
        seed: int | None = 0,
        effort: int = 1,
        verbose: bool = True,
    ) -> None:
        EvasionAttack.__init__(self, estimator=estimator)
        self.norm, self.eps, self.targeted, self.batch_size = norm, eps, targeted, batch_size
        self._initialize_search(seed, effort, verbose)

    @torch.inference_mode(False)
    def generate(self, x: np.ndarray, y: np.ndarray | None = None, **kwargs: Any) -> np.ndarray:
        """Return each image's adversarial example, or the image itself if it has none.

        `y` holds class indices or one-hot labels, and defaults to the classifier's predictions.
        """
        # ART's own wrappers pass `mask=None`.
        if names := [name for name, value in kwargs.items() if value is not None]:
            raise RobvibError(f"AuditAttack.generate cannot honor {', '.join(names)}")
        classifier, x = self.estimator, np.array(x, np.float32)
        module = build_module(classifier)
        if y is None:
            with use_frozen_eval_mode(module, classifier.device), fork_seeded_rng("labels"):
                y = classifier.predict(x.copy(), batch_size=self.batch_size or 128)
            # A binary classifier with one output gives the probability of class 1.
            y = y.round() if y.shape[1] == 1 else y
        y = np.asarray(y)
        labels = y.argmax(1) if y.ndim == 2 and y.shape[1] > 1 else y
        batch = NativeBatch(torch.from_numpy(x), labels, get_input_format(classifier))
        arguments = _parse_norm(self.norm), [self.eps], classifier.device, self.batch_size
        return self._run_search(module, batch, *arguments).adversarial[0].numpy()
