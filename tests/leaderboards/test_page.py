"""When `report.html` is written, what it links to, and how it stays small."""

import re
from pathlib import Path
from urllib.parse import unquote

import numpy as np
import pytest

import robvib
from helpers.page_records import sample_distances, save_model
from helpers.report_text import read_document
from helpers.synthetic import build_linear_model
from robvib.leaderboards.analysis.exact_curves import compute_exact_curve
from robvib.leaderboards.analysis.leaderboard import build_leaderboards
from robvib.leaderboards.publish import publish_results
from robvib.records.accuracies import compute_accuracies
from robvib.records.model_results import group_records, read_records

PAGE = Path("r/report.html")


def list_links():
    return {unquote(name) for name in re.findall(r'href="\./([^"]+)"', read_document(PAGE))}


def test_bench_writes_the_page_and_ends_by_naming_it(run, synthetic_file):
    Path("model.py").write_text("from helpers.synthetic import build_linear_model")
    command = f"bench --defense model.py:build_linear_model --dataset {synthetic_file} --eps 0.1"
    code, stdout, _ = run(f"{command} --attacks fgsm --n-test 20 --out r")
    names = ["report.html", "blobs_leaderboard.csv", "blobs_images.csv"]
    assert code == 0 and stdout.endswith("Open r/report.html\n")
    assert all(f"r/{name}" in "".join(stdout.splitlines()[-3:]) for name in names)
    assert re.findall(r"^  (\S+)", Path("r/00-start-here.txt").read_text(), re.M) == names
    assert "has no rank" in read_document(PAGE) and not Path("r/figures").exists()
    assert set(names[1:]) <= list_links() <= {path.name for path in Path("r").iterdir()}

    run(f"{command} --attacks audit,curve --n-test 20 --out r")
    assert "has no rank" not in read_document(PAGE) and not Path("r/report.md").exists()
    robvib.report("r")
    assert "figures/blobs_worst.pdf" in list_links()
    assert all(Path("r", name).is_file() for name in list_links())


def test_bench_refuses_a_users_page_before_it_attacks(synthetic_file):
    Path("r").mkdir()
    PAGE.write_text("mine")
    with pytest.raises(robvib.RobvibError, match=r"will not overwrite r/report\.html"):
        robvib.bench(build_linear_model(), synthetic_file, attacks="fgsm", eps=0.1, out="r")
    assert PAGE.read_text() == "mine" and not [*Path("r").rglob("*.npz")]


@pytest.mark.parametrize("seed_count", [1, 3])
def test_thinning_only_lowers_a_curve(seed_count):
    distances = np.array([sample_distances(0.2, 1000, seed) for seed in range(seed_count)])
    for seed in range(seed_count):
        save_model("m", distances[seed], seed)
    all_results = group_records(read_records([Path("r")]))
    (leaderboard,) = build_leaderboards({each: compute_accuracies(each) for each in all_results})
    finite = distances[np.isfinite(distances)]
    epsilons = np.r_[0.1, 0.2, finite, np.nextafter(finite, 0), np.linspace(0, 5, 500)]
    expected = np.array([100 * np.mean(distances > eps) for eps in epsilons])

    exact = compute_exact_curve(leaderboard, "m", "Linf", 10_000)
    assert exact.evaluate_at(epsilons) == pytest.approx(expected)
    thinned = compute_exact_curve(leaderboard, "m", "Linf", 50)
    errors = thinned.evaluate_at(epsilons) - expected
    assert len(thinned.epsilons) <= 53 and errors[:2] == pytest.approx(0)
    assert -2.1 < errors.min() < -1 and errors.max() < 1e-9


def test_the_page_of_12_models_on_10_000_images_is_under_10_mb():
    for index in range(12):
        distances = sample_distances(0.1 + index / 100, 10_000, index)
        save_model(f"model {index}", distances, picture_side=160)
    publish_results(Path("r"))
    assert PAGE.stat().st_size < 10_000_000
    galleries = re.findall(r'<details class="model".*?</details>', read_document(PAGE), re.S)
    assert len(galleries) == 12 and all("data:image/webp" in each for each in galleries)
