"""Quick checks for model setup errors: class order, input format, gradients and batch effects."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
lazy from scipy.optimize import linear_sum_assignment

from robvib.data import Split
from robvib.models.batched import BatchedModel
from robvib.models.deployed.model import DeployedModel
from robvib.models.evaluated import EvaluatedModel
from robvib.models.margins import center_logits, compute_margin
from robvib.models.state import list_state_names
from robvib.records.flags import BLACK_BOX_ONLY, SURROGATE
from robvib.utils.errors import format_error
from robvib.utils.notation import parse_number
from robvib.utils.progress import track_progress
from robvib.utils.seeding import fork_seeded_rng

type Transform = Callable[[Tensor], Tensor]

CHECK_IMAGE_COUNT = 128
MAX_GRADIENT_IMAGES = 64
# Limits the gradient check on large images, down to `INITIAL_IMAGE_COUNT` of them.
MAX_GRADIENT_VALUES = 2**20
# An estimate of a gradient's largest element that is far from underflowing in float32.
MIN_SAFE_GRADIENT = 1e-10
UNSEEDED_PASS_COUNT = 64
# robvib handles these, so they change no result.
INFORMATIONAL_FLAGS = {"training_mode", "probabilities", "random", SURROGATE, BLACK_BOX_ONLY}
# An input transform is tested on this many images, and the number doubles until it is rejected.
INITIAL_IMAGE_COUNT = 16
# The z-scores of the paired margin gain at which a transform is rejected and accepted.
REJECT_Z_SCORE, ACCEPT_Z_SCORE = -1.0, 3.0
# A difference in accuracy that so few images cannot show.
ACCURACY_TOLERANCE = 0.02
# (mean, std) as option values: for any number of channels, and by channel count.
GENERIC_NORMALIZATIONS = [("0.5", "0.5"), ("0", "1/255")]
COMMON_NORMALIZATIONS = {
    1: [("0.1307", "0.3081"), *GENERIC_NORMALIZATIONS],
    3: [
        ("0.485,0.456,0.406", "0.229,0.224,0.225"),
        ("0.4914,0.4822,0.4465", "0.2470,0.2435,0.2616"),
        *GENERIC_NORMALIZATIONS,
    ],
}


def diagnose_model(model: EvaluatedModel, data: Split, *, is_external: bool) -> dict[str, str]:
    """Return a description for each flag that the first `CHECK_IMAGE_COUNT` of `data` raise.

    The input format is checked only if `is_external`, for a model that robvib did not train.
    """
    sample = data.chunks(CHECK_IMAGE_COUNT)[0]
    x, y = sample.x.to(model.device), sample.y.to(model.device)
    with fork_seeded_rng("checks"):
        logits = model.compute_logits(x)
        predicted = logits.argmax(1)
        flags = _check_accuracy(predicted.cpu().numpy(), sample.y.numpy())
        # Scaling the input up would reduce a stochastic model's noise, and look like a fix.
        if is_external and not model.is_stochastic:
            flags |= _check_input_format(model, x, y, logits)
        count = max(INITIAL_IMAGE_COUNT, MAX_GRADIENT_VALUES // x[0].numel())
        count = min(MAX_GRADIENT_IMAGES, count)
        if not isinstance(model, DeployedModel):
            flags |= _check_gradients(model, x[:count], predicted[:count])
        if model.is_stochastic:
            flags["random"] = "the forward pass uses random numbers"
        if _is_batch_dependent(model):
            flags["batch_dependent"] = (
                "an image's logits changed with the other images in its batch"
            )
    if names := list_state_names(model.adapted_module):
        flags["stateful"] = f"a call changes {', '.join(names[:5])}, which robvib resets each time"
    if model.returns_probabilities:
        flags["probabilities"] = "its outputs are positive and sum to 1"
    return flags


def _check_accuracy(predicted: np.ndarray, labels: np.ndarray) -> dict[str, str]:
    count, flags = len(labels), {}
    # Only the classes that occur, of what may be 21,000.
    labels_present, indices = np.unique([labels, predicted], return_inverse=True)
    confusion = np.zeros((len(labels_present), len(labels_present)))
    np.add.at(confusion, tuple(indices.reshape(2, -1)), 1 / count)
    accuracy, chance = float(confusion.trace()), float(confusion.sum(0) @ confusion.sum(1))
    noise = 3 * math.sqrt(max(chance * (1 - chance), 0) / count)
    if accuracy <= min(chance + (noise if count >= 20 else 0), 0.9):
        flags["chance_level"] = f"{accuracy:.0%} of {count} images are classified correctly"
    if count >= 5 * len(np.unique(labels)) and accuracy < 0.7:
        best_accuracy = confusion[linear_sum_assignment(confusion, maximize=True)].sum()
        if best_accuracy > max(accuracy + 0.25, chance + 2 * noise + 0.1):
            change = f"{accuracy:.0%} into {best_accuracy:.0%}"
            flags["label_order"] = f"reordering its outputs would turn {change}"
    return flags


def _check_input_format(
    model: EvaluatedModel, x: Tensor, y: Tensor, logits: Tensor
) -> dict[str, str]:
    """Whether a common normalization, or reversed channels, would make the model more accurate."""
    accuracy = float((logits.argmax(1) == y).float().mean())
    if len(x) < 20 or accuracy > 1 - ACCURACY_TOLERANCE or y.max() >= model.class_count:
        return {}
    best_accuracy, flags = 0.0, {}
    baseline, transforms = _compute_relative_margin(model, logits, y), _list_transforms(x)
    for flag, fix, transform in track_progress(transforms, "checking input formats", "try"):
        gains, correct = _compute_gains(model, x, y, baseline, transform)
        new_accuracy = float(correct.float().mean())
        is_large = new_accuracy > max(accuracy + 0.1, 0.6)
        z_score = _compute_z_score(gains)
        is_significant = z_score > ACCEPT_Z_SCORE and new_accuracy > max(accuracy, 0.3)
        if len(gains) == len(x) and (is_large or is_significant) and new_accuracy > best_accuracy:
            flags = {flag: f"{fix} would turn {accuracy:.0%} into {new_accuracy:.0%}"}
            # The likelier ones come first, so a later one must be clearly better.
            best_accuracy = new_accuracy + ACCURACY_TOLERANCE
    return flags


def _list_transforms(x: Tensor) -> list[tuple[str, str, Transform]]:
    """The flag that each would raise, how a user applies it, and the transform."""

    def normalize(texts: tuple[str, str], x: Tensor) -> Tensor:
        mean, std = (x.new_tensor([*map(parse_number, t.split(","))]).view(-1, 1, 1) for t in texts)
        return (x - mean) / std

    transforms: list[tuple[str, str, Transform]] = [
        ("normalisation", f"--mean {texts[0]} --std {texts[1]}", partial(normalize, texts))
        for texts in COMMON_NORMALIZATIONS.get(x.shape[1], GENERIC_NORMALIZATIONS)
    ]
    if x.shape[1] == 3:
        transforms.append(("channel_order", "reversed channels (BGR)", lambda x: x.flip(1)))
    return transforms


def _compute_gains(
    model: EvaluatedModel, x: Tensor, y: Tensor, baseline: Tensor, transform: Transform
) -> tuple[Tensor, Tensor]:
    """Return, per tested image, the margin gain from `transform` and whether it is correct."""
    logits = x.new_empty(0, model.class_count)
    while (tested_count := len(logits)) < len(x):
        batch = transform(x[tested_count : max(INITIAL_IMAGE_COUNT, 2 * tested_count)])
        # Not through `model.compute_logits`, which would raise on an overflow from these inputs.
        logits = torch.cat([logits, model.reference_model.compute_logits(batch)])
        gains = _compute_relative_margin(model, logits, y[: len(logits)]) - baseline[: len(logits)]
        if _compute_z_score(gains) < REJECT_Z_SCORE:
            break
    return gains, logits.argmax(1) == y[: len(logits)]


def _compute_relative_margin(model: EvaluatedModel, logits: Tensor, y: Tensor) -> Tensor:
    """The margin over the logits' standard deviation, as contrast alone often raises margins."""
    spread = center_logits(logits, model.reference_model.competing_classes).std(1)
    # Log-probabilities that have underflowed have no meaningful spread.
    spread = spread.clamp_min(1e-40).where(spread < 1e25, math.nan)
    return compute_margin(center_logits(logits, slice(None)), y) / spread


def _compute_z_score(gains: Tensor) -> float:
    return float(gains.mean() / gains.std().clamp_min(1e-6)) * math.sqrt(len(gains))


def _check_gradients(model: EvaluatedModel, x: Tensor, y: Tensor) -> dict[str, str]:
    if error := model.gradient_error:
        return {"no_gradient": format_error(error)}

    @torch.enable_grad()
    def compute_gradient(x: Tensor, y: Tensor) -> Tensor:
        x = x.clone().requires_grad_()
        loss = F.cross_entropy(model.reference_model(x), y, reduction="sum")
        return torch.autograd.grad(loss, x)[0].flatten(1)

    if not (mask := _select_suspect_images(model.reference_model, x)).any():
        return {}
    gradients = model.reference_model.map_batches(compute_gradient, x[mask], y[mask])
    counts = {
        "dead_gradients": int((gradients == 0).all(1).sum()),
        "nan_gradients": int((~gradients.isfinite()).any(1).sum()),
    }
    return {flag: f"{count} of {len(x)} images" for flag, count in counts.items() if count}


def _select_suspect_images(model: BatchedModel, x: Tensor) -> Tensor:
    """Return a mask of `x` without images whose known margin gradient rules out a dead gradient."""
    mask, known = x.new_ones(len(x), dtype=torch.bool), model.example_inputs
    if isinstance(model.example_results, Exception) or not torch.equal(x[: len(known)], known):
        return mask
    logits, gradients = model.example_results
    # The loss's gradient falls exponentially with the margin.
    magnitude = gradients.abs().amax(1) * (-compute_margin(logits, logits.argmax(1))).exp()
    mask[: len(known)] = ~(magnitude.isfinite() & (magnitude > MIN_SAFE_GRADIENT))
    return mask


def _is_batch_dependent(model: EvaluatedModel) -> bool:
    if isinstance(model, DeployedModel):
        return model.is_batch_dependent
    # The same shape, indices and seed keep rounding and noise equal; only the other images differ.
    original = model.reference_model.check_inputs
    kept_count = len(original) // 2
    changed = torch.cat([original[:kept_count], 1 - original[kept_count:]])

    def compute_logits(batch: Tensor) -> Tensor:
        with torch.no_grad(), fork_seeded_rng("neighbours"):
            return model.reference_model(batch)[:kept_count].clamp_min(-1e30).double()

    # The model's private generator cannot be seeded, so its noise is averaged away.
    is_unseeded = model.is_stochastic and not torch.equal(*map(compute_logits, [original] * 2))
    passes = range(UNSEEDED_PASS_COUNT if is_unseeded else 1)
    first, second = (torch.stack([compute_logits(x) for _ in passes]) for x in (original, changed))
    noise = ((first.var(0) + second.var(0)) / UNSEEDED_PASS_COUNT).sqrt() if is_unseeded else 0
    spread = -center_logits(first, model.reference_model.competing_classes).min()
    rounding = 1e-4 * spread + 1e-6 * first.mean(0).abs()
    return not ((first.mean(0) - second.mean(0)).abs() <= rounding + 6 * noise).all()
