"""robvib overwrites and deletes only unmodified files that it generated."""

import shutil
from itertools import count
from pathlib import Path

import pytest

import robvib
from helpers.record_builder import RecordBuilder, read_table
from robvib import RobvibError
from robvib.leaderboards import report_manifest
from robvib.leaderboards.publish import publish_results
from robvib.utils import manifest


def read_files(pattern="*"):
    return {path: path.read_bytes() for path in Path("r").glob(pattern) if path.is_file()}


@pytest.mark.parametrize(
    "command, name",
    [
        ("bench", "results.csv"),
        ("bench", "blobs_pgd.csv"),
        ("reproduce ref-vib-mnist", "report.md"),
    ],
)
def test_untracked_file_aborts_before_any_training(command, name, run, synthetic_file):
    Path("r").mkdir()
    Path("r", name).write_text("mine")
    code, _, stderr = run(f"{command} --defense baseline --dataset blobs.npz --eps 0.1 --out r")
    assert code == 1 and len(stderr.splitlines()) == 1 and f"will not overwrite r/{name}" in stderr
    assert Path("r", name).read_text() == "mine" and not list(Path().glob("cache/models/*"))


@pytest.mark.parametrize("name", ["results.csv", "toy_worst.csv", "report.html", "tables.tex"])
def test_edited_file_is_kept_and_moving_it_unblocks_the_report(name):
    builder = RecordBuilder().attack("pgd", 50)
    robvib.report("r")
    Path("r", name).write_text("edited")
    before = read_files()
    builder.attack("audit", 20)
    with pytest.raises(RobvibError, match=name):
        robvib.report("r")
    assert read_files() == before
    Path("r", name).rename("r/mine")
    robvib.report("r")
    assert read_table("worst")["eps=0.2"]["m"] == "20.00"


def test_table_without_records_is_deleted_unless_it_was_edited():
    RecordBuilder().attack("pgd", 50).attack("fgsm", 60)
    robvib.report("r")
    Path("r/toy_pgd.csv").write_text("edited")
    for path in Path("r/records").glob("m-[pf]g*"):
        path.unlink()
    publish_results(Path("r"))
    assert Path("r/toy_pgd.csv").read_text() == "edited" and Path("r/report.md").exists()
    assert not Path("r/toy_fgsm.csv").exists()


def write_release_0_1_0_manifest():
    names = [path.name for path in Path("r").glob("*.csv")]
    Path("r/records/tables.txt").write_text("".join(f"{name}\n" for name in names))


def test_directory_of_release_0_1_0_is_updated_without_data_loss():
    builder = RecordBuilder().attack("pgd", 50)
    robvib.report("r")
    Path("r/toy_gone.csv").write_text("stale")
    write_release_0_1_0_manifest()
    for name in ("toy_pgd.csv", "report.md", "notes.csv"):
        Path("r", name).write_text(f"my {name}")
    before = read_files()
    builder.attack("audit", 20)
    publish_results(Path("r"))
    robvib.report("r")
    assert set(before.values()) <= set(read_files("**/*").values())
    assert Path("r/notes.csv").exists() and not Path("r/toy_gone.csv").exists()
    assert "20.00" in Path("r/report.md").read_text()


@pytest.mark.parametrize("downgrade", [lambda: None, write_release_0_1_0_manifest])
def test_interruption_between_any_two_writes_does_not_block_later_commands(downgrade, monkeypatch):
    write = report_manifest.write_file
    for write_count in count():
        shutil.rmtree("r", ignore_errors=True)
        builder = RecordBuilder().attack("pgd", 50)
        publish_results(Path("r"))
        downgrade()
        builder.attack("fgsm", 40)
        remaining = iter(range(write_count))
        with monkeypatch.context() as patch:
            for module in (report_manifest, manifest):
                patch.setattr(module, "write_file", lambda *a, it=remaining: (next(it), write(*a)))
            try:
                publish_results(Path("r"))
                break
            except StopIteration:
                pass
        builder.attack("audit", 20)
        publish_results(Path("r"))
        assert read_table("worst")["eps=0.2"]["m"] == "20.00"
    assert write_count > 5
