"""Writes each chunk's adversarial examples to the `.npz` files of `--save-adversarial`."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from robvib.data import Split
from robvib.evaluators.context import EvaluationContext
from robvib.records import AttackRecord
from robvib.records.adversarial import (
    AdversarialChunk,
    ChunkKey,
    build_file_name,
    compute_model_id,
    get_selection_scores,
    save_chunk,
)
from robvib.records.archive import Arrays
from robvib.records.model_results import scan_records
from robvib.threat import LpThreatModel
from robvib.utils.files import sanitize_file_name


class AdversarialBatch(NamedTuple):
    """One chunk's adversarial examples: its attacked images with a correct rate below 1."""

    context: EvaluationContext
    attack_name: str
    threat: LpThreatModel
    chunk_index: int
    # The index in the test set of the chunk's first image.
    chunk_start: int
    # `AttackOutcome.to_arrays` for all images of the chunk.
    chunk_outcome: Arrays
    originals: Split
    x_adv: np.ndarray
    # The correct rate of each example, which is 0 unless the model is stochastic.
    correct_rate: np.ndarray
    # Returns this chunk's batch for an earlier record, or None if its attack cannot be repeated.
    reproduce_record: Callable[[AttackRecord], AdversarialBatch | None]


def save_batch(directory: Path, batch: AdversarialBatch) -> None:
    """Merge `batch` into its file in `directory`, a subdirectory of the output directory.

    The tables show the worst case of an attack's records, so stronger earlier ones are merged too.
    """
    output_directory, info = directory.parent, batch.context.model_info
    chunk = _convert_to_chunk(batch)
    name = build_file_name(info, batch.context.test.fingerprint, chunk.key, batch.chunk_index)
    saved = save_chunk(output_directory, name, chunk)
    prefix = f"{sanitize_file_name(info.defense)}-{sanitize_file_name(batch.attack_name)}-"
    records, _ = scan_records([output_directory], prefix)
    for record in (r for r in records if isinstance(r, AttackRecord) and not r.is_partial):
        is_stronger = saved.key.list_stronger_records([record], saved.arrays["score"])
        if is_stronger and (earlier_batch := batch.reproduce_record(record)):
            saved = save_chunk(output_directory, name, _convert_to_chunk(earlier_batch))


def _convert_to_chunk(batch: AdversarialBatch) -> AdversarialChunk:
    eps = None if math.isinf(batch.threat.eps) else batch.threat.eps
    is_saved = batch.chunk_outcome["correct"] < 1
    model_id = compute_model_id(batch.context.model_info, batch.context.data_info)
    span = batch.chunk_start, batch.chunk_start + len(is_saved)
    arrays = {
        "index": batch.originals.ids,
        "x_adv": batch.x_adv,
        "label": batch.originals.y.numpy(),
        "score": get_selection_scores(batch.chunk_outcome, eps),
        "is_saved": is_saved,
    }
    key = ChunkKey(model_id, batch.attack_name, batch.threat.norm, eps, *span)
    return AdversarialChunk(key, arrays)
