"""Runs one attack on a test set, one cached chunk of images at a time."""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from pathlib import Path

from robvib.attacks.base import MinimizationAttack
from robvib.attacks.curve import Curve
from robvib.attacks.session import SearchProgress
from robvib.cache.results import CachedResult, Payload
from robvib.evaluators.adversarial_examples import AdversarialBatch
from robvib.evaluators.attack_chunk import (
    Chunk,
    ChunkSearch,
    ResumableSearch,
    ThreatResult,
    Threats,
    join_threat_keys,
)
from robvib.evaluators.attack_progress import AttackProgress, summarize_progress
from robvib.evaluators.attack_records import (
    AttackRecordBuilder,
    ThreatGroup,
    get_partial_path,
    load_partial_record,
    save_partial_record,
)
from robvib.evaluators.context import EvaluationContext
from robvib.records import AttackRecord, FixedEpsilonRecord, Record
from robvib.records.thumbnails import drop_redundant_thumbnails
from robvib.threat import LpThreatModel
from robvib.utils.errors import NotApplicable, QueryFailed, format_error
from robvib.utils.passes import ResourceUsage
from robvib.utils.progress import track_progress
from robvib.utils.stopping import StopRequested, defer_stop


class _SearchSuspended(StopRequested):
    """Stops one search after its first block, and not the command."""


@dataclass(frozen=True)
class AttackEvaluator(AttackRecordBuilder):
    # Receives the adversarial examples of each chunk and threat model.
    adversarial_callback: Callable[[AdversarialBatch], None] | None = None
    # Receives each finished record, after `adversarial_callback` has received all its examples.
    record_callback: Callable[[EvaluationContext, AttackRecord], None] | None = None
    progress_callback: Callable[[AttackProgress], None] | None = None
    # Where partial records are saved. The caller saves the finished ones.
    output_directory: Path | None = None

    def _build_cache_config(self, context: EvaluationContext, threats: Threats) -> list:
        query_parameters = context.query_parameters
        parameters = [
            self.attack.get_parameters(context.model, t) | query_parameters for t in threats
        ]
        # The curve's stopping rule depends on the sampling error of the whole test set.
        test_size = [len(context.test)] if isinstance(self.attack, Curve) else []
        return [self._hash_config(), parameters, *test_size]

    # ---- Threat groups ----

    def evaluate(self, context: EvaluationContext) -> Iterator[Record]:
        """Yield the attack's records. If it raises, they hold the error and no outcomes."""
        finished: list[Record] = []
        for group in self.list_threat_groups(context):
            for record in self._evaluate_or_record_error(context, group):
                yield drop_redundant_thumbnails(record, finished)
                if record.error:
                    self._delete_partial_record(record)
                else:
                    finished.append(record)
        for record in finished:
            if self.record_callback and isinstance(record, AttackRecord):
                self.record_callback(context, record)

    def list_threat_groups(self, context: EvaluationContext) -> list[ThreatGroup]:
        """Group the threat models. A minimum-norm attack on a stochastic model uses an eps grid."""
        if not (isinstance(self.attack, MinimizationAttack) and context.model.is_stochastic):
            return self._list_initial_groups()
        grid = self._select_grid(context, self.attack)
        groups = [grid] if grid.threats else self._list_fixed_epsilon_groups()
        # The partial records of the grid replace the one that was saved before it was known.
        self.save_empty_records(context, groups)
        self._delete_partial_record(self.build_record(context, self._list_initial_groups()[0], 0))
        return groups

    def _list_initial_groups(self) -> list[ThreatGroup]:
        if isinstance(self.attack, MinimizationAttack):
            return [ThreatGroup("distances", [LpThreatModel(self.norm, math.inf)])]
        return self._list_fixed_epsilon_groups()

    def _list_fixed_epsilon_groups(self) -> list[ThreatGroup]:
        groups = [self.threats] if self.attack.is_joint_sweep else [[t] for t in self.threats]
        return [ThreatGroup("evasion", threats) for threats in groups if threats]

    def _select_grid(self, context: EvaluationContext, attack: MinimizationAttack) -> ThreatGroup:
        search = ResumableSearch()

        def compute() -> Payload:
            with search.open_session():
                grid = attack.select_epsilon_grid(context.model, context.test, self.norm)
            return {"grid": grid}, {}

        task = ["grid", attack.name, self.norm, context.test.fingerprint]
        config = [attack.version, *context.query_parameters.values()]
        result = context.cache.get_or_compute(
            task, compute, config, component=attack, resume_state=search.state
        )
        threats = [LpThreatModel(self.norm, eps) for eps in result.values["grid"] or []]
        return ThreatGroup("grid", threats, result.usage)

    def evaluate_group(self, context: EvaluationContext, group: ThreatGroup) -> list[Record]:
        """Return a record for each threat model of `group`. The attack's exceptions propagate."""
        results = self._process_chunks(context, group, wait=True)
        return [
            self.merge_chunks(context, group, i, [ThreatResult.from_cached(r, i) for r in results])
            for i in range(len(group.threats))
        ]

    def search_first_block(self, context: EvaluationContext) -> None:
        """Run until a block of images has a result, then save the state and a partial record."""
        assert self.output_directory is not None
        group = self.list_threat_groups(context)[0]
        saved = load_partial_record(self.build_record(context, group, 0), self.output_directory)
        if not (saved and saved.image_count):
            with suppress(_SearchSuspended):
                self._process_chunks(context, group, wait=False, suspend=True)

    def process_unclaimed_chunks(self, context: EvaluationContext) -> None:
        """Compute and cache each chunk that no other worker has claimed."""
        for group in self.list_threat_groups(context):
            try:
                self._process_chunks(context, group, wait=False)
            except NotApplicable:  # `evaluate` gets the same error, and records it.
                for index in range(len(group.threats)):
                    self._delete_partial_record(self.build_record(context, group, index))

    def _evaluate_or_record_error(
        self, context: EvaluationContext, group: ThreatGroup
    ) -> list[Record]:
        try:
            return self.evaluate_group(context, group)
        except QueryFailed:
            # The partial records stay, and the same command continues from them.
            raise
        except Exception as error:
            if len(group.threats) > 1 and not self.attack.is_ranking_attack:
                # A weak attack is cheap to repeat, and may fail at its largest eps only.
                groups = [ThreatGroup(group.record_kind, [threat]) for threat in group.threats]
                groups[0].usage.update(group.usage)
                return [r for g in groups for r in self._evaluate_or_record_error(context, g)]
            flags = ["not_applicable"] * isinstance(error, NotApplicable)
            return [
                self.build_record(context, group, index, error=format_error(error), flags=flags)
                for index in range(len(group.threats))
            ]

    # ---- Chunks ----

    def _list_chunks(self, context: EvaluationContext) -> list[Chunk]:
        splits = context.test.chunks(self.attack.get_chunk_size(context.model.device))
        starts = list(accumulate(map(len, splits), initial=0))
        return [Chunk(number, starts[number], split) for number, split in enumerate(splits)]

    def _process_chunks(
        self, context: EvaluationContext, group: ThreatGroup, wait: bool, suspend: bool = False
    ) -> list[CachedResult]:
        """Return results in chunk order. Without `wait`, omit those that other workers claimed.

        With `suspend`, raise `_SearchSuspended` as soon as a block of images has a result.
        """
        name, threats, chunks = self.attack.name, group.threats, self._list_chunks(context)
        config, results = self._build_cache_config(context, threats), dict[int, CachedResult]()
        search: ChunkSearch | None = None

        def report_progress(progress: SearchProgress | None) -> None:
            assert search is not None
            if self.progress_callback:
                self.progress_callback(summarize_progress(search, [*results.values()], progress))
            if suspend and (progress is None or search.count_searched_images(progress)):
                raise _SearchSuspended

        def process_chunk(chunk: Chunk) -> None:
            nonlocal search
            search = ChunkSearch(context, self.attack, chunk, threats, config)
            search.on_progress = report_progress
            result = search.get_result(stores_images=self.adversarial_callback is not None)
            # A worker that only fills the cache exports nothing.
            if self.adversarial_callback is not None and wait:
                for batch in self._build_batches(context, chunk, threats, result):
                    self.adversarial_callback(batch)
            results[chunk.number] = _drop_images(result)
            # A cached chunk takes no time, so it needs no report.
            if search.session or suspend:
                report_progress(None)

        try:
            for chunk in track_progress(chunks, name, "chunk"):
                work_id = [config, join_threat_keys(threats), chunk.split.fingerprint]
                with context.cache.try_claim(work_id) as is_claimed:
                    if is_claimed:
                        process_chunk(chunk)
            remaining = [chunk for chunk in chunks if wait and chunk.number not in results]
            for chunk in track_progress(remaining, f"{name}, waiting for other workers", "chunk"):
                process_chunk(chunk)
        except StopRequested, QueryFailed:
            with defer_stop("until_exit"):
                self._save_partial_records(context, group, results, search)
            raise
        for result in results.values():
            group.usage.update(result.usage)
        return [results[number] for number in sorted(results)]

    # ---- Partial records ----

    def save_empty_records(
        self, context: EvaluationContext, groups: list[ThreatGroup] | None = None
    ) -> None:
        """Save a ranking attack's partial records without images, before it starts.

        The row then has no rank until the attack has finished, even if the process is killed.
        """
        if self.output_directory and self.attack.is_ranking_attack:
            for group in self._list_initial_groups() if groups is None else groups:
                for index in range(len(group.threats)):
                    record = self.build_partial_record(context, group, index, [])
                    save_partial_record(record, self.output_directory)

    def _delete_partial_record(self, record: Record) -> None:
        if self.output_directory:
            get_partial_path(record, self.output_directory).unlink(missing_ok=True)

    def _save_partial_records(
        self,
        context: EvaluationContext,
        group: ThreatGroup,
        results: dict[int, CachedResult],
        search: ChunkSearch | None,
    ) -> None:
        """Save the leading finished chunks, and the first blocks of `search` if it follows them."""
        if not self.output_directory or search is None:
            return
        finished, unfinished, usage = [], {}, ResourceUsage(group.usage)
        for chunk in self._list_chunks(context):
            # Another worker may have finished this chunk.
            lookup = ChunkSearch(context, self.attack, chunk, group.threats, search.config)
            if (result := results.get(chunk.number) or lookup.find_result()) is None:
                if chunk.number == search.chunk.number:
                    usage += search.state.get_usage()
                    unfinished = search.verify_partial_results()
                break
            finished.append(_drop_images(result))
            usage += result.usage
        for index in range(len(group.threats)):
            chunks = [ThreatResult.from_cached(result, index) for result in finished]
            if chunks := chunks + ([unfinished[index]] if index in unfinished else []):
                record = self.build_partial_record(
                    context, replace(group, usage=usage), index, chunks
                )
                save_partial_record(record, self.output_directory)

    # ---- Adversarial examples ----

    def _build_batches(
        self, context: EvaluationContext, chunk: Chunk, threats: Threats, result: CachedResult
    ) -> Iterator[AdversarialBatch]:
        """Yield the adversarial examples in `result`, as one batch for each of `threats`."""
        for index, threat in enumerate(threats):
            _, outcome, images = ThreatResult.from_cached(result, index)
            indices, x_adv = images["rows"], images["x_adv"]
            yield AdversarialBatch(
                *(context, self.attack.name, threat, chunk.number, chunk.start, outcome),
                *(chunk.split[indices], x_adv, outcome["correct"][indices]),
                reproduce_record=partial(self._reproduce_batch, context, chunk, threats, threat),
            )

    def _reproduce_batch(
        self,
        context: EvaluationContext,
        chunk: Chunk,
        threats: Threats,
        threat: LpThreatModel,
        record: AttackRecord,
    ) -> AdversarialBatch | None:
        """Attack `chunk` with the settings and the sweep of an earlier `record` of this attack."""
        attack, settings = self.attack, record.details.settings
        if settings is None or record.job.version != attack.version:
            return None
        if settings != attack.settings.model_dump():
            attack = type(attack)(attack.threat_defaults, **settings)
        if isinstance(record, FixedEpsilonRecord):
            threats = [LpThreatModel(self.norm, eps) for eps in record.job.sweep or [threat.eps]]
        evaluator = replace(self, attack=attack)
        config = evaluator._build_cache_config(context, threats)
        result = ChunkSearch(context, attack, chunk, threats, config).get_result(stores_images=True)
        return [*evaluator._build_batches(context, chunk, threats, result)][threats.index(threat)]


def _drop_images(result: CachedResult) -> CachedResult:
    """Remove the adversarial examples, since those of all chunks may not fit in memory."""
    arrays = {k: v for k, v in result.arrays.items() if not k.startswith(("rows_", "x_adv_"))}
    return result._replace(arrays=arrays)
