"""Cached results and trained models are reused until something that they depend on changes."""

import os
import runpy
import sys
from argparse import Namespace
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import load_file

import robvib
from helpers.synthetic import (
    Wrapped,
    build_linear_model,
    get_value,
    make_synthetic_data,
    save_synthetic_data,
)
from robvib.attacks.adapters.torchattacks import FGSM, PGD
from robvib.attacks.base import Attack, Proposal
from robvib.cache import keys
from robvib.cache.code_hash import hash_object
from robvib.cache.model_hash import hash_model
from robvib.evaluators import context
from robvib.evaluators.base import Evaluator, Measurement
from robvib.records import Figure
from robvib.training.recipe import Task
from robvib.training.trainer import Trainer
from robvib.utils import runtime
from robvib.utils.registry import ATTACKS, EVALUATORS


@pytest.fixture
def computations(monkeypatch):
    """The trainings and attacks that ran, and were not read from the cache."""
    labels, train, search = [], Trainer.run, FGSM.search
    monkeypatch.setattr(Trainer, "run", lambda *a: labels.append(a[0].label) or train(*a))
    for attack in (FGSM, PGD):
        monkeypatch.setattr(attack, "search", lambda *a: labels.append(a[0].name) or search(*a))
    return labels


def test_prerequisites_and_attack_results_are_reused(computations, synthetic_file):
    options = {"epochs": 1, "attacks": "fgsm", "eps": 0.1}
    first = robvib.bench("ref_vib_m,baseline,stf_bnn", synthetic_file, **options)
    assert computations.count("training baseline") == 1 and computations.count("fgsm") == 3
    computations.clear()
    second = robvib.bench("ref_vib_m,baseline,stf_bnn", synthetic_file, out="elsewhere", **options)
    assert not computations and second.equals(first)
    robvib.bench("stf_bnn", synthetic_file, settings={"draws": 3}, **options | {"eps": [0.1, 0.2]})
    assert computations == ["fgsm"]


def test_each_training_parameter_changes_the_model_cache_key(monkeypatch, synthetic_file):
    task = Task.from_dataset(robvib.load_dataset(synthetic_file), eps=0.1)
    cpu_runtime = runtime.Runtime(torch.device("cpu"), Path())

    def get_key(defense=robvib.RefVIBMPGD, task=task, **settings):
        return defense(**settings).build_cache_path(task, cpu_runtime).stem.rpartition("-")[2]

    alternatives = {"arch": "mlp", "optimizer": "sgd", "augment": "shift", "norm": "L2"}
    alternatives |= {"soft_label": "probabilities", "attack_loss": "target", "random_start": False}
    used = robvib.RefVIBMPGD().configure(task).get_used_settings()
    numeric = {name: value for name, value in used.items() if name not in alternatives}
    alternatives |= {k: v + (1 if isinstance(v, int) else 0.01) for k, v in numeric.items()}
    hashes = [
        get_key(),
        get_key(seed=1),
        get_key(robvib.VIBMPGD),
        get_key(task=replace(task, train=task.train[1:])),
    ]
    hashes += [get_key(**{name: new_value}) for name, new_value in alternatives.items()]
    bfloat16 = runtime.has_native_bfloat16(cpu_runtime.device)
    for owner, name, new_value in [
        (robvib.RefVIBMPGD, "version", 99),
        (robvib.Baseline, "version", 99),
        (torch, "__version__", "9.9"),
        (runtime, "has_native_bfloat16", lambda _: not bfloat16),
    ]:
        with monkeypatch.context() as patch:
            patch.setattr(owner, name, new_value)
            hashes.append(get_key())
    assert len(set(hashes)) == len(hashes) and get_key() == hashes[0]


def test_each_attack_parameter_changes_the_result_cache_key(
    computations, monkeypatch, synthetic_file
):
    def is_recomputed(data=synthetic_file, **changes):
        computations.clear()
        robvib.bench(build_linear_model(), data, **{"attacks": "pgd", "eps": 0.1} | changes)
        return bool(computations)

    assert is_recomputed() and not is_recomputed() and not is_recomputed(name="renamed")
    for changes in [{"eps": 0.11}, {"norm": "l2"}, {"seeds": 2}, {"n_test": 9}, {"mean": 0.01}]:
        assert is_recomputed(**changes)
    assert is_recomputed(settings={"pgd.steps": 5})
    assert is_recomputed(save_synthetic_data("b.npz", noise=0.2))
    bfloat16 = runtime.has_native_bfloat16(torch.device("cpu"))
    for owner, name, new_value in [
        (PGD, "version", 99),
        (keys, "HARNESS_VERSION", 99),
        (keys, "get_installed_version", lambda _: "9.9"),
        (runtime, "has_native_bfloat16", lambda _: not bfloat16),
    ]:
        with monkeypatch.context() as patch:
            patch.setattr(owner, name, new_value)
            assert is_recomputed()


MODEL = """
import os
import runpy
from helpers.synthetic import Wrapped, build_linear_model
from {helper} import shift

def net():
    sign = float(os.environ["SIGN"])
    model = build_linear_model()
    model[1].weight.data *= 1
    return Wrapped(model, after=lambda z: sign * z.roll(shift() + 0, 1))
"""


@pytest.mark.parametrize("change", ["weights", "code", "helper file", "environment"])
def test_a_changed_model_under_the_same_name_replaces_its_old_results(
    change, synthetic_file, monkeypatch
):
    helper = f"helper_{change[:4]}"
    monkeypatch.setenv("SIGN", "1")
    Path("model.py").write_text(MODEL.format(helper=helper))
    Path(f"{helper}.py").write_text("def shift(): return 0")
    first = robvib.bench("model.py:net", synthetic_file, attacks="fgsm,pgd", eps=0.01)
    edits = {"weights": ("*= 1", "*= 0"), "code": ("+ 0", "+ 1")}
    Path("model.py").write_text(MODEL.format(helper=helper).replace(*edits.get(change, ("", ""))))
    if change == "helper file":
        Path(f"{helper}.py").write_text("def shift(): return 1 + 0")
        monkeypatch.delitem(sys.modules, helper)
    monkeypatch.setenv("SIGN", "-1" if change == "environment" else "1")
    robvib.bench("model.py:net", synthetic_file, attacks="fgsm", eps=0.01)
    results = pd.read_csv("results/results.csv")
    assert get_value(first, "fgsm") == 100 and get_value(results, "fgsm") < 50
    assert "pgd" not in set(results.attack) and not Path("results/blobs_pgd.csv").exists()


def test_a_change_of_only_the_gradient_invalidates_results(synthetic_file):
    source = (
        "from helpers.synthetic import *\n"
        "def net(): return Wrapped(build_linear_model(), lambda x: {})"
    )
    accuracies = []
    for body in ("x", "2 * x.detach() - x"):
        Path("model.py").write_text(source.format(body))
        accuracies.append(
            get_value(robvib.bench("model.py:net", synthetic_file, attacks="fgsm", eps=0.2), "fgsm")
        )
    assert accuracies == [0, 100]


def test_seeds_of_a_models_old_weights_are_not_averaged_into_its_new_row(synthetic_file):
    model = build_linear_model()
    robvib.bench(model, synthetic_file, attacks="none", seeds=3)
    model[1].weight.data.zero_()
    assert robvib.bench(model, synthetic_file, attacks="none").value.tolist() == [25]


def test_datasets_with_the_same_file_name_keep_separate_results():
    for directory, noise in (("a", 0.1), ("b", 0.2)):
        Path(directory).mkdir()
        robvib.bench(
            "baseline",
            save_synthetic_data(f"{directory}/data.npz", noise=noise),
            attacks="none",
            epochs=1,
        )
    assert pd.read_csv("results/results.csv").data.nunique() == 2


def test_a_weaker_rerun_keeps_the_worst_case(synthetic_file):
    options = {"attacks": "pgd", "eps": 0.2, "metrics": "membership", "epochs": 2}
    rmia = {"membership.rmia": True, "membership.reference_models": 2}
    first = robvib.bench("baseline", synthetic_file, settings=rmia, **options)
    second = robvib.bench("baseline", synthetic_file, settings={"pgd.step_size": 1e-6}, **options)
    for row in (("pgd", "accuracy"), ("rmia", "mia_auc"), ("worst", "mia_auc")):
        assert get_value(second, *row) == get_value(first, *row)


def test_model_hash_covers_config_objects_but_not_counters_or_rngs():
    class Configured(torch.nn.Module):
        def __init__(self, scale):
            super().__init__()
            self.config, self.net = Namespace(scale=scale), build_linear_model()
            self.calls, self.generator = 0, np.random.default_rng()

        def forward(self, x):
            self.calls += 1
            return self.net(self.config.scale * x) + self.generator.normal()

    same = Configured(2)
    hashes = [hash_model(m, (1, 8, 8)) for m in (same, same, Configured(2), Configured(3))]
    assert hashes[0] == hashes[1] == hashes[2] != hashes[3]


def test_a_custom_defense_is_retrained_when_imported_code_changes(
    computations, synthetic_file, monkeypatch
):
    Path("custom.py").write_text(
        "import robvib, my_losses\n"
        "class Custom(robvib.Defense):\n"
        "    name = 'custom'\n"
        "    def train(self, module, trainer, task, given):\n"
        "        trainer.run(my_losses.Loss(module), self.settings)\n"
    )
    loss = (
        "from robvib.training.objective import Objective\n"
        "class Loss(Objective):\n"
        "    def forward(self, batch): return {} * super().forward(batch)\n"
    )
    accuracies = []
    for sign in ("1", "1", "-1"):
        Path("my_losses.py").write_text(loss.format(sign))
        monkeypatch.delitem(sys.modules, "my_losses", raising=False)
        accuracies.append(
            get_value(
                robvib.bench("custom.py:Custom", synthetic_file, attacks="none", epochs=5), "clean"
            )
        )
    assert len(computations) == 2 and accuracies[0] == accuracies[1] > 50 > accuracies[2]


def read_setting():
    return float(os.environ["SETTING"])


def apply_untraced(transform):
    """Apply `transform` in NumPy, which is not traced, with an identity gradient."""
    return lambda x: x + torch.from_numpy(transform(x.detach().float().numpy())).to(x) - x.detach()


TEST_IMAGES = make_synthetic_data(60)[0].reshape(60, 1, -1) / 255


def undo_attacks(x):
    """Replace each image at Linf distance 0.2 from a test image by that test image."""
    distance = np.abs(TEST_IMAGES - x.reshape(len(x), -1)).max(2)
    attacked = (np.abs(distance.min(0) - 0.2) < 0.005) & (read_setting() > 0)
    nearest = TEST_IMAGES[distance.argmin(0)].reshape(x.shape)
    return np.where(attacked[:, None, None, None], nearest, x)


@pytest.mark.parametrize(
    "before",
    [lambda x: x - 2 * read_setting() * (x - x.detach()), apply_untraced(undo_attacks)],
    ids=["gradients", "attacked images"],
)
def test_snapshots_detect_an_untraced_change_and_its_reversal(
    before, computations, synthetic_file, monkeypatch
):
    accuracies = []
    for value in "1010":
        monkeypatch.setenv("SETTING", value)
        results = robvib.bench(
            Wrapped(build_linear_model(), before), synthetic_file, attacks="fgsm", eps=0.2
        )
        accuracies.append(get_value(results, "fgsm"))
    assert accuracies == [100, 0, 100, 0] and len(computations) == 2


def test_a_model_with_an_unseeded_rng_keeps_its_results(computations, synthetic_file):
    for seed in range(3):
        noise = np.random.default_rng(seed).normal
        model = Wrapped(
            build_linear_model(), lambda x, noise=noise: x + x.new_tensor(noise(0, 0.1, x.shape))
        )
        robvib.bench(model, synthetic_file, attacks="fgsm", eps=0.05)
    assert computations == ["fgsm"]


def test_comments_docstrings_and_unrelated_code_invalidate_no_result(computations, synthetic_file):
    source = (
        "from helpers.synthetic import *\n{}\n"
        "def net():\n    {}\n    return Wrapped(build_linear_model(), lambda x: x)"
    )
    Path("model.py").write_text(source.format("", ""))
    robvib.bench("model.py:net", synthetic_file, attacks="fgsm,audit", eps=0.2)
    Path("model.py").write_text(source.format("def other(): pass", '"""Better."""  # Truly.'))
    results = robvib.bench("model.py:net", synthetic_file, attacks="fgsm", eps=0.2)
    assert computations == ["fgsm"] and get_value(results, "audit") == 0


class ScaledFGSM(Attack):
    name = "step"

    def search(self, model, x, y, threat):
        return Proposal(x.lerp(FGSM().search(model, x, y, threat).images, read_setting()))


class SettingMetric(Evaluator):
    name = "reading"

    def measure(self, context):
        return Measurement([Figure("reading", read_setting())])


def test_changed_plug_ins_update_metrics_but_keep_earlier_adversarial_examples(
    synthetic_file, monkeypatch
):
    monkeypatch.setitem(ATTACKS.locations, "step", f"{__name__}:ScaledFGSM")
    monkeypatch.setitem(EVALUATORS.locations, "reading", f"{__name__}:SettingMetric")

    def run_bench(value, out):
        monkeypatch.setenv("SETTING", value)
        options = {"attacks": "step", "metrics": "reading", "eps": 0.2, "out": out}
        results = robvib.bench(build_linear_model(), synthetic_file, **options)
        return get_value(results, "worst"), get_value(results, "clean", "reading")

    assert run_bench("1", "first") == (0, 1) and run_bench("0.005", "second") == (100, 0.005)
    assert run_bench("0.005", "first") == (0, 0.005)


def test_a_toolkit_upgrade_with_a_weaker_attack_keeps_the_worst_case(synthetic_file, monkeypatch):
    robvib.bench(build_linear_model(), synthetic_file, attacks="fgsm", eps=0.2)
    monkeypatch.setattr(keys, "get_installed_version", lambda _: "9.9")
    monkeypatch.setattr(FGSM, "search", lambda self, model, x, y, threat: Proposal(x))
    for out, expected in (("results", 0), ("fresh", 100)):
        results = robvib.bench(
            build_linear_model(), synthetic_file, attacks="fgsm", eps=0.2, out=out
        )
        assert get_value(results, "worst") == expected


def test_a_new_harness_version_invalidates_clean_accuracy_and_metrics(synthetic_file, monkeypatch):
    calls, summarize = [], context._summarize
    monkeypatch.setattr(context, "_summarize", lambda *a: calls.append(1) or summarize(*a))
    for version, expected in ((1, 1), (1, 1), (2, 2)):
        monkeypatch.setattr(keys, "HARNESS_VERSION", version)
        robvib.bench(build_linear_model(), synthetic_file, attacks="none", metrics="calibration")
        assert len(calls) == expected


def test_editing_a_lazily_imported_module_causes_retraining(synthetic_file, monkeypatch):
    Path("code").mkdir()
    Path("code/custom.py").write_text(
        "import robvib\n"
        "lazy from lazy_losses import signed_loss\n"
        "class Custom(robvib.LossDefense):\n"
        "    note: str\n"
        "    def loss(self, net, batch): return signed_loss(net(batch.x), batch.y)\n"
    )
    loss = "import torch\ndef signed_loss(z, y): return {} * torch.nn.CrossEntropyLoss()(z, y)\n"
    accuracies = []
    for sign in ("1", "-1"):
        Path("code/lazy_losses.py").write_text(loss.format(sign))
        monkeypatch.delitem(sys.modules, "lazy_losses", raising=False)
        results = robvib.bench(
            "code/custom.py:Custom", synthetic_file, attacks="none", eps=0.05, epochs=5
        )
        accuracies.append(get_value(results, "clean"))
    assert accuracies[0] > 50 > accuracies[1]


class TrainsOnTaskThreat(robvib.Defense):
    def train(self, module, trainer, task, prerequisite_modules):
        with torch.no_grad():
            next(module.parameters()).fill_(task.threat.eps)


def test_a_custom_train_method_runs_again_for_another_threat_model(synthetic_file):
    for eps in (0.25, 0.5):
        (path,) = robvib.train(TrainsOnTaskThreat, synthetic_file, arch="mlp", eps=eps)
        weights = load_file(path).values()
        assert any((weight == eps).all() for weight in weights)


def test_code_that_was_edited_after_its_import_does_not_get_the_new_hash():
    functions, path = [], Path("edited.py").resolve()
    for factor in (2, 3):
        path.write_text(f"def scale(x):\n    return {factor} * x\n")
        functions.append(runpy.run_path(str(path))["scale"])
    assert hash_object(functions[0]) != hash_object(functions[1])


def test_repeated_objects_and_integer_keys_are_hashed():
    first, second = torch.nn.functional.relu, torch.nn.functional.elu
    assert hash_object([first, second, first]) != hash_object([first, second, second])
    assert hash_object({1: first}) != hash_object({2: first})
