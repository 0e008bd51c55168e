"""Runs a toolkit's attack batch by batch, so that a stop keeps the finished batches."""

import math
from collections import Counter
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from robvib.attacks.session import SearchProgress, get_session
from robvib.models.batched import BatchedModel
from robvib.utils.progress import create_progress_bar
from robvib.utils.seeding import get_rng_states, set_rng_states
from robvib.utils.tensorfile import decode_json, encode_json


def search_in_batches(
    model: BatchedModel,
    attack_batch: Callable[[Tensor, Tensor], Tensor],
    x: Tensor,
    y: Tensor,
    eps: float,
    label: str,
    flag_counts: Counter[str] | None = None,
) -> Tensor:
    """Return the candidates of `attack_batch(x, y)`. Each batch is one operation of the session.

    `flag_counts` is a counter that `attack_batch` increments. It is restored on a resumed search.
    """
    session, counts = get_session(), Counter[str]() if flag_counts is None else flag_counts
    x_adv, start, rng_states = x.clone(), 0, get_rng_states(x.device)
    start_pass_count = session.pass_count

    def get_progress() -> SearchProgress:
        expected = (session.pass_count - start_pass_count) * len(x) // max(1, start)
        # The distances of adversarial examples are unknown until the verification.
        return SearchProgress(x_adv, x.new_full((len(x),), math.nan), start, eps, expected)

    def run_batch(batch: slice, rng_states: dict[str, Tensor]) -> list[Tensor]:
        # All batches share one random stream, which replaces the seed of the operation.
        set_rng_states(rng_states, x.device)
        images = model.map_batches(attack_batch, x[batch], y[batch]).detach()
        # The journal keeps an output's values only if it is not shaped as images.
        return [images.flatten(1), encode_json(counts), *get_rng_states(x.device).values()]

    session.get_progress = get_progress
    with create_progress_bar(len(x), label, "image") as bar:
        while start < len(x):
            run = partial(run_batch, slice(start, start + model.batch_size), rng_states)
            images, encoded_counts, *states = session.run_operation(run, torch.device("cpu"))
            x_adv[start : start + len(images)] = images.unflatten(1, x.shape[1:])
            counts |= Counter(decode_json(encoded_counts))
            start, rng_states = start + len(images), dict(zip(rng_states, states, strict=True))
            bar.update(len(images))
            session.report_progress()
    set_rng_states(rng_states, x.device)
    return x_adv
