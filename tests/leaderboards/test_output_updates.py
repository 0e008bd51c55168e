"""Every generated file reflects the current records, and no file of the user's is replaced."""

import os
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from matplotlib.figure import Figure
from safetensors.torch import load_file, save_file

import robvib
from helpers.record_builder import RecordBuilder, read_table
from helpers.report_text import read_document
from helpers.synthetic import (
    build_linear_model,
    build_stochastic_model,
    get_value,
    make_synthetic_tensors,
    save_synthetic_data,
)
from robvib import RobvibError
from robvib.leaderboards.publish import publish_results
from robvib.records.model_results import read_records
from robvib.utils.tensorfile import read_tensors, write_tensors

DISTANCES = np.linspace(0, 0.198, 100)


@pytest.fixture(autouse=True)
def skip_drawing(monkeypatch):
    """Drawing takes most of a report's time. The stub still depends on what is plotted."""

    def write_lines(figure, buffer, **_):
        buffer.write(repr([line.get_xydata() for a in figure.axes for line in a.lines]).encode())

    monkeypatch.setattr(Figure, "savefig", write_lines)


def read_generated_files(directory):
    paths = [*Path(directory).glob("[!.]*.*"), *Path(directory).glob("figures/*")]
    return {str(path.relative_to(directory)): path.read_bytes() for path in paths}


def test_later_commands_update_the_report_and_keep_eps_and_quote_options(run):
    builder = RecordBuilder().attack("audit", 0).save_curve(DISTANCES)
    Path("theirs.csv").write_text("method,dataset,attack,eps,value\nExternal,toy,worst,0.2,12.5\n")
    robvib.report("r", eps=0.123, quote="theirs.csv")
    Path("theirs.csv").unlink()
    before = read_generated_files("r")
    builder.attack("audit", 10, 0.1)
    publish_results(Path("r"))
    after = read_generated_files("r")
    for name in ("report.html", "report.md", "tables.tex", "figures/toy_worst.pdf"):
        assert after[name] != before[name]
    assert (
        "eps=0.123" in read_table("worst")
        and read_table("leaderboard").Worst["External"] == "12.50"
    )
    robvib.report("r", out="merged")
    assert read_generated_files("merged") == after

    assert run("report r --forget eps")[0] == 0
    assert "eps=0.123" not in read_table("worst") and "External" in read_table("leaderboard").index
    assert run("report r --forget quote")[0] == 0
    publish_results(Path("r"))
    assert not any(b"External" in content for content in read_generated_files("r").values())


def test_generated_files_are_deleted_with_their_records():
    RecordBuilder().attack("audit", 20)
    robvib.report("r")
    for path in Path("r/records").glob("*.npz"):
        path.unlink()
    assert publish_results(Path("r")).empty and list(read_generated_files("r")) == ["results.csv"]


def test_area_is_the_mean_distance_clipped_to_the_largest_eps():
    RecordBuilder().save_curve(
        np.r_[[0.0] * 10, [0.03] * 40, [0.17] * 30, [0.5] * 10, [np.inf] * 10]
    )
    RecordBuilder("audited").save_curve([0.19] * 100).attack("audit", 50, 0.1)
    publish_results(Path("r"))
    areas = read_table("area").map(lambda cell: cell.partition(" ")[0])
    assert areas["Worst, Linf 0 to 0.2"].to_dict() == {"audited": "72.50", "m": "51.50"}
    assert areas["Curve, Linf 0 to 0.2"].to_dict() == {"audited": "95.00", "m": "51.50"}


def pack_records():
    with zipfile.ZipFile("r/records.zip", "w") as archive:
        for path in list(Path("r/records").glob("*.npz")):
            archive.write(path, f"records/{path.name}")
            path.unlink()


@pytest.mark.parametrize("is_packed", [False, True])
@pytest.mark.parametrize(
    "size_change, name, expected_ranks",
    [
        (-40, None, {"m [beta=1]": "", "m [beta=2]": "1", "other": "2"}),
        (None, None, {"m [beta=1]": "", "m [beta=2]": "", "other": "1"}),
        (None, "renamed.npz", {"m [beta=1]": "", "m [beta=2]": "", "other": ""}),
    ],
)
def test_damaged_record_removes_the_rank_of_its_row(size_change, name, expected_ranks, is_packed):
    builder = RecordBuilder(settings={"beta": 1}).attack("audit", 90).save_curve(DISTANCES)
    RecordBuilder(settings={"beta": 2}).attack("audit", 50)
    RecordBuilder("other").attack("audit", 40)
    (path,) = Path("r/records").glob("m-curve-*")
    os.truncate(path, path.stat().st_size + size_change if size_change else 0)
    path.rename(path.with_name(name or path.name))
    if is_packed:
        pack_records()
    publish_results(Path("r"))
    table = read_table("leaderboard")
    assert table.Rank.to_dict() == expected_ranks
    assert (table.Flags.str.contains("damaged_record") == (table.Rank == "")).all()
    if not name:
        # With its header intact, a run of the same job replaces it whatever the outcome.
        builder.save_curve(DISTANCES / 2 if size_change else DISTANCES)
        publish_results(Path("r"))
        assert read_table("leaderboard").Rank["m [beta=1]"] == "3"


def test_seed_with_a_damaged_clean_record_flags_its_row():
    for seed, robust_count in enumerate([90, 10]):
        RecordBuilder(seed=seed, key=f"m{seed}", recipe="m").attack(
            "audit", robust_count
        ).save_curve(DISTANCES + robust_count / 100)
    (clean,) = (r for r in read_records([Path("r")]) if (r.kind, r.model.seed) == ("clean", 1))
    path = Path("r/records", clean.file_name)
    os.truncate(path, path.stat().st_size - 40)
    results = publish_results(Path("r"), with_documents=True)
    assert results["flags"].str.contains("damaged_record").all()
    assert read_table("leaderboard").Rank["m"] == read_table("distances").Rank["m"] == ""


def test_damaged_archive_flags_every_row_of_the_report():
    RecordBuilder().attack("audit", 90)
    Path("r/records.zip").write_bytes(b"truncated")
    with pytest.raises(RobvibError, match=r"records\.zip is damaged"):
        robvib.report("r")
    assert read_table("leaderboard").Rank["m"] == ""
    assert "damaged_record" in read_document("r/report.html")
    with pytest.raises(RobvibError, match=r"records\.zip is damaged"):
        robvib.report("r", out="merged")
    assert not list(Path("merged").rglob("*.npz"))


def test_damaged_name_in_the_archive_raises():
    RecordBuilder().attack("audit", 90).save_curve(DISTANCES)
    pack_records()
    start, _, end = Path("r/records.zip").read_bytes().rpartition(b".npz")
    Path("r/records.zip").write_bytes(start + b".npy" + end)
    with pytest.raises(RobvibError, match=r"records\.zip is damaged"):
        read_records([Path("r")])


def load_saved_images(pattern="*"):
    files = [np.load(path) for path in Path("results/adversarial").glob(pattern)]
    return {name: np.concatenate([f[name] for f in files]) for name in ("index", "x_adv", "label")}


@pytest.mark.parametrize(
    "runs",
    [[(40, True), (1, True)], [(40, False), (1, True)], [(1, True), (40, False)]],
    ids=["weaker later", "stronger unsaved earlier", "stronger unsaved later"],
)
def test_saved_images_match_the_worst_case_over_repeated_attacks(runs, synthetic_file):
    for steps, is_saved in runs:
        options = {"settings": {"pgd.steps": steps, "pgd.step_size": 0.01}, "eps": 0.06}
        results = robvib.bench(
            build_linear_model(),
            synthetic_file,
            attacks="pgd",
            save_adversarial=is_saved,
            **options,
        )
    saved, test = load_saved_images(), robvib.load_dataset(synthetic_file).test
    assert 10 < len(set(saved["index"])) == len(saved["index"])
    assert get_value(results, "pgd") == pytest.approx(100 - 100 * len(saved["index"]) / 60)
    images = torch.from_numpy(saved["x_adv"])
    assert (build_linear_model()(images).argmax(1) != test.y[saved["index"]]).all()
    assert (images - test.x[saved["index"]]).abs().max() < 0.06 + 1e-6


def test_saved_images_of_a_stochastic_model_match_the_table(synthetic_file):
    for steps in (5, 1):
        options = {"attacks": "pgd", "eps": 0.05, "settings": {"pgd.steps": steps}}
        robvib.bench(build_stochastic_model(), synthetic_file, save_adversarial=True, **options)
    runs = [r.arrays for r in read_records([Path("results")]) if r.kind == "evasion"]
    selected = np.argmin([arrays["safety"] for arrays in runs], 0)
    correct = np.choose(selected, [arrays["correct"] for arrays in runs])
    assert set(selected) == {0, 1}
    assert load_saved_images()["index"].tolist() == np.flatnonzero(correct < 1).tolist()


def test_outdated_saved_images_are_moved(synthetic_file):
    options = {"attacks": "pgd", "eps": 0.06}
    robvib.bench(
        build_linear_model(),
        synthetic_file,
        save_adversarial=True,
        settings={"pgd.steps": 1, "pgd.step_size": 0.001},
        **options,
    )
    robvib.bench(build_linear_model(), synthetic_file, out="stronger", **options)
    robvib.report("results", "stronger")
    assert not list(Path("results/adversarial").iterdir())
    assert len(list(Path("results/outdated-adversarial-1").iterdir())) == 1


def test_edited_adversarial_images_abort_before_any_computation(synthetic_file):
    options = {"attacks": "fgsm", "eps": 0.1, "epochs": 1, "arch": "mlp"}
    robvib.bench("baseline", synthetic_file, save_adversarial=True, **options)
    (path,) = Path("results/adversarial").iterdir()
    np.savez(path, **np.load(path), note=1)
    edited = path.read_bytes()
    shutil.rmtree("cache")
    with pytest.raises(RobvibError, match="will not overwrite"):
        robvib.bench("baseline", synthetic_file, save_adversarial=True, **options)
    assert not Path("cache/models").exists()
    robvib.bench("baseline", synthetic_file, **options)
    assert path.read_bytes() == edited


def test_train_replaces_only_its_own_unmodified_checkpoints():
    options = {"dataset": save_synthetic_data("blobs.npz", train=120), "epochs": 1, "arch": "mlp"}
    (path,) = robvib.train("baseline", **options)
    shutil.rmtree("cache")
    assert robvib.train("baseline", **options) == [path]
    # As an earlier release left it: with no checksum and no manifest.
    weights, header = read_tensors(path)
    write_tensors(path, weights, {k: v for k, v in header.items() if k != "checksum"})
    Path("results/.robvib-checkpoints.txt").unlink()
    assert robvib.train("baseline", **options) == [path]

    save_file({name: 2 * weight for name, weight in load_file(path).items()}, "edited")
    Path("edited").replace(path)
    edited = path.read_bytes()
    for _ in ("cached", "not cached"):
        with pytest.raises(RobvibError, match="will not overwrite"):
            robvib.train("baseline", **options)
        shutil.rmtree("cache/models", ignore_errors=True)
    assert path.read_bytes() == edited


def test_save_replaces_only_an_unmodified_checkpoint():
    defense, path = (
        robvib.Baseline(epochs=1, arch="mlp").fit(*make_synthetic_tensors(20)),
        Path("m.safetensors"),
    )
    defense.save(path)
    defense.save(path)
    weights, header = read_tensors(path)
    write_tensors(Path("edited"), {name: 2 * weight for name, weight in weights.items()}, header)
    Path("notes").write_text("mine")
    for name in ("edited", "notes"):
        content = Path(name).read_bytes()
        with pytest.raises(RobvibError, match="will not overwrite"):
            defense.save(name)
        assert Path(name).read_bytes() == content
