"""Several workers attack one model's images, and progress is logged without a terminal."""

import subprocess
import sys
from contextlib import ExitStack

import pytest

import robvib
from helpers.synthetic import build_linear_model, make_synthetic_tensors
from robvib.cache.results import ResultCache
from robvib.evaluators import attack_chunk
from robvib.pipeline import multi_device
from robvib.pipeline.context import open_context
from robvib.pipeline.planner import build_plan
from robvib.pipeline.request import Request

OPTIONS = {"attacks": "audit", "eps": 0.07}


def test_worker_skips_chunk_claimed_by_another_worker(synthetic_file, monkeypatch):
    monkeypatch.setattr("robvib.attacks.base.MAX_CHUNK_IMAGES", 20)
    plan = build_plan(Request.from_options(build_linear_model(), synthetic_file, **OPTIONS))
    (evaluator,), chunk_indices, other_worker = plan.attack_evaluators, [], ExitStack()
    claim, compute_chunk = ResultCache.try_claim, attack_chunk.ChunkSearch.get_result

    def claim_after_other_worker(cache, key):
        if key[-1] == plan.test[:20].fingerprint:
            other_worker.enter_context(claim(cache, key))
        return claim(cache, key)

    def record_chunk(search, **options):
        chunk_indices.append(search.chunk.number)
        return compute_chunk(search, **options)

    with open_context(plan, plan.entries[0], 0) as context, other_worker:
        monkeypatch.setattr(ResultCache, "try_claim", claim_after_other_worker)
        monkeypatch.setattr(attack_chunk.ChunkSearch, "get_result", record_chunk)
        evaluator.process_unclaimed_chunks(context)
        assert chunk_indices == [1, 2]
        (actual,) = evaluator.evaluate(context)
        assert chunk_indices[2:] == [1, 2, 0]
    monkeypatch.setenv("ROBVIB_CACHE", "single-worker")
    with open_context(build_plan(plan.request), plan.entries[0], 0) as context:
        (expected,) = evaluator.evaluate(context)
    assert actual.arrays["correct"].tolist() == expected.arrays["correct"].tolist()


def test_two_devices_give_same_results_as_one(monkeypatch):
    data = make_synthetic_tensors(30)
    expected = robvib.bench(build_linear_model(), data, device="cpu", out="single", **OPTIONS)
    monkeypatch.setenv("ROBVIB_CACHE", "shared")
    monkeypatch.setattr(multi_device.log, "warning", lambda *arguments: pytest.fail(str(arguments)))
    monkeypatch.setattr(
        attack_chunk, "run_verified_attack", lambda *_: pytest.fail("the workers skipped a chunk")
    )
    actual = robvib.bench(build_linear_model(), data, device="cpu,cpu", **OPTIONS)
    assert actual.value.tolist() == expected.value.tolist()


def test_progress_lines_are_printed_during_long_step():
    script = """
import time
from robvib.utils import progress
progress.STATUS_INTERVAL_SECONDS = 0.05
for _ in progress.track_progress([1], "audit", "chunk"):
    time.sleep(0.5)
"""
    stderr = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stderr
    assert b"] audit: chunk 1 of 1\n" in stderr and b"\r" not in stderr and stderr.count(b"\n") > 1
