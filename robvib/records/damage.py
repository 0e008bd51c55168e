"""Damaged records. A lost attack result may make an accuracy too high, so its row is flagged."""

import json
import logging
import struct
import zlib
from dataclasses import dataclass, replace
from typing import Any

from robvib.records.archive import DamagedFile, StoredPath
from robvib.records.flags import DAMAGED_RECORD
from robvib.records.record import Record
from robvib.utils.errors import format_error
from robvib.utils.files import sanitize_file_name

log = logging.getLogger("robvib")
# Of a zip member's local header: the CRC, and the lengths of the name and of the extra field.
_LOCAL_HEADER = struct.Struct("<14xI8xHH")


@dataclass(frozen=True)
class Damage:
    """An unreadable record file, with its `header` if that part of the file is intact."""

    error: DamagedFile
    file_name: str
    header: dict[str, Any] | None = None

    @property
    def message(self) -> str:
        return f"{self.error}; run its bench command again, or delete it"

    def is_repaired_by(self, record: Record) -> bool:
        """Return whether `record` has the same outcome, or is a later run of the same job."""
        if record.error or record.is_partial or not self.header:
            return not record.error and record.file_name == self.file_name
        header, seed = self.header, record.model.seed
        is_same_job = (header["kind"], header["job"]) == (record.kind, record.job.to_stored())
        is_same_model = self._is_in_same_row(record) and header["model"]["seed"] == seed
        is_later = record.created >= header["created"]
        return record.file_name == self.file_name or (is_same_model and is_same_job and is_later)

    def select_affected(self, records: list[Record]) -> list[Record]:
        """Return the records of its table row or, without a header, of every candidate row."""
        if self.header:
            return list(filter(self._is_in_same_row, records))
        prefixes = {record: f"{sanitize_file_name(record.model.defense)}-" for record in records}
        return [r for r in records if self.file_name.startswith(prefixes[r])] or records

    def _is_in_same_row(self, record: Record) -> bool:
        assert self.header is not None
        model, other = self.header["model"], record.model
        return (
            (model["defense"], model["settings"]) == (other.defense, other.settings)
            # Trained seeds have different weights, and share their recipe.
            and (model.get("recipe") or model["key"]) == (other.recipe or other.key)
            and self.header["data"] == vars(record.data)
        )


def recover_header(path: StoredPath) -> dict[str, Any] | None:
    """Return the header if it is intact. It is the first zip member, with a separate CRC."""
    try:
        content = path.read_bytes()
        checksum, name_length, extra_length = _LOCAL_HEADER.unpack_from(content)
        start = _LOCAL_HEADER.size + name_length + extra_length
        member = zlib.decompressobj(-zlib.MAX_WBITS).decompress(content[start:])
        # The `.npy` header ends at the first newline.
        header = json.loads(member.partition(b"\n")[2])
        is_record = {"kind", "job", "model", "data", "created"} <= header.keys()
    except Exception as error:  # zipfile, zlib and json each have several error types.
        log.debug("cannot recover the header of %s: %s", path, format_error(error))
        return None
    return header if is_record and zlib.crc32(member) == checksum else None


def flag_affected_records(records: list[Record], damages: list[Damage]) -> list[Record]:
    """Return `records`, with the flag `damaged_record` on the models that `damages` affect."""
    affected = {record for damage in damages for record in damage.select_affected(records)}
    models = {r: replace(r.model, flags=[*r.model.flags, DAMAGED_RECORD]) for r in affected}
    return [replace(r, model=models[r]) if r in affected else r for r in records]
