"""Converts an ART classifier to an `nn.Module` with the same predictions, or raises an error."""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
lazy from art.estimators.certification.randomized_smoothing import PyTorchRandomizedSmoothing
lazy from art.estimators.classification import PyTorchClassifier
lazy from art.preprocessing.standardisation_mean_std.numpy import StandardisationMeanStd
lazy from art.preprocessing.standardisation_mean_std.pytorch import StandardisationMeanStdPyTorch
lazy from art.preprocessing.standardisation_mean_std.utils import broadcastable_mean_std
lazy from scipy.stats import binom

from robvib.loaders.input_format import ChannelsLast, InputFormat, Rescaled
from robvib.models.eval_mode import use_frozen_eval_mode
from robvib.nets.layers import get_device
from robvib.nets.stochastic import compute_log_mean_probability
from robvib.utils.errors import RobvibError, format_error
from robvib.utils.seeding import fork_seeded_rng

# The methods that ART's `predict` calls.
PREDICTION_METHODS = (
    *("predict", "_apply_preprocessing", "_apply_postprocessing", "_make_model_wrapper"),
    *("_predict_classifier", "_prediction_counts", "_noisy_samples"),
)
VERIFICATION_IMAGE_COUNT = 8
ADVICE = "write its whole prediction as one nn.Module"


def is_art_classifier(model: object) -> bool:
    """Whether `model` is ART's `PyTorchClassifier`, without importing ART."""
    return any(cls.__name__ == "PyTorchClassifier" for cls in type(model).__mro__)


# The wrappers' class and attribute names are part of a model's stored key, so they must not change.
# Their buffers are not persistent, so that --weights only has to match `model`.
class _Stretched(Rescaled):
    """Rescales [0, 1] to ART's `clip_values`."""


class _Standardised(nn.Module):
    mean: Tensor
    std: Tensor

    def __init__(self, model: nn.Module, mean: np.ndarray, std: np.ndarray) -> None:
        super().__init__()
        self.model = model
        for name, value in {"mean": mean, "std": std}.items():
            buffer = torch.tensor(value, dtype=torch.float32, device=get_device(model))
            self.register_buffer(name, buffer, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.model((x - self.mean) / self.std)


class _Smoothed(nn.Module):
    """Randomized smoothing as ART predicts it: a one-hot vote, plus an output for abstention.

    ART returns zeros for an abstention, and their argmax would count as class 0.
    """

    has_abstention_output = True
    votes_needed: Tensor

    def __init__(self, model: nn.Module, draws: int, scale: float, alpha: float) -> None:
        super().__init__()
        self.model, self.draws, self.scale = model, draws, scale
        # Indexed by the top two classes' total votes. With alpha >= 1, every p-value passes.
        min_votes = (binom.isf(alpha / 2, np.arange(draws + 1), 0.5) + 1) * (alpha < 1)
        self.register_buffer("votes_needed", torch.tensor(min_votes).long(), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        noisy_images = (x + self.scale * torch.randn_like(x) for _ in range(self.draws))
        logits = torch.stack([self.model(noisy) for noisy in noisy_images])
        # The abstention copies the second largest logit: it gets no vote, but has a gradient.
        logits = torch.cat([logits, logits.topk(2).values[..., 1:]], 2)
        classes = torch.arange(logits.shape[2], device=x.device)
        votes = (logits.argmax(2, keepdim=True) == classes).sum(0)
        top_votes = votes.topk(2).values
        is_significant = top_votes[:, :1] >= self.votes_needed[top_votes.sum(1, keepdim=True)]
        one_hot = votes.argmax(1, keepdim=True).where(is_significant, classes[-1]) == classes
        # Straight-through estimator: the gradient is that of the mean probabilities, as in ART.
        probabilities = compute_log_mean_probability(logits).softmax(1)
        return one_hot + (probabilities - probabilities.detach())


def convert_art_classifier(classifier: Any) -> nn.Module:
    """Return a module that computes `classifier.predict` for N x C x H x W images in [0, 1]."""
    input_format = get_input_format(classifier)
    module = _Stretched(build_module(classifier), input_format.low, input_format.high)
    return ChannelsLast(module) if input_format.is_channels_last else module


def get_input_format(classifier: Any) -> InputFormat:
    low, high = _get_pixel_range(classifier)
    return InputFormat(low, high, _is_channels_last(classifier))


def _is_channels_last(classifier: Any) -> bool:
    return len(classifier.input_shape) == 3 and not getattr(classifier, "channels_first", True)


def build_module(classifier: Any) -> nn.Module:
    """Return a module that computes `classifier.predict`, for inputs within its `clip_values`."""
    is_smoothed = isinstance(classifier, PyTorchRandomizedSmoothing)
    base_class = PyTorchRandomizedSmoothing if is_smoothed else PyTorchClassifier
    _check_reproducible(classifier, base_class)
    low, high = _get_pixel_range(classifier)
    module = _wrap_with_standardization(classifier)
    _verify_predictions(module, classifier, low, high)
    if is_smoothed:
        module = _Smoothed(module, classifier.sample_size, classifier.scale, classifier.alpha)
    return module


def _check_reproducible(classifier: Any, base_class: type) -> None:
    for name in filter(partial(hasattr, base_class), PREDICTION_METHODS):
        is_inherited = getattr(type(classifier), name) is getattr(base_class, name)
        if name in vars(classifier) or not is_inherited:
            raise RobvibError(
                f"this ART {type(classifier).__name__} overrides {name}, which robvib cannot "
                f"reproduce; {ADVICE}"
            )
    for defense in classifier.postprocessing_defences or []:
        if defense.apply_predict:
            raise _build_defense_error(defense)


def _build_defense_error(defense: Any) -> RobvibError:
    return RobvibError(
        "this ART classifier has pre- or postprocessing defences that robvib cannot reproduce "
        f"({type(defense).__name__}); {ADVICE}"
    )


def _get_pixel_range(classifier: Any) -> list[np.ndarray]:
    shape = tuple(classifier.input_shape)
    bounds = []
    clip_values = (0, 1) if classifier.clip_values is None else classifier.clip_values
    for bound in map(np.asarray, clip_values):
        if bound.shape == shape[:1] and not _is_channels_last(classifier):
            bound = bound.reshape(-1, *[1] * (len(shape) - 1))
        sides = zip(reversed(bound.shape), reversed((1, *shape)), strict=False)
        is_broadcastable = all(side in (1, input_side) for side, input_side in sides)
        if not (is_broadcastable and np.isfinite(bound).all()):
            raise RobvibError(
                "this ART classifier's clip_values must be finite, and one number, one for each "
                f"channel or one for each pixel of its input_shape {shape}"
            )
        bounds.append(bound)
    return bounds


def _wrap_with_standardization(classifier: Any) -> nn.Module:
    module, batch = classifier.model, np.empty((1, *classifier.input_shape))
    for step in reversed(classifier.preprocessing_operations):
        if not step.apply_predict:
            continue
        is_standardization = type(step) in (StandardisationMeanStd, StandardisationMeanStdPyTorch)
        if not is_standardization or "forward" in vars(step):
            raise _build_defense_error(step)
        module = _Standardised(module, *broadcastable_mean_std(batch, step.mean, step.std))
    return module


def _verify_predictions(
    module: nn.Module, classifier: Any, low: np.ndarray, high: np.ndarray
) -> None:
    """Compare `module` with ART's prediction on random images, without the smoothing vote."""
    unit_images = np.random.RandomState(0).rand(VERIFICATION_IMAGE_COUNT, *classifier.input_shape)
    x = (low + unit_images * (high - low)).astype(np.float32)

    def predict_with_art() -> np.ndarray:
        with fork_seeded_rng("ART"):
            # ART's data loader advances the generator, which changes a stochastic model's noise.
            rng_state, wrapper = torch.get_rng_state(), classifier._model
            with wrapper.register_forward_pre_hook(lambda *_: torch.set_rng_state(rng_state)):
                return PyTorchClassifier.predict(classifier, x.copy())

    with use_frozen_eval_mode(module, classifier.device), torch.no_grad():
        try:
            expected, repeated = predict_with_art(), predict_with_art()
            with fork_seeded_rng("ART"):
                actual = module(torch.tensor(x, device=classifier.device)).float().cpu().numpy()
        except Exception as error:
            raise RobvibError(
                f"this ART classifier fails on its input_shape {x.shape[1:]}: {format_error(error)}"
            ) from error

    tolerance = 1e-3 * np.ptp(np.nan_to_num(expected, posinf=0, neginf=0))

    def is_close(outputs: np.ndarray) -> bool:
        has_same_size = outputs.size == expected.size
        return has_same_size and np.allclose(outputs.ravel(), expected.ravel(), atol=tolerance)

    # A model with a private generator is not repeatable, so it cannot be compared.
    if is_close(repeated) and not is_close(actual):
        raise RobvibError(
            f"this ART classifier's predict gives other outputs than its model does; {ADVICE}"
        )
