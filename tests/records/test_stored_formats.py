"""Files written by a release load completely in later ones. Never regenerate the samples."""

import json
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

import robvib
from helpers.synthetic import build_linear_model, make_synthetic_data
from robvib import RobvibError, records
from robvib.records import archive
from robvib.records.model_results import read_records
from robvib.records.record import CleanRecord
from robvib.utils import tensorfile

ROOT = Path(__file__).parents[2]
FORMAT_1 = ROOT / "tests/samples/format-1"
FORMAT_2 = ROOT / "tests/samples/format-2"


def test_format_1_checkpoints_load_and_predict():
    x, y = make_synthetic_data(50, 2, (1, 2, 2), 0.02)
    defense = robvib.Defense.load(FORMAT_1 / "vib_m.safetensors")
    assert defense.predict(x).tolist() == y.tolist() and defense.settings.latent == 1
    x, y = make_synthetic_data(50)
    converted = robvib.Defense.load(FORMAT_1 / "stf_bnn.safetensors", base=build_linear_model())
    assert converted.predict(x).tolist() == y.tolist()


def test_released_checkpoint_of_stochastic_model_loads_and_predicts():
    defense = robvib.Defense.load(FORMAT_2 / "vib_r.safetensors")
    data = np.load(FORMAT_2 / "data.npz")
    assert defense.predict(data["x_test"]).tolist() == data["y_test"].tolist()
    assert (defense.settings.latent, defense.settings.draws) == (1, 2)


@pytest.mark.parametrize("directory", [FORMAT_1, FORMAT_2], ids=lambda path: path.name)
def test_stored_records_reproduce_their_results_csv(directory):
    robvib.report(directory, out="rebuilt")
    stored = pd.read_csv(directory / "results.csv")
    pd.testing.assert_frame_equal(pd.read_csv("rebuilt/results.csv")[stored.columns], stored)


def test_format_2_records_of_every_type_are_saved_again_unchanged():
    record_types = set()
    for path in FORMAT_2.glob("records/*"):
        record = records.Record.load(path)
        record_types.add(type(record))
        assert not record.details.model_extra
        record.save(Path("copy"))
        header, arrays = archive.read_arrays(Path("copy/records", path.name))
        expected_header, expected_arrays = archive.read_arrays(path)
        assert json.dumps(header, sort_keys=True) == json.dumps(expected_header, sort_keys=True)
        np.testing.assert_equal(arrays, expected_arrays)
    attack_types = records.AttackRecord.__subclasses__()
    assert record_types == {CleanRecord, records.MetricRecord, *attack_types}


@pytest.mark.parametrize("defense", ["model.py:build", "vib_r.safetensors"])
def test_new_results_join_the_format_2_rows_of_the_same_model(defense):
    shutil.copytree(FORMAT_2, ".", dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.csv"))
    stored_keys = {record.model.key for record in read_records([FORMAT_2])}
    robvib.bench(defense, "data.npz", attacks="fgsm", eps=0.02, out=".")
    assert {record.model.key for record in read_records([Path()])} == stored_keys
    actual, stored = (
        set(pd.read_csv(path).set_index(["defense", "metric", "attack", "eps"]).index)
        for path in ("results.csv", FORMAT_2 / "results.csv")
    )
    assert actual >= {*stored, (defense, "accuracy", "fgsm", 0.02)}


def test_newer_formats_are_refused(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(archive, "FORMAT_VERSION", 99)
        patch.setattr(tensorfile, "FORMAT_VERSION", 99)
        robvib.Defense.load(FORMAT_1 / "vib_m.safetensors").save("newer.safetensors")
        records.Record.load(next(FORMAT_1.glob("records/*"))).save(Path("newer"))
    for read in (lambda: robvib.Defense.load("newer.safetensors"), lambda: robvib.report("newer")):
        with pytest.raises(RobvibError, match=r"format 99.*upgrade robvib"):
            read()


def test_zipped_and_unzipped_records_give_equal_results():
    shutil.make_archive("packed/records", "zip", FORMAT_1, "records")
    with zipfile.ZipFile("packed/records.zip", "a") as packed:
        packed.writestr("__MACOSX/records/._baseline.npz", "AppleDouble metadata")
    results = robvib.report("packed")
    pd.testing.assert_frame_equal(results, robvib.report(FORMAT_1, out="loose"))
    assert set(results.release) == {"0.1.0"}
    Path("packed/records.zip").write_bytes(b"truncated")
    with pytest.raises(RobvibError, match=r"records\.zip is damaged"):
        robvib.report("packed")


STUDIES = sorted(path.parent for path in ROOT.glob("leaderboards/**/records.zip"))


@pytest.mark.parametrize("study", STUDIES, ids=lambda path: path.name)
def test_published_tables_match_their_records(study, monkeypatch):
    # Drawing takes most of the time, and no table depends on it.
    monkeypatch.setattr(Figure, "savefig", lambda *arguments, **options: None)
    robvib.report(study, out="rebuilt")
    published = [path for path in study.iterdir() if path.suffix in (".csv", ".md")]
    assert study / "results.csv" in published
    for path in published:
        assert (
            path.name == "quoted.csv" or path.read_text() == Path("rebuilt", path.name).read_text()
        )
