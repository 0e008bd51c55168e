"""The terms of the defenses' losses, against closed forms and `torch.distributions`."""

import math

import pytest
import torch
from torch.distributions import Normal, kl_divergence

from robvib.defenses.ref_vib.information import Mine, compute_weighted_mean
from robvib.nets.stochastic import BayesianLayer, compute_gaussian_kl
from robvib.training.objective import compute_kl_divergence


@pytest.mark.parametrize("correlation", [0.0, 0.5, 0.9])
def test_mine_estimates_the_mutual_information_of_correlated_gaussians(correlation):
    def sample_pairs(sample_count):
        x = torch.randn(sample_count, 2)
        z = correlation * x + math.sqrt(1 - correlation**2) * torch.randn(sample_count, 2)
        return x.view(-1, 1, 1, 2), z

    torch.manual_seed(0)
    mine = Mine((1, 1, 2), 2, width=32)
    optimizer = torch.optim.Adam(mine.parameters(), 0.004)
    for _ in range(400):
        optimizer.zero_grad()
        mine.compute_minimax_loss(*sample_pairs(512), beta=1.0).backward()
        optimizer.step()
    assert mine(*sample_pairs(50_000)).item() == pytest.approx(
        -math.log(1 - correlation**2), abs=0.1
    )


def test_the_encoder_descends_beta_times_the_bound_that_the_discriminator_ascends():
    torch.manual_seed(0)
    mine, x, z = Mine((1, 2, 2), 3, 8), torch.randn(9, 1, 2, 2), torch.randn(9, 3).requires_grad_()
    inputs = [z, mine.from_z.weight]
    bound = torch.autograd.grad(mine(x, z), inputs)
    game = torch.autograd.grad(mine.compute_minimax_loss(x, z, beta=0.25), inputs)
    torch.testing.assert_close(game[0], 0.25 * bound[0])
    torch.testing.assert_close(game[1], -bound[1])


def test_the_kl_terms_match_torch_distributions():
    torch.manual_seed(0)
    mean, std = torch.randn(50), torch.rand(50) + 0.1
    expected = kl_divergence(Normal(mean, std), Normal(0.0, 0.5))
    torch.testing.assert_close(compute_gaussian_kl(mean, std, 0.5), expected)

    layer = BayesianLayer(torch.nn.Linear(3, 2), std=0.2)
    means = torch.cat([layer.mean.weight.flatten(), layer.mean.bias])
    torch.testing.assert_close(
        layer.compute_kl_divergence(1), kl_divergence(Normal(means, 0.2), Normal(0, 1)).sum()
    )

    p, q = torch.tensor([[0.5, 0.5]]), torch.tensor([[0.25, 0.75]])
    assert compute_kl_divergence(p.log(), q.log()).item() == pytest.approx(0.5 * math.log(4 / 3))


def test_equation_5_weights_clean_and_attacked_losses():
    # m = 5, k = 2, lambda = 0.3: (1 + 2 + 3 + 0.3 * 30) / (5 - 2 + 0.3 * 2)
    clean, attacked = torch.tensor([1.0, 2, 3]), torch.tensor([10.0, 20])
    assert compute_weighted_mean(clean, attacked, 0.3).item() == pytest.approx(15 / 3.6)
    assert compute_weighted_mean(clean, attacked[:0], 0.3).item() == pytest.approx(2)
