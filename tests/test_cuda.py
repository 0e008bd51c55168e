"""The paths that only a GPU takes: CUDA graphs, padding and strict float32."""

import math
import random
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load, load_file, save
from torch import nn

import robvib
from helpers.architectures import build_model, compute_pgd_accuracy
from helpers.robust_net import EPSILONS, IMAGE_COUNT, load_autoattack_survivors, load_robust_net
from helpers.stopping import stop_at_call
from helpers.synthetic import (
    Wrapped,
    build_linear_model,
    build_stochastic_model,
    compute_boundary_distance,
    get_digit_net,
    get_flags,
    get_value,
    load_digits,
    make_synthetic_tensors,
)
from robvib.attacks.adapters.torchattacks import PGD
from robvib.attacks.audit import Audit
from robvib.attacks.curve import Curve
from robvib.attacks.scheduling.line_search import estimate_class_distances
from robvib.attacks.session import SearchSession
from robvib.data.arrays import to_split
from robvib.models.evaluated import open_model
from robvib.models.gradients.bpda import BPDAConfig, BPDAModel
from robvib.models.margins import compute_margin_gradient
from robvib.records.flags import UNRANKED_FLAGS
from robvib.threat import LpThreatModel
from robvib.utils.errors import DeadlineExceeded
from robvib.utils.registry import DEFENSES
from robvib.utils.seeding import fork_seeded_rng
from robvib.utils.stopping import handle_stops

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
DEVICE = torch.device("cuda", 0)


@pytest.mark.parametrize("name", DEFENSES.built_in)
def test_every_defense_trains_in_cuda_graph(name):
    settings = {"eps": 0.05} if "eps" in DEFENSES.load(name).list_setting_names() else {}
    results = robvib.bench(name, epochs=6, settings=settings, attacks="fgsm", n_test=200)
    assert get_value(results, "clean") > 80


@pytest.mark.parametrize("name", ["baseline", "ref_vib_m", "trades"])
def test_batch_norm_and_sgd_train_in_cuda_graph(name):
    settings = {"optimizer": "sgd", "lr": 0.05, "clip": 5, "augment": "shift", "averaging": 0.05}
    settings |= {"eps": 0.05, "steps": 2} if name == "trades" else {}
    results = robvib.bench(name, epochs=8, arch="vgg16", settings=settings, attacks="none")
    assert get_value(results, "clean") > 80


@pytest.mark.parametrize("norm, eps", [("Linf", 0.04), ("L2", 0.3)])
def test_audit_is_exact_on_a_linear_model(norm, eps):
    x, y = make_synthetic_tensors(500, noise=0.08)
    actual = robvib.audit(build_linear_model(), x, y, eps, norm)
    distance = compute_boundary_distance(build_linear_model(), x, y, norm)
    is_unambiguous = (distance - eps).abs() > 0.01 * eps
    assert (torch.from_numpy(actual.survived).bool() == (distance > eps))[is_unambiguous].all()


def test_curve_is_exact_on_a_linear_model():
    x, y = make_synthetic_tensors(300, noise=0.08)
    actual = torch.from_numpy(robvib.curve(build_linear_model(), x, y).distances)
    assert torch.allclose(
        actual.float(), compute_boundary_distance(build_linear_model(), x, y, "Linf"), 0.01, 1e-5
    )


@pytest.mark.parametrize("norm, dual_order", [("Linf", 1), ("L2", 2)])
def test_linearized_class_distances_match_a_linear_model(norm, dual_order):
    module, (x, y) = build_linear_model(), make_synthetic_tensors(100, noise=0.05)
    classes, points = (y[:, None] + torch.arange(1, 4)) % 4, x.lerp(x.roll(1, 0), 0.2)
    with torch.no_grad():
        logits, weight = module(x), module[1].weight
        slopes = (weight[y, None] - weight[classes]).norm(dual_order, dim=2)
        expected = (logits.gather(1, y[:, None]) - logits.gather(1, classes)) / slopes
    threat, data = LpThreatModel(norm, 0.1), to_split(x, y)[0]
    x, y, points, classes = (tensor.to(DEVICE) for tensor in (x, y, points, classes))
    with open_model(module, data, DEVICE) as model:
        fast_model = model.autograd_source.select_minimum_norm_precision(threat)
        # Both copies are padded, and the fast one has a lower precision.
        for each, tolerance in [(model.reference_model, 1e-4), (fast_model, 0.03)]:
            actual = estimate_class_distances(each, x, y, threat.norm, points, classes).cpu()
            is_nearest = actual.isinf()
            assert (is_nearest.sum(1) == 1).all()
            torch.testing.assert_close(
                actual[~is_nearest], expected[~is_nearest], rtol=tolerance, atol=0
            )


@pytest.mark.parametrize("norm", EPSILONS)
def test_audit_and_curve_are_as_strong_as_autoattack_on_a_robust_net(norm):
    test, eps = load_digits().test[:IMAGE_COUNT], EPSILONS[norm]
    reference = 100 * load_autoattack_survivors(norm).float().mean()
    assert robvib.audit(load_robust_net(), test.x, test.y, eps, norm).accuracy <= reference + 0.01
    assert robvib.curve(load_robust_net(), test.x, test.y, norm).accuracy(eps) <= reference + 2


@pytest.mark.parametrize("norm", ["L1", "L2"])
def test_curve_matches_cpu(norm):
    x, y = make_synthetic_tensors(40, noise=0.08)
    on_gpu, on_cpu = (
        robvib.curve(build_linear_model(), x, y, norm, device=d).distances for d in ("cuda", "cpu")
    )
    assert on_gpu == pytest.approx(on_cpu, rel=0.01)


@pytest.mark.parametrize(
    "block_name", ["LSTM", "GRU", "MultiheadAttention", "TransformerEncoderLayer", "Conv3d"]
)
def test_recurrent_and_attention_layers_match_cpu(block_name):
    model = build_model([block_name], 0)
    x = torch.rand(100, 3, 8, 8, generator=torch.Generator().manual_seed(0))
    y = model(x).argmax(1)
    results = robvib.bench(model, (x, y), attacks="fgsm,pgd,audit,curve", eps=0.02, device="cuda")
    assert results.value.notna().all() and not get_flags(results, "worst") & UNRANKED_FLAGS
    assert get_value(results, "audit") <= compute_pgd_accuracy(model, x, y, 0.02)
    expected = robvib.curve(model, x, y, device="cpu").median
    assert get_value(results, "curve", "median_distance") == pytest.approx(expected, rel=0.02)


def test_replayed_attention_gradients_match_autograd():
    model = build_model(["TransformerEncoderLayer"], 0).cuda().requires_grad_(False)
    x = torch.rand(8, 3, 8, 8, device="cuda")
    y = model(x).argmax(1)
    traced = BPDAModel(model, BPDAConfig(3), reuse_traces=True)
    actual, expected = (compute_margin_gradient(each, x, y) for each in (traced, model))
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-3)


def test_gradient_masking_head_preserves_accuracy():
    test = load_digits().test[:200]
    models = (
        get_digit_net(),
        Wrapped(get_digit_net(), after=lambda logits: (50 * logits).softmax(1)),
    )
    expected, masked = (robvib.audit(m, test.x, test.y, 0.08, effort=2).accuracy for m in models)
    assert 10 < expected < 90 and masked == pytest.approx(expected, abs=1)


def test_toolkit_attacks_and_sanity_checks_run(synthetic_file):
    attacks = ["torchattacks:MIFGSM", "art:ProjectedGradientDescent", "foolbox:LinfPGD"]
    results = robvib.bench(
        build_linear_model(), synthetic_file, attacks=[*attacks, "audit"], eps=0.12, checks=True
    )
    assert all(get_value(results, attack, eps=0.12) < 10 for attack in [*attacks, "square"])


def test_synchronizing_model_is_attacked_without_cuda_graph():
    model = Wrapped(get_digit_net(), before=lambda x: x if x.max().item() <= 1 else 0 * x)
    test, state = load_digits().test[:200], torch.cuda.get_rng_state()
    actual, expected = (
        robvib.audit(m, test.x, test.y, 0.08).accuracy for m in (model, get_digit_net())
    )
    assert 10 < expected < 90 and actual == pytest.approx(expected, abs=1)
    assert torch.equal(state, torch.cuda.get_rng_state())
    assert not next(model.parameters()).is_cuda


@pytest.mark.parametrize("build_module", [build_linear_model, build_stochastic_model])
def test_every_attack_runs(build_module, synthetic_file):
    attacks = ["fgsm", "pgd", "eotpgd", "autoattack", "audit"]
    results = robvib.bench(
        build_module(), synthetic_file, attacks=[*attacks, "cw"], eps=0.12, l2_eps=1
    )
    assert all(get_value(results, attack) < 10 for attack in [*attacks, "cw"])


def test_metrics_run():
    settings = {"membership.rmia": True, "membership.reference_models": 2}
    results = robvib.bench(
        "stf_bnn", epochs=3, n_test=100, metrics="calibration,membership", settings=settings
    )
    assert get_value(results, "worst", eps=0.3) < 5
    assert 0.4 < get_value(results, "rmia", "mia_auc") < 0.7


@pytest.fixture
def graph_replays():
    """A mock that counts the replays of CUDA graphs."""
    graph_class = torch.cuda.CUDAGraph
    with patch.object(graph_class, "replay", autospec=True, side_effect=graph_class.replay) as mock:
        yield mock


def build_relu_network():
    """Return a random network with images and labels. Its GPU kernels are deterministic."""
    with fork_seeded_rng("model"):
        x, layers = torch.rand(24, 1, 6, 6), (nn.Linear(36, 32), nn.ReLU(), nn.Linear(32, 12))
    module = nn.Sequential(nn.Flatten(), *layers).requires_grad_(False)
    module[-1].bias -= module(x).mean(0)
    return module, x, module(x).argmax(1)


@pytest.mark.parametrize(
    "attack_class, is_stochastic",
    [(Audit, False), (Audit, True), (Curve, False), (PGD, False), (PGD, True)],
)
def test_stopped_attack_resumes_to_the_same_images(attack_class, is_stochastic, graph_replays):
    module, x, y = build_relu_network()
    module = build_stochastic_model(module, 0.01) if is_stochastic else module
    threats = [LpThreatModel("Linf", math.inf if attack_class is Curve else 0.02)]

    def run_attack(session, stop_call=0):
        """Return the images, or None after a stop, and the number of calls."""
        # Each run opens the model again, as a new command does.
        with stop_at_call(), open_model(module, to_split(x, y)[0], DEVICE) as model:
            images = None
            with (
                stop_at_call("deadline", stop_call) as counter,
                suppress(DeadlineExceeded),
                handle_stops(time.time() + 3600),
                session,
                fork_seeded_rng("attack"),
            ):
                (proposal,) = attack_class().sweep(model, x.to(DEVICE), y.to(DEVICE), threats)
                images = proposal.images
        return images, counter.count

    expected, call_count = run_attack(SearchSession())
    assert graph_replays.called or attack_class is PGD
    generator, state, actual, stop_count = random.Random(0), None, None, -1
    while actual is None:
        session = SearchSession(saved_state=state)
        actual, _ = run_attack(session, generator.randint(1, call_count // 2))
        state, stop_count = load(save(session.state_dict())), stop_count + 1
    assert stop_count and torch.equal(actual, expected)


def run_with_stops(function, monkeypatch):
    """Call `function(out=...)` to its end for `reference`, and with three stops for `results`."""
    with monkeypatch.context() as context, stop_at_call() as reference:
        context.setenv("ROBVIB_CACHE", "reference-cache")
        function(out="reference")
    for divisor in (4, 5, 6):
        with stop_at_call("deadline", reference.count // divisor), pytest.raises(DeadlineExceeded):
            function(out="results", max_minutes=60)
    with stop_at_call() as resumed:
        function(out="results")
    assert resumed.count < 0.8 * reference.count


@pytest.mark.parametrize("attack", ["audit", "curve", "pgd"])
def test_stopped_bench_resumes_to_the_same_records(attack, monkeypatch):
    model, data = build_linear_model(), make_synthetic_tensors(200, noise=0.08)
    run_with_stops(partial(robvib.bench, model, data, attacks=attack, eps=0.06), monkeypatch)
    # An attack record's name contains the hash of its outcomes.
    actual, expected = (
        {path.name for path in Path(directory, "records").glob("*.npz")}
        for directory in ("results", "reference")
    )
    assert actual == expected and len(expected) > 1


@pytest.mark.parametrize("name", ["vib_r", "vib_m", "pgd_at"])
def test_stopped_training_resumes_to_the_same_weights(
    name, synthetic_file, monkeypatch, graph_replays
):
    # Each of these defenses draws random numbers on the GPU, inside the graph.
    settings = {"batch_size": 8} | ({"eps": 0.05} if name == "pgd_at" else {})
    train = partial(robvib.train, name, synthetic_file, arch="mlp", epochs=2, settings=settings)
    run_with_stops(train, monkeypatch)
    actual, expected = (
        load_file(*Path(directory).glob("*.safetensors")) for directory in ("results", "reference")
    )
    assert graph_replays.called
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("name", ["art:FastGradientMethod", "art:AutoProjectedGradientDescent"])
def test_art_runs_on_the_second_gpu(name, synthetic_file):
    results = robvib.bench(
        build_linear_model(), synthetic_file, attacks=name, eps=0.3, n_test=20, device="cuda:1"
    )
    assert get_value(results, name) == 0 and torch.cuda.current_device() == 0
