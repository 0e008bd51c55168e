"""Writes an attack's adversarial examples as PNG files, each verified after it is decoded again."""

import io
import logging
import math
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import numpy as np
import pandas as pd
import torch
from PIL import Image
from torch import Tensor

from robvib.data import Split
from robvib.data.dataset import to_float
from robvib.data.files import IMAGE_MODES, decode_image
from robvib.data.identity import describe_origins
from robvib.data.preprocessing import to_channels_first
from robvib.evaluators.clean import compute_clean_outcome, list_class_names
from robvib.evaluators.context import EvaluationContext
from robvib.evaluators.quantization import quantize_examples, verify_examples
from robvib.records import AttackRecord
from robvib.records.adversarial import build_png_directory_name, iterate_saved_examples
from robvib.records.images import MAX_MISCLASSIFIED_RATE, format_class
from robvib.threat import LINF, LpThreatModel
from robvib.utils.csv_file import render_frame_csv
from robvib.utils.errors import RobvibError
from robvib.utils.files import create_lock, sanitize_file_name
from robvib.utils.manifest import OutputManifest
from robvib.utils.seeding import fork_seeded_rng

log = logging.getLogger("robvib")
LISTING_NAME, MANIFEST_NAME = "files.csv", ".robvib-files.txt"
LISTING_COLUMNS = ["png", "index", "file", "label", "adversarial_class", "distance", "note"]
LOST_NOTE = "no 8-bit version within the budget was adversarial"
OCCUPIED_NOTE = "a file that robvib did not write has its name"
# File systems allow 255 bytes, which must also hold the index and the suffix.
MAX_STEM_BYTES = 200


def check_png_channels(test: Split) -> None:
    if (channel_count := test.shape[0]) not in IMAGE_MODES:
        raise RobvibError(
            f"--save-adversarial png needs images with 1 or 3 channels, and these have "
            f"{channel_count}; without png, it writes .npz files"
        )


def export_png_files(directory: Path, context: EvaluationContext, record: AttackRecord) -> None:
    """Convert the `.npz` files of `record`'s attack and threat in `directory` to a subdirectory.

    `LISTING_NAME` lists every image that the attack made fail, with the reason if it has no file.
    """
    eps = math.inf if record.job.eps is None else record.job.eps
    threat = LpThreatModel(record.job.norm, eps)
    destination = directory / build_png_directory_name(record)
    rows: list[dict] = []
    with create_lock(destination / MANIFEST_NAME), fork_seeded_rng("png", record.model.seed):
        manifest = OutputManifest(destination, destination / MANIFEST_NAME)
        for split, x_adv in _iterate_successes(directory, context, record):
            rows += _export_batch(manifest, context, threat, split, x_adv)
        listing = pd.DataFrame(rows, columns=LISTING_COLUMNS).sort_values("index")
        manifest.delete_files(manifest.digests.keys() - {*listing.png, LISTING_NAME})
        if _is_writable(manifest, LISTING_NAME):
            manifest.write_file(LISTING_NAME, render_frame_csv(listing).encode())
        else:
            log.warning("%s was edited, so it is not updated", destination / LISTING_NAME)
    summary = f"wrote {listing.png.count()} of {len(listing)} adversarial examples to {destination}"
    reasons = [f"for {count}, {note}" for note, count in listing.note.value_counts().items()]
    if threat.norm == LINF and 0 < 255 * eps < 1 - 1e-6:
        reasons.append("the budget is below one grey level, 1/255")
    log.info("%s", "; ".join([summary, *reasons]))


def _iterate_successes(
    directory: Path, context: EvaluationContext, record: AttackRecord
) -> Iterator[tuple[Split, Tensor]]:
    """Yield images that the model classifies correctly, with their adversarial examples."""
    outcomes = [compute_clean_outcome(context, chunk).arrays for chunk in context.test.chunks()]
    is_correct = np.concatenate([each["correct"] for each in outcomes]) > MAX_MISCLASSIFIED_RATE
    for positions, x_adv in iterate_saved_examples(directory, record, context.test.fingerprint):
        if (mask := is_correct[positions]).any():
            yield context.test[positions[mask]], torch.from_numpy(x_adv[mask])


def _export_batch(
    manifest: OutputManifest,
    context: EvaluationContext,
    threat: LpThreatModel,
    split: Split,
    x_adv: Tensor,
) -> list[dict]:
    """Write the files that pass the verification, and return the listing's row for each image."""
    model, names = context.model, list_class_names(context)
    x, x_adv, y = (values.to(model.device) for values in (split.x, x_adv, split.y))
    pixels, is_adversarial = quantize_examples(model, x, x_adv, y, threat)
    origins = describe_origins(split)
    files = origins["file_name"].tolist() if "file_name" in origins else [None] * len(split)
    rows = [
        {"index": index, "file": file, "label": format_class(label, names), "note": LOST_NOTE}
        for index, file, label in zip(origins["index"].tolist(), files, y.tolist(), strict=True)
    ]
    if not is_adversarial.any():
        return rows
    encoded = [_encode_png(image) for image in pixels[is_adversarial].cpu().numpy()]
    decoded = np.stack([_decode_png(content, split.shape[0]) for content in encoded])
    x, x_saved = x[is_adversarial], to_float(torch.from_numpy(decoded)).to(model.device)
    # A stochastic model gets new passes here, so the search above cannot have selected for them.
    is_verified, classes = verify_examples(model, x, x_saved, y[is_adversarial], threat)
    distances = threat.norm.compute_norm(x_saved - x).flatten().cpu().numpy()
    adversarial_rows, contents = [rows[i] for i in is_adversarial.nonzero()[:, 0].tolist()], {}
    for i in is_verified.nonzero()[:, 0].tolist():
        row = adversarial_rows[i]
        if not _is_writable(manifest, name := build_png_name(row["file"], row["index"])):
            row["note"] = OCCUPIED_NOTE
            continue
        contents[name], predicted = encoded[i], format_class(int(classes[i]), names)
        row.update(png=name, adversarial_class=predicted, distance=distances[i], note=None)
    manifest.write_files(contents)
    return rows


def _is_writable(manifest: OutputManifest, name: str) -> bool:
    return manifest.is_unmodified(name) or not os.path.lexists(manifest.directory / name)


def build_png_name(source_file: str | None, index: int) -> str:
    """`index` makes the name unique, even where letter case is ignored."""
    stem = "image"
    if source_file:
        path = PurePosixPath(source_file)
        # Windows reserves names such as `con.x`, whatever follows the dot.
        stem = sanitize_file_name(str(path.with_name(path.stem)).replace(".", "_"))
    return f"{stem.encode()[-MAX_STEM_BYTES:].decode(errors='ignore')}-{index}.png"


def _encode_png(pixels: np.ndarray) -> bytes:
    buffer = io.BytesIO()
    image = pixels[0] if len(pixels) == 1 else pixels.transpose(1, 2, 0)
    Image.fromarray(image).save(buffer, "png", compress_level=1)
    return buffer.getvalue()


def _decode_png(content: bytes, channel_count: int) -> np.ndarray:
    return to_channels_first(decode_image(io.BytesIO(content), channel_count))
