"""The resource usage that cached results report, and claims between workers."""

import numpy as np
import pytest
import torch

from robvib.cache.results import ResultCache
from robvib.records import ModelInfo
from robvib.utils.passes import PASS_COUNTS
from robvib.utils.runtime import Runtime


@pytest.fixture
def cache(tmp_path):
    info = ModelInfo("model", "Model", 0, {}, "key", 0, None, [], None)
    return ResultCache(Runtime(torch.device("cpu"), tmp_path), info)


def run_forward_passes():
    PASS_COUNTS["forward"] += 3
    return {}, {"values": np.arange(3)}


def test_a_cache_hit_reports_the_usage_of_the_original_computation(cache):
    computed = cache.get_or_compute(["task"], run_forward_passes)
    loaded = cache.get_or_compute(["task"], lambda: pytest.fail("the result was not reused"))
    assert loaded.usage == computed.usage and loaded.usage["forward"] == 3


def test_usage_includes_a_nested_result_only_if_it_is_computed(cache):
    def compute_outer():
        return {}, cache.get_or_compute(["inner"], run_forward_passes).arrays

    results = [cache.get_or_compute([task], compute_outer) for task in ("first", "second")]
    assert [result.usage["forward"] for result in results] == [3, 0]


def test_a_claim_is_exclusive_until_it_is_released(cache):
    with cache.try_claim(["a"]) as first, cache.try_claim(["a"]) as second:
        assert first and not second
        with cache.try_claim(["b"]) as is_claimed:
            assert is_claimed
    with cache.try_claim(["a"]) as is_claimed:
        assert is_claimed
