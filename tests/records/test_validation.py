"""Typed jobs and details, their stored keys, and the handling of invalid records."""

from pathlib import Path

import numpy as np
import pydantic
import pytest

from helpers.record_builder import RecordBuilder
from robvib.records import Figure, FixedEpsilonRecord, MetricRecord, Record, archive
from robvib.records.archive import DamagedFile, read_arrays, write_arrays
from robvib.records.model_results import read_records


def find_record_path(name):
    (path,) = Path("r/records").glob(f"m-{name}-*.npz")
    return path


def test_stored_keys_are_read_as_typed_attributes():
    RecordBuilder().attack("audit", 20, right_after=25).save_curve(np.full(100, 0.3))
    audit, curve = (Record.load(find_record_path(name)) for name in ("audit", "curve"))
    assert isinstance(audit, FixedEpsilonRecord) and audit.job.eps == 0.2
    assert audit.details.is_ranking_attack and audit.details.is_ranking_threat
    assert audit.details.correct_count_after_attack == 25
    assert curve.job.eps is None and curve.details.ranking_eps is None


def test_integer_epsilon_is_stored_as_integer():
    RecordBuilder().attack("pgd", 20, eps=1)
    path = find_record_path("pgd")
    assert type(read_arrays(path)[0]["job"]["eps"]) is int
    assert Record.load(path).file_name == path.name


def test_custom_job_keys_of_plugin_metric_are_preserved():
    job = {"metric": "top_k", "version": "1.2", "k": [1, 5], "copy": None, "strong": {"a": 1}}
    details = {"rank_by": ["Top k", False], "threshold": 0.5}
    RecordBuilder().save("top_k", job, details=details)
    path = find_record_path("top_k")
    record = Record.load(path)
    assert isinstance(record, MetricRecord) and record.job.k == [1, 5]
    record.save(Path("copy"))
    header, _ = read_arrays(Path("copy/records", path.name))
    assert (header["job"], header["details"]) == (job, details)


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda header, arrays: header["job"].pop("norm"),
        lambda header, arrays: header["job"].update(eps=None),
        lambda header, arrays: header["details"].update(headline=0.2),
        lambda header, arrays: header["details"].pop("label"),
        lambda header, arrays: header["model"].update(seed="first"),
        lambda header, arrays: header.update(unknown_field=1),
        lambda header, arrays: arrays.pop("correct"),
        lambda header, arrays: arrays.pop("distance"),
    ],
)
def test_invalid_record_counts_as_damaged(corrupt):
    RecordBuilder().attack("pgd", 20)
    path = find_record_path("pgd")
    header, arrays = read_arrays(path)
    corrupt(header, arrays)
    write_arrays(path, header, arrays)
    with pytest.raises(DamagedFile, match=f"{path.name} is damaged"):
        read_records([Path("r")])
    (clean,) = read_records([Path("r")], skip_damaged=True)
    assert clean.model.flags == ["damaged_record"]


def test_invalid_metric_value_is_rejected_before_saving():
    with pytest.raises(pydantic.ValidationError, match=r"figures\.0\.value"):
        RecordBuilder().save("top_k", {}, figures=[Figure("top_k", "high")])
    assert len(read_records([Path("r")])) == 1


def test_migration_applies_only_to_its_format(monkeypatch):
    RecordBuilder().attack("fgsm", 20, label="Custom label")
    path = find_record_path("fgsm")
    assert Record.load(path).details.label == "Custom label"

    header, arrays = read_arrays(path)
    del header["details"]["label"], header["details"]["phrases"]
    with monkeypatch.context() as patch:
        patch.setattr(archive, "FORMAT_VERSION", 1)
        write_arrays(path, header, {"correct": arrays["correct"]})
    migrated = Record.load(path)
    assert (migrated.details.label, migrated.details.phrases) == ("FGSM", [])
    np.testing.assert_equal(migrated.arrays, arrays)
