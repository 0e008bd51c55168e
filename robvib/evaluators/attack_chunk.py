"""Runs an attack on one chunk of images. After a stop, it verifies the blocks searched so far."""

import logging
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from robvib.attacks.base import Attack, Proposal
from robvib.attacks.session import SearchProgress, SearchSession
from robvib.cache.results import CachedResult, Payload
from robvib.cache.resume_state import ResumeState
from robvib.data import Split
from robvib.evaluators.clean import compute_clean_outcome
from robvib.evaluators.context import EvaluationContext
from robvib.evaluators.thumbnails import build_thumbnails
from robvib.evaluators.verification import (
    OUTCOME_ARRAYS,
    AttackOutcome,
    run_verified_attack,
    select_attacked_images,
    verify_proposal,
)
from robvib.records.archive import Arrays
from robvib.records.images import get_distances
from robvib.threat import LpThreatModel
from robvib.utils.seeding import fork_seeded_rng
from robvib.utils.stopping import ignore_progress

log = logging.getLogger("robvib")
Threats = list[LpThreatModel]
# A partial result covers whole blocks of this many images. A median's interval needs six images.
BLOCK_SIZE = 8


class Chunk(NamedTuple):
    number: int
    # The index in the test set of the first image.
    start: int
    split: Split


class ThreatResult(NamedTuple):
    """The verified result under one threat model, for a chunk or for its first blocks."""

    values: dict[str, Any]
    # `AttackOutcome.to_arrays`.
    outcome: Arrays
    # Thumbnails and adversarial examples.
    images: Arrays

    @classmethod
    def from_cached(cls, result: CachedResult, index: int) -> ThreatResult:
        """Select the threat model at `index` from a result of `ChunkSearch.get_result`."""
        arrays, suffix = result.arrays, f"_{index}"
        return cls(
            {name: values[index] for name, values in result.values.items()},
            {name: arrays[name][index] for name in sorted(arrays.keys() & OUTCOME_ARRAYS)},
            {name.removesuffix(suffix): arrays[name] for name in arrays if name.endswith(suffix)},
        )


@dataclass
class ResumableSearch:
    """Connects the sessions of one cached computation to its saved state."""

    test_size: int | None = None
    on_progress: Callable[[SearchProgress], None] = lambda _: None
    state: ResumeState = field(default_factory=ResumeState)
    session: SearchSession | None = None

    @contextmanager
    def open_session(self) -> Iterator[None]:
        """Only the first session is resumable, since a retry searches another copy of the model."""
        is_retry = self.session is not None
        saved_state = None if is_retry else self.state.saved_tensors or None
        self.session = SearchSession(self.test_size, saved_state, self.on_progress)
        if not is_retry:
            self.state.get_tensors = self.session.state_dict
        with self.session, ignore_progress() if is_retry else nullcontext():
            yield


class ChunkSearch(ResumableSearch):
    """One call of `Attack.sweep` on `chunk`. `config` is the part of the cache key for `attack`."""

    def __init__(
        self,
        context: EvaluationContext,
        attack: Attack,
        chunk: Chunk,
        threats: Threats,
        config: list,
    ) -> None:
        super().__init__(len(context.test))
        self.context, self.attack, self.chunk = context, attack, chunk
        self.threats, self.config = threats, config
        # The task seeds the attack. It omits the settings, so more effort extends the same search.
        self._task = [attack.name, join_threat_keys(threats), chunk.split.fingerprint]
        self._rng_key = [context.model_info.seed, chunk.split.fingerprint]
        self._finished: list[ThreatResult] = []

    def find_result(self) -> CachedResult | None:
        return self.context.cache.find_result(self._task, self.config, self.attack)

    def get_result(self, stores_images: bool) -> CachedResult:
        """Return the chunk's result, from the cache if possible.

        Its values and `OUTCOME_ARRAYS` are indexed by threat. The name of any other array ends in
        `_{threat index}`.
        """
        return self.context.cache.get_or_compute(
            *(self._task, lambda: self._compute(stores_images), self.config),
            component=self.attack,
            # Images are large and stored only on request, so a later request repeats the search.
            required_array="x_adv_0" if stores_images else None,
            resume_state=self.state,
        )

    @cached_property
    def _clean_outcome(self) -> Arrays:
        return compute_clean_outcome(self.context, self.chunk.split).arrays

    @cached_property
    def _clean_rate(self) -> Tensor:
        correct = self._clean_outcome["correct"]
        return torch.from_numpy(correct).to(self.context.model.device, torch.float32)

    def _load_images(self, count: int) -> tuple[Tensor, Tensor, Tensor]:
        """Return the first `count` images, their labels and their clean correct rates."""
        split, device = self.chunk.split[:count], self.context.model.device
        return split.x.to(device), split.y.to(device), self._clean_rate[:count]

    def _compute(self, stores_images: bool) -> Payload:
        model, (x, y, clean_rate) = self.context.model, self._load_images(len(self.chunk.split))
        outcomes = run_verified_attack(
            model, self.attack, x, y, clean_rate, self.threats, self._rng_key, self.open_session
        )
        with closing(outcomes):
            for threat, outcome in zip(self.threats, outcomes, strict=True):
                self._finished.append(self._summarize_outcome(x, threat, outcome, stores_images))
        results, first = self._finished, self._finished[0]
        values = {name: [result.values[name] for result in results] for name in first.values}
        arrays = {name: np.stack([r.outcome[name] for r in results]) for name in first.outcome}
        for index, result in enumerate(results):
            arrays |= {f"{name}_{index}": array for name, array in result.images.items()}
        return values, arrays

    def _summarize_outcome(
        self, x: Tensor, threat: LpThreatModel, outcome: AttackOutcome, stores_images: bool = False
    ) -> ThreatResult:
        context, arrays, images = self.context, outcome.to_arrays(), Arrays()
        if self.chunk.number == 0 and context.snapshot:
            context.snapshot.add_attacked_images(_select_snapshot_images(x, outcome))
        # A cached chunk has thumbnails regardless of `stores_thumbnails`, for any later run.
        if context.snapshot:
            distances = get_distances(arrays, threat.eps)
            images |= build_thumbnails(x, outcome.x_adv, distances, self._clean_outcome)
        if stores_images:
            is_exported = (outcome.correct_rate < 1).cpu().numpy() | context.exports_all_images
            images["rows"] = is_exported.nonzero()[0]
            images["x_adv"] = outcome.x_adv.cpu().numpy()[is_exported]
        values = {
            "flags": sorted(outcome.flags),
            "counts": dict(outcome.flag_counts),
            "right_after": outcome.correct_count_after_attack,
            "slack": outcome.slack,
        }
        return ThreatResult(values, arrays, images)

    # ---- Unfinished searches ----

    @cached_property
    def _attacked_indices(self) -> np.ndarray:
        mask = select_attacked_images(self.context.model, self.attack, self._clean_rate)
        return mask.cpu().numpy().nonzero()[0]

    def count_searched_images(self, progress: SearchProgress) -> int:
        """Count the images of the leading blocks in which every attacked image was searched."""
        unsearched = self._attacked_indices[progress.searched_count :]
        if not len(unsearched):
            return len(self.chunk.split)
        return int(unsearched[0]) // BLOCK_SIZE * BLOCK_SIZE if progress.searched_count else 0

    def estimate_distances(self, progress: SearchProgress) -> np.ndarray:
        """Return the unverified distances of the searched blocks, with 0 if misclassified."""
        distances = np.zeros(len(self.chunk.split))
        distances[self._attacked_indices] = progress.distances.cpu().numpy()
        distances[self._clean_rate.cpu().numpy() == 0] = 0
        return distances[: self.count_searched_images(progress)]

    def verify_partial_results(self) -> dict[int, ThreatResult]:
        """After a stop, return the result of each threat model that has one, by its index."""
        results = dict(enumerate(self._finished))
        progress = self.session.progress if self.session else None
        if progress is None or not (count := self.count_searched_images(progress)):
            return results
        images = progress.images[: np.searchsorted(self._attacked_indices, count)]
        model, (x, y, clean_rate) = self.context.model, self._load_images(count)
        for index, threat in enumerate(self.threats):
            if threat.eps == progress.eps and index not in results:
                arguments = x, y, clean_rate, threat, self._rng_key, Proposal(images)
                try:
                    with fork_seeded_rng("partial"):
                        outcome = verify_proposal(model, self.attack, *arguments)
                        results[index] = self._summarize_outcome(x, threat, outcome)
                except Exception:  # The stop must propagate. A resumed search reports the error.
                    log.debug("cannot verify the partial result", exc_info=True)
        return results


def join_threat_keys(threats: Threats) -> str:
    return f"[{', '.join(threat.key for threat in threats)}]"


def _select_snapshot_images(x: Tensor, outcome: AttackOutcome) -> Tensor:
    """Return two successful and two failed perturbations, where the outcome has them."""
    is_perturbed = (outcome.x_adv != x).flatten(1).any(1)
    order = outcome.correct_rate.where(is_perturbed, 0.5).argsort(stable=True)
    return outcome.x_adv[torch.cat([order[:2], order[2:][-2:]])]
