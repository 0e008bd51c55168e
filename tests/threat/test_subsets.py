"""`is_subset_of` agrees with `verify`, within one norm and across norms."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from robvib.threat import LpThreatModel, ThreatModel, random_point

NORMS = ["Linf", "L2", "L1"]
IMAGE_SHAPES = st.tuples(st.sampled_from([1, 3]), st.integers(1, 6), st.integers(1, 6))


def sample_valid_perturbations(threat, image_shape):
    """Return `x` and `x_adv`: black images with extreme perturbations, then random pairs."""
    x = torch.cat([torch.zeros(2, *image_shape), torch.rand(8, *image_shape)])
    x_adv = threat.build_projector(x)(x + 3 * torch.randn_like(x))
    x_adv[-4:] = random_point(threat.norm, threat.eps, x[-4:])
    # A uniform and a one-pixel perturbation attain the bounds between any two Lp norms.
    x_adv[:2] = 0
    x_adv[0] = min(1, threat.eps / threat.norm.get_max_distance(x))
    x_adv[1, 0, 0, 0] = min(1, threat.eps)
    return x, x_adv


@pytest.mark.parametrize("outer_norm", NORMS)
@pytest.mark.parametrize("inner_norm", NORMS)
@settings(derandomize=True, deadline=None, max_examples=25, database=None)
@given(st.floats(0.01, 1) | st.floats(1, 20), IMAGE_SHAPES, st.integers(0, 999))
def test_a_superset_verifies_every_perturbation_of_its_subset(
    inner_norm, outer_norm, eps, image_shape, seed
):
    torch.manual_seed(seed)
    inner = LpThreatModel(inner_norm, eps)
    x, x_adv = sample_valid_perturbations(inner, image_shape)
    assert inner.verify(x, x_adv).all() and inner.is_subset_of(inner, image_shape)
    max_distance = LpThreatModel(outer_norm, 0).norm.compute_norm(x_adv - x).max().item()
    for factor in (0.2, 0.99, 1.01, 5):
        outer = LpThreatModel(outer_norm, factor * max_distance)
        is_subset = inner.is_subset_of(outer, image_shape)
        assert outer.verify(x, x_adv).all() or not is_subset
        # The bound is tight unless [0, 1] clips a one-pixel perturbation.
        if eps <= 1:
            assert is_subset == (factor > 1)


def test_an_unbounded_threat_is_a_subset_of_one_that_covers_all_images():
    unbounded = LpThreatModel("L2", math.inf)
    assert unbounded.is_subset_of(LpThreatModel("Linf", 1), (3, 4, 4))
    assert not unbounded.is_subset_of(LpThreatModel("L1", 47), (3, 4, 4))


def test_inclusion_in_another_type_of_threat_model_is_not_assumed():
    class IdentityThreatModel(ThreatModel):
        key = "identity"

        def verify(self, x, x_adv):
            return (x == x_adv).flatten(1).all(1)

        def is_subset_of(self, other, image_shape):
            return True

    assert not LpThreatModel("Linf", 0.1).is_subset_of(IdentityThreatModel(), (1, 2, 2))
