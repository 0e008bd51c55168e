"""The files of `--save-adversarial`, kept consistent with the accuracies in the records."""

import io
import json
import logging
import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from robvib.records.archive import Arrays
from robvib.records.model_results import ModelResults
from robvib.records.record import AttackRecord, DataInfo, ModelInfo, Record
from robvib.records.schema import AttackJob
from robvib.utils.files import create_lock, hash_values, sanitize_file_name
from robvib.utils.manifest import OutputManifest

log = logging.getLogger("robvib")
ADVERSARIAL_DIRECTORY = "adversarial"
_MANIFEST = "records/adversarial.txt"
_IMAGE_ARRAYS = ("index", "x_adv", "label")


def get_selection_scores(outcome: Arrays, eps: float | None) -> np.ndarray:
    """Return a score for each image, shape (n,). The tables use the run with the lowest score."""
    if "safety" in outcome:
        return outcome["safety"]
    return outcome["distance" if eps is None else "correct"]


@dataclass(frozen=True)
class ChunkKey:
    """A file's model ID, attack and threat, and the index range of its chunk in the test set.

    `eps` is None for minimum-norm adversarial examples.
    """

    model: str
    attack: str
    norm: str
    eps: float | None
    start: int
    stop: int

    def list_stronger_records(
        self, records: Iterable[Record], scores: np.ndarray
    ) -> list[AttackRecord]:
        """Return the finished records of this model, attack and threat with a lower score."""
        attack_key, chunk = (self.attack, self.norm, self.eps), slice(self.start, self.stop)
        return [
            record
            for record in records
            if isinstance(record, AttackRecord)
            and not (record.error or record.is_partial)
            and (record.job.attack, record.job.norm, record.job.eps) == attack_key
            and compute_model_id(record.model, record.data) == self.model
            and (get_selection_scores(record.arrays, self.eps)[chunk] < scores).any()
        ]


def compute_model_id(model: ModelInfo, data: DataInfo) -> str:
    return hash_values(model.defense, model.settings, model.seed, model.key, data.fingerprint)


@dataclass(frozen=True)
class AdversarialChunk:
    """The content of one file.

    The arrays `score` and `is_saved` have an entry for each image of the chunk. Those in
    `_IMAGE_ARRAYS` have one for each image that is not classified correctly.
    """

    key: ChunkKey
    arrays: Arrays

    def merge(self, other: AdversarialChunk) -> AdversarialChunk:
        """Keep, for each image, the result with the lower score."""
        is_other_stronger = other.arrays["score"] < self.arrays["score"]
        merged = {
            name: np.where(is_other_stronger, other.arrays[name], self.arrays[name])
            for name in ("score", "is_saved")
        }
        positions = np.concatenate([np.flatnonzero(c.arrays["is_saved"]) for c in (self, other)])
        is_from_other = np.arange(len(positions)) >= len(self.arrays["index"])
        selected = np.flatnonzero(is_from_other == is_other_stronger[positions])
        selected = selected[positions[selected].argsort()]
        for name in _IMAGE_ARRAYS:
            merged[name] = np.concatenate([self.arrays[name], other.arrays[name]])[selected]
        return replace(self, arrays=merged)


def build_file_name(
    model: ModelInfo, test_fingerprint: str, key: ChunkKey | AttackJob, number: int
) -> str:
    """Return the name of the file for chunk `number` of the test set."""
    variant = hash_values(model.defense, model.settings, test_fingerprint)[:8]
    return f"{_build_stem(model, variant, key)}-part{number}.npz"


def build_png_directory_name(record: AttackRecord) -> str:
    """Other weights or test images get another directory, so no file outlives its model."""
    variant = compute_model_id(record.model, record.data)[:8]
    return _build_stem(record.model, variant, record.job)


def _build_stem(model: ModelInfo, variant: str, job: ChunkKey | AttackJob) -> str:
    prefix = f"{sanitize_file_name(model.defense)}-{variant}-seed{model.seed}"
    eps_text = "smallest" if job.eps is None or math.isinf(job.eps) else f"{job.eps:.6g}"
    return f"{prefix}-{sanitize_file_name(job.attack)}-{job.norm}-{eps_text}"


def iterate_saved_examples(
    directory: Path, record: AttackRecord, test_fingerprint: str
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the positions and the `x_adv` of each file in `directory` that backs `record`."""
    start, number = 0, 0
    while start < record.data.n:
        name = build_file_name(record.model, test_fingerprint, record.job, number)
        chunk = _read_chunk(directory / name, ["is_saved", "x_adv"])
        yield chunk.key.start + np.flatnonzero(chunk.arrays["is_saved"]), chunk.arrays["x_adv"]
        start, number = chunk.key.stop, number + 1


def list_file_names(
    output_directory: Path, defenses: Iterable[str], attack: str, norm: str
) -> list[str]:
    """Return the existing files that running `attack` on `defenses` in `norm` may overwrite."""
    models = "|".join(re.escape(sanitize_file_name(defense)) for defense in defenses)
    attack_pattern = re.escape(sanitize_file_name(attack))
    pattern = rf"({models})-\w{{8}}-seed\d+-{attack_pattern}-{norm}-.+-part\d+\.npz"
    paths = (output_directory / ADVERSARIAL_DIRECTORY).glob("*.npz")
    return [path.name for path in paths if re.fullmatch(pattern, path.name)]


def read_manifest(output_directory: Path) -> OutputManifest:
    return OutputManifest(output_directory / ADVERSARIAL_DIRECTORY, output_directory / _MANIFEST)


def _read_chunk(path: Path, names: Iterable[str]) -> AdversarialChunk:
    with np.load(path, allow_pickle=False) as file:
        key = ChunkKey(**json.loads(file["header"].tobytes()))
        return AdversarialChunk(key, {name: file[name] for name in names})


def save_chunk(output_directory: Path, name: str, chunk: AdversarialChunk) -> AdversarialChunk:
    """Merge `chunk` into its file, and return the file's new content."""
    with create_lock(output_directory / _MANIFEST):
        manifest = read_manifest(output_directory)
        if manifest.is_unmodified(name):
            saved = _read_chunk(manifest.directory / name, chunk.arrays)
            chunk = saved.merge(chunk) if saved.key == chunk.key else chunk
        buffer, header = io.BytesIO(), json.dumps(vars(chunk.key)).encode()
        np.savez(buffer, allow_pickle=False, header=np.frombuffer(header, np.uint8), **chunk.arrays)
        manifest.write_file(name, buffer.getvalue())
    return chunk


def move_outdated_files(output_directory: Path, all_results: list[ModelResults]) -> None:
    """Move out the files of superseded models, and files with weaker results than the records."""
    if not (output_directory / _MANIFEST).exists():
        return
    records = {compute_model_id(each.model, each.data): each.records for each in all_results}

    def is_outdated(path: Path) -> bool:
        try:
            chunk = _read_chunk(path, ["score"])
        except Exception as error:  # The file may be missing, or modified in any way.
            log.debug("cannot read %s: %s", path, error)
            return False
        key, scores = chunk.key, chunk.arrays["score"]
        is_superseded = key.model not in records
        return is_superseded or bool(key.list_stronger_records(records[key.model], scores))

    with create_lock(output_directory / _MANIFEST):
        manifest = read_manifest(output_directory)
        outdated = [name for name in manifest.digests if is_outdated(manifest.directory / name)]
        names = [name for name in outdated if manifest.is_unmodified(name)]
        if not names:
            return
        destination = manifest.move_files(names, output_directory / "outdated-adversarial")
    log.warning(
        "%d files of adversarial images no longer back the tables, and are now in %s; "
        "--save-adversarial writes current ones",
        *(len(names), destination),
    )
