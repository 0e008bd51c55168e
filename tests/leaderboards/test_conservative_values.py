"""No table, curve or comparison claims more than was measured."""

import json
from pathlib import Path

import numpy as np
import pytest

import robvib
from helpers.leaderboards import load_tables
from helpers.record_builder import RecordBuilder, read_table
from helpers.report_text import read_document
from robvib import statistics
from robvib.leaderboards.analysis.curves import compute_sweep_curves
from robvib.leaderboards.analysis.leaderboard import build_leaderboards
from robvib.leaderboards.plots.robustness import build_attack_plots, build_worst_case_plots
from robvib.leaderboards.publish import publish_results
from robvib.records import Figure
from robvib.records.accuracies import compute_accuracies
from robvib.records.model_results import group_records, read_records


def build_trained(name, seed, **model):
    return RecordBuilder(name, seed, key=f"{name}{seed}", recipe=name, **model)


def build_plots():
    all_results = group_records(read_records([Path("r")]))
    (leaderboard,) = build_leaderboards({each: compute_accuracies(each) for each in all_results})
    all_plots = (*build_worst_case_plots(leaderboard), *build_attack_plots(leaderboard))
    return {plot.stem.removeprefix("toy_"): plot for plot in all_plots}


def write_external_results(*lines):
    Path("r/quoted.csv").write_text("\n".join(["method,dataset,attack,eps,value,flags", *lines]))


def test_flagged_value_is_annotated_in_every_output():
    RecordBuilder("weak").attack("pgd", 97, 0.1).attack("pgd", 96)
    RecordBuilder("masked").attack("pgd", 90, 0.1).attack("audit", 80, flags=["masked"])
    write_external_results("weak,toy,pgd,0.2,50,", "other,toy,audit,0.2,70,unconverged")
    robvib.report("r")
    assert read_table("worst")["eps=0.2"].tolist() == ["80.00 (masked)", "96.00 (weak)"]
    assert read_table("pgd").loc["weak"].tolist() == ["100.00", "97.00", "96.00"]
    assert read_table("audit").loc["masked"].tolist() == ["100.00", "80.00 (masked)"]
    assert read_table("pgd_audited")["Audit at 0.2"]["masked"] == "80.00 (masked)"
    assert read_table("area").to_numpy().tolist() == [["", "80.00 (masked)"], ["96.50 (weak)", ""]]
    assert read_table("quoted").Flags.tolist() == ["weakly_evaluated", "unconverged"]
    assert build_plots()["pgd"].title == "PGD alone, not the worst case"
    assert build_plots()["worst"].labels == ["masked (masked)"]
    for name in ("report.md", "report.html"):
        text = read_document(f"r/{name}")
        assert "96.00 (weak)" in text and "weak means" in text
    latex = Path("r/tables.tex").read_text()
    assert r"96.00\textsuperscript{b}" in latex and r"{b}Only weak attacks ran" in latex


def test_clean_accuracy_is_annotated_without_attacks():
    RecordBuilder(flags=["test_in_training"])
    robvib.report("r")
    assert read_table("leaderboard").Clean["m"] == "100.00 (test_in_training)"


@pytest.mark.parametrize("flags, cell", [([], "20.00"), (["masked"], "20.00 (masked)")])
def test_weakly_evaluated_seed_is_not_averaged_with_an_audited_seed(flags, cell):
    build_trained("m", 0).attack("pgd", 96).attack("audit", 20, flags=flags)
    build_trained("m", 1).attack("pgd", 96)
    write_external_results("m,toy,pgd,0.2,50,")
    robvib.report("r")
    assert read_table("worst").loc["m"].tolist() == ["100.00", cell]
    assert read_table("leaderboard").Worst["m"] == read_table("quoted").Audited["m"] == "20.00"


@pytest.mark.parametrize("case", range(12))
def test_worst_case_curve_and_area_do_not_exceed_any_attack(case):
    generator, epsilons = np.random.default_rng(case), np.array([0.05, 0.1, 0.15, 0.2])
    for seed in range(2):
        builder = build_trained("m", seed)
        for attack in ("fgsm", "pgd", "audit")[: 3 - seed]:
            for eps in {
                *generator.choice(epsilons, 2, replace=False),
                *[0.2] * (attack == "audit"),
            }:
                builder.attack(attack, generator.integers(100 - 400 * eps, 100), float(eps))
    publish_results(Path("r"))
    curves = compute_sweep_curves(load_tables()[0].leaderboard, "Linf")
    lines = {attack: (rows["m"].epsilons, rows["m"].accuracies) for attack, rows in curves.items()}
    worst_x, worst_y = lines.pop("worst")
    assert len(lines) == 3
    for x, y in lines.values():
        grid = np.linspace(0, x[-1], 50)
        assert (worst_y[np.searchsorted(worst_x, grid)] <= y[np.searchsorted(x, grid)]).all()
    *others, worst = (float(cell.split()[0]) for cell in read_table("area").loc["m"])
    assert len(others) == 3 and worst <= min(others)


def test_area_uses_the_right_end_of_each_step_and_requires_every_eps():
    RecordBuilder("fine").attack("audit", 80, 0.05).attack("audit", 40)
    RecordBuilder("coarse").attack("audit", 40)
    robvib.report("r")
    assert read_table("area")["Worst, Linf 0 to 0.2"].to_dict() == {"coarse": "", "fine": "50.00"}


def test_changed_settings_appear_in_the_row_the_description_and_the_external_table(synthetic_file):
    Path("r").mkdir()
    write_external_results("TRADES,blobs,clean,0,50,")
    settings = {"trades.steps": 3, "trades.eps": 0.1, "cw.lr": 0.25, "cw.steps": 2}
    options = {"attacks": "cw", "eps": 0.05, "epochs": 1, "n_test": 4, "settings": settings}
    robvib.bench("trades", synthetic_file, out="r", **options)
    robvib.report("r")
    assert read_table("leaderboard", "blobs")["Trained with"].to_dict() == {
        "TRADES [eps=0.1, steps=3]": "epochs=1"
    }
    row = read_table("quoted", "blobs").loc["TRADES"]
    assert row.Measured and row["Ours trained with"] == "epochs=1, eps=0.1, steps=3"
    paragraph = Path("r/report.md").read_text().partition("\n## blobs")[2].split("\n\n")[1]
    assert "TRADES with epochs=1, eps=0.1 and steps=3" in paragraph
    assert "2 steps each, lr 0.25" in paragraph


def test_seed_without_recorded_changes_stays_in_its_row():
    build_trained("m", 0, settings={"beta": 2}).attack("audit", 50)
    build_trained("m", 1, settings={"beta": 2}, changed=["beta"]).attack("audit", 50)
    robvib.report("r")
    assert read_table("leaderboard").Seeds.to_dict() == {"m [beta=2]": "2"}
    assert "Trained with" not in read_table("leaderboard")


def test_comparison_counts_seed_variance_and_states_its_scope():
    for name, robust_counts in {"a": (95, 60, 85), "b": (80, 40, 60), "c": (5, 6, 4)}.items():
        for seed, count in enumerate(robust_counts):
            build_trained(name, seed).attack("audit", count)
    for seed in range(3):
        RecordBuilder("pretrained", seed).attack("audit", 30)
    build_trained("single", 0).attack("audit", 0)
    robvib.report("r")
    rows = read_table("differences").set_index("Against", append=True)[["Differ", "Compares"]]
    assert rows.loc["a", "b"].tolist() == [
        "no evidence",
        "the methods, over 3 and 3 training seeds",
    ]
    assert rows.Differ["a", "c"] == "yes"
    assert rows.Compares["a", "pretrained"].startswith("only these 3 and 1 trained models")
    assert rows.Compares["pretrained", "single"].startswith("only these two trained models")


@pytest.mark.parametrize("seed_count", [2, 5])
def test_seeds_of_one_method_rarely_differ_significantly(seed_count):
    generator = np.random.default_rng(0)

    def sample_p_value():
        image_effect = generator.normal(size=1000)
        noise = generator.normal(0, 0.2, (2, seed_count, 1)) + generator.normal(
            0, 0.3, (2, seed_count, 1000)
        )
        return statistics.compute_multi_seed_p_value(*(image_effect + noise > 0))

    assert np.mean([sample_p_value() < 0.05 for _ in range(200)]) < 0.08


@pytest.mark.parametrize(
    "kind, value, flag", [("plugin", "40.000", ""), ("membership", "90.000", "fewer_attacks")]
)
def test_only_membership_keeps_its_highest_value_and_counts_attacks(kind, value, flag):
    def build_worst(value):
        return Figure("leak", value, attack="worst", column="Leak")

    builder = RecordBuilder().save(
        kind, {"try": 1}, figures=[build_worst(90), Figure("leak", 1, attack="one")]
    )
    builder.save(kind, {"try": 2}, figures=[build_worst(40)])
    RecordBuilder("other").save(kind, {}, figures=[build_worst(10)])
    robvib.report("r")
    assert (read_table(kind).Leak["m"], read_table(kind).Flags["other"]) == (value, flag)


def test_new_metric_version_drops_the_old_values():
    builder = RecordBuilder().save("plugin", {"version": 1}, figures=[Figure("misnamed", 90)])
    builder.save("plugin", {"version": 2}, figures=[Figure("right", 40)])
    assert robvib.report("r").metric.tolist() == ["accuracy", "right"]


def test_robustbench_entry_is_listed_under_the_threat_of_its_directory():
    entries = {
        "info/cifar10/Linf/Exact": "8/255",
        "info/cifar10/Linf/Rounded": "0.031",
        "info/cifar10/Linf/Smaller": "4/255",
        "info/cifar100/Linf/Misnamed": "8/255",
        "copied/Linf/Loose": "8/255",
    }
    for name, eps in entries.items():
        entry = {"dataset": "cifar10", "eps": eps, "clean_acc": "90", "autoattack_acc": "50"}
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(f"{name}.json").write_text(json.dumps(entry))
    for data in ("cifar10", "cifar100"):
        RecordBuilder(data=data).attack("audit", 40, 8 / 255, headline=True)
    robvib.report("r", quote=["info", "copied"])
    table = read_table("leaderboard", "cifar10")
    assert list(table.index) == ["m", "Exact", "Rounded", "Loose"]
    assert list(table.index[table.Flags.str.endswith("at eps 0.031")]) == ["Rounded"]
    assert list(read_table("leaderboard", "cifar100").index) == ["m", "Misnamed"]
