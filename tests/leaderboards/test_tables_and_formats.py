"""Tables, merging, external results, and the escaping of users' text in every format."""

import csv
import json
import re
import shutil
import subprocess
import textwrap
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import robvib
from helpers.synthetic import Wrapped, build_linear_model, get_flags, save_synthetic_data
from robvib import RobvibError
from robvib.leaderboards.external_results import ExternalResult, read_external_results
from robvib.records import DataInfo, ModelInfo
from robvib.records.record import build_record

SPECIAL_NAMES = ["<script>document.title='run'</script>", "=1+1", "a_b&c", r"[x]*|$\frac{#}{%}~^"]


def save_records(directory, name, outcomes, seed=0, n=100, clean=100):
    """`outcomes` maps (attack, eps) to the number of robust images, or to their indices."""
    model, data = (
        ModelInfo(name, name, seed, {}, name, 1, None, [], None),
        DataInfo("toy", f"f{n}", n),
    )
    shared = {"hardware": "CPU", "versions": {"robvib": "0.1.0"}}

    def build_arrays(robust):
        return {
            "correct": np.isin(np.arange(n), np.r_[:robust] if type(robust) is int else robust)
            * 1.0
        }

    build_record("clean", model, data, {}, build_arrays(clean), **shared).save(Path(directory))
    for (attack, eps), robust in outcomes.items():
        job = {
            "attack": attack,
            "norm": "Linf",
            "eps": eps,
            "parameters": {"steps": 40, "step_size": 0.01},
        }
        details = {
            "label": {"audit": "Audit"}.get(attack, attack.upper()),
            "phrases": ["40 steps of 0.01, random start"],
            "strong": attack == "audit",
            "headline": eps == 0.2,
            "right_after": build_arrays(robust)["correct"].sum(),
        }
        arrays = build_arrays(robust)
        arrays["distance"] = np.where(arrays["correct"], np.inf, eps)
        build_record("evasion", model, data, job, arrays, details=details, **shared).save(
            Path(directory)
        )


def read_table(name, directory="r"):
    return pd.read_csv(f"{directory}/toy_{name}.csv", dtype=str).fillna("").set_index("Method")


def test_cells_show_mean_and_std_over_seeds_and_area_is_a_step_integral():
    for seed, robust in enumerate([50, 54]):
        save_records("r", "m", {("pgd", 0.1): 80, ("pgd", 0.2): robust}, seed)
    robvib.report("r")
    assert read_table("pgd").loc["m"].tolist() == ["100.00 ± 0.00", "80.00 ± 0.00", "52.00 ± 2.83"]
    assert read_table("area").loc["m"].iloc[0] == "66.00 (weak)"


def test_worst_case_is_per_image_and_weakly_evaluated_rows_have_no_rank():
    save_records(
        "r",
        "sound",
        {("pgd", 0.2): range(0, 60), ("audit", 0.2): range(20, 70), ("pgd", 0.1): range(25, 99)},
    )
    save_records("r", "better", {("audit", 0.2): 60})
    save_records("r", "equal", {("audit", 0.2): range(1, 61)})
    save_records("r", "weak", {("pgd", 0.2): 99})
    robvib.report("r")
    table = read_table("leaderboard")
    assert table.Rank.to_dict() == {"better": "1", "equal": "1", "sound": "3", "weak": ""}
    assert table.Worst["sound"] == "35.00" and table.Flags.tolist()[2:] == [
        "pgd_overrates",
        "weakly_evaluated",
    ]
    differences = read_table("differences").set_index("Against", append=True).Differ
    assert (
        differences["better", "sound"] == "yes" and differences["better", "equal"] == "no evidence"
    )


def test_signs_of_an_ineffective_attack_are_flagged():
    outcomes = {("fgsm", 0.1): 60, ("fgsm", 0.2): 95, ("pgd", 0.1): 80}
    save_records("r", "m", outcomes, clean=90)
    results = robvib.report("r")
    assert {"rises_with_eps", "label_leaking"} <= get_flags(results[results.eps == 0.2], "fgsm")
    assert get_flags(results[results.eps == 0.1], "fgsm") == {"weakly_evaluated"}
    assert "one_step_stronger" in get_flags(results, "pgd")


def test_directories_merge_and_each_test_set_has_a_leaderboard():
    save_records("a", "m", {("pgd", 0.2): 70})
    save_records("b", "m", {("audit", 0.2): range(10, 80)})
    save_records("b", "other", {("audit", 0.2): 10}, n=20)
    merged = robvib.report("a", "b", out="r")
    assert read_table("leaderboard").Worst.to_dict() == {"m": "60.00"}
    assert read_table("leaderboard_n20").Worst.to_dict() == {"other": "50.00"}
    assert robvib.report("r").equals(merged)
    assert (
        "PGD (robvib 0.1.0, 40 steps of 0.01, random start) at Linf eps 0.2"
        in Path("r/report.md").read_text()
    )


def test_variants_of_one_defense_have_separate_rows(synthetic_file):
    for beta in (0.1, 0.2):
        robvib.bench("vib_m", synthetic_file, attacks="none", epochs=1, settings={"beta": beta})
    assert pd.read_csv("results/blobs_leaderboard.csv").Method.tolist() == [
        "VIB-M [beta=0.1]",
        "VIB-M [beta=0.2]",
    ]


@pytest.fixture(scope="module")
def special_names_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("special-names")
    models = [
        Wrapped(build_linear_model(), after=lambda z, k=k: z + z.new_tensor([k, 0, 0, 0]))
        for k in range(4)
    ]
    options = {"eps": [0.03, 0.06], "attacks": "fgsm,audit", "metrics": "calibration"}
    data, out = save_synthetic_data(directory / "=odd name.npz"), directory / "r"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ROBVIB_CACHE", str(directory / "cache"))
        robvib.bench(models, data, name=SPECIAL_NAMES, save_adversarial=True, out=out, **options)
    robvib.report(out)
    return out


@pytest.fixture
def special_names_report(special_names_directory):
    shutil.copytree(special_names_directory, "r")


def test_names_are_escaped_in_csv_markdown_and_file_names(special_names_report):
    for path in Path("r").glob("*.csv"):
        cells = [cell for row in csv.reader(path.read_text().splitlines()) for cell in row]
        assert "'=1+1" in cells and not any(cell.startswith("=") for cell in cells)
    assert not re.search(r"(?<!\\)<script", Path("r/report.md").read_text())
    assert all(re.fullmatch(r"[\w.-]+", path.name) for path in Path("r").rglob("*"))


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_latex_compiles_with_escaped_names(special_names_report):
    every_letter = "".join(map(chr, [*range(0xA1, 0x500), *range(0x2010, 0x2200)]))
    names = ["β-VIB", "模型", "模特", "👍🏽", "Ame\u0301lie", *textwrap.wrap(every_letter, 60)]
    for name in names:
        save_records("r", name, {("pgd", 0.2): 50})
    robvib.report("r")
    latex = Path("r/tables.tex").read_text()
    assert all(text in latex for text in (r"$\beta$-VIB", "U+578B", "U+7279", r"Am\'{e}lie"))
    preamble = r"\documentclass{article}\usepackage{booktabs,graphicx}\begin{document}"
    Path("paper.tex").write_text(preamble + r"\input{r/tables.tex}\end{document}")
    subprocess.run(["pdflatex", "-halt-on-error", "paper.tex"], check=True, capture_output=True)
    assert r"a\_b\&c" in Path("r/tables.tex").read_text() and Path("paper.pdf").stat().st_size


VALID_CSV = "method,dataset,attack,eps,value\nMéthode A,toy,pgd,0.2,61.5\nB,toy,worst,1/5,40\n"


@pytest.mark.parametrize(
    "content",
    [
        VALID_CSV.encode("utf-8-sig"),
        VALID_CSV.replace("\n", "\r\n").encode("cp1252"),
        VALID_CSV.replace(",", "\t").encode("utf-16"),
        VALID_CSV.replace(",", ";").replace(".", ",").encode(),
        f"sep=,\nTable 3, final\n\n{VALID_CSV},,,,\n".encode(),
        VALID_CSV.replace("61.5", '"61,5 %"')
        .replace("method,", " Method ,")
        .replace("pgd", "PGD")
        .encode(),
    ],
)
def test_csv_dialects_of_spreadsheets_are_read(content):
    Path("q.csv").write_bytes(content)
    assert read_external_results(Path("q.csv")) == [
        ExternalResult("q.csv", "Méthode A", "toy", "pgd", "Linf", 0.2, 61.5),
        ExternalResult("q.csv", "B", "toy", "worst", "Linf", 0.2, 40),
    ]


@pytest.mark.parametrize(
    "content, cause",
    [
        (VALID_CSV.replace("61.5", "61,5"), "line 2: it has 6 cells"),
        (VALID_CSV.replace("61.5", "615"), "line 2: .*percentage"),
        (VALID_CSV.replace("1/5", "01-May"), "line 3: '01-May' is not a number"),
        (VALID_CSV.replace("value", "score"), "with the columns"),
    ],
)
def test_ambiguous_csv_is_rejected_with_the_cause(content, cause):
    Path("q.csv").write_text(content)
    with pytest.raises(RobvibError, match=cause):
        read_external_results(Path("q.csv"))


def test_external_results_are_listed_without_a_rank():
    save_records("theirs", "m", {("pgd", 0.2): 90})
    robvib.report("theirs")
    save_records("r", "m", {("pgd", 0.2): 70, ("audit", 0.2): 60})
    Path("info/toy/Linf").mkdir(parents=True)
    entry = {
        "dataset": "toy",
        "eps": "0.2",
        "clean_acc": "99",
        "autoattack_acc": "80",
        "external": "75",
    }
    Path("info/toy/Linf/Best.json").write_text(json.dumps(entry))
    robvib.report("r", quote=["theirs/results.csv", "info"])
    row = read_table("quoted").set_index("Attack", append=True).loc["m", "PGD"]
    assert row[["Quoted", "Measured", "Difference", "Audited"]].tolist() == [
        "90.00",
        "70.00",
        "-20.00",
        "60.00",
    ]
    best = read_table("leaderboard").loc["Best"]
    assert (best.Rank, best.Clean, best.Worst) == ("", "99.00", "75.00") and "quoted" in best.Flags
