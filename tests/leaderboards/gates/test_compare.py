"""`robvib compare`: what it pairs, when it fails, and what it writes."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from markdown_it import MarkdownIt

import robvib
from helpers.release_builder import (
    CLASS_NAMES,
    EPS,
    ReleaseBuilder,
    draw_distances,
    save_release,
    weaken_images,
)
from helpers.report_text import read_document
from robvib.leaderboards.publish import publish_results

GOOD = draw_distances()
WORSE, WEAKENED_IMAGES = weaken_images(GOOD)
SAMPLES = Path(__file__).parents[2] / "samples"


def get_failure_codes(old="old", new="new", **options):
    return {failure.code for failure in robvib.compare(old, new, **options).failures}


def read_json(path="new/comparison.json"):
    return json.loads(Path(path).read_text(), parse_constant=pytest.fail)


def read_files(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def test_a_regression_exits_with_3_and_names_its_images_and_classes(run):
    save_release("old", GOOD)
    save_release("new", WORSE)
    baseline = read_files("old")
    code, stdout, _ = run("compare old new")
    assert code == 3 and read_files("old") == baseline
    content = read_json()
    assert not content["passed"] and content["failures"][0]["code"] == "regression"
    clean, worst, _ = content["changes"]
    assert (clean["change"], worst["change"], worst["n"]) == (0, -10, 200)
    assert worst["ci_low"] < -10 < worst["ci_high"] < 0
    images = [image for image in content["images"] if image["metric"] == "worst_case"]
    assert {image["file"] for image in images} == {f"{i}.png" for i in WEAKENED_IMAGES}
    counts = {c["label"]: c["worse_count"] for c in content["classes"] if c["eps"] == EPS}
    assert counts == dict(zip(CLASS_NAMES, np.bincount(WEAKENED_IMAGES % 4), strict=True))
    largest_loss = f"{WEAKENED_IMAGES[GOOD[WEAKENED_IMAGES].argmax()]}.png"
    assert images[0]["file"] == largest_loss
    for text in (stdout, *(Path(f"new/comparison.{e}").read_text() for e in ("md", "html"))):
        assert largest_loss in text and "-10.00" in text and "significantly worse" in text
    assert run("compare old new --tolerance 10 --distance-tolerance 20%")[0] == 0
    assert read_json()["passed"]


def test_shuffled_and_partly_overlapping_test_sets_are_paired_by_identity():
    save_release("old", GOOD)
    images = np.random.default_rng(0).permutation(np.arange(50, 260))
    save_release("new", np.r_[GOOD, np.zeros(60)][images], images=images, name="renamed")
    comparison = robvib.compare("old", "new")
    assert comparison.passed and comparison.images.empty
    assert set(comparison.changes.n) == {150} and set(comparison.changes.change) == {0}
    assert "different_images" in {note.code for note in comparison.notes}
    assert get_failure_codes(min_overlap=100) == {"low_overlap"}


@pytest.mark.parametrize(
    ("names", "shift", "expected"),
    [
        (["ant", *CLASS_NAMES], 1, 200),
        (["kitten", *CLASS_NAMES[1:]], 0, 200),
        ([], 0, 200),
        (["dog", "cat", "eel", "fox"], 0, 100),
    ],
)
def test_labels_are_matched_by_their_class_names(names, shift, expected):
    save_release("old", GOOD)
    builder = ReleaseBuilder(GOOD, images=np.arange(200)[::-1]).add_curve().add_attack()
    builder.records[0].details.class_names[:] = names
    builder.records[0].arrays["label"] += shift
    builder.save("new")
    assert robvib.compare("old", "new").models.paired_count.tolist() == [expected]


WEAKER_EVALUATIONS = {
    "no curve": (lambda b: b.add_attack().add_attack("pgd"), {"weaker_attack"}),
    "no pgd": (lambda b: b.add_curve().add_attack(), {"weaker_attack"}),
    "no audit": (lambda b: b.add_curve().add_attack("pgd"), {"weaker_attack", "unranked"}),
    "smaller eps": (
        lambda b: b.add_curve().add_attack(eps=0.05).add_attack("pgd", 0.05),
        {"weaker_attack"},
    ),
    "failed pgd": (
        lambda b: b.add_curve().add_attack().add_attack("pgd", error="boom"),
        {"weaker_attack"},
    ),
    "inapplicable pgd": (
        lambda b: (
            b.add_curve().add_attack().add_attack("pgd", error="no", flags=["not_applicable"])
        ),
        set(),
    ),
    "inapplicable curve": (
        lambda b: b.add_curve(error="no", flags=["not_applicable"]).add_attack().add_attack("pgd"),
        {"weaker_attack"},
    ),
    "masked curve": (
        lambda b: b.add_curve(flags=["masked"]).add_attack().add_attack("pgd"),
        {"unranked"},
    ),
} | {
    name: (lambda b, o=options: b.add_curve().add_attack("pgd").add_attack(**o), expected)
    for name, options, expected in [
        ("equal", {}, set()),
        ("more effort", {"job": {"parameters": {"effort": 2}}}, set()),
        ("less effort", {"job": {"parameters": {"effort": 0.5}}}, {"weaker_attack"}),
        ("older attack", {"job": {"version": 6}}, {"weaker_attack"}),
        ("partial", {"stopped_at": 150}, {"partial"}),
        ("pending", {"stopped_at": 0}, {"partial"}),
        ("masked", {"flags": ["masked"]}, {"unranked"}),
        ("failed", {"error": "boom"}, {"unranked", "weaker_attack"}),
    ]
}


@pytest.mark.parametrize("name", WEAKER_EVALUATIONS)
def test_a_weaker_evaluation_fails_even_with_equal_results(name):
    evaluate, expected = WEAKER_EVALUATIONS[name]
    ReleaseBuilder(GOOD).add_curve().add_attack().add_attack("pgd").save("old")
    evaluate(ReleaseBuilder(GOOD)).save("new")
    assert get_failure_codes() == expected


@pytest.mark.parametrize(
    ("settings", "norm", "expected"),
    [
        ({"classes": "restricted"}, "Linf", {"different_threat"}),
        ({"image_shape": "3x64x64"}, "L2", {"different_threat"}),
        ({"image_shape": "3x64x64"}, "Linf", set()),
    ],
)
def test_a_load_option_that_weakens_the_threat_fails(settings, norm, expected):
    ReleaseBuilder(GOOD).add_attack(job={"norm": norm}).save("old")
    ReleaseBuilder(GOOD[:190], settings=settings).add_attack(job={"norm": norm}).save("new")
    assert get_failure_codes() == expected


def test_the_reason_names_the_weaker_setting(run):
    for directory, steps in (("old", 100), ("new", 10)):
        job = {"parameters": {"steps": steps, "step_size": 1 / steps}}
        ReleaseBuilder(GOOD).add_attack().add_attack("pgd", job=job).save(directory)
    code, stdout, _ = run("compare old new")
    assert code == 3 and "pgd at Linf 0.1 ran with steps=10 (OLD: 100)" in " ".join(stdout.split())
    assert get_failure_codes("new", "old") == set()


@pytest.mark.parametrize(
    ("old_count", "new_count", "expected"), [(200, 20, "low_overlap"), (4, 4, "too_few_images")]
)
def test_a_comparison_on_few_images_cannot_pass(old_count, new_count, expected):
    save_release("old", GOOD[:old_count])
    save_release("new", GOOD[:new_count])
    assert get_failure_codes() == {expected}


@pytest.mark.parametrize(("stopped_at", "expected"), [(0, "not_compared"), (16, "low_overlap")])
def test_an_unfinished_baseline_does_not_let_a_worse_model_pass(stopped_at, expected):
    ReleaseBuilder(GOOD).add_attack(stopped_at=stopped_at).save("old")
    ReleaseBuilder(np.r_[GOOD[:16], GOOD[16:] / 100]).add_attack().save("new")
    assert get_failure_codes() == {expected}


def test_every_audited_budget_is_compared():
    for directory, distances in (("old", GOOD), ("new", WORSE)):
        ReleaseBuilder(distances).add_attack(is_ranked=False).add_attack(eps=0.9).save(directory)
    changes = robvib.compare("old", "new").changes
    assert changes.eps[changes.verdict == "regression"].tolist() == [EPS]


def test_a_curve_is_read_at_the_budget_of_the_other_run_or_of_eps():
    for directory, distances in (("old", GOOD), ("curve", WORSE)):
        ReleaseBuilder(distances).add_curve().save(directory)
    save_release("new", WORSE)
    for comparison in robvib.compare("old", "new"), robvib.compare("old", "curve", eps=EPS):
        worst = comparison.changes.iloc[1]
        assert (worst.eps, worst.change, worst.verdict) == (EPS, -10, "regression")


def test_one_collapsed_seed_is_a_regression_and_each_seed_needs_the_attacks():
    for seed in range(3):
        save_release("old", GOOD, seed=seed, recipe="a")
        save_release("new", GOOD / 100 if seed == 2 else GOOD, seed=seed, recipe="b")
        builder = ReleaseBuilder(GOOD, seed=seed, recipe="c").add_curve()
        (builder if seed == 2 else builder.add_attack()).save("unaudited")
    worst = robvib.compare("old", "new").changes.iloc[1]
    assert worst.new == pytest.approx(worst.old * 2 / 3) and worst.verdict == "regression"
    assert get_failure_codes(new="unaudited") == {"weaker_attack"}


def test_models_are_matched_by_name_and_a_missing_one_fails():
    for name, distances in {"a": GOOD, "b": WORSE, "c": GOOD}.items():
        save_release("old", distances, name=name)
    for name, distances in {"b": WORSE, "a": GOOD, "d=1": WORSE}.items():
        save_release("new", distances, name=name)
    comparison = robvib.compare("old", "new")
    assert not comparison and comparison.models.model.tolist() == ["a", "b"]
    assert [(each.model, each.code) for each in comparison.failures] == [("c", "missing_model")]
    assert get_failure_codes(model=["a", "b"]) == set()
    assert get_failure_codes(model="c=d=1") == {"regression"}
    with pytest.raises(robvib.RobvibError, match="OLD has 'a', 'b', 'c'"):
        robvib.compare("old", "new", model="c")


def test_a_later_variant_does_not_hide_behind_a_copy_of_the_baseline():
    save_release("old", GOOD, settings={"weights": "v1.pt"})
    shutil.copytree("old", "new")
    save_release("new", WORSE, settings={"weights": "v2.pt"})
    assert get_failure_codes() == {"ambiguous_model"}
    assert get_failure_codes(model="net=net [weights=v2.pt]") == {"regression"}


def test_the_latest_version_is_compared_whatever_its_data_set_is_called():
    save_release("old", GOOD)
    save_release("new", GOOD)
    save_release("new", WORSE[:150], dataset="other")
    assert get_failure_codes() == {"regression"}


def test_each_test_set_of_the_baseline_is_compared():
    for directory in ("old", "new"):
        save_release(directory, GOOD, key="k")
    save_release("old", GOOD[:20], key="k")
    assert robvib.compare("old", "new").models.paired_count.tolist() == [200]
    save_release("old", GOOD, key="k", dataset="birds", images=np.arange(200, 400))
    assert get_failure_codes() == {"missing_images"}
    assert get_failure_codes(dataset="pets") == set()


def test_one_directory_is_compared_with_its_previous_version_and_not_modified(run):
    save_release("r", GOOD)
    assert get_failure_codes("r", "r") == set()
    save_release("r", WORSE)
    before = read_files("r")
    assert run("compare r r")[0] == 3 and read_files("r") == before
    assert run("compare r r --out elsewhere")[0] == 3 and Path("elsewhere/comparison.html").exists()
    code, _, stderr = run("compare r r --out r/.")
    assert code == 1 and "never modifies" in stderr


def test_merging_a_worse_release_is_reported_and_does_not_hide_it(caplog):
    save_release("old", GOOD)
    save_release("new", WORSE).save("old")
    publish_results(Path("old"))
    for text in (caplog.text, read_document("old/report.html")):
        assert "older models called net" in text and "robvib compare" in text
    assert get_failure_codes() == {"regression"}
    # A later run of the merged model is compared with that model.
    save_release("later", WORSE)
    assert get_failure_codes(new="later") == set()


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("old disjoint", "share no images"),
        ("old other_eps", "OLD (Linf 0.1) and NEW (Linf 0.2) share no threat"),
        ("old unattacked", "share no threat"),
        ("old missing", "missing has no records"),
        ("old two", "--model OLD_NAME=NEW_NAME"),
        ("two two", "same directory"),
        ("old old --eps 0.3", "needs a curve"),
        ("old two --tolerance nan", "from 0 to 100"),
        ("old two --distance-tolerance -1", "from 0 to 100"),
        ("old two --dataset bets", "did you mean 'pets'"),
    ],
)
def test_incomparable_runs_and_bad_options_are_refused(run, arguments, expected):
    ReleaseBuilder(GOOD).add_attack().save("old")
    ReleaseBuilder(GOOD, images=np.arange(200, 400)).add_attack().save("disjoint")
    ReleaseBuilder(GOOD).add_attack(eps=0.2).save("other_eps")
    ReleaseBuilder(GOOD).save("unattacked")
    for name in "ab":
        ReleaseBuilder(GOOD, name=name).add_attack().save("two")
    code, _, stderr = run(f"compare {arguments}")
    assert code == 1 and expected in stderr and not Path("missing").exists()


def test_a_refusal_leaves_no_earlier_verdict_and_an_edited_file_is_kept(run):
    save_release("old", GOOD)
    save_release("new", GOOD)
    assert run("compare old new")[0] == 0
    assert run("compare missing new")[0] == 1 and not list(Path("new").glob("comparison.*"))
    Path("new/comparison.md").write_text("mine")
    code, _, stderr = run("compare old new")
    assert code == 1 and "will not overwrite" in stderr
    assert Path("new/comparison.md").read_text() == "mine"


def test_records_without_identities_pair_with_new_ones_on_the_same_test_set():
    save_release("old", GOOD, has_ids=False)
    save_release("new", WORSE)
    assert set(robvib.compare("old", "new").images.file) >= {f"{i}.png" for i in WEAKENED_IMAGES}
    assert robvib.compare("new", "old").passed
    save_release("subset", GOOD[:150])
    with pytest.raises(robvib.RobvibError, match="earlier releases"):
        robvib.compare("old", "subset")


@pytest.mark.parametrize("name", ["format-1", "format-2"])
def test_the_records_of_earlier_releases_equal_themselves(name):
    shutil.copytree(SAMPLES / name, "new")
    comparison = robvib.compare(SAMPLES / name, "new")
    assert set(comparison.changes.change) == {0} and len(comparison.models) == 2
    assert not {f.code for f in comparison.failures} & {"regression", "weaker_attack"}


def test_hostile_names_stay_text(run):
    name = "<img src=x>|`@team` [a](http://b) \x1b[2J\n# title"
    for directory, distances in (("old", np.full(200, np.inf)), ("new", WORSE)):
        for model in (name, "other"):
            builder = ReleaseBuilder(distances, name=model).add_curve().add_attack()
            builder.records[0].arrays["file_name"] = np.array([f"{name}{i}" for i in range(200)])
            builder.records[0].details.class_names[:] = [f"{name}{i}" for i in range(4)]
            builder.save(directory)
    code, stdout, _ = run("compare old new")
    printable = name.replace("\x1b", r"\x1b").replace("\n", r"\n")
    assert code == 3 and "\x1b" not in stdout and printable in stdout
    assert read_json()["images"][0]["file"].startswith(name)
    page = Path("new/comparison.html").read_text()
    assert "<img src=x" not in page and "&lt;img src=x&gt;" in page
    tokens = MarkdownIt("commonmark").enable("table").parse(Path("new/comparison.md").read_text())
    spans = [span for token in tokens for span in token.children or []]
    assert {span.type for span in spans} == {"text", "code_inline"}
    assert all(printable in span.content for span in spans if "team" in span.content)
    assert {span.type for span in spans if "team" in span.content} == {"code_inline"}


def test_compare_imports_no_pytorch():
    save_release("old", GOOD)
    save_release("new", WORSE)
    script = (
        "import sys, robvib; print(robvib.compare('old', 'new').passed, 'torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False False\n"


def test_passing_headline_states_largest_possible_loss(run):
    save_release("old", np.full(20, 0.2))
    save_release("new", np.r_[np.full(16, 0.2), np.full(4, 0.05)])
    code, stdout, _ = run("compare old new")
    loss = -min(row["ci_low"] for row in read_json()["changes"])
    assert code == 0 and loss > 20
    assert f"loss of up to {loss:.1f} points" in " ".join(stdout.split())


def test_image_list_counts_failures_separately_and_shortens_long_names(run):
    class_names = [f"class {index} with a long name{'!' * 40}" for index in range(4)]
    for directory, distances in (("old", GOOD), ("new", GOOD / 1.5)):
        builder = ReleaseBuilder(distances).add_curve().add_attack()
        files = [f"{class_names[index % 4]}/{index}.png" for index in range(200)]
        builder.records[0].arrays["file_name"] = np.array(files)
        builder.records[0].details.class_names[:] = class_names
        builder.save(directory)
    stdout = run("compare old new")[1]
    failing_count = ((GOOD > EPS) & (GOOD / 1.5 <= EPS)).sum()
    other_count = (GOOD > 0).sum() - failing_count
    assert f"({failing_count} newly failing, {other_count} in distance only)" in stdout
    assert max(map(len, stdout.splitlines())) <= 120 and ".png" in stdout
    markdown = Path("new/comparison.md").read_text()
    assert f"`{class_names[0]}/" in markdown and "| File | Class |" not in markdown
