"""Predicts the cost of a search, for the progress display."""

from robvib.attacks.scheduling.objective import AttackObjective
from robvib.attacks.session import SearchProgress

# Typical multiples of an ordinary model's passes.
MASKED_COST_FACTOR, APPROXIMATE_COST_FACTOR = 50, 8
# A search that exceeds its prediction is in rounds of doubling length.
OVERRUN_FACTOR = 1.5


def observe_objective(objective: AttackObjective) -> None:
    """Make the objective's session report the progress of `objective`, from now on."""
    model, session = objective.model, objective.session
    trusted_sources = [source for source in model.gradient_sources if source.is_trusted]
    factor, slow_reason = max(1, len(model.gradient_sources)), ""
    if not trusted_sources:
        factor, slow_reason = MASKED_COST_FACTOR, "its gradients are masked"
    elif not trusted_sources[0].has_only_standard_operators:
        factor *= APPROXIMATE_COST_FACTOR
        slow_reason = "it has operators that can mask gradients"
    if model.is_stochastic:
        factor *= model.eot_samples
        slow_reason = slow_reason or "its gradients are averaged over its noise"
    prediction = factor * objective.TYPICAL_PASSES_PER_IMAGE * len(objective.x)
    start_pass_count = session.pass_count

    def get_progress() -> SearchProgress:
        overrun = int(OVERRUN_FACTOR * (session.pass_count - start_pass_count))
        return objective.get_progress(max(prediction, overrun))._replace(slow_reason=slow_reason)

    session.get_progress = get_progress
