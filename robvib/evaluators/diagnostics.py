"""Detects a misconfigured model or overlapping data, before any attack runs."""

from robvib.evaluators.context import EvaluationContext
from robvib.models.deployed import agreement
from robvib.models.deployed import model as deployed
from robvib.models.diagnostics import CHECK_IMAGE_COUNT, diagnose_model
from robvib.nets.resize import ResizeCrop

# Raise this when a change in `diagnose_model` changes its flags.
DIAGNOSTICS_VERSION = 4
# Large images are expensive, and a model with known normalization is rarely misconfigured.
REDUCED_IMAGE_COUNT, MIN_LARGE_IMAGE_SIDE = 20, 128
# The tolerated fraction of test images in the training set; real datasets have a few duplicates.
MAX_TEST_OVERLAP = 0.01


def run_diagnostics(
    context: EvaluationContext, is_external: bool, may_be_untrained: bool
) -> dict[str, str]:
    """Return the raised flags with their explanations, and set `context.diagnostics_usage`.

    `is_external`: the model's input normalization is unknown to robvib, or was set by the user.
    `may_be_untrained`: the model came from a factory, without --weights.
    """
    shapes = [m.shape for m in context.model.adapted_module.modules() if isinstance(m, ResizeCrop)]
    side = max(min(shape[1:]) for shape in (context.test.shape, *shapes))
    is_reduced = side >= MIN_LARGE_IMAGE_SIDE and not is_external
    # From the whole test split, so that a small `n_test` does not weaken the diagnostics.
    sample = context.dataset.test[: REDUCED_IMAGE_COUNT if is_reduced else CHECK_IMAGE_COUNT]
    if isinstance(context.model, deployed.DeployedModel):
        # Its query limit is for each evaluated image.
        sample = context.test[: deployed.CHECK_IMAGE_COUNT]
    flags, _, context.diagnostics_usage = context.cache.get_or_compute(
        ["checks", DIAGNOSTICS_VERSION, sample.fingerprint],
        lambda: (diagnose_model(context.model, sample, is_external=is_external), {}),
    )
    if "chance_level" in flags and may_be_untrained:
        flags["chance_level"] += ", and no --weights were given"
    if isinstance(model := context.model, deployed.DeployedModel):
        _load_agreement(context, model)
        flags |= model.describe_gradients()
    return flags | _diagnose_data(context)


def _load_agreement(context: EvaluationContext, model: deployed.DeployedModel) -> None:
    """Set `model.agreement` through the cache, since a run may open the model several times."""
    if model.surrogate:
        sample = context.test[: agreement.IMAGE_COUNT]
        values, _, usage = context.cache.get_or_compute(
            ["agreement", DIAGNOSTICS_VERSION, sample.fingerprint],
            lambda: (model.agreement._asdict(), {}),
            model.surrogate_key,
        )
        model.agreement = agreement.Agreement(**values)
        context.diagnostics_usage += usage


def _diagnose_data(context: EvaluationContext) -> dict[str, str]:
    dataset, test = context.dataset, context.test
    if dataset.name == "mnist5k" and not context.has_known_members:
        return {"seen_in_training": "mnist5k is drawn from MNIST's training set"}
    if context.has_known_members and dataset.family is None:
        overlap_count = int(test.is_in(dataset.train).sum())
        if overlap_count > MAX_TEST_OVERLAP * len(test):
            return {"test_in_training": f"{overlap_count:,} of {len(test):,} test images"}
    return {}
