"""Transfer attacks: evaluates each model on the adversarial examples of the other models."""

import logging
from contextlib import ExitStack
from dataclasses import replace

from robvib.attacks.transfer import Transfer
from robvib.evaluators.context import EvaluationContext
from robvib.loaders.entry import ModelEntry
from robvib.pipeline.context import open_context
from robvib.pipeline.output import enable_image_saving
from robvib.pipeline.plan import Plan
from robvib.pipeline.threats import build_attack_evaluator
from robvib.utils.errors import format_error

log = logging.getLogger("robvib")


def run_transfers(plan: Plan, seed_index: int) -> list[str]:
    """Run the transfers of `--transfer-from` and `--checks`; return a message for each failure."""
    is_pairwise = plan.request.checks and len(plan.entries) > 1
    if not (is_pairwise or plan.transfer_sources):
        return []
    failures: list[str] = []
    with ExitStack() as stack:

        def open_models(plan: Plan) -> list[tuple[ModelEntry, EvaluationContext]]:
            opened = []
            for entry in plan.entries:
                try:
                    context = stack.enter_context(open_context(plan, entry, seed_index))
                    opened.append((entry, context))
                except Exception as error:  # A user's model can raise anything.
                    title = f"{entry.display_name}, seed {seed_index}"
                    failures.append(f"{title}: {format_error(error)}")
            return opened

        evaluated = open_models(plan)
        sources = open_models(plan.transfer_sources) if plan.transfer_sources else []
        for entry, source in evaluated * is_pairwise + sources:
            log.info("transfer from %s, seed %d ...", entry.display_name, seed_index)
            attack = Transfer(source.model, source.model_info, entry.display_name)
            others = [c for _, c in evaluated if c.model_info.key != source.model_info.key]
            failures += _run_transfer(plan, attack, others)
    return failures


def _run_transfer(plan: Plan, attack: Transfer, contexts: list[EvaluationContext]) -> list[str]:
    evaluator = build_attack_evaluator(plan, attack)
    assert evaluator is not None
    if plan.request.save_adversarial:
        evaluator = enable_image_saving(plan, evaluator)
    chunk_size = attack.get_chunk_size(plan.runtime.device)
    # Only one chunk of adversarial examples is in memory: each model caches its outcomes for that
    # chunk before the next is computed.
    for start in range(0, len(plan.test), chunk_size):
        for context in contexts:
            try:
                chunk = context.test[start : start + chunk_size]
                evaluator.process_unclaimed_chunks(replace(context, test=chunk))
            except Exception:  # `evaluate` gets the same error, and records it.
                log.debug("transfer to %s failed", context.model_info.defense, exc_info=True)
    records = [record for context in contexts for record in evaluator.evaluate(context)]
    for record in records:
        record.save(plan.output_directory)
    return [f"{r.model.defense}: transfer: {r.error}" for r in records if r.has_failed]
