"""How partial records are validated, saved and merged."""

from pathlib import Path

import numpy as np
import pytest

from helpers.record_builder import RecordBuilder
from robvib.records.model_results import scan_records


def list_attack_states(*directories):
    records, damages = scan_records(map(Path, directories or ["r"]))
    assert not damages
    return [(r.is_partial, r.image_count) for r in records if r.kind != "clean"]


def test_save_keeps_most_advanced_record_of_job():
    builder = RecordBuilder()
    for stopped_at, expected in [(0, 0), (64, 64), (32, 64), (0, 64), (100, 100)]:
        builder.attack("audit", 10, stopped_at=stopped_at)
        assert list_attack_states() == [(True, expected)]
    builder.attack("audit", 10)
    assert list_attack_states() == [(False, 100)]
    assert len([*Path("r/records").glob("*audit*")]) == 1


@pytest.mark.parametrize(("first", "expected"), [(None, (False, 100)), (64, (True, 64))])
def test_merge_prefers_advanced_record_to_newer_one(first, expected):
    RecordBuilder().attack("audit", 10, stopped_at=first)
    Path("r").rename("first")
    RecordBuilder().attack("audit", 10, stopped_at=32)
    assert list_attack_states("first", "r") == list_attack_states("r", "first") == [expected]


@pytest.mark.parametrize(("length", "flags"), [(64, []), (1, []), (101, ["partial"])])
def test_wrong_array_length_is_damage(length, flags):
    RecordBuilder().save_curve(np.ones(length), flags=flags)
    (damage,) = scan_records([Path("r")])[1]
    assert "array" in damage.message


def test_partial_record_does_not_repair_damaged_finished_record():
    builder = RecordBuilder().attack("audit", 10)
    (path,) = Path("r/records").glob("*audit*")
    path.write_bytes(path.read_bytes()[:-30])
    builder.attack("audit", 10, stopped_at=64)
    assert len(scan_records([Path("r")])[1]) == 1


def test_search_slack_is_stored_and_defaults_to_zero():
    RecordBuilder("old").save_curve(np.ones(100))
    RecordBuilder("new").save_curve(np.ones(100), search_slack=0.015)
    curves = [r for r in scan_records([Path("r")])[0] if r.kind == "distances"]
    assert [record.details.search_slack for record in curves] == [0, 0.015]
