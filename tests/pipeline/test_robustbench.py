"""Models from RobustBench's zoo, and entries for its leaderboards."""

import json
import runpy
import shutil
import subprocess
import sys
from functools import partial
from importlib.metadata import distributions
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from torchvision import transforms
from torchvision.transforms import v2

import robvib
from helpers.synthetic import (
    Wrapped,
    build_evaluated_model,
    build_linear_model,
    build_stochastic_model,
    get_value,
    make_synthetic_data,
    make_synthetic_tensors,
)
from robvib import RobvibError
from robvib.attacks.adapters.autoattack import (
    ROBUST_IMAGE_FORWARDS,
    ROBUST_IMAGE_GRADIENTS,
    AutoAttack,
)
from robvib.data import Dataset, Split, corruptions
from robvib.data.named import THREAT_DEFAULTS
from robvib.leaderboards.external_results import read_external_results
from robvib.loaders import robustbench
from robvib.loaders.entry import LoadOptions
from robvib.models.export import export_model
from robvib.nets.classifier import build_classifier
from robvib.pipeline.runner import run_plan
from robvib.pipeline.submission import command
from robvib.pipeline.submission.corruptions import CORRUPTION_COLUMNS
from robvib.records.archive import iter_record_files
from robvib.threat import LpThreatModel
from robvib.utils.passes import PASS_COUNTS

needs_robustbench = pytest.mark.skipif(
    not list(distributions(name="robustbench")), reason="needs the robustbench extra"
)
SCHEMA = dict.fromkeys(["link", "name", "authors", "dataset", "venue", "architecture"], str)
SCHEMA |= {"additional_data": bool, "number_forward_passes": int, "clean_acc": str, "reported": str}


def make_cifar10_dataset(count, shape=(3, 32, 32), noise=0.1):
    def make_split(count, seed):
        return Split.of(*make_synthetic_data(count, 10, shape, noise, seed))

    return Dataset(
        "cifar10",
        10,
        make_split(count, 0),
        lambda: make_split(40, 1),
        threat_defaults=THREAT_DEFAULTS["cifar"],
    )


@needs_robustbench
def test_leaderboard_ranks_custom_zoo_and_trained_models_together():
    zoo = robustbench._import_robustbench().model_zoo.cifar10.linf
    net, path = (
        zoo["Wong2020Fast"]["model"]().eval(),
        Path("data/robustbench/cifar10/Linf/Wong2020Fast.pt"),
    )
    path.parent.mkdir(parents=True)
    torch.save(net.state_dict(), path)
    loaded = robustbench.load_robustbench_model("Wong2020Fast", LoadOptions("cifar10", "L2"))
    data = make_cifar10_dataset(3)
    assert loaded.options == {"board": "Linf"} and torch.equal(
        loaded.model(data.test.x), net(data.test.x)
    )

    models = [
        build_linear_model(10, (3, 32, 32)),
        "robustbench:Wong2020Fast",
        "trades",
        "ref_vib_m",
    ]
    robvib.bench(models, data, attacks="audit", eps=0.3, epochs=1, arch="mlp")
    leaderboard = pd.read_csv("results/cifar10_leaderboard.csv")
    assert set(leaderboard.Method) == {"Sequential", "Wong2020Fast", "TRADES", "VIB-M(REF)"}
    assert leaderboard.Rank.notna().all()

    path.write_text("<html>Quota exceeded</html>")
    with pytest.raises(RobvibError, match="download failed"):
        robvib.bench("robustbench:Wong2020Fast", data)
    with pytest.raises(RobvibError, match="did you mean 'Wong2020Fast'"):
        robvib.bench("robustbench:Wong2020", data)


@needs_robustbench
def test_zoo_ensemble_error_names_each_weights_file(monkeypatch):
    package, requested_paths = robustbench._import_robustbench(), []
    monkeypatch.setattr(
        package.utils, "download_gdrive_new", lambda _, path: requested_paths.append(path)
    )
    entry = package.model_zoo.cifar10.linf["Chen2020Adversarial"]
    monkeypatch.setitem(entry, "model", torch.nn.Identity)
    with pytest.raises(RobvibError, match=r"put its weights at .*pt_m1.pt, .*pt_m2.pt$") as error:
        robustbench.load_robustbench_model("Chen2020Adversarial", LoadOptions("cifar10", "Linf"))
    assert f"at {requested_paths[0]}, " in str(error.value)
    for member in range(3):
        Path(requested_paths[0].replace("_m0", f"_m{member}")).write_text(
            "<html>Quota exceeded</html>"
        )
    with pytest.raises(RobvibError, match=r"pt_m0.pt is a web page"):
        robustbench.load_robustbench_model("Chen2020Adversarial", LoadOptions("cifar10", "Linf"))


@needs_robustbench
def test_corruption_columns_match_robustbench_order():
    assert robustbench._import_robustbench().data.CORRUPTIONS == CORRUPTION_COLUMNS


@needs_robustbench
def test_overwritten_robustbench_error_gives_reinstall_command(monkeypatch):
    (distribution,) = distributions(name="robustbench")
    for file in distribution.files:
        if file.suffix == ".py" or file.name in ("RECORD", "METADATA"):
            Path("site", file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(file.locate(), Path("site", file))
    Path("site/robustbench/utils.py").write_text("# torchattacks' older copy")
    monkeypatch.syspath_prepend("site")
    with pytest.raises(RobvibError, match="pip install --force-reinstall --no-deps robustbench"):
        robustbench.load_robustbench_model("Standard", LoadOptions("cifar10", "Linf"))


def read_field_types(path):
    return {key: type(entry) for key, entry in json.loads(path.read_text()).items()}


def predict_without_robvib(directory, x):
    np.save("x.npy", x.numpy())
    program = (
        "import sys; sys.modules['robvib'] = None; import numpy, torch, model; "
        f"print(model.load()(torch.from_numpy(numpy.load({str(Path('x.npy').resolve())!r}))).argmax(1).tolist())"
    )
    return json.loads(subprocess.check_output([sys.executable, "-c", program], cwd=directory))


def test_submit_writes_published_schema_and_standalone_model():
    # All but 100 labels are wrong, so AutoAttack's slow stages get few images.
    shape = (3, 4, 4)
    model, data = build_linear_model(10, shape), make_cifar10_dataset(10_000, shape)
    data.test.source_labels[100:] = (model(data.test.x).argmin(1)[100:]).numpy()
    path = robvib.submit(model, data, entry_id="Ours2027", title="A title")
    assert path == Path("results/submission/model_info/cifar10/Linf/Ours2027.json")
    assert read_field_types(path) == SCHEMA | {
        "eps": str,
        "autoattack_acc": str,
        "unreliable": bool,
    }
    entry, results = json.loads(path.read_text()), pd.read_csv("results/results.csv")
    assert (
        entry["eps"] == "8/255"
        and entry["autoattack_acc"] == f"{get_value(results, 'autoattack'):.2f}"
    )
    assert 0 < float(entry["autoattack_acc"]) < float(entry["clean_acc"])
    issue = Path("results/submission/Ours2027/issue.md").read_text()
    assert "A title" in issue and f"**Robust accuracy**: {entry['reported']}%" in issue
    assert len(read_external_results(path.parents[2])) == 2
    x = data.test[:50].x
    assert predict_without_robvib("results/submission/Ours2027", x) == model(x).argmax(1).tolist()


def test_submit_preserves_files_on_interrupt_or_edit_and_marks_masking(
    monkeypatch, limit_square_queries
):
    monkeypatch.setattr("robvib.pipeline.submission.eligibility.TEST_IMAGES", 6)
    shape = (3, 4, 4)
    model, data = build_linear_model(10, shape), make_cifar10_dataset(6, shape, noise=0.01)

    read_submission_files = partial(read_files, "results/submission")
    path = robvib.submit(model, data, entry_id="Ours")
    before = read_submission_files()
    assert len(before) == 4 and json.loads(path.read_text())["unreliable"] is False
    masked_model = Wrapped(model, before=lambda x: 2 * x.detach() - x)

    def interrupt(plan):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("robvib.pipeline.submission.command.run_plan", interrupt)
        robvib.submit(masked_model, data, entry_id="Ours")
    assert read_submission_files() == before
    robvib.submit(masked_model, data, entry_id="Ours")
    assert json.loads(path.read_text())["unreliable"] is True
    for edited_path in (path, Path("results/submission/Ours/issue.md")):
        edited_path.write_text("with my link")
        before = read_submission_files()
        with pytest.raises(RobvibError, match=f"will not overwrite .*{edited_path.name}"):
            robvib.submit(model, data, entry_id="Ours")
        assert read_submission_files() == before


def test_model_with_large_logits_is_eligible(monkeypatch, limit_square_queries):
    monkeypatch.setattr("robvib.pipeline.submission.eligibility.TEST_IMAGES", 4)
    model, data = build_linear_model(10, (3, 4, 4)), make_cifar10_dataset(4, (3, 4, 4))
    model.load_state_dict({name: 200 * weight for name, weight in model.state_dict().items()})
    assert "dead_gradients" in str(robvib.check(model, data))
    assert json.loads(robvib.submit(model, data).read_text())["unreliable"] is False


@pytest.mark.parametrize("arch", ["resnet18", "mnist_net"])
def test_exported_builtin_net_does_not_import_robvib(arch):
    net = build_classifier(arch, (3, 8, 8), 10, latent=8).eval()
    assert b"robvib" not in export_model(net, torch.rand(4, 3, 8, 8))["model.py"]


@pytest.mark.parametrize("library", [transforms, v2])
def test_export_with_torchvision_normalize_logs_no_warning(library, capfd, caplog):
    normalize = library.Normalize([0.4, 0.5, 0.6], [0.2, 0.3, 0.4])
    model, x = (
        torch.nn.Sequential(normalize, build_linear_model(10, (3, 4, 4))),
        torch.rand(9, 3, 4, 4),
    )
    for name, content in export_model(model, x[:4]).items():
        Path(name).write_bytes(content)
    assert capfd.readouterr() == ("", "")
    assert not [record for record in caplog.records if record.levelname == "WARNING"]
    assert torch.allclose(runpy.run_path("model.py")["load"]()(x), model(x), atol=1e-5)


def test_export_rejects_input_dependent_branch():
    model = Wrapped(
        build_linear_model(10, (3, 4, 4)), before=lambda x: x if x.mean() < 0.9 else 1 - x
    )
    with pytest.raises(RobvibError, match="records only one branch"):
        export_model(model, torch.rand(4, 3, 4, 4))


@pytest.fixture
def corruptions_task(monkeypatch):
    """A model and a data set whose corrupted images equal the clean ones."""
    data, shape = make_cifar10_dataset(10, noise=0.05), (3, 32, 32)
    monkeypatch.setattr("robvib.pipeline.submission.eligibility.TEST_IMAGES", 10)
    Path("data/CIFAR-10-C").mkdir(parents=True)
    np.save("data/CIFAR-10-C/labels.npy", data.test.y.repeat(5))
    for name in corruptions.CORRUPTIONS:
        np.save(
            f"data/CIFAR-10-C/{name}.npy", data.test.pixels.repeat(5, 1, 1, 1).permute(0, 2, 3, 1)
        )
    model = Wrapped(build_linear_model(10, shape), after=lambda logits: logits / 20)
    return model, data


def test_submit_writes_corruptions_entry_and_table_row(corruptions_task):
    model, data = corruptions_task
    path = robvib.submit(model, data, threat="corruptions")
    assert read_field_types(path) == SCHEMA | {"eps": type(None), "corruptions_acc": str}
    assert json.loads(path.read_text())["corruptions_acc"] == "100.00"

    fog = np.load("data/CIFAR-10-C/fog.npy")
    fog[20:30] = fog[20]
    np.save("data/CIFAR-10-C/fog.npy", fog)
    for _ in range(2):
        robvib.submit(model, data, threat="corruptions", entry_id="Foggy")
    # Read as RobustBench reads it.
    table = pd.read_csv(path.with_name("unaggregated_results.csv"), header=[0, 1], index_col=0)
    assert list(table.index) == [path.stem, "Foggy"] and table.columns[0] == ("shot_noise", "1")
    assert table.loc["Foggy", ("fog", "3")] == 0.1 and table.sum(axis=1).tolist() == [75, 74.1]


@pytest.mark.parametrize("origin", ["user", "edited", "edited during evaluation"])
def test_submit_does_not_overwrite_modified_corruptions_table(
    origin, corruptions_task, monkeypatch
):
    path = Path("results/submission/model_info/cifar10/corruptions/unaggregated_results.csv")
    content = ",fog\n,1\nOurs,0.5\n"
    submit = partial(robvib.submit, *corruptions_task, threat="corruptions", entry_id="Ours")
    if origin != "user":
        submit()

    def edit_and_run(plan):
        path.write_text(content)
        return run_plan(plan)

    if origin == "edited during evaluation":
        monkeypatch.setattr(command, "run_plan", edit_and_run)
    else:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content)
        monkeypatch.setattr(command, "run_plan", lambda _: pytest.fail("evaluated"))
    with pytest.raises(RobvibError, match=f"will not overwrite .*{path.name}"):
        submit()
    assert path.read_text() == content


@pytest.mark.parametrize(
    "wrap, options, reason",
    [
        (build_stochastic_model, {}, "only deterministic"),
        (lambda model: Wrapped(model, torch.round), {}, "non-zero gradients"),
        (lambda model: Wrapped(model, torch.Tensor.detach), {}, "non-zero gradients"),
        (Wrapped, {"n_test": 1000}, "all 10,000 test images"),
        (Wrapped, {"dataset": "mnist"}, "no Linf leaderboard for mnist"),
        (Wrapped, {"dataset": "cifar100", "threat": "l2"}, "no L2 leaderboard"),
    ],
)
def test_submit_reports_reason_for_ineligibility(wrap, options, reason):
    options = {"dataset": make_cifar10_dataset(10_000, (3, 4, 4))} | options
    with pytest.raises(RobvibError, match=f"not eligible.*{reason}"):
        robvib.submit(wrap(build_linear_model(10, (3, 4, 4))), **options)
    assert not Path("results/submission").exists()


def read_files(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


@pytest.mark.parametrize("threat", ["Linf", "L2"])
def test_dry_run_writes_marked_sample_without_autoattack_or_records(threat, monkeypatch, caplog):
    monkeypatch.setattr(AutoAttack, "search", lambda *_: pytest.fail("AutoAttack ran"))
    caplog.set_level("INFO", "robvib")
    model, data = build_linear_model(10, (3, 4, 4)), make_cifar10_dataset(10_000, (3, 4, 4))
    path = robvib.submit(model, data, entry_id="Ours", threat=threat, dry_run=True)
    root = Path("results/submission-dry-run")
    assert path == root / f"model_info/cifar10/{threat}/DRY-RUN-Ours.json"
    added_fields = {"dry_run": str, "eps": str, "autoattack_acc": str, "unreliable": bool}
    assert read_field_types(path) == SCHEMA | added_fields
    entry, x, y = json.loads(path.read_text()), data.test[:8].x, data.test[:8].y
    expected = robvib.audit(model, x, y, eps=entry["eps"], norm=threat).accuracy
    assert entry["reported"] == f"DRY RUN: {expected:.0f}% of 8 images, under robvib's audit"
    assert entry["autoattack_acc"] == "DRY RUN: not measured"
    issue = (root / "DRY-RUN-Ours/issue.md").read_text()
    assert "Do not submit" in issue and "AutoAttack" not in issue
    exported = runpy.run_path(root / "DRY-RUN-Ours/model.py")["load"]()
    assert torch.allclose(exported(data.test.x), model(data.test.x), atol=1e-5)
    assert "The real run, on 10,000 images, will take about" in caplog.text
    assert {path.name for path in Path("results").iterdir()} == {root.name, "records"}
    assert not list(iter_record_files(Path("results")))
    with pytest.raises(RobvibError, match="not a result"):
        read_external_results(root / "model_info")


def test_dry_run_leaves_real_corruptions_entry_unchanged(corruptions_task):
    submit = partial(robvib.submit, *corruptions_task, threat="corruptions", entry_id="Ours")
    submit()
    before = read_files("results")
    entry = json.loads(submit(dry_run=True, n_test=4).read_text())
    assert entry["corruptions_acc"] == "DRY RUN: 100% of 4 images"
    after = read_files("results")
    assert before.items() <= after.items()
    assert all("dry-run" in str(path) for path in after.keys() - before.keys())


def test_dry_run_neither_downloads_nor_trains(monkeypatch, caplog):
    monkeypatch.setattr(corruptions, "_download_archive", lambda *_: pytest.fail("downloaded"))
    caplog.set_level("INFO", "robvib")
    model, data = build_linear_model(10, (3, 4, 4)), make_cifar10_dataset(10_000, (3, 4, 4))
    path = robvib.submit(model, data, threat="corruptions", dry_run=True)
    assert json.loads(path.read_text())["corruptions_acc"] == "DRY RUN: not measured"
    assert "first downloads" in caplog.text
    with pytest.raises(RobvibError, match=r"never trains.*robvib train"):
        robvib.submit("trades", data, arch="mlp", dry_run=True)


def take_gradient_step(x):
    with torch.enable_grad():
        start = x.detach().requires_grad_()
        return x - 0.01 * torch.autograd.grad(start.square().sum(), start)[0]


@pytest.mark.parametrize(
    "before, image_count, reason",
    [
        (take_gradient_step, 10_000, "no optimization at inference"),
        (lambda x: x if x.max() < 2 else 1 - x, 10_000, "records only one branch"),
        (None, 500, "all 10,000 test images, not 500"),
    ],
)
def test_dry_run_refuses_what_real_run_refuses(before, image_count, reason):
    model = Wrapped(build_linear_model(10, (3, 4, 4)), before)
    with pytest.raises(RobvibError, match=reason):
        robvib.submit(model, make_cifar10_dataset(image_count, (3, 4, 4)), dry_run=True)
    assert not read_files("results")


def test_duration_estimate_counts_autoattack_passes_of_robust_image(limit_square_queries):
    x, y = make_synthetic_tensors(1, classes=10, shape=(3, 4, 4), noise=0.01)
    model = build_evaluated_model(build_linear_model(10, (3, 4, 4)), x, y)
    threat = LpThreatModel.parse("Linf", 1e-3)
    model.select_precision(threat, float32=True)
    before = PASS_COUNTS.copy()
    AutoAttack(None).search(model, x, y, threat)
    passes = PASS_COUNTS - before
    assert passes["backward"] == pytest.approx(ROBUST_IMAGE_GRADIENTS, rel=0.1)
    # The fixture leaves 300 of Square's 5,000 queries.
    expected = ROBUST_IMAGE_FORWARDS - 5000 + 300
    assert passes["forward"] - passes["backward"] == pytest.approx(expected, rel=0.1)
